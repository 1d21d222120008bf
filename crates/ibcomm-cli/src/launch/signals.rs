//! Signals as events to wait for, with no handler.

use std::time::Instant;
use std::{io, mem, ptr};

use rustix::process::Signal;

const PASSED_ON: [Signal; 6] =
    [Signal::HUP, Signal::INT, Signal::QUIT, Signal::TERM, Signal::USR1, Signal::USR2];

/// The signals that the launcher passes on, and `SIGCHLD`, all blocked.
#[derive(Clone, Copy)]
pub struct Signals {
    blocked: libc::sigset_t,
    original: libc::sigset_t,
}

impl Signals {
    pub fn block() -> io::Result<Self> {
        // SAFETY: zeros are an empty set, and the calls get valid signals and pointers.
        unsafe {
            let mut signals: Self = mem::zeroed();
            for signal in PASSED_ON.into_iter().chain([Signal::CHILD]) {
                libc::sigaddset(&mut signals.blocked, signal.as_raw());
            }
            // Where it is ignored, as a parent may have left it, exit statuses are thrown away.
            libc::signal(libc::SIGCHLD, libc::SIG_DFL);
            succeeded(libc::sigprocmask(libc::SIG_BLOCK, &signals.blocked, &mut signals.original))?;
            Ok(signals)
        }
    }

    /// Restores the mask that the program started with.
    pub fn unblock(&self) -> io::Result<()> {
        // SAFETY: the set is valid, and the old one is not asked for.
        succeeded(unsafe { libc::sigprocmask(libc::SIG_SETMASK, &self.original, ptr::null_mut()) })
    }

    /// Waits for a signal or the deadline. Returns the signal if it is one to pass on.
    pub fn wait(&self, deadline: Option<Instant>) -> Option<Signal> {
        let limit = deadline.map(|deadline| {
            let left = deadline.saturating_duration_since(Instant::now());
            libc::timespec { tv_sec: left.as_secs() as _, tv_nsec: left.subsec_nanos().into() }
        });
        let limit = limit.as_ref().map_or(ptr::null(), ptr::from_ref);
        // SAFETY: zeros are a valid `siginfo_t`, and on Linux a null limit means none.
        let (number, sender) = unsafe {
            let mut details: libc::siginfo_t = mem::zeroed();
            (libc::sigtimedwait(&self.blocked, &mut details, limit), details.si_code)
        };
        // A terminal sends Ctrl-C to the ranks itself, and many programs treat a second one as urgent.
        let is_typed = sender == libc::SI_KERNEL && matches!(number, libc::SIGINT | libc::SIGQUIT);
        PASSED_ON.into_iter().find(|signal| signal.as_raw() == number && !is_typed)
    }
}

fn succeeded(result: libc::c_int) -> io::Result<()> {
    if result == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}
