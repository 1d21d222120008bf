//! Keeping a forked child out of its parent's job.
//!
//! Ranks notice a death by its sockets closing, so a child must not keep those open.

use std::cell::Cell;
use std::io;
use std::ops::Deref;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::sync::{Mutex, MutexGuard, Once, PoisonError};

use socket2::{Domain, Socket, Type};

/// How many forks lie between the program's start and this process.
static FORKS: AtomicU32 = AtomicU32::new(0);
/// A fork waits for this lock.
static SOCKETS: Mutex<Vec<RawFd>> = Mutex::new(Vec::new());

thread_local! {
    static HELD: Cell<Option<MutexGuard<'static, Vec<RawFd>>>> = const { Cell::new(None) };
}

fn sockets() -> MutexGuard<'static, Vec<RawFd>> {
    SOCKETS.lock().unwrap_or_else(PoisonError::into_inner)
}

extern "C" fn before() {
    let _ = HELD.try_with(|held| held.set(Some(sockets())));
}

extern "C" fn in_parent() {
    let _ = HELD.try_with(Cell::take);
}

#[expect(unsafe_code)]
extern "C" fn in_child() {
    FORKS.fetch_add(1, Relaxed);
    if let Ok(Some(mut sockets)) = HELD.try_with(Cell::take) {
        // SAFETY: they are open, and their owners neither use nor close them in this process.
        sockets.drain(..).for_each(|socket| unsafe { rustix::io::close(socket) });
    }
}

/// The process that made something.
#[derive(Clone, Copy, Debug)]
pub struct Origin(u32);

impl Origin {
    /// This process.
    #[expect(unsafe_code)]
    pub fn here() -> Origin {
        static REGISTERED: Once = Once::new();
        // SAFETY: the handlers only use this module's statics. In the child they only close files.
        REGISTERED.call_once(|| unsafe {
            libc::pthread_atfork(Some(before), Some(in_parent), Some(in_child));
        });
        Origin(FORKS.load(Relaxed))
    }

    /// Whether this process has been forked from it.
    #[inline]
    pub fn is_an_ancestor(self) -> bool {
        self.0 != FORKS.load(Relaxed)
    }
}

/// A socket that is closed in forked children. They may drop it, but whatever holds it must check
/// its [`Origin`] before any other use.
#[derive(Debug)]
pub struct NotInherited<T: AsFd> {
    /// It owns its descriptor, and is there until the end.
    socket: Option<T>,
    origin: Origin,
}

impl NotInherited<Socket> {
    /// A new, non-blocking stream socket.
    pub fn stream(domain: Domain) -> io::Result<Self> {
        Self::open(|| Socket::new(domain, Type::STREAM.nonblocking(), None))
    }
}

impl<T: AsFd> NotInherited<T> {
    /// No fork happens while `open` runs, so it must not block.
    pub fn open(open: impl FnOnce() -> io::Result<T>) -> io::Result<Self> {
        let origin = Origin::here();
        let mut sockets = sockets();
        let socket = open()?;
        sockets.push(socket.as_fd().as_raw_fd());
        Ok(NotInherited { socket: Some(socket), origin })
    }

    /// Gives the socket to an owner of another type, with no fork in between.
    pub fn map<U: AsFd>(
        mut self,
        wrap: impl FnOnce(T) -> io::Result<U>,
    ) -> io::Result<NotInherited<U>> {
        let mut sockets = sockets();
        let wrapped = wrap(self.unlist(&mut sockets).expect("it is there until the end"))?;
        sockets.push(wrapped.as_fd().as_raw_fd());
        Ok(NotInherited { socket: Some(wrapped), origin: self.origin })
    }

    fn unlist(&mut self, sockets: &mut Vec<RawFd>) -> Option<T> {
        let socket = self.socket.take()?;
        sockets.retain(|&listed| listed != socket.as_fd().as_raw_fd());
        Some(socket)
    }
}

impl<T: AsFd> Deref for NotInherited<T> {
    type Target = T;

    fn deref(&self) -> &T {
        self.socket.as_ref().expect("it is there until the end")
    }
}

impl<T: AsFd> AsFd for NotInherited<T> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        T::as_fd(self)
    }
}

impl<T: AsFd> Drop for NotInherited<T> {
    fn drop(&mut self) {
        if self.origin.is_an_ancestor() {
            // Its number may be another file's by now.
            return std::mem::forget(self.socket.take());
        }
        let mut sockets = sockets();
        drop(self.unlist(&mut sockets));
    }
}
