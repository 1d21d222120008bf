//! Owned slices of pool memory.

use std::fmt;
use std::ops::{Deref, DerefMut, Range};
use std::ptr::NonNull;
use std::slice;

use bytemuck::Pod;

use crate::{Keys, Pool};

/// A slice of a [`Pool`]'s memory, which peers can read without a copy.
///
/// It dereferences to `[T]`, keeps its pool alive, and goes back to it when dropped. A forked
/// child may use and drop it: what the child writes stays its own, but until it has written to a
/// page it sees what the parent does there.
pub struct Buffer<T> {
    start: NonNull<T>,
    len: usize,
    keys: Option<Keys>,
    /// Its place in its segment.
    range: Range<usize>,
    pool: Pool,
}

// SAFETY: a buffer owns its elements, like a `Box<[T]>`.
unsafe impl<T: Send> Send for Buffer<T> {}
// SAFETY: as for `Send`.
unsafe impl<T: Sync> Sync for Buffer<T> {}

impl<T: Pod> Buffer<T> {
    /// # Safety
    ///
    /// `range` of the pool's segment at `segment` must be allocated to this buffer alone, fit
    /// `len` aligned elements, and be zero past its first `dirty` bytes.
    pub(crate) unsafe fn new(
        pool: Pool,
        segment: NonNull<u8>,
        keys: Option<Keys>,
        range: Range<usize>,
        len: usize,
        dirty: usize,
    ) -> Self {
        // SAFETY: the range lies in the segment, and nothing else refers to it.
        let start = unsafe {
            let start = segment.add(range.start);
            start.write_bytes(0, dirty);
            start.cast()
        };
        Self { start, len, keys, range, pool }
    }
}

impl<T> Buffer<T> {
    /// The buffer's keys, if its pool has a [`Registrar`](crate::Registrar).
    pub fn keys(&self) -> Option<Keys> {
        self.keys
    }
}

impl<T> Deref for Buffer<T> {
    type Target = [T];

    #[inline]
    fn deref(&self) -> &[T] {
        // SAFETY: the pool keeps the range mapped and initialised until it is given back.
        unsafe { slice::from_raw_parts(self.start.as_ptr(), self.len) }
    }
}

impl<T> DerefMut for Buffer<T> {
    #[inline]
    fn deref_mut(&mut self) -> &mut [T] {
        // SAFETY: as for `deref`, and the range is this buffer's alone.
        unsafe { slice::from_raw_parts_mut(self.start.as_ptr(), self.len) }
    }
}

impl<T> AsRef<[T]> for Buffer<T> {
    fn as_ref(&self) -> &[T] {
        self
    }
}

impl<T> AsMut<[T]> for Buffer<T> {
    fn as_mut(&mut self) -> &mut [T] {
        self
    }
}

impl<T: fmt::Debug> fmt::Debug for Buffer<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.deref().fmt(f)
    }
}

impl<T> Drop for Buffer<T> {
    fn drop(&mut self) {
        let segment = self.start.as_ptr().addr() - self.range.start;
        self.pool.give_back(segment, self.range.clone());
    }
}
