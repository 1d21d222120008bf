//! How elements are stored, and how they become accumulators and back.

use std::hint::select_unpredictable as select;
use std::marker::PhantomData;

use bytemuck::Pod;

use super::arithmetic::Accumulator;
use super::vector::{Block, Vector, map_lanes, narrow_lanes, widen_lanes, zip_lanes};

/// An element type's stored form.
pub(super) trait Format {
    type Stored: Pod;
    type Wide: Accumulator;
    /// The form to use when no accumulator is read or written, so that lanes may be in any order.
    type Shuffled: Format<Wide = Self::Wide>;

    /// Whether there is such a form, other than this one.
    const CAN_SHUFFLE: bool = false;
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

    /// Takes any NaN, and gives the canonical one.
    ///
    /// # Safety
    ///
    /// The CPU has `V`.
    #[inline(always)]
    unsafe fn narrow_block<V: Vector>([low, high]: Block<V>) -> V {
        narrow_lanes(
            [map_lanes(low, Self::Wide::canonical), map_lanes(high, Self::Wide::canonical)],
            Self::narrow,
        )
    }
}

/// A type that is its own accumulator.
pub(super) struct Native<A>(PhantomData<A>);

impl<A: Accumulator> Format for Native<A> {
    type Stored = A;
    type Wide = A;
    type Shuffled = Self;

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
    type Shuffled = BrainFloatPairs;

    const CAN_SHUFFLE: bool = true;

    #[inline(always)]
    fn widen(stored: u16) -> f32 {
        f32::from_bits(u32::from(stored) << 16)
    }

    #[inline(always)]
    fn narrow(wide: f32) -> u16 {
        shift_rounding(wide.to_bits(), 16) as u16
    }
}

/// `bf16` with the even elements in one register and the odd ones in the other. No value leaves its
/// 32-bit lane, and rounding works on both registers at once, which saves a third of the work.
pub(super) struct BrainFloatPairs;

impl Format for BrainFloatPairs {
    type Stored = u16;
    type Wide = f32;
    type Shuffled = Self;

    #[inline(always)]
    fn widen(stored: u16) -> f32 {
        BrainFloat::widen(stored)
    }

    #[inline(always)]
    fn narrow(wide: f32) -> u16 {
        BrainFloat::narrow(wide)
    }

    #[inline(always)]
    unsafe fn widen_block<V: Vector>(stored: V) -> Block<V> {
        [
            map_lanes(stored, |pair: u32| pair << 16),
            map_lanes(stored, |pair: u32| pair & 0xFFFF_0000),
        ]
    }

    #[inline(always)]
    unsafe fn narrow_block<V: Vector>([even, odd]: Block<V>) -> V {
        let kept = zip_lanes(even, odd, |even: u32, odd| even >> 16 | odd & 0xFFFF_0000);
        let dropped = zip_lanes(even, odd, |even: u32, odd| even & 0xFFFF | odd << 16);
        zip_lanes(kept, dropped, |kept: u16, dropped| {
            let rounded = kept.wrapping_add(dropped.saturating_sub(!kept & 1) >> 15);
            // A NaN that came from a bf16, or from arithmetic, shows in the upper half alone.
            select(kept & 0x7FFF > 0x7F80, 0x7FC0, rounded)
        })
    }
}

/// `f16`.
pub(super) struct HalfFloat;

impl Format for HalfFloat {
    type Stored = u16;
    type Wide = f32;
    type Shuffled = Self;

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
    unsafe fn narrow_block<V: Vector>([low, high]: Block<V>) -> V {
        // SAFETY: the same contract.
        unsafe { V::narrow_f16([map_lanes(low, f32::canonical), map_lanes(high, f32::canonical)]) }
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
    let finite = select(magnitude < 0x0400, denormal, normal);
    f32::from_bits(sign << 16 | select(magnitude < 0x7C00, finite, not_finite))
}

#[inline(always)]
pub(super) fn narrow_f16(wide: f32) -> u16 {
    let (sign, magnitude) = (wide.to_bits() >> 16 & 0x8000, wide.abs());
    let normal = shift_rounding(magnitude.to_bits().wrapping_sub(REBIAS), EXTRA_BITS);
    // Between 0.5 and 1, an f32's last place is worth 2^-24, as a denormal f16's is.
    let denormal = (magnitude + 0.5).to_bits().wrapping_sub(0.5_f32.to_bits());
    let finite = select(magnitude < F16_MIN_NORMAL, denormal, normal);
    let not_finite = select(wide.is_nan(), 0x7E00, 0x7C00);
    (sign | select(magnitude < 65536.0, finite, not_finite)) as u16
}

/// Shifts right, rounding to nearest and ties to even.
#[inline(always)]
fn shift_rounding(bits: u32, by: u32) -> u32 {
    let (below_half, odd) = ((1 << (by - 1)) - 1, bits >> by & 1);
    bits.wrapping_add(below_half).wrapping_add(odd) >> by
}
