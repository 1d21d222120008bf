//! Reading another process's private memory.

use std::io;
use std::os::fd::BorrowedFd;
use std::ptr;
use std::sync::atomic::Ordering::Relaxed;

use super::layout::Status;
use crate::LinkError;

/// The peer's process, as this PID namespace sees it.
#[derive(Clone, Copy)]
pub(super) struct PeerProcess {
    pid: libc::pid_t,
    cookie: u64,
    cookie_address: u64,
}

impl PeerProcess {
    /// The process at the other end of `socket`, or zero if it is outside this PID namespace.
    pub(super) fn id(socket: BorrowedFd<'_>) -> libc::pid_t {
        use std::os::fd::AsRawFd;
        // rustix's wrapper assumes that the id is never zero.
        let mut peer = libc::ucred { pid: 0, uid: 0, gid: 0 };
        let mut len = size_of_val(&peer) as libc::socklen_t;
        let (socket, to) = (socket.as_raw_fd(), ptr::from_mut(&mut peer).cast());
        // SAFETY: `to` has room for `len` bytes. On failure it is left as it was.
        unsafe { libc::getsockopt(socket, libc::SOL_SOCKET, libc::SO_PEERCRED, to, &raw mut len) };
        peer.pid
    }

    /// The process, if the system lets this one read it.
    pub(super) fn probe(pid: libc::pid_t, status: &Status) -> Option<Self> {
        let cookie = status.cookie.load(Relaxed);
        Self { pid, cookie, cookie_address: status.cookie_address.load(Relaxed) }.if_readable()
    }

    fn if_readable(self) -> Option<Self> {
        // SAFETY: nothing is written to an empty range.
        (self.pid > 0 && unsafe { self.read(0, ptr::null_mut(), 0) }.is_ok()).then_some(self)
    }

    /// Copies from the peer's `address`. The same system call reads the peer's cookie, which
    /// shows that the process id has not passed to a stranger.
    ///
    /// # Safety
    ///
    /// `to` must be writable for `len` bytes.
    pub(super) unsafe fn read(
        self,
        address: u64,
        to: *mut u8,
        len: usize,
    ) -> Result<(), LinkError> {
        let part = |start: *mut u8, len| libc::iovec { iov_base: start.cast(), iov_len: len };
        let remote = |address: u64, len| part(ptr::without_provenance_mut(address as usize), len);
        let mut cookie = [0; 8];
        let here = [part(cookie.as_mut_ptr(), 8), part(to, len)];
        let there = [remote(self.cookie_address, 8), remote(address, len)];
        // SAFETY: both local ranges are writable, and the kernel checks the remote ones.
        let read =
            unsafe { libc::process_vm_readv(self.pid, here.as_ptr(), 2, there.as_ptr(), 2, 0) };
        let action = "read the peer's memory with process_vm_readv";
        if read < 0 {
            let cause = io::Error::last_os_error();
            return Err(match cause.raw_os_error() {
                Some(libc::ESRCH | libc::EFAULT) => LinkError::Disconnected,
                _ => LinkError::System { action, cause },
            });
        }
        if u64::from_ne_bytes(cookie) != self.cookie {
            return Err(LinkError::Disconnected);
        }
        if read as usize != cookie.len() + len {
            return Err(LinkError::system(action)(rustix::io::Errno::FAULT));
        }
        Ok(())
    }
}

/// Whether `process_vm_readv` is allowed at all. It may still be refused between two processes.
pub fn can_read_own_memory() -> bool {
    let cookie = 1;
    let cookie_address = ptr::from_ref::<u64>(&cookie).expose_provenance() as u64;
    let pid = rustix::process::getpid().as_raw_pid();
    PeerProcess { pid, cookie, cookie_address }.if_readable().is_some()
}
