//! Why work stopped, before it has been put into words.

use ibcomm_staging::internal::StageFault;
use ibcomm_transport::Stamp;
use ibcomm_transport::internal::PeerFault;

use super::mail::Envelope;
use crate::Error;
use crate::control::Stall;

pub(super) enum Fault {
    Peer(PeerFault),
    /// A link to this rank could not be opened, for the reason given.
    Unreachable(usize, String),
    /// This rank is closing and will not do its part.
    Closing(usize),
    /// A message is not what its receive expects.
    Misfit {
        peer: usize,
        sent: Envelope,
        expected: Envelope,
    },
    /// The wait has reached its limit.
    Late(Stall),
    /// A peer has made the same call with this stamp, after other calls than this rank.
    History(usize, Stamp),
    Known(Error),
}

/// What a fault happened to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Topic {
    Collective,
    /// The messages to and from this rank.
    Mail(usize),
}

impl From<PeerFault> for Fault {
    fn from(fault: PeerFault) -> Self {
        Self::Peer(fault)
    }
}

impl From<Error> for Fault {
    fn from(error: Error) -> Self {
        Self::Known(error)
    }
}

impl From<StageFault> for Fault {
    fn from(fault: StageFault) -> Self {
        match fault {
            StageFault::Peer(fault) => Self::Peer(fault),
            StageFault::Device(error) => Self::Known(error.into()),
        }
    }
}
