//! Going on without the ranks that are lost.

use super::Engine;
use crate::control::{Lost, list};
use crate::sync::lock;
use crate::{Error, ErrorKind, Result};

impl Engine {
    /// Returns the survivors' engine, and their ranks here.
    pub(crate) fn shrink(mut self) -> Result<(Self, Vec<usize>)> {
        let shared = self.hub.shared.clone();
        shared.origin.check()?;
        *lock(&shared.abortion) = None;
        let (rank, me) = (shared.job.rank, shared.job.roster.name(shared.job.rank));
        let cause = format!("{me} has given up the communicator, in order to shrink it");
        self.give_up(Error::new(ErrorKind::Aborted, cause).blaming(rank));

        let lost = self.agree()?;
        let survivors: Vec<_> = (0..shared.job.size()).filter(|old| !lost.contains(old)).collect();
        if lost.contains(&rank) {
            let message = format!("{me} was voted out: {} went on without it", list(survivors));
            return Err(Error::new(ErrorKind::VotedOut, message).blaming(rank));
        }
        let job = shared.job.of_survivors(&survivors)?;
        let control = self.with_core(|core| core.control.succeed(job, lost));
        let successor = Self::around(control.map_err(super::could_not_start)?, self.family.clone());
        drop(self);
        // If a rank has died since, all survivors still get this communicator, and may shrink it.
        let _ = successor.await_neighbours(Some(&shared));
        successor.heed_abort(&shared)?;
        Ok((successor, survivors))
    }

    fn agree(&self) -> Result<Lost> {
        let shared = &self.hub.shared;
        shared.begin_shrinking();
        loop {
            shared.check_abortion()?;
            if let Some(outcome) = shared.shrink_outcome() {
                let stalemate = |why| format!("the communicator cannot shrink: {why}");
                return outcome.map_err(|why| Error::new(ErrorKind::NoMajority, stalemate(why)));
            }
            self.family.hooks.call();
            shared.await_news();
        }
    }
}
