//! Shields the kernels from the calling thread's floating-point mode.
//!
//! Loading a library built with `-ffast-math`, or calling `torch.set_flush_denormal`, makes a thread
//! flush denormals to zero. Its results would then differ from every other rank's.

use std::hint::black_box;

/// For other arithmetic on which all ranks must agree.
pub fn in_standard_float_mode<T>(work: impl FnOnce() -> T) -> T {
    let _standard = Standard::enter();
    // The compiler knows of no modes, and could else move the arithmetic past a change.
    black_box(black_box(work)())
}

/// While this lives, the thread rounds to nearest, keeps denormals and traps nothing.
pub(super) struct Standard {
    /// The caller's mode, if it had to be changed. Reading the register is cheap; writing it is not.
    saved: Option<register::Bits>,
}

impl Standard {
    #[inline(always)]
    pub(super) fn enter() -> Standard {
        let mode = register::read();
        let differs = mode & register::CONTROLS != register::STANDARD;
        if differs {
            register::write(mode & !register::CONTROLS | register::STANDARD);
        }
        Standard { saved: differs.then_some(mode) }
    }
}

impl Drop for Standard {
    #[inline(always)]
    fn drop(&mut self) {
        if let Some(mode) = self.saved {
            register::write(mode);
        }
    }
}

/// MXCSR.
#[cfg(target_arch = "x86_64")]
mod register {
    use std::arch::asm;
    use std::mem::MaybeUninit;

    pub type Bits = u32;
    /// Denormals-are-zero (bit 6), the exception masks (7 to 12), rounding (13, 14), flush-to-zero (15).
    pub const CONTROLS: Bits = 0xFFC0;
    pub const STANDARD: Bits = 0x1F80;

    #[inline(always)]
    pub fn read() -> Bits {
        let mut mode = MaybeUninit::uninit();
        // SAFETY: the instruction writes the four bytes of `mode` and nothing else.
        unsafe {
            asm!("stmxcsr [{}]", in(reg) mode.as_mut_ptr(), options(nostack, preserves_flags));
            mode.assume_init()
        }
    }

    #[inline(always)]
    pub fn write(mode: Bits) {
        // SAFETY: the mode is either the one that Rust assumes, or the one that the caller came with.
        unsafe { asm!("ldmxcsr [{}]", in(reg) &raw const mode, options(nostack)) };
    }
}

/// FPCR.
#[cfg(target_arch = "aarch64")]
mod register {
    use std::arch::asm;

    pub type Bits = u64;
    /// Every bit is a control, and Linux starts a process with all of them clear.
    pub const CONTROLS: Bits = !0;
    pub const STANDARD: Bits = 0;

    #[inline(always)]
    pub fn read() -> Bits {
        let mode;
        // SAFETY: reading the register has no effect.
        unsafe { asm!("mrs {}, fpcr", out(reg) mode, options(nomem, nostack, preserves_flags)) };
        mode
    }

    #[inline(always)]
    pub fn write(mode: Bits) {
        // SAFETY: the mode is either the one that Rust assumes, or the one that the caller came with.
        unsafe { asm!("msr fpcr, {}", in(reg) mode, options(nostack)) };
    }
}
