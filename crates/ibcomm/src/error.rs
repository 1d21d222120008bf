//! The one error type. It travels between ranks, so that all of them report the first cause.

use std::{fmt, io};

use ibcomm_bootstrap::BootstrapError;
use ibcomm_pool::PoolError;
use ibcomm_staging::DeviceError;
use rustix::io::Errno;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

/// The result of a call.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What kind of thing went wrong.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// An argument or a setting was refused.
    InvalidArgument,
    /// Ranks made different calls, or have different settings.
    Mismatch,
    /// A link could not be set up or failed, or the system refused a resource.
    Transport,
    /// A GPU or its driver failed, or has no memory left.
    Device,
    /// This build, or this device, cannot do what was asked.
    Unsupported,
    /// Another rank died, failed or stopped answering.
    PeerFailed,
    /// Another rank closed its communicator while this one still needed it.
    PeerClosed,
    /// A rank that is alive took longer than the timeout.
    Timeout,
    /// A rank used an [`AbortHandle`](crate::AbortHandle), or began to shrink the communicator.
    Aborted,
    /// The other ranks have shrunk the communicator without this one.
    VotedOut,
    /// Too few ranks took part in a shrink.
    NoMajority,
}

/// Why a call failed. The text names the ranks and values involved, and the remedy if there is one.
#[derive(Clone, PartialEq, Eq, thiserror::Error)]
#[error("{}", .0.message)]
pub struct Error(Box<Details>);

#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
struct Details {
    #[serde(with = "KindOnTheWire")]
    kind: ErrorKind,
    rank: Option<usize>,
    message: String,
}

/// Keeps the encoding out of the stable interface.
#[derive(Serialize, Deserialize)]
#[serde(remote = "ErrorKind")]
enum KindOnTheWire {
    InvalidArgument,
    Mismatch,
    Transport,
    Device,
    Unsupported,
    PeerFailed,
    PeerClosed,
    Timeout,
    Aborted,
    VotedOut,
    NoMajority,
}

/// An error goes to every rank, and may hold the application's own text.
const LONGEST_MESSAGE: usize = 4000;

impl Error {
    #[cold]
    pub(crate) fn new(kind: ErrorKind, message: impl fmt::Display) -> Self {
        let mut message = message.to_string();
        message.truncate(message.floor_char_boundary(LONGEST_MESSAGE));
        Self(Box::new(Details { kind, rank: None, message }))
    }

    pub(crate) fn invalid(message: impl fmt::Display) -> Self {
        Self::new(ErrorKind::InvalidArgument, message)
    }

    pub(crate) fn transport(message: impl fmt::Display) -> Self {
        // Any resource can be the one that finds no descriptor, and the remedy is the same.
        let (message, exhausted) = (message.to_string(), io::Error::from(Errno::MFILE).to_string());
        let lacks_remedy = message.contains(&exhausted) && !message.contains("ulimit -n");
        let remedy = if lacks_remedy { "; raise `ulimit -n`" } else { "" };
        Self::new(ErrorKind::Transport, message + remedy)
    }

    pub(crate) fn blaming(mut self, rank: usize) -> Self {
        self.0.rank = Some(rank);
        self
    }

    /// This error, which `rank` met, as other ranks should report it.
    pub(crate) fn seen_from_afar(&self, rank: usize, name: impl fmt::Display) -> Self {
        match self.kind() {
            ErrorKind::Mismatch
            | ErrorKind::PeerFailed
            | ErrorKind::PeerClosed
            | ErrorKind::Aborted
            | ErrorKind::Timeout => self.clone(),
            _ => Self::new(ErrorKind::PeerFailed, format_args!("{name} failed: {self}"))
                .blaming(rank),
        }
    }

    /// This error of a communicator that `members` failed to make, as its parent should report it.
    pub(crate) fn in_split_of(self, members: &[usize]) -> Self {
        let Some(&culprit) = self.rank().and_then(|rank| members.get(rank)) else { return self };
        let message = format!("a split failed for rank {culprit}; in the new communicator, {self}");
        Self::new(self.kind(), message).blaming(culprit)
    }

    /// What kind of thing went wrong.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// The rank that died, aborted, closed or was late, where the error is about one.
    pub fn rank(&self) -> Option<usize> {
        self.0.rank
    }

    /// The exit code for this error: 1 for an invalid argument or a mismatch, 2 for a transport
    /// error, 3 for a device error, 4 for what is not supported, and 6 for trouble with a peer.
    pub fn code(&self) -> u8 {
        match self.kind() {
            ErrorKind::InvalidArgument | ErrorKind::Mismatch => 1,
            ErrorKind::Transport => 2,
            ErrorKind::Device => 3,
            ErrorKind::Unsupported => 4,
            ErrorKind::PeerFailed | ErrorKind::PeerClosed | ErrorKind::Timeout => 6,
            ErrorKind::Aborted | ErrorKind::VotedOut | ErrorKind::NoMajority => 6,
        }
    }
}

/// How ranks of one release tell each other. Not part of the stable interface.
#[doc(hidden)]
impl Serialize for Error {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.0.serialize(serializer)
    }
}

#[doc(hidden)]
impl<'de> Deserialize<'de> for Error {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Box::deserialize(deserializer).map(Self)
    }
}

impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}: {self}", self.kind())
    }
}

impl From<BootstrapError> for Error {
    fn from(error: BootstrapError) -> Self {
        let kind = match error {
            BootstrapError::Setting { .. } => ErrorKind::InvalidArgument,
            BootstrapError::Timeout(_) => ErrorKind::Timeout,
            BootstrapError::PeerFailed(_) => ErrorKind::PeerFailed,
            _ => return Self::transport(error),
        };
        Self::new(kind, error)
    }
}

impl From<PoolError> for Error {
    fn from(error: PoolError) -> Self {
        match error {
            PoolError::Limit { .. } | PoolError::Alignment(_) | PoolError::Inherited => {
                Self::invalid(error)
            }
            _ => Self::transport(error),
        }
    }
}

impl From<DeviceError> for Error {
    fn from(error: DeviceError) -> Self {
        let kind = match error {
            DeviceError::InvalidArgument(_) => ErrorKind::InvalidArgument,
            DeviceError::Unsupported(_) => ErrorKind::Unsupported,
            _ => ErrorKind::Device,
        };
        Self::new(kind, error)
    }
}
