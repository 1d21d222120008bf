//! What a C program's pointer to a communicator leads to.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, TryLockError};

use ibcomm::{AbortHandle, Communicator, Result};

use crate::arguments::{invalid, null};
use crate::builder::outside_hooks;
use crate::cuda::Stream;

/// One rank's end of a job.
pub struct ibcomm_communicator_t {
    shared: Arc<Shared>,
    /// Where calls through this handle find their memory, if not on the host.
    pub stream: Option<Stream>,
}

/// What the handles of one communicator share.
struct Shared {
    /// Or why there is none any more.
    comm: Mutex<Result<Communicator>>,
    facts: Mutex<Facts>,
    /// They keep this alive in turn, until `destroy`.
    handles: Mutex<BTreeMap<Option<Stream>, Arc<ibcomm_communicator_t>>>,
}

/// What any thread may use, even during a call.
pub struct Facts {
    pub rank: usize,
    pub size: usize,
    pub local_rank: usize,
    pub abort: AbortHandle,
    /// The latest abort and its reason, for a shrink that was about to replace the handle.
    pub aborted: Option<Option<String>>,
}

impl Facts {
    pub fn of(comm: &Communicator) -> Self {
        let (rank, size, local_rank) = (comm.rank(), comm.size(), comm.local_rank());
        Self { rank, size, local_rank, abort: comm.abort_handle(), aborted: None }
    }

    pub fn abort(&mut self, reason: Option<String>) {
        match &reason {
            Some(reason) => self.abort.abort_because(reason),
            None => self.abort.abort(),
        }
        self.aborted = Some(reason);
    }
}

pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Shared {
    fn handle(self: &Arc<Self>, stream: Option<Stream>) -> *mut ibcomm_communicator_t {
        let make = || Arc::new(ibcomm_communicator_t { shared: self.clone(), stream });
        Arc::as_ptr(lock(&self.handles).entry(stream).or_insert_with(make)).cast_mut()
    }

    /// It never waits: a second user is a fault of the program's.
    #[inline]
    fn turn(&self) -> Result<MutexGuard<'_, Result<Communicator>>> {
        outside_hooks()?;
        self.comm.try_lock().or_else(|refusal| match refusal {
            // A panic has failed the communicator, which its calls then say.
            TryLockError::Poisoned(turn) => Ok(turn.into_inner()),
            TryLockError::WouldBlock => {
                Err(invalid("the communicator is in another call, on another thread"))
            }
        })
    }
}

impl ibcomm_communicator_t {
    /// The handle for host memory. It lives until [`destroy`](Self::destroy).
    pub fn around(comm: Communicator) -> *mut Self {
        let (facts, handles) = (Mutex::new(Facts::of(&comm)), Mutex::default());
        Arc::new(Shared { comm: Mutex::new(Ok(comm)), facts, handles }).handle(None)
    }

    /// # Safety
    ///
    /// `comm` must be null, or a handle that is not destroyed during `'a`.
    #[inline]
    pub unsafe fn at<'a>(comm: *const Self) -> Result<&'a Self> {
        // SAFETY: the same contract.
        unsafe { comm.as_ref() }.ok_or_else(|| null("comm"))
    }

    /// The same communicator's handle for memory on `stream`.
    pub fn on(&self, stream: Stream) -> *mut Self {
        self.shared.handle(Some(stream))
    }

    pub fn facts(&self) -> MutexGuard<'_, Facts> {
        lock(&self.shared.facts)
    }

    /// The communicator's place, for what replaces or ends it.
    pub fn turn(&self) -> Result<MutexGuard<'_, Result<Communicator>>> {
        self.shared.turn()
    }

    #[inline]
    pub fn with<T>(&self, work: impl FnOnce(&mut Communicator) -> Result<T>) -> Result<T> {
        work(self.shared.turn()?.as_mut().map_err(|why| why.clone())?)
    }

    /// Drops the communicator, and frees all its handles.
    ///
    /// # Safety
    ///
    /// As for [`at`](Self::at), and none of the handles may be used again.
    pub unsafe fn destroy(comm: *const Self) -> Result<()> {
        // SAFETY: the same contract, and the borrow ends before the handle does.
        let Self { shared, stream: None } = (unsafe { Self::at(comm) })? else {
            return Err(invalid("this is from ibcomm_on_cuda: destroy the communicator itself"));
        };
        let shared = shared.clone();
        // While the handles still live, since closing calls the hooks, which may use them.
        *shared.turn()? = Err(invalid("the communicator is destroyed"));
        lock(&shared.handles).clear();
        Ok(())
    }
}
