//! Keeping a forked child out of its parent's job.
//!
//! Ranks notice a death by its sockets closing, so a child must not keep those open.

use std::cell::Cell;
use std::ffi::c_int;
use std::os::fd::{AsRawFd, RawFd};
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::sync::{Mutex, MutexGuard, Once};

use crate::sync::lock;
use crate::{Error, Result};

/// How many forks lie between the program's start and this process.
static FORKS: AtomicU32 = AtomicU32::new(0);
static SOCKETS: Mutex<Vec<RawFd>> = Mutex::new(Vec::new());

thread_local! {
    static HELD: Cell<Option<MutexGuard<'static, Vec<RawFd>>>> = const { Cell::new(None) };
}

extern "C" fn before() {
    let _ = HELD.try_with(|held| held.set(Some(lock(&SOCKETS))));
}

extern "C" fn in_parent() {
    let _ = HELD.try_with(Cell::take);
}

extern "C" fn in_child() {
    FORKS.fetch_add(1, Relaxed);
    if let Ok(Some(mut sockets)) = HELD.try_with(Cell::take) {
        // SAFETY: they are open, and their owners are never used or dropped in this process.
        sockets.drain(..).for_each(|socket| unsafe { rustix::io::close(socket) });
    }
}

fn watch_for_forks() {
    static REGISTERED: Once = Once::new();
    unsafe extern "C" {
        fn pthread_atfork(a: extern "C" fn(), b: extern "C" fn(), c: extern "C" fn()) -> c_int;
    }
    // SAFETY: the handlers only use this module's statics. In the child they only close files.
    REGISTERED.call_once(|| _ = unsafe { pthread_atfork(before, in_parent, in_child) });
}

/// The process that made something.
#[derive(Clone, Copy)]
pub(crate) struct Origin(u32);

impl Origin {
    pub(crate) fn here() -> Self {
        watch_for_forks();
        Self(FORKS.load(Relaxed))
    }

    /// Fails in a forked child.
    #[inline]
    pub(crate) fn check(self) -> Result<()> {
        match self.0 == FORKS.load(Relaxed) {
            true => Ok(()),
            false => Err(Error::invalid("a forked child cannot use its parent's communicator")),
        }
    }
}

/// While it lives, forked children close this socket. It must be dropped before the socket is, and
/// both must belong to something that checks its [`Origin`].
pub(crate) struct NotInherited(RawFd);

impl NotInherited {
    pub(crate) fn new(socket: &impl AsRawFd) -> Self {
        watch_for_forks();
        lock(&SOCKETS).push(socket.as_raw_fd());
        Self(socket.as_raw_fd())
    }
}

impl Drop for NotInherited {
    fn drop(&mut self) {
        lock(&SOCKETS).retain(|&socket| socket != self.0);
    }
}
