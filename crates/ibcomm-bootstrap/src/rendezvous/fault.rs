//! Why a rendezvous failed and whose fault that is, on one rank and on the wire.

use std::fmt::Display;

use serde::{Deserialize, Serialize};

use crate::BootstrapError;

pub struct Fault {
    pub error: BootstrapError,
    pub culprit: Option<usize>,
}

/// A fault in a form that can be sent and repeated.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Failure {
    kind: Kind,
    text: String,
    pub culprit: Option<usize>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
enum Kind {
    Rank,
    Size,
    Timeout,
    Peer,
}

impl Fault {
    pub fn peer(rank: usize, what: impl Display) -> Fault {
        let error = BootstrapError::PeerFailed(format!("rank {rank} {what}"));
        Fault { error, culprit: Some(rank) }
    }

    pub fn gone(rank: usize, cause: impl Display) -> Fault {
        Fault::peer(rank, format_args!("died or gave up ({cause})"))
    }

    pub fn late(culprit: Option<usize>, text: String) -> Fault {
        Fault { error: BootstrapError::Timeout(text), culprit }
    }

    /// What this fault on `rank` means for the job.
    pub fn on(&self, rank: usize) -> Failure {
        use BootstrapError::{PeerFailed, Setting, Timeout};
        let (kind, text) = match &self.error {
            Setting { variable: "IBCOMM_RANK", reason } => (Kind::Rank, reason),
            Setting { variable: "IBCOMM_SIZE", reason } => (Kind::Size, reason),
            Timeout(text) => (Kind::Timeout, text),
            PeerFailed(text) => (Kind::Peer, text),
            other => return Fault::peer(rank, format_args!("gave up: {other}")).on(rank),
        };
        Failure { kind, text: text.clone(), culprit: self.culprit }
    }
}

impl From<BootstrapError> for Fault {
    fn from(error: BootstrapError) -> Self {
        Fault { error, culprit: None }
    }
}

impl From<Failure> for Fault {
    fn from(Failure { kind, text, culprit }: Failure) -> Self {
        let error = match kind {
            Kind::Rank => BootstrapError::setting("IBCOMM_RANK", text),
            Kind::Size => BootstrapError::setting("IBCOMM_SIZE", text),
            Kind::Timeout => BootstrapError::Timeout(text),
            Kind::Peer => BootstrapError::PeerFailed(text),
        };
        Fault { error, culprit }
    }
}
