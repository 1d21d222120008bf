//! The trait that start-up is written against.

use std::net::IpAddr;
use std::time::{Duration, Instant};

use crate::filter::NameFilter;
use crate::{BootstrapError, Token};

/// Called about every millisecond, on the caller's thread, while ibcomm waits.
pub type WaitHook = Box<dyn FnMut() + Send>;

/// The communicator's settings that concern a bootstrap.
#[derive(Clone, Debug, Default)]
pub struct Preferences {
    /// How long a rank that has arrived may not answer at all.
    pub liveness: Option<Duration>,
    /// The interfaces that may be listened on, where there is a choice.
    pub interfaces: NameFilter,
}

/// A way for all ranks of a job to trade a few small records. It is used only during start-up.
pub trait Bootstrap {
    /// This process's place in the job, below [`size`](Self::size).
    fn rank(&self) -> usize;

    /// The number of ranks.
    fn size(&self) -> usize;

    /// Gives `record` to every rank and returns every rank's, in rank order. Records may differ
    /// in length. All ranks call this the same number of times.
    ///
    /// It fails once `deadline` has passed, and calls `waiting` about every millisecond until then.
    fn allgather(
        &mut self,
        record: &[u8],
        deadline: Option<Instant>,
        waiting: &mut dyn FnMut(),
    ) -> Result<Vec<Vec<u8>>, BootstrapError>;

    /// After a gather has failed, the rank that died, or the first that was missing.
    fn culprit(&self) -> Option<usize> {
        None
    }

    /// Called before the first gather.
    #[doc(hidden)]
    fn prefer(&mut self, _: Preferences) {}

    /// A secret that all ranks already share. Links always use a random one as well, which is
    /// traded through [`allgather`](Self::allgather).
    fn token(&self) -> Option<Token> {
        None
    }

    /// After the first gather, an address of this host that the other hosts are known to reach.
    fn local_address(&self) -> Option<IpAddr> {
        None
    }

    /// What must keep running while the communicator waits, such as MPI's progress.
    fn wait_hook(&self) -> Option<WaitHook> {
        None
    }
}
