//! Turns Ctrl-C into an error while there is something to clean up, so that destructors run.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, LazyLock};

use anyhow::{Result, ensure};
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};
use signal_hook::flag;

static RECEIVED: LazyLock<Arc<AtomicBool>> = LazyLock::new(Arc::default);

static FATAL: LazyLock<Arc<AtomicBool>> = LazyLock::new(|| {
    let fatal = Arc::new(AtomicBool::new(true));
    for signal in [SIGINT, SIGTERM, SIGHUP] {
        flag::register_conditional_default(signal, Arc::clone(&fatal))
            .and_then(|_| flag::register(signal, Arc::clone(&RECEIVED)))
            .expect("these signals can be caught");
    }
    fatal
});

/// While this lives, a signal makes [`check`] fail instead of ending the process.
pub struct Deferred {
    was_fatal: bool,
}

/// Call it before making what must be cleaned up, so that it is dropped last.
#[must_use]
pub fn defer() -> Deferred {
    Deferred { was_fatal: FATAL.swap(false, SeqCst) }
}

impl Drop for Deferred {
    fn drop(&mut self) {
        FATAL.store(self.was_fatal, SeqCst);
    }
}

pub fn check() -> Result<()> {
    ensure!(!RECEIVED.load(SeqCst), "interrupted");
    Ok(())
}
