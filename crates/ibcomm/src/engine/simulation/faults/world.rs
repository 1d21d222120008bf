//! What lies between the ranks: the links, and the messages of their control threads.

use fastrand::Rng;
use ibcomm_transport::internal::Fabric;

use super::schedule::Schedule;
use crate::Error;
use crate::control::{Recorder, Status};

/// In the fabric's unit.
pub(super) const SECOND: f64 = 1e9;

/// What one control thread says to another.
pub(super) enum Note {
    Failed(Error),
    Inquiry { asker: usize, number: u64 },
    Status { peer: usize, status: Status },
}

pub(super) struct World<'a> {
    pub(super) schedule: &'a Schedule,
    pub(super) fabric: Fabric,
    pub(super) random: Rng,
    /// By rank, with when each arrives.
    inboxes: Vec<Vec<(f64, Note)>>,
    /// By rank.
    pub(super) recorders: Vec<Recorder>,
    /// How many calls each rank has begun.
    pub(super) begun: Vec<usize>,
    /// Whether something has struck that is reason enough for calls to fail.
    pub(super) is_harmed: bool,
    /// Whether a link was cut with no error at either end, which only a timeout can find.
    pub(super) has_silent_cut: bool,
    /// What made the first call fail, apart from that of a rank that died or aborted.
    pub(super) first_sign: Option<&'static str>,
}

/// Between two times, with each power of ten as likely as the next.
pub(super) fn between(shortest: f64, longest: f64, random: &mut Rng) -> f64 {
    shortest * (longest / shortest).powf(random.f64())
}

impl<'a> World<'a> {
    pub(super) fn new(schedule: &'a Schedule) -> Self {
        let (cluster, mut random) = (&schedule.cluster, Rng::with_seed(schedule.seed_of_events));
        let conditions = cluster.erratic_conditions(&mut random);
        Self {
            schedule,
            fabric: Fabric::new(&cluster.places, conditions, random.u64(..)),
            random,
            inboxes: (0..cluster.ranks()).map(|_| Vec::new()).collect(),
            recorders: (0..cluster.ranks()).map(|_| Recorder::new()).collect(),
            begun: vec![0; cluster.ranks()],
            is_harmed: false,
            has_silent_cut: false,
            first_sign: None,
        }
    }

    /// Sends a note at `time`. It may beat a link's message, or come after any number of them.
    pub(super) fn post(&mut self, time: f64, to: usize, note: Note) {
        let arrival = time + between(100.0, SECOND / 2.0, &mut self.random);
        self.inboxes[to].push((arrival, note));
        self.fabric.wake(to, arrival);
    }

    /// Tells every rank of a failure, from `time` on.
    pub(super) fn flood(&mut self, time: f64, error: &Error) {
        (0..self.inboxes.len()).for_each(|to| self.post(time, to, Note::Failed(error.clone())));
    }

    pub(super) fn next_note(&mut self, rank: usize, now: f64) -> Option<Note> {
        let inbox = &mut self.inboxes[rank];
        inbox.iter().position(|&(arrival, _)| arrival <= now).map(|index| inbox.remove(index).1)
    }
}
