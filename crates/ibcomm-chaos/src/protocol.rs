//! What xtask and a rank tell each other. Both compile this file.
//!
//! A rank gets [`Orders`] as its argument, and prints an [`Entry`] a line, both in JSON. The first
//! line on its input starts it, the second is its cue, and the end of its input lets it go.

use std::time::Duration;

use rustix::time::{ClockId, clock_gettime};
use serde::{Deserialize, Serialize};

/// Of the one panic that a rank may have.
pub const PANIC_MESSAGE: &str = "the injected panic";

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Orders {
    Chaos(Role),
    Soak { seed: u64, calls: u64 },
}

/// One rank's part in a run of `chaos`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Role {
    /// Decides the calls, and the details of the fault.
    pub seed: u64,
    /// The least number of steps on each communicator. The job goes on until its fault is over.
    pub steps: usize,
    pub most_bytes: usize,
    pub device: Option<Device>,
    /// The step at which the fault comes, or none for start-up.
    pub at: Option<usize>,
    /// The same on all ranks, though only the victim departs from the script.
    pub slip: Option<Slip>,
    pub is_victim: bool,
    /// What this rank does at that step, and for some acts how long after its beginning.
    pub act: Option<(Act, Duration)>,
    pub shrinks: bool,
    /// How long after it begins to shrink this rank is killed.
    pub dies_in_shrink: Option<Duration>,
    /// Whether it keeps what it has until it is let go, or exits as soon as it is done.
    pub lingers: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Device {
    Opencl,
    Cuda,
}

/// How the victim's calls differ from the others'.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Slip {
    Count,
    /// By so much that it chooses another algorithm.
    Scale,
    Type,
    Op,
    Root,
    Collective,
    /// The length of a point-to-point message.
    Message,
    /// A call that is refused for its arguments.
    Refused,
    Skip,
    Settings,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Act {
    /// Closes or drops its communicator.
    Leave,
    /// Exits with its communicator open.
    Exit,
    Kill,
    Stop,
    Panic,
    Abort,
    /// Makes no call for this long.
    Sleep(Duration),
    /// Makes no call until its cue.
    Stall,
    /// Asks xtask to act, and keeps the job going until its cue.
    Ask,
    Strangers,
    Fork,
    /// Forks a child that lives on, and is killed.
    Orphan,
    Signals,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Entry {
    pub time: Duration,
    pub event: Event,
}

/// Ranks have the numbers that they had at first, except in an error's text.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Event {
    /// It waits to be started.
    Ready,
    /// The kind of link to each other rank.
    Joined(Vec<String>),
    Injected,
    /// It is about to be killed in a shrink.
    Dying,
    Failed(Failure),
    Shrunk(Vec<usize>),
    /// It made all its calls with these ranks, and closed.
    Finished(Vec<usize>),
    /// It saw a promise broken.
    Wrong(String),
    Used(Usage),
    /// It needs no other rank any more.
    Done,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Failure {
    pub stage: Stage,
    pub kind: String,
    pub rank: Option<usize>,
    pub text: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Stage {
    StartUp,
    Step(usize),
    Close,
    Shrink,
}

/// What a process holds after so many calls.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Usage {
    pub calls: u64,
    pub resident_bytes: u64,
    pub heap_bytes: u64,
    pub mappings: u64,
    pub descriptors: u64,
    pub threads: u64,
}

/// A clock that all processes of this machine share.
pub fn now() -> Duration {
    clock_gettime(ClockId::Monotonic).try_into().unwrap_or_default()
}
