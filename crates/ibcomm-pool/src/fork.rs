//! Keeping a forked child out of its parent's pages.
//!
//! The pool's mappings are shared, so a child's writes would reach the parent and its peers. The
//! child therefore maps each segment again, privately, before `fork` returns.

use std::cell::Cell;
use std::ffi::{c_int, c_void};
use std::os::fd::{AsRawFd, BorrowedFd, RawFd};
use std::ptr;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::sync::{Mutex, MutexGuard, Once, PoisonError};

use rustix::mm::{self, MapFlags, MprotectFlags, ProtFlags};

use crate::mapping::Mapping;

struct Entry {
    address: usize,
    len: usize,
    file: RawFd,
    offset: u64,
}

/// How many forks lie between the first pool and this process.
static FORKS: AtomicU32 = AtomicU32::new(0);
static SEGMENTS: Mutex<Vec<Entry>> = Mutex::new(Vec::new());

thread_local! {
    static HELD: Cell<Option<MutexGuard<'static, Vec<Entry>>>> = const { Cell::new(None) };
}

fn segments() -> MutexGuard<'static, Vec<Entry>> {
    SEGMENTS.lock().unwrap_or_else(PoisonError::into_inner)
}

extern "C" fn before() {
    let _ = HELD.try_with(|held| held.set(Some(segments())));
}

extern "C" fn in_parent() {
    let _ = HELD.try_with(Cell::take);
}

extern "C" fn in_child() {
    FORKS.fetch_add(1, Relaxed);
    let Ok(Some(mut segments)) = HELD.try_with(Cell::take) else { return };
    for Entry { address, len, file, offset } in segments.drain(..) {
        let start = ptr::with_exposed_provenance_mut::<c_void>(address);
        let flags = MapFlags::PRIVATE | MapFlags::FIXED | MapFlags::NORESERVE;
        // SAFETY: a listed segment is mapped and its file is open. The same bytes take its place.
        unsafe {
            let (file, access) = (BorrowedFd::borrow_raw(file), ProtFlags::READ | ProtFlags::WRITE);
            if mm::mmap(start, len, access, flags, file, offset).is_err() {
                let _ = mm::mprotect(start, len, MprotectFlags::READ);
            }
        }
    }
}

/// The process that made a pool.
#[derive(Clone, Copy)]
pub(crate) struct Origin(u32);

impl Origin {
    pub(crate) fn here() -> Self {
        static REGISTERED: Once = Once::new();
        unsafe extern "C" {
            fn pthread_atfork(a: extern "C" fn(), b: extern "C" fn(), c: extern "C" fn()) -> c_int;
        }
        // SAFETY: the handlers use only this module's statics, and in the child allocate nothing.
        REGISTERED.call_once(|| _ = unsafe { pthread_atfork(before, in_parent, in_child) });
        Self(FORKS.load(Relaxed))
    }

    #[inline]
    pub(crate) fn is_an_ancestor(self) -> bool {
        self.0 != FORKS.load(Relaxed)
    }
}

/// While it lives, forked children get a mapping as a private one.
pub(crate) struct PrivateInChildren(usize);

impl PrivateInChildren {
    /// # Safety
    ///
    /// `mapping` must be of `file` at `offset`, and both must outlive the result.
    pub(crate) unsafe fn new(mapping: &Mapping, file: BorrowedFd<'_>, offset: u64) -> Self {
        let address = mapping.start().as_ptr().expose_provenance();
        segments().push(Entry { address, len: mapping.size(), file: file.as_raw_fd(), offset });
        Self(address)
    }
}

impl Drop for PrivateInChildren {
    fn drop(&mut self) {
        segments().retain(|entry| entry.address != self.0);
    }
}
