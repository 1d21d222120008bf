//! Fault schedules: from a seed, a small job in which something goes wrong at a random moment.
//!
//! Planning, stamps, the track and the comparing of calls are the engine's own. The control thread,
//! and a rank's pacing of its passes and inquiries, are stand-ins in virtual time.

mod invariants;
mod rank;
mod schedule;
#[cfg(test)]
mod tests;
mod world;

use ibcomm_pool::Pool;

use self::rank::Rank;
use self::schedule::Schedule;
use self::world::World;

/// No schedule needs nearly as many turns, unless it never ends.
const MOST_TURNS: usize = 5_000_000;

/// Runs fault schedules, one after the other.
pub struct Faults {
    pool: Pool,
}

impl Faults {
    /// Fails if the system refuses memory.
    pub fn new() -> crate::Result<Self> {
        Ok(Self { pool: Pool::builder().build()? })
    }

    /// Runs the schedule of `seed`. Returns its kind of fault and how that first came to light, or
    /// else which promise was broken, and the schedule in words.
    pub fn run(&self, seed: u64) -> Result<[&'static str; 2], String> {
        let schedule = Schedule::random(seed);
        let ending = self.play(&schedule).map_err(|breach| format!("{breach}\n{schedule}"))?;
        Ok([schedule.kind, ending])
    }

    fn play(&self, schedule: &Schedule) -> Result<&'static str, String> {
        let mut world = World::new(schedule);
        let planners = schedule.cluster.planners(schedule.forced, schedule.chunk_size);
        let rank = |(rank, planner)| Rank::new(schedule, rank, planner, &self.pool);
        let mut ranks: Vec<_> = planners.into_iter().enumerate().map(rank).collect();
        for _ in 0..MOST_TURNS {
            let Some(rank) = world.fabric.next_turn() else {
                ranks.iter().try_for_each(Rank::check_end)?;
                return invariants::check_ending(&world);
            };
            let goes_on = ranks[rank].take_turn(&mut world);
            world.fabric.end_turn(goes_on.map_err(|breach| format!("rank {rank} {breach}"))?);
        }
        Err("the ranks are busy without end".to_owned())
    }
}
