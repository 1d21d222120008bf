//! The faults, and the links and memory that they meet.

use clap::ValueEnum;

use crate::ranks::protocol::{Device, Slip};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, ValueEnum)]
pub enum Fault {
    /// Nothing goes wrong
    Calm,
    /// One rank's count is off by one
    Count,
    /// Its count is so different that it chooses another algorithm
    Scale,
    /// Its element type is another of the same width
    Type,
    Op,
    Root,
    Collective,
    /// It sends and expects a message of another length
    Message,
    /// Its call is refused, and it goes on to the next
    Refused,
    /// It skips a call
    Skip,
    Settings,
    /// It closes or drops its communicator early
    Leave,
    /// It exits without closing
    Exit,
    Kill,
    Panic,
    /// Another thread uses its abort handle
    Abort,
    /// It forks and is killed, and the child lives on
    Orphan,
    /// SIGSTOP, and SIGCONT once the others have failed, shrunk or exited
    Stop,
    /// SIGSTOP, and SIGCONT within the liveness limit
    Pause,
    /// It is late, within the timeout
    Late,
    /// It is late, past the timeout
    Overdue,
    /// It never arrives
    Absent,
    /// It claims another's rank
    Twin,
    /// Its host is cut off
    Cut,
    /// Its host's link loses packets
    Lossy,
    /// Silent, babbling and resetting connections, on every socket that the ranks listen on
    Strangers,
    Fork,
    /// A storm of signals on all its threads
    Signals,
}

impl Fault {
    /// How many runs of each round it gets: more where the moment matters most.
    pub fn weight(self) -> usize {
        match self {
            Self::Kill => 5,
            Self::Stop | Self::Cut => 3,
            Self::Abort | Self::Panic | Self::Leave | Self::Overdue => 2,
            _ => 1,
        }
    }

    pub fn slip(self) -> Option<Slip> {
        Some(match self {
            Self::Count => Slip::Count,
            Self::Scale => Slip::Scale,
            Self::Type => Slip::Type,
            Self::Op => Slip::Op,
            Self::Root => Slip::Root,
            Self::Collective => Slip::Collective,
            Self::Message => Slip::Message,
            Self::Refused => Slip::Refused,
            Self::Skip => Slip::Skip,
            Self::Settings => Slip::Settings,
            _ => return None,
        })
    }

    /// Whether the job must finish with no error.
    pub fn is_harmless(self) -> bool {
        use Fault::*;
        matches!(self, Calm | Pause | Late | Lossy | Strangers | Fork | Signals)
    }

    pub fn ends_the_victim(self) -> bool {
        matches!(
            self,
            Self::Leave | Self::Exit | Self::Kill | Self::Panic | Self::Orphan | Self::Absent
        )
    }

    pub fn needs_hosts(self) -> bool {
        matches!(self, Self::Cut | Self::Lossy)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, ValueEnum)]
pub enum Link {
    /// Shared memory
    Shm,
    /// TCP on loopback
    Tcp,
    /// Network namespaces: shared memory within each, and TCP between them
    Hosts,
    /// This host's verbs device, or else a Soft-RoCE guest's
    Verbs,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, ValueEnum)]
pub enum Memory {
    /// Slices and Buffers
    Host,
    /// On some ranks, OpenCL memory too
    Opencl,
    /// On some ranks, CUDA memory too
    Cuda,
}

impl Memory {
    pub fn device(self) -> Option<Device> {
        match self {
            Self::Host => None,
            Self::Opencl => Some(Device::Opencl),
            Self::Cuda => Some(Device::Cuda),
        }
    }
}

/// A value as its flag takes it.
pub fn name(value: impl ValueEnum) -> String {
    value.to_possible_value().map(|value| value.get_name().to_owned()).unwrap_or_default()
}
