//! The fold itself, and its instances.
//!
//! Every function here has the contract of [`Kernel::fold`](super::Kernel::fold) for the elements
//! that it is given, and needs a CPU that has its vector type.

use super::Source;
use super::arithmetic::{Accumulator, Combine};
use super::format::Format;
use super::vector::{self, Block, Portable, Vector, map_lanes, zip_lanes};
use crate::InstructionSet;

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
                portable: Loop { run: blocks::<Portable, F, C>, step: step::<Portable, F>() },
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
    let Some((first, rest)) = sources.split_first() else { return };
    for index in from..to {
        // SAFETY: the module's contract.
        let load = |source: &Source| unsafe {
            if F::IS_NARROW && !source.partial {
                F::widen(element::<F::Stored>(source.start, index).read_unaligned())
            } else {
                element::<F::Wide>(source.start, index).read_unaligned()
            }
        };
        let total = rest.iter().fold(load(first), |total, source| C::combine(total, load(source)));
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
    unsafe { blocks::<vector::Avx2, F, C>(sources, target, from, to) }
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
    unsafe { blocks::<vector::Avx512, F, C>(sources, target, from, to) }
}

#[inline(always)]
unsafe fn blocks<V: Vector, F: Format, C: Combine<F::Wide>>(
    sources: &[Source],
    target: &Target,
    from: usize,
    to: usize,
) {
    // SAFETY: the module's contract.
    unsafe {
        match *sources {
            [] => {}
            // The usual case gets a copy of the loop that keeps both addresses in registers.
            [first, second] => fold_blocks::<V, F, C>(first, &[second], *target, from, to),
            [first, ref rest @ ..] => fold_blocks::<V, F, C>(first, rest, *target, from, to),
        }
    }
}

#[inline(always)]
unsafe fn fold_blocks<V: Vector, F: Format, C: Combine<F::Wide>>(
    first: Source,
    rest: &[Source],
    target: Target,
    from: usize,
    to: usize,
) {
    let mut index = from;
    while index < to {
        // SAFETY: the module's contract. A block is read from every source before it is written.
        unsafe {
            let [mut low, mut high] = load::<V, F>(first, index);
            for source in rest {
                let next = load::<V, F>(*source, index);
                [low, high] =
                    [zip_lanes(low, next[0], C::combine), zip_lanes(high, next[1], C::combine)];
            }
            store::<V, F>(
                [finish::<V, F::Wide>(low, target), finish::<V, F::Wide>(high, target)],
                target,
                index,
            );
        }
        index = index.wrapping_add(const { step::<V, F>() });
    }
}

#[inline(always)]
unsafe fn load<V: Vector, F: Format>(source: Source, index: usize) -> Block<V> {
    // SAFETY: the module's contract.
    unsafe {
        if F::IS_NARROW && !source.partial {
            F::widen_block(element::<F::Stored>(source.start, index).cast::<V>().read_unaligned())
        } else {
            let from = element::<F::Wide>(source.start, index).cast::<V>();
            [from.read_unaligned(), from.wrapping_add(1).read_unaligned()]
        }
    }
}

#[inline(always)]
fn finish<V: Vector, A: Accumulator>(totals: V, target: Target) -> V {
    if !A::IS_FLOAT {
        return totals;
    }
    let totals = match target.divisor {
        Some(ranks) => map_lanes(totals, |total: A| total.divided_by(ranks)),
        None => totals,
    };
    map_lanes(totals, A::canonical)
}

#[inline(always)]
unsafe fn store<V: Vector, F: Format>(block: Block<V>, target: Target, index: usize) {
    // SAFETY: the module's contract. Whole vectors keep the alignment that streaming began with.
    unsafe {
        if F::IS_NARROW && target.narrow {
            write(
                [F::narrow_block(block)],
                element::<F::Stored>(target.start, index).cast(),
                target.streaming,
            );
        } else {
            write(block, element::<F::Wide>(target.start, index).cast(), target.streaming);
        }
    }
}

#[inline(always)]
unsafe fn write<V: Vector, const N: usize>(vectors: [V; N], to: *mut V, streaming: bool) {
    for (index, vector) in vectors.iter().enumerate() {
        let to = to.wrapping_add(index);
        // SAFETY: the module's contract.
        unsafe { if streaming { vector.stream(to) } else { to.write_unaligned(*vector) } }
    }
}
