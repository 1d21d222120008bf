//! Anonymous files and their mappings.

use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::ptr::{self, NonNull};

use rustix::fs::{self, FallocateFlags, MemfdFlags, SealFlags};
use rustix::io::Errno;
use rustix::mm::{self, MapFlags, ProtFlags};
use rustix::param::page_size;
use rustix::process::{Resource, getrlimit};

/// Makes an empty file that has no path and can never shrink, so no mapping of it can fault.
pub fn create_file(name: &str) -> io::Result<OwnedFd> {
    let file = fs::memfd_create(name, MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
    fs::fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::SEAL)?;
    Ok(file)
}

/// The length of a peer's file, which must have come from [`create_file`].
pub fn sealed_len(file: BorrowedFd<'_>) -> io::Result<u64> {
    if !fs::fcntl_get_seals(file)?.contains(SealFlags::SHRINK) {
        return Err(io::Error::other("the shared file is not sealed"));
    }
    Ok(fs::fstat(file)?.st_size as u64)
}

/// Many kernels undo all of a request that a signal interrupts, so under a fast timer only a small
/// one ever ends.
fn back(file: BorrowedFd<'_>, mut offset: u64, len: u64) -> io::Result<()> {
    let (end, mut step) = (offset.saturating_add(len), len);
    // The kernel would raise SIGXFSZ, which ends the process.
    if getrlimit(Resource::Fsize).current.is_some_and(|limit| end > limit) {
        return Err(io::Error::other("it counts as a file, which is too large for `ulimit -f`"));
    }
    while offset < end {
        step = step.min(end - offset);
        match fs::fallocate(file, FallocateFlags::empty(), offset, step) {
            Ok(()) => offset += step,
            Err(Errno::INTR) => step = (step / 2).max(page_size() as u64),
            Err(cause) => return Err(cause.into()),
        }
    }
    Ok(())
}

/// Gives the range's memory back to the system. It reads as zeros afterwards.
pub(crate) fn release(file: BorrowedFd<'_>, offset: u64, len: usize) {
    let punch = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
    let _ = fs::fallocate(file, punch, offset, len as u64);
}

/// A shared mapping of part of a file. It gives out raw pointers only.
#[derive(Debug)]
pub struct Mapping {
    start: NonNull<u8>,
    len: usize,
}

// SAFETY: a mapping belongs to the process, not to a thread, and this type never dereferences it.
unsafe impl Send for Mapping {}
// SAFETY: as for `Send`.
unsafe impl Sync for Mapping {}

impl Mapping {
    /// Backs the range with memory and maps it. A shortage is an error now, not a signal later.
    pub fn writable(file: BorrowedFd<'_>, offset: u64, len: usize) -> io::Result<Self> {
        back(file, offset, len as u64)?;
        Self::new(file, offset, len, ProtFlags::READ | ProtFlags::WRITE)
    }

    /// Maps the first `len` bytes, which may reach past the file's present end.
    pub(crate) fn read_only(file: BorrowedFd<'_>, len: usize) -> io::Result<Self> {
        Self::new(file, 0, len, ProtFlags::READ)
    }

    fn new(file: BorrowedFd<'_>, offset: u64, len: usize, access: ProtFlags) -> io::Result<Self> {
        // SAFETY: the kernel chooses the address, so no existing memory is replaced.
        let start =
            unsafe { mm::mmap(ptr::null_mut(), len, access, MapFlags::SHARED, file, offset) }?;
        let start = NonNull::new(start.cast()).ok_or_else(|| io::Error::other("mapped at null"))?;
        Ok(Self { start, len })
    }

    /// The first byte, which is aligned to a page.
    #[inline]
    pub fn start(&self) -> NonNull<u8> {
        self.start
    }

    /// The length in bytes.
    #[inline]
    pub fn size(&self) -> usize {
        self.len
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: this is the range that `new` mapped, and pointers into it borrow from `self`.
        let _ = unsafe { mm::munmap(self.start.as_ptr().cast(), self.len) };
    }
}
