//! What one rank has voted for, and what it tells those who ask.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use crate::control::contacts::Contacts;

/// The ranks that the new communicator leaves out.
pub(crate) type Lost = BTreeSet<usize>;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(super) struct Ballot {
    pub(super) round: u64,
    pub(super) leader: usize,
}

/// The state of an acceptor in Paxos. It only grows, so a rank may take over whatever it hears.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(in crate::control) struct Votes {
    pub(super) promised: Ballot,
    pub(super) accepted: Option<(Ballot, Lost)>,
    pub(super) decided: Option<Lost>,
}

impl Votes {
    /// Returns whether that changed anything.
    fn absorb(&mut self, other: &Self) -> bool {
        let ballot = |votes: &Self| votes.accepted.as_ref().map(|(ballot, _)| *ballot);
        let has_promised = other.promised > self.promised;
        let has_accepted = ballot(other) > ballot(self);
        let has_decided = other.decided.is_some() && self.decided.is_none();
        self.promised = self.promised.max(other.promised);
        if has_accepted {
            self.accepted.clone_from(&other.accepted);
        }
        if has_decided {
            self.decided.clone_from(&other.decided);
        }
        has_promised || has_accepted || has_decided
    }
}

/// What a rank is asked to take in. The default only asks for its answer.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(in crate::control) struct Motion {
    pub(super) votes: Votes,
    /// Why the leader has given up.
    pub(super) stalemate: Option<String>,
}

impl From<Votes> for Motion {
    fn from(votes: Votes) -> Self {
        Self { votes, stalemate: None }
    }
}

/// A rank's state after a [`Motion`].
#[derive(Debug, Default, Serialize, Deserialize)]
pub(in crate::control) struct Answer {
    pub(super) votes: Votes,
    pub(super) is_shrinking: bool,
    /// The neighbours that it has seen exit. Its votes include their last.
    pub(super) exited: Vec<usize>,
    /// The neighbours that it has not seen go.
    pub(super) watched: Vec<usize>,
    /// Those of them that have been silent for the liveness limit.
    pub(super) silent: Vec<usize>,
    /// Whether it has been out of touch, so that others may have gone on without it.
    pub(super) has_lapsed: bool,
}

impl Answer {
    /// From a rank that has long gone on without these.
    pub(in crate::control) fn in_hindsight(lost: Lost) -> Self {
        Self { votes: Votes { decided: Some(lost), ..Votes::default() }, ..Self::default() }
    }
}

/// One rank's part in the agreement, which it plays whether or not it has called `shrink`.
#[derive(Default)]
pub(in crate::control) struct Ledger {
    pub(in crate::control) votes: Votes,
    pub(in crate::control) is_shrinking: bool,
    stalemate: Option<String>,
}

impl Ledger {
    /// Returns whether the votes have changed. Neighbours must then be told before anyone else is.
    pub(in crate::control) fn consider(&mut self, motion: &Motion) -> bool {
        if self.stalemate.is_none() {
            self.stalemate.clone_from(&motion.stalemate);
        }
        self.votes.absorb(&motion.votes)
    }

    pub(in crate::control) fn answer(&self, contacts: &Contacts) -> Answer {
        Answer {
            votes: self.votes.clone(),
            is_shrinking: self.is_shrinking && self.stalemate.is_none(),
            exited: contacts.exited().collect(),
            watched: contacts.neighbours().collect(),
            silent: contacts.silent().collect(),
            has_lapsed: contacts.has_lapsed(),
        }
    }

    /// Who is left out, or why no agreement could be reached.
    pub(in crate::control) fn outcome(&self) -> Option<Result<Lost, String>> {
        self.votes.decided.clone().map(Ok).or_else(|| self.stalemate.clone().map(Err))
    }
}
