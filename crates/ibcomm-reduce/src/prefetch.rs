//! Hints that start to bring a cache line in. They change no memory, and take any address.

use std::arch::asm;

/// How far ahead of a fold its sources are prefetched. Another core's lines come so slowly that
/// the hardware, which stops at each page, does not ask for enough of them at once.
pub const PREFETCH_BYTES: usize = 4096;

/// Asks for a line that will soon be read.
#[inline(always)]
pub fn prefetch(line: *const u8) {
    // SAFETY: a prefetch never faults.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(line.cast());
        #[cfg(target_arch = "aarch64")]
        asm!("prfm pldl1keep, [{}]", in(reg) line, options(nostack, preserves_flags, readonly));
    }
}

/// Asks for a line that will soon be written, and so takes it from other cores.
#[inline(always)]
pub fn prefetch_for_writing(line: *const u8) {
    // SAFETY: a prefetch never faults, and x86-64 CPUs without this one take it for a no-op.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        asm!("prefetchw [{}]", in(reg) line, options(nostack, preserves_flags, readonly));
        #[cfg(target_arch = "aarch64")]
        asm!("prfm pstl1keep, [{}]", in(reg) line, options(nostack, preserves_flags, readonly));
    }
}
