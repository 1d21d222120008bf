//! How elements are stored, and how they become accumulators and back.

use std::marker::PhantomData;

use bytemuck::Pod;

use super::arithmetic::Accumulator;
use super::vector::{Block, Vector, narrow_lanes, widen_lanes};

/// An element type's stored form.
pub(super) trait Format {
    type Stored: Pod;
    type Wide: Accumulator;

    /// Whether an element is half the size of its accumulator.
    const IS_NARROW: bool = size_of::<Self::Stored>() < size_of::<Self::Wide>();

    fn widen(stored: Self::Stored) -> Self::Wide;

    /// Rounds to nearest, ties to even. Of the NaNs it takes only the canonical one.
    fn narrow(wide: Self::Wide) -> Self::Stored;

    /// # Safety
    ///
    /// The CPU has `V`.
    #[inline(always)]
    unsafe fn widen_block<V: Vector>(stored: V) -> Block<V> {
        widen_lanes(stored, Self::widen)
    }

    /// # Safety
    ///
    /// The CPU has `V`.
    #[inline(always)]
    unsafe fn narrow_block<V: Vector>(wide: Block<V>) -> V {
        narrow_lanes(wide, Self::narrow)
    }
}

/// A type that is its own accumulator.
pub(super) struct Native<A>(PhantomData<A>);

impl<A: Accumulator> Format for Native<A> {
    type Stored = A;
    type Wide = A;

    #[inline(always)]
    fn widen(stored: A) -> A {
        stored
    }

    #[inline(always)]
    fn narrow(wide: A) -> A {
        wide
    }
}

/// `bf16`. The CPUs' own conversions to it flush denormals, so they are of no use here.
pub(super) struct BrainFloat;

impl Format for BrainFloat {
    type Stored = u16;
    type Wide = f32;

    #[inline(always)]
    fn widen(stored: u16) -> f32 {
        f32::from_bits(u32::from(stored) << 16)
    }

    #[inline(always)]
    fn narrow(wide: f32) -> u16 {
        shift_rounding(wide.to_bits(), 16) as u16
    }
}

/// `f16`.
pub(super) struct HalfFloat;

impl Format for HalfFloat {
    type Stored = u16;
    type Wide = f32;

    #[inline(always)]
    fn widen(stored: u16) -> f32 {
        widen_f16(stored)
    }

    #[inline(always)]
    fn narrow(wide: f32) -> u16 {
        narrow_f16(wide)
    }

    #[inline(always)]
    unsafe fn widen_block<V: Vector>(stored: V) -> Block<V> {
        // SAFETY: the same contract.
        unsafe { stored.widen_f16() }
    }

    #[inline(always)]
    unsafe fn narrow_block<V: Vector>(wide: Block<V>) -> V {
        // SAFETY: the same contract.
        unsafe { V::narrow_f16(wide) }
    }
}

/// How many more fraction bits `f32` has than `f16`.
const EXTRA_BITS: u32 = 13;
/// The difference between their exponent biases, in the place of an `f32`'s exponent.
const REBIAS: u32 = (127 - 15) << 23;
const F16_MIN_NORMAL: f32 = 1.0 / 16384.0;

#[inline(always)]
pub(super) fn widen_f16(stored: u16) -> f32 {
    let (sign, magnitude) = (u32::from(stored) & 0x8000, u32::from(stored) & 0x7FFF);
    let normal = (magnitude << EXTRA_BITS).wrapping_add(REBIAS);
    let not_finite = normal.wrapping_add(REBIAS);
    // Read with the least normal exponent, a denormal is too large by the implicit leading one.
    let denormal = (f32::from_bits(normal.wrapping_add(1 << 23)) - F16_MIN_NORMAL).to_bits();
    let finite = if magnitude < 0x0400 { denormal } else { normal };
    f32::from_bits(sign << 16 | if magnitude < 0x7C00 { finite } else { not_finite })
}

#[inline(always)]
pub(super) fn narrow_f16(wide: f32) -> u16 {
    let (sign, magnitude) = (wide.to_bits() >> 16 & 0x8000, wide.abs());
    let normal = shift_rounding(magnitude.to_bits().wrapping_sub(REBIAS), EXTRA_BITS);
    // Between 0.5 and 1, an f32's last place is worth 2^-24, as a denormal f16's is.
    let denormal = (magnitude + 0.5).to_bits().wrapping_sub(0.5_f32.to_bits());
    let finite = if magnitude < F16_MIN_NORMAL { denormal } else { normal };
    let not_finite = if wide.is_nan() { 0x7E00 } else { 0x7C00 };
    (sign | if magnitude < 65536.0 { finite } else { not_finite }) as u16
}

/// Shifts right, rounding to nearest and ties to even.
#[inline(always)]
fn shift_rounding(bits: u32, by: u32) -> u32 {
    let (below_half, odd) = ((1 << (by - 1)) - 1, bits >> by & 1);
    bits.wrapping_add(below_half).wrapping_add(odd) >> by
}
