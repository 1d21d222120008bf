//! Agreeing on who is left.
//!
//! It is Paxos, for one value. The lowest rank that is shrinking leads, once every other has joined,
//! exited or run out of time. If the leader dies, the next one finishes what it may have decided.
//!
//! A quorum is a majority of the ranks that are not known to have exited, so two quorums need not
//! share a rank. But then one of them has counted a member of the other as exited. A rank tells its
//! neighbours each vote before it answers with it, and only a neighbour that has heard all its votes
//! vouches for its exit. So that quorum has the dead rank's votes, as if it were a member.

mod election;
#[cfg(any(test, feature = "_simulation"))]
pub(super) mod simulation;
mod votes;

use std::io;
use std::sync::Arc;

use self::election::{Election, Limits, Line};
pub(crate) use self::votes::Lost;
pub(super) use self::votes::{Answer, Ledger, Motion, Votes};
use super::Shared;
use super::protocol::Request;
use super::socket::Connection;
use crate::sync::lock;

impl Line for Arc<Shared> {
    fn consider(&self, motion: &Motion) -> Answer {
        Shared::consider(self, motion)
    }

    async fn ask(self, peer: usize, motion: Motion) -> io::Result<Answer> {
        Connection::dial(&self, peer, Request::Vote(motion)).await?.receive().await
    }
}

impl Shared {
    pub(super) fn consider(&self, motion: &Motion) -> Answer {
        let mut watch = lock(&self.watch);
        watch.consider(motion);
        if watch.ledger.outcome().is_some() {
            self.alarm.ring();
        }
        watch.ledger.answer(&watch.contacts)
    }

    /// Starts taking part. The alarm sounds when there is an [outcome](Self::shrink_outcome).
    pub(crate) fn begin_shrinking(self: &Arc<Self>) {
        lock(&self.watch).ledger.is_shrinking = true;
        let (job, settings) = (&self.job, &self.job.settings);
        let silence = settings.liveness.or(settings.timeout);
        let limits = Limits { silence, lateness: settings.timeout };
        self.spawn(Election::new(self.clone(), job.rank, job.size(), limits).run());
    }

    /// Who is left out, or why the ranks could not agree.
    pub(crate) fn shrink_outcome(&self) -> Option<Result<Lost, String>> {
        lock(&self.watch).ledger.outcome()
    }
}

/// Such as `ranks 1, 2 and 7`. It names only the first few.
pub(crate) fn list(ranks: impl IntoIterator<Item = usize>) -> String {
    const NAMED: usize = 8;
    let mut ranks = ranks.into_iter();
    let mut words: Vec<_> = ranks.by_ref().take(NAMED).map(|rank| rank.to_string()).collect();
    words.extend(Some(ranks.count()).filter(|&more| more > 0).map(|more| format!("{more} more")));
    match &words[..] {
        [] => "no rank".to_owned(),
        [only] => format!("rank {only}"),
        [first @ .., last] => format!("ranks {} and {last}", first.join(", ")),
    }
}

#[cfg(test)]
mod tests {
    use super::list;

    #[test]
    fn a_list_of_ranks_is_short() {
        assert_eq!([list([4]), list([1, 2, 7])], ["rank 4", "ranks 1, 2 and 7"]);
        assert_eq!(list(0..1000), "ranks 0, 1, 2, 3, 4, 5, 6, 7 and 992 more");
    }
}
