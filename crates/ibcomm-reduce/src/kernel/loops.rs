//! The fold itself, and its instances.
//!
//! Every function here has the contract of [`Kernel::fold`](super::Kernel::fold) for the elements
//! that it is given, and needs a CPU that has its vector type.

use super::Source;
use super::arithmetic::{Accumulator, Combine, Replace};
use super::format::Format;
#[cfg(target_arch = "x86_64")]
use super::vector;
use super::vector::{Block, CACHE_LINE, Portable, Vector, map_lanes, zip_lanes};
use crate::InstructionSet;
use crate::prefetch::{PREFETCH_BYTES, prefetch};

/// Blocks in one turn of the main loop. It takes half of AVX2's registers, and makes the loop's
/// branches on the kinds of source and output cheap enough to need no instance for each.
const UNROLL: usize = 4;
/// On x86-64 the portable form only does the edges of ranges, on all but the oldest CPUs.
const PORTABLE_UNROLL: usize = if cfg!(target_arch = "x86_64") { 1 } else { UNROLL };

/// What is done with the accumulators.
#[derive(Clone, Copy)]
pub(super) struct Target {
    pub start: *mut u8,
    /// Whether elements are written, rather than accumulators.
    pub narrow: bool,
    pub divisor: Option<usize>,
    /// Needs the first element written to start a cache line.
    pub streaming: bool,
}

/// A loop over the elements from one index up to another, a whole number of steps apart.
#[derive(Debug)]
pub(super) struct Loop {
    pub run: unsafe fn(&[Source], &Target, usize, usize),
    /// A power of two.
    pub step: usize,
}

impl Loop {
    /// Takes as many steps as fit in `from..to`, and returns the index at which it stopped.
    #[inline(always)]
    pub(super) unsafe fn cover(
        &self,
        sources: &[Source],
        target: &Target,
        from: usize,
        to: usize,
    ) -> usize {
        let end = from + ((to - from) & !(self.step - 1));
        if from < end {
            // SAFETY: the module's contract, for a part of the range.
            unsafe { (self.run)(sources, target, from, end) };
        }
        end
    }
}

/// The loops for one format and operation.
#[derive(Debug)]
pub(super) struct Loops {
    pub scalar: Loop,
    pub portable: Loop,
    #[cfg(target_arch = "x86_64")]
    avx2: Loop,
    #[cfg(target_arch = "x86_64")]
    avx512: Loop,
}

impl Loops {
    pub(super) const fn of<F: Format, C: Combine<F::Wide>>() -> &'static Loops {
        &const {
            Loops {
                scalar: Loop { run: scalars::<F, C>, step: 1 },
                portable: Loop {
                    run: blocks::<Portable, F, C, PORTABLE_UNROLL>,
                    step: step::<Portable, F>(),
                },
                #[cfg(target_arch = "x86_64")]
                avx2: Loop { run: blocks_avx2::<F, C>, step: step::<vector::Avx2, F>() },
                #[cfg(target_arch = "x86_64")]
                avx512: Loop { run: blocks_avx512::<F, C>, step: step::<vector::Avx512, F>() },
            }
        }
    }

    #[inline(always)]
    pub(super) fn widest(&self, set: InstructionSet) -> &Loop {
        match set {
            #[cfg(target_arch = "x86_64")]
            InstructionSet::Avx512 => &self.avx512,
            #[cfg(target_arch = "x86_64")]
            InstructionSet::Avx2 => &self.avx2,
            _ => &self.portable,
        }
    }
}

const fn step<V: Vector, F: Format>() -> usize {
    size_of::<Block<V>>() / size_of::<F::Wide>()
}

/// The address of element `index` of an array of `T`.
#[inline(always)]
fn element<T>(start: *const u8, index: usize) -> *mut T {
    start.cast::<T>().wrapping_add(index).cast_mut()
}

unsafe fn scalars<F: Format, C: Combine<F::Wide>>(
    sources: &[Source],
    target: &Target,
    from: usize,
    to: usize,
) {
    // SAFETY: the module's contract.
    unsafe {
        match *sources {
            [] => {}
            [first, second] => fold_scalars::<F, C>(first, &[second], *target, from, to),
            [first, ref rest @ ..] => fold_scalars::<F, C>(first, rest, *target, from, to),
        }
    }
}

#[inline(always)]
unsafe fn fold_scalars<F: Format, C: Combine<F::Wide>>(
    first: Source,
    rest: &[Source],
    target: Target,
    from: usize,
    to: usize,
) {
    for index in from..to {
        // SAFETY: the module's contract.
        let load = |source: &Source| unsafe {
            if F::IS_NARROW && !source.partial {
                F::widen(element::<F::Stored>(source.start, index).read_unaligned())
            } else {
                element::<F::Wide>(source.start, index).read_unaligned()
            }
        };
        let total = rest.iter().fold(load(&first), |total, source| C::combine(total, load(source)));
        let total = target.divisor.map_or(total, |ranks| total.divided_by(ranks)).canonical();
        // SAFETY: the module's contract.
        unsafe {
            if F::IS_NARROW && target.narrow {
                element::<F::Stored>(target.start, index).write_unaligned(F::narrow(total));
            } else {
                element::<F::Wide>(target.start, index).write_unaligned(total);
            }
        }
    }
}

#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx2,f16c")]
unsafe fn blocks_avx2<F: Format, C: Combine<F::Wide>>(
    sources: &[Source],
    target: &Target,
    from: usize,
    to: usize,
) {
    // SAFETY: the module's contract.
    unsafe { blocks::<vector::Avx2, F, C, UNROLL>(sources, target, from, to) }
}

#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl")]
unsafe fn blocks_avx512<F: Format, C: Combine<F::Wide>>(
    sources: &[Source],
    target: &Target,
    from: usize,
    to: usize,
) {
    // SAFETY: the module's contract.
    unsafe { blocks::<vector::Avx512, F, C, UNROLL>(sources, target, from, to) }
}

#[inline(always)]
unsafe fn blocks<V: Vector, F: Format, C: Combine<F::Wide>, const N: usize>(
    sources: &[Source],
    target: &Target,
    from: usize,
    to: usize,
) {
    let Some((&first, rest)) = sources.split_first() else { return };
    // SAFETY: the module's contract.
    unsafe {
        let from =
            if F::CAN_SHUFFLE && target.narrow && sources.iter().all(|source| !source.partial) {
                fold_unrolled::<V, F::Shuffled, C, N>(first, rest, *target, from, to)
            } else {
                fold_unrolled::<V, F, C, N>(first, rest, *target, from, to)
            };
        fold_blocks::<V, F, C, 1>(first, rest, *target, from, to);
    }
}

#[inline(always)]
unsafe fn fold_unrolled<V: Vector, F: Format, C: Combine<F::Wide>, const N: usize>(
    first: Source,
    rest: &[Source],
    target: Target,
    from: usize,
    to: usize,
) -> usize {
    // SAFETY: the module's contract.
    unsafe {
        match *rest {
            // The usual case gets a copy of the loop that keeps both addresses in registers.
            [second] => fold_blocks::<V, F, C, N>(first, &[second], target, from, to),
            _ => fold_blocks::<V, F, C, N>(first, rest, target, from, to),
        }
    }
}

/// Folds `N` blocks at a time while that many are left, and returns the index at which it stopped.
#[inline(always)]
unsafe fn fold_blocks<V: Vector, F: Format, C: Combine<F::Wide>, const N: usize>(
    first: Source,
    rest: &[Source],
    target: Target,
    from: usize,
    to: usize,
) -> usize {
    let stride = const { N * step::<V, F>() };
    let end = to - (to - from) % stride;
    let mut index = from;
    while index < end {
        // What lies past the end may be a slot that its owner is about to write.
        let ahead = index + PREFETCH_BYTES / size_of::<F::Stored>();
        if N > 1 && ahead < end {
            prefetch_elements::<F>(first, ahead, stride);
            rest.iter().for_each(|&source| prefetch_elements::<F>(source, ahead, stride));
        }
        // SAFETY: the module's contract. Blocks are read from every source before they are written.
        unsafe {
            let mut totals = [[std::mem::zeroed::<V>(); 2]; N];
            absorb::<V, F, Replace, N>(&mut totals, first, index);
            for source in rest {
                absorb::<V, F, C, N>(&mut totals, *source, index);
            }
            if let (true, Some(ranks)) = (F::Wide::IS_FLOAT, target.divisor) {
                for total in totals.as_flattened_mut() {
                    *total = map_lanes(*total, |total: F::Wide| total.divided_by(ranks));
                }
            }
            if target.streaming {
                store::<V, F, N, true>(&totals, target, index);
            } else {
                store::<V, F, N, false>(&totals, target, index);
            }
        }
        index = index.wrapping_add(stride);
    }
    end
}

#[inline(always)]
fn prefetch_elements<F: Format>(source: Source, index: usize, count: usize) {
    let lines = |width: usize| {
        let start = source.start.wrapping_add(index * width);
        (0..count * width / CACHE_LINE).for_each(|at| prefetch(start.wrapping_add(at * CACHE_LINE)))
    };
    match F::IS_NARROW && source.partial {
        true => lines(size_of::<F::Wide>()),
        false => lines(size_of::<F::Stored>()),
    }
}

/// Combines the source's next blocks into `totals`.
#[inline(always)]
unsafe fn absorb<V: Vector, F: Format, C: Combine<F::Wide>, const N: usize>(
    totals: &mut [Block<V>; N],
    source: Source,
    index: usize,
) {
    if F::IS_NARROW && !source.partial {
        let from = element::<F::Stored>(source.start, index).cast::<V>();
        for (block, total) in totals.iter_mut().enumerate() {
            // SAFETY: the module's contract.
            let [low, high] = unsafe { F::widen_block(from.wrapping_add(block).read_unaligned()) };
            *total = [zip_lanes(total[0], low, C::combine), zip_lanes(total[1], high, C::combine)];
        }
    } else {
        let from = element::<F::Wide>(source.start, index).cast::<V>();
        for (vector, total) in totals.as_flattened_mut().iter_mut().enumerate() {
            // SAFETY: the module's contract.
            *total = zip_lanes(
                *total,
                unsafe { from.wrapping_add(vector).read_unaligned() },
                C::combine,
            );
        }
    }
}

#[inline(always)]
unsafe fn store<V: Vector, F: Format, const N: usize, const STREAMING: bool>(
    totals: &[Block<V>; N],
    target: Target,
    index: usize,
) {
    if F::IS_NARROW && target.narrow {
        let to = element::<F::Stored>(target.start, index).cast::<V>();
        for (block, &total) in totals.iter().enumerate() {
            // SAFETY: the module's contract.
            unsafe { write::<V, STREAMING>(F::narrow_block(total), to.wrapping_add(block)) };
        }
    } else {
        let to = element::<F::Wide>(target.start, index).cast::<V>();
        for (vector, &total) in totals.as_flattened().iter().enumerate() {
            // SAFETY: the module's contract.
            unsafe {
                write::<V, STREAMING>(map_lanes(total, F::Wide::canonical), to.wrapping_add(vector))
            };
        }
    }
}

#[inline(always)]
unsafe fn write<V: Vector, const STREAMING: bool>(vector: V, to: *mut V) {
    // SAFETY: the module's contract. Whole vectors keep the alignment that streaming began with.
    unsafe { if STREAMING { vector.stream(to) } else { to.write_unaligned(vector) } }
}
