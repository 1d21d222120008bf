//! Stores that bypass the cache, and when they pay.
//!
//! An ordinary store first reads its cache line from memory. For an output that will not stay in the
//! cache anyway, that read is wasted bandwidth.

use std::ptr;
use std::sync::OnceLock;

use crate::kernel::vector::{self, CACHE_LINE, Portable, Vector};
use crate::{InstructionSet, caches, instruction_set};

const MIB: usize = 1 << 20;

/// The output bytes of a whole call from which streaming stores pay. The first call reads sysfs.
pub fn streaming_threshold() -> usize {
    static THRESHOLD: OnceLock<usize> = OnceLock::new();
    // The inputs and outputs of two ranks fill the cache at a quarter of its size each. The largest
    // caches are shared by many more ranks than that, hence the upper limit.
    *THRESHOLD
        .get_or_init(|| caches::largest().map_or(8 * MIB, |bytes| (bytes / 4).clamp(MIB, 16 * MIB)))
}

/// Copies `len` bytes with streaming stores, which are fenced before it returns.
///
/// # Safety
///
/// `from` is readable and `to` is writable for `len` bytes, and the two don't overlap.
#[inline]
pub unsafe fn copy_streaming(from: *const u8, to: *mut u8, len: usize) {
    // SAFETY: the CPU has that instruction set, and the rest is the caller's promise.
    unsafe { copy_streaming_with(instruction_set(), from, to, len) }
}

/// [`copy_streaming`] in a given form.
///
/// # Safety
///
/// As for [`copy_streaming`], and `set` is available.
pub unsafe fn copy_streaming_with(set: InstructionSet, from: *const u8, to: *mut u8, len: usize) {
    let head = (to.addr().wrapping_neg() % CACHE_LINE).min(len);
    let body = (len - head) / CACHE_LINE * CACHE_LINE;
    let copy_body = match set {
        #[cfg(target_arch = "x86_64")]
        InstructionSet::Avx512 => copy_lines_avx512,
        #[cfg(target_arch = "x86_64")]
        InstructionSet::Avx2 => copy_lines_avx2,
        _ => copy_lines::<Portable>,
    };
    // SAFETY: the three pieces make up the `len` bytes, and the middle one is whole lines of `to`.
    unsafe {
        ptr::copy_nonoverlapping(from, to, head);
        copy_body(from.add(head), to.add(head), body);
        ptr::copy_nonoverlapping(from.add(head + body), to.add(head + body), len - head - body);
    }
    vector::fence_streams();
}

/// # Safety
///
/// The CPU has `V`, the ranges are valid, and the one at `to` is whole cache lines.
#[inline(always)]
unsafe fn copy_lines<V: Vector>(from: *const u8, to: *mut u8, len: usize) {
    let (from, to) = (from.cast::<V>(), to.cast::<V>());
    for index in 0..len / size_of::<V>() {
        // SAFETY: within the ranges, and a vector's size divides a line's.
        unsafe { from.add(index).read_unaligned().stream(to.add(index)) };
    }
}

#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx2")]
unsafe fn copy_lines_avx2(from: *const u8, to: *mut u8, len: usize) {
    // SAFETY: the same contract.
    unsafe { copy_lines::<vector::Avx2>(from, to, len) }
}

#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx512f")]
unsafe fn copy_lines_avx512(from: *const u8, to: *mut u8, len: usize) {
    // SAFETY: the same contract.
    unsafe { copy_lines::<vector::Avx512>(from, to, len) }
}
