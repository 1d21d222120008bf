//! A non-blocking MPI operation, with the memory that it uses.

use std::ffi::c_int;
use std::ptr::NonNull;
use std::time::{Duration, Instant};

use ibcomm_bootstrap::BootstrapError;
use mpi::ffi;

use crate::runtime::{self, check};

const HOOK_INTERVAL: Duration = Duration::from_millis(1);
/// A collective takes several rounds, each of which needs a test, so naps are short.
const NAP: Duration = Duration::from_micros(50);

/// Collectives can't be cancelled, so one that is dropped or times out leaks its memory.
pub struct Request<T> {
    action: &'static str,
    handle: ffi::MPI_Request,
    memory: NonNull<T>,
}

impl<T: 'static> Request<T> {
    /// Moves `memory` to where it stays put, and has `start` begin an operation on it.
    ///
    /// # Safety
    /// This thread may call MPI. If `start` returns success it has set the handle, for an
    /// operation that uses no memory but what it was given.
    pub unsafe fn start(
        action: &'static str,
        memory: T,
        start: impl FnOnce(&mut T, &mut ffi::MPI_Request) -> c_int,
    ) -> Result<Self, BootstrapError> {
        let mut memory = NonNull::from(Box::leak(Box::new(memory)));
        // SAFETY: the first is a constant, and nothing else refers to the second yet.
        let (mut handle, borrowed) = unsafe { (ffi::RSMPI_REQUEST_NULL, memory.as_mut()) };
        check(action, start(borrowed, &mut handle))?;
        Ok(Request { action, handle, memory })
    }

    /// Waits for the operation to end, and gives its memory back.
    pub fn wait(
        mut self,
        deadline: Option<Instant>,
        waiting: &mut dyn FnMut(),
    ) -> Result<T, BootstrapError> {
        let start = Instant::now();
        let mut last_hook = start;
        while !self.test()? {
            let now = Instant::now();
            if deadline.is_some_and(|deadline| now >= deadline) {
                return Err(BootstrapError::Timeout(
                    "not all ranks of the MPI communicator arrived (MPI does not tell which)"
                        .into(),
                ));
            }
            if now - last_hook >= HOOK_INTERVAL {
                waiting();
                last_hook = now;
            }
            if now - start < HOOK_INTERVAL {
                std::thread::yield_now();
            } else {
                std::thread::sleep(NAP);
            }
        }
        // SAFETY: it came from a box, and MPI has finished with it.
        Ok(*unsafe { Box::from_raw(self.memory.as_ptr()) })
    }

    fn test(&mut self) -> Result<bool, BootstrapError> {
        let _running = runtime::running().ok_or_else(runtime::not_running)?;
        let mut done = 0;
        // SAFETY: MPI is running, the request is active, and `Self` stays on its thread.
        let code = unsafe { ffi::MPI_Test(&mut self.handle, &mut done, ffi::RSMPI_STATUS_IGNORE) };
        check(self.action, code).map(|()| done != 0)
    }
}
