//! Waiting without the GIL, so that Ctrl-C still works.

use std::cell::Cell;
use std::panic::{self, AssertUnwindSafe};
use std::sync::{Mutex, MutexGuard, TryLockError};
use std::time::{Duration, Instant};
use std::{process, thread};

use ibcomm::AbortHandle;
use pyo3::prelude::*;

use crate::error::{Failure, Result};

/// Each look takes the GIL, which costs 5 ms while another thread computes.
const LOOK_PERIOD: Duration = Duration::from_millis(50);
const LOCK_PERIOD: Duration = Duration::from_micros(100);

struct Wait {
    /// Start-up has none, and is ended by unwinding.
    abort: Option<AbortHandle>,
    last_look: Option<Instant>,
    raised: Option<PyErr>,
}

struct Interrupted;

thread_local! {
    static WAIT: Cell<Option<Wait>> = const { Cell::new(None) };
    static IS_IN_HANDLER: Cell<bool> = const { Cell::new(false) };
}

/// Whether this is a signal handler that runs inside a wait, and so under that wait's locks.
pub fn is_in_handler() -> bool {
    IS_IN_HANDLER.get()
}

/// Whether a signal handler has raised during this wait.
pub fn is_interrupted() -> bool {
    let wait = WAIT.take();
    let has_raised = wait.as_ref().is_some_and(|wait| wait.raised.is_some());
    WAIT.set(wait);
    has_raised
}

/// Runs `work` without the GIL. If a signal handler raises meanwhile, it aborts the communicator,
/// and returns that exception once `work` has ended.
#[inline]
pub fn interruptibly<T: Send>(
    py: Python<'_>,
    abort: Option<&AbortHandle>,
    work: impl FnOnce() -> Result<T> + Send,
) -> Result<T> {
    if is_in_handler() {
        return Err(Failure::invalid(
            "a signal handler that interrupts a call cannot make another",
        ));
    }
    let outer = WAIT.replace(Some(Wait { abort: abort.cloned(), last_look: None, raised: None }));
    let outcome = py.detach(|| panic::catch_unwind(AssertUnwindSafe(work)));
    match WAIT.replace(outer).and_then(|wait| wait.raised) {
        Some(raised) => Err(raised.into()),
        None => outcome.unwrap_or_else(|payload| panic::resume_unwind(payload)),
    }
}

/// The library's wait hook: runs Python's signal handlers now and then.
pub fn hook() {
    let Some(mut wait) = WAIT.take() else { return };
    let is_due = wait.last_look.get_or_insert_with(Instant::now).elapsed() >= LOOK_PERIOD;
    let mut must_unwind = false;
    if is_due && wait.raised.is_none() {
        if let Some((name, raised)) = run_handlers() {
            wait.abort.iter().for_each(|abort| abort.abort_because(&name));
            (wait.raised, must_unwind) = (Some(raised), wait.abort.is_none());
        }
        wait.last_look = Some(Instant::now());
    }
    WAIT.set(Some(wait));
    if must_unwind {
        panic::resume_unwind(Box::new(Interrupted));
    }
}

/// What a handler raised, and the name of its type.
fn run_handlers() -> Option<(String, PyErr)> {
    // Only the main thread runs them.
    if rustix::thread::gettid() != rustix::process::getpid() {
        return None;
    }
    Python::try_attach(|py| {
        IS_IN_HANDLER.set(true);
        let outcome = py.check_signals();
        IS_IN_HANDLER.set(false);
        let raised = outcome.err()?;
        Some((raised.get_type(py).name().map(|name| name.to_string()).unwrap_or_default(), raised))
    })?
}

/// A value that threads use in turn, for as long as a call takes.
pub struct Turns<T> {
    /// Held by the thread that is next, so that a busy one cannot keep taking its turn.
    line: Mutex<()>,
    value: Mutex<T>,
    process: u32,
}

impl<T> Turns<T> {
    pub fn new(value: T) -> Self {
        Self { line: Mutex::new(()), value: Mutex::new(value), process: process::id() }
    }

    pub fn if_free(&self) -> Option<MutexGuard<'_, T>> {
        try_lock(&self.value)
    }

    /// Call it without the GIL.
    #[inline]
    pub fn take(&self) -> Result<MutexGuard<'_, T>> {
        let _line = self.lock(&self.line)?;
        self.lock(&self.value)
    }

    #[inline]
    fn lock<'a, U>(&self, mutex: &'a Mutex<U>) -> Result<MutexGuard<'a, U>> {
        loop {
            if let Some(guard) = try_lock(mutex) {
                return Ok(guard);
            }
            if process::id() != self.process {
                // The thread that holds it does not exist here.
                return Err(Failure::invalid(
                    "a forked child cannot use its parent's communicator",
                ));
            }
            thread::sleep(LOCK_PERIOD);
            hook();
        }
    }
}

/// A call that panics fails its communicator, so a poisoned lock guards nothing half done.
#[inline]
fn try_lock<T>(mutex: &Mutex<T>) -> Option<MutexGuard<'_, T>> {
    match mutex.try_lock() {
        Ok(guard) => Some(guard),
        Err(TryLockError::Poisoned(poisoned)) => Some(poisoned.into_inner()),
        Err(TryLockError::WouldBlock) => None,
    }
}
