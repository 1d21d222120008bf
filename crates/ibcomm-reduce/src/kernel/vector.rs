//! Vector registers: the only code that differs between the forms.

#[cfg(target_arch = "aarch64")]
use std::arch::aarch64::uint32x4_t;
#[cfg(target_arch = "x86_64")]
use std::arch::x86_64::*;
use std::slice;

use bytemuck::Pod;

use super::format::{narrow_f16, widen_f16};

/// The bytes of a cache line.
pub const CACHE_LINE: usize = 64;

/// The accumulators of one step. Narrowed to 16 bits, they fill one register.
pub(crate) type Block<V> = [V; 2];

/// A register. Its methods may be called only on a CPU that has it.
///
/// # Safety
///
/// Any bits are a valid value, there is no padding, and the alignment is at least 8.
pub(crate) unsafe trait Vector: Copy {
    /// Stores past the cache, at an aligned address. [`fence_streams`] must follow.
    unsafe fn stream(self, to: *mut Self);

    #[inline(always)]
    unsafe fn widen_f16(self) -> Block<Self> {
        widen_lanes(self, widen_f16)
    }

    #[inline(always)]
    unsafe fn narrow_f16(wide: Block<Self>) -> Self {
        narrow_lanes(wide, narrow_f16)
    }
}

/// Orders this thread's streaming stores before its later stores, as ordinary ones are.
#[inline(always)]
pub(crate) fn fence_streams() {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every x86-64 CPU has SSE.
    unsafe {
        _mm_sfence();
    }
}

#[inline(always)]
fn lanes<V: Vector, T: Pod>(vectors: &mut [V]) -> &mut [T] {
    const { assert!(align_of::<T>() <= align_of::<V>()) };
    // SAFETY: both types are plain bits, and the alignment suffices.
    unsafe {
        slice::from_raw_parts_mut(
            vectors.as_mut_ptr().cast(),
            size_of_val(vectors) / size_of::<T>(),
        )
    }
}

/// Applies `function` to each pair of lanes.
#[inline(always)]
pub(super) fn zip_lanes<V: Vector, T: Pod>(left: V, right: V, function: impl Fn(T, T) -> T) -> V {
    let (mut left, mut right) = ([left], [right]);
    for (left, right) in lanes::<V, T>(&mut left).iter_mut().zip(lanes(&mut right)) {
        *left = function(*left, *right);
    }
    left[0]
}

/// Applies `function` to each lane.
#[inline(always)]
pub(super) fn map_lanes<V: Vector, T: Pod>(vector: V, function: impl Fn(T) -> T) -> V {
    zip_lanes(vector, vector, |lane, _| function(lane))
}

#[inline(always)]
pub(super) fn widen_lanes<V: Vector, N: Pod, W: Pod>(
    narrow: V,
    widen: impl Fn(N) -> W,
) -> Block<V> {
    let mut wide = [narrow; 2];
    for (wide, narrow) in lanes::<V, W>(&mut wide).iter_mut().zip(lanes(&mut [narrow])) {
        *wide = widen(*narrow);
    }
    wide
}

#[inline(always)]
pub(super) fn narrow_lanes<V: Vector, N: Pod, W: Pod>(
    mut wide: Block<V>,
    narrow: impl Fn(W) -> N,
) -> V {
    let mut result = [wide[0]];
    for (result, wide) in lanes::<V, N>(&mut result).iter_mut().zip(lanes(&mut wide)) {
        *result = narrow(*wide);
    }
    result[0]
}

#[cfg(target_arch = "aarch64")]
pub(crate) type Portable = uint32x4_t;

#[cfg(target_arch = "aarch64")]
// SAFETY: 16 plain bytes, aligned to their size.
unsafe impl Vector for Portable {
    /// An ordinary store: Arm cores notice runs of whole lines and stop reading them by themselves.
    #[inline(always)]
    unsafe fn stream(self, to: *mut Self) {
        // SAFETY: the caller's promise.
        unsafe { to.write(self) }
    }
}

#[cfg(target_arch = "x86_64")]
pub(crate) type Portable = __m128i;
#[cfg(target_arch = "x86_64")]
pub(crate) type Avx2 = __m256i;
#[cfg(target_arch = "x86_64")]
pub(crate) type Avx512 = __m512i;

#[cfg(target_arch = "x86_64")]
// SAFETY: 16 plain bytes, aligned to their size.
unsafe impl Vector for Portable {
    #[inline(always)]
    unsafe fn stream(self, to: *mut Self) {
        // SAFETY: the caller's promise.
        unsafe { _mm_stream_si128(to, self) }
    }
}

#[cfg(target_arch = "x86_64")]
macro_rules! avx_vector {
    ($vector:ty, $half:ty, $floats:ty, $stream:ident, $widen:ident, $narrow:ident) => {
        // SAFETY: plain bytes, aligned to their size.
        unsafe impl Vector for $vector {
            #[inline(always)]
            unsafe fn stream(self, to: *mut Self) {
                // SAFETY: the caller's promise.
                unsafe { $stream(to, self) }
            }

            #[inline(always)]
            unsafe fn widen_f16(self) -> Block<Self> {
                // SAFETY: the CPU has this register, and all these types are plain bits.
                unsafe {
                    let [low, high] = std::mem::transmute::<Self, [$half; 2]>(self);
                    std::mem::transmute::<[$floats; 2], Block<Self>>([$widen(low), $widen(high)])
                }
            }

            #[inline(always)]
            unsafe fn narrow_f16(wide: Block<Self>) -> Self {
                const NEAREST: i32 = _MM_FROUND_TO_NEAREST_INT;
                // SAFETY: the CPU has this register, and all these types are plain bits.
                unsafe {
                    let [low, high] = std::mem::transmute::<Block<Self>, [$floats; 2]>(wide);
                    std::mem::transmute::<[$half; 2], Self>([
                        $narrow::<NEAREST>(low),
                        $narrow::<NEAREST>(high),
                    ])
                }
            }
        }
    };
}

#[cfg(target_arch = "x86_64")]
avx_vector!(Avx2, __m128i, __m256, _mm256_stream_si256, _mm256_cvtph_ps, _mm256_cvtps_ph);
#[cfg(target_arch = "x86_64")]
avx_vector!(Avx512, __m256i, __m512, _mm512_stream_si512, _mm512_cvtph_ps, _mm512_cvtps_ph);
