//! Ending a communicator's calls from outside them.

use std::fmt;
use std::sync::{Arc, Weak};

use crate::control::Shared;

/// Fails a communicator from any thread, on every rank. It comes from
/// [`Communicator::abort_handle`](crate::Communicator::abort_handle).
///
/// It takes a lock, so a signal handler must leave it to a thread.
///
/// ```
/// # use ibcomm::{Communicator, ErrorKind};
/// let mut comm = Communicator::from_env()?;
/// let handle = comm.abort_handle();
/// std::thread::spawn(move || handle.abort_because("the loss is NaN")).join().unwrap();
/// assert_eq!(comm.barrier().unwrap_err().kind(), ErrorKind::Aborted);
/// # Ok::<(), ibcomm::Error>(())
/// ```
#[derive(Clone)]
pub struct AbortHandle(Weak<Shared>);

impl AbortHandle {
    pub(crate) fn new(shared: &Arc<Shared>) -> Self {
        Self(Arc::downgrade(shared))
    }

    /// Makes the calls that are under way, and all later ones, fail as
    /// [`Aborted`](crate::ErrorKind::Aborted), unless the communicator has failed already. It also
    /// ends a `split` or a `shrink` on this rank, and fails what that was making. It does not wait
    /// for any of that.
    ///
    /// It does nothing once the communicator is gone, and nothing to those that were made from it.
    pub fn abort(&self) {
        self.end(format_args!(""));
    }

    /// [Aborts](Self::abort) with a reason, which every rank's error then gives.
    pub fn abort_because(&self, reason: impl fmt::Display) {
        self.end(format_args!(": {reason}"));
    }

    fn end(&self, reason: fmt::Arguments<'_>) {
        if let Some(shared) = self.0.upgrade().filter(|shared| shared.origin.check().is_ok()) {
            shared.abort(reason);
        }
    }
}

impl fmt::Debug for AbortHandle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("AbortHandle").finish_non_exhaustive()
    }
}
