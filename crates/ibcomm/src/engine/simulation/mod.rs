//! Runs all of a job's ranks on one thread, over simulated links and in virtual time.
//!
//! The tests and [`Faults`] move real bytes through each rank's planner, workshop and track. A
//! [`Sweep`] moves only lengths, so that it can time calls that no one machine has the memory for.

mod cluster;
mod faults;
mod intent;
mod model;
mod runner;
mod sweep;
#[cfg(test)]
mod tests;
mod weightless;

use ibcomm_collectives::Collective;
use ibcomm_transport::internal::{Exchange, Fabric};

pub use self::cluster::Cluster;
pub use self::faults::Faults;
pub use self::sweep::{Row, Sweep};
use super::fault::Fault;
use super::peers::Slot;
use super::planner::Route;
use super::track::Pass;
use crate::call::Operation;

/// Runs the agreement of a shrink under the schedule of `seed`. Returns how it ended, or else what
/// went wrong.
pub fn simulate_shrink(seed: u64) -> Result<&'static str, String> {
    crate::control::simulate_shrink(seed)
}

/// One rank's side of a call.
trait Actor {
    fn route(&self) -> &Route;

    /// The exchange's links are those of the route's plan.
    fn advance(&mut self, links: &mut [Slot]) -> Result<Pass, Fault>;
}

fn exchange<'a>(route: &'a Route, links: &'a mut [Slot]) -> Exchange<'a> {
    Exchange { links, stamp: route.stamp, pair_offsets: route.pair_offsets.as_deref() }
}

/// Why a call did not end.
#[derive(Debug, PartialEq)]
enum Stop {
    /// A rank's clock passed the limit.
    Abandoned,
    /// These ranks wait, and nothing is under way.
    Deadlock(Vec<usize>),
    /// All ranks are done, but a message was never taken.
    Litter,
    Fault(usize, String),
}

/// A call that has ended.
struct Outcome {
    /// When each rank was done.
    #[cfg_attr(not(test), expect(dead_code, reason = "only tests look at single ranks"))]
    ranks: Vec<(f64, Vec<Slot>)>,
    nanoseconds: f64,
}

/// Runs a call that all `ranks` enter at time zero, unless it takes longer than `limit`.
fn run<A: Actor>(
    fabric: &Fabric,
    ranks: usize,
    limit: f64,
    mut enter: impl FnMut(usize) -> A,
) -> Result<Outcome, Stop> {
    let mut actors: Vec<Option<A>> = (0..ranks).map(|_| None).collect();
    let mut links: Vec<Vec<Slot>> = (0..ranks).map(|_| Vec::new()).collect();
    let mut ends = vec![None; ranks];
    while let Some(rank) = fabric.next_turn() {
        if ends[rank].is_some() {
            continue;
        }
        let actor = actors[rank].get_or_insert_with(|| {
            let actor = enter(rank);
            links[rank].resize_with(ranks, || None);
            for &peer in actor.route().program.cached.schedule.peers() {
                links[rank][peer] = Some(fabric.link(rank, peer));
            }
            actor
        });
        let pass = actor.advance(&mut links[rank]).map_err(|fault| match fault {
            Fault::Peer(fault) => Stop::Fault(rank, format!("{fault:?}")),
            _ => unreachable!("only links can fail a call on host memory"),
        })?;
        let clock = fabric.end_turn(pass == Pass::Moved);
        if clock > limit {
            return Err(Stop::Abandoned);
        }
        ends[rank] = (pass == Pass::Finished).then_some(clock);
    }
    match ends.iter().copied().collect::<Option<Vec<f64>>>() {
        None => Err(Stop::Deadlock((0..ranks).filter(|&rank| ends[rank].is_none()).collect())),
        Some(_) if !fabric.is_drained() => Err(Stop::Litter),
        Some(ends) => Ok(Outcome {
            nanoseconds: ends.iter().copied().fold(0.0, f64::max),
            ranks: ends.into_iter().zip(links).collect(),
        }),
    }
}

/// The collectives that carry data.
fn collectives(op: crate::Op, root: usize) -> [(Operation, Collective); 8] {
    [
        (Operation::Allreduce(op), Collective::Allreduce),
        (Operation::Broadcast(root), Collective::Broadcast(root)),
        (Operation::Reduce(op, root), Collective::Reduce(root)),
        (Operation::ReduceScatter(op), Collective::ReduceScatter),
        (Operation::Allgather, Collective::Allgather),
        (Operation::Alltoall, Collective::Alltoall),
        (Operation::Gather(root), Collective::Gather(root)),
        (Operation::Scatter(root), Collective::Scatter(root)),
    ]
}

fn has_parts(operation: Operation) -> bool {
    use Operation::*;
    matches!(operation, ReduceScatter(_) | Allgather | Alltoall | Gather(_) | Scatter(_))
}
