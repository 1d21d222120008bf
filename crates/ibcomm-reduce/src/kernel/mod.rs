//! The kernels.
//!
//! There is one loop ([`loops`]), generic over the vector register ([`vector`]), the way elements are
//! stored ([`format`]) and the operation ([`arithmetic`]). Arithmetic is written once, for one lane,
//! and the compiler turns it into the instructions of each form.

mod arithmetic;
pub(crate) mod float_mode;
mod format;
mod loops;
pub(crate) mod vector;

use self::arithmetic::{And, Max, Min, Or, Prod, Sum, Xor};
use self::format::{BrainFloat, HalfFloat, Native};
use self::loops::{Loops, Target};
use self::vector::CACHE_LINE;
use crate::{DataType, InstructionSet, Op, UnsupportedOp, instruction_set};

/// From this many output bytes, aligning the stores gains more than the extra edge costs.
const ALIGN_FROM: usize = 2048;

/// One operand of a fold.
#[derive(Clone, Copy, Debug)]
pub struct Source {
    /// The first element, at any alignment.
    pub start: *const u8,
    /// Whether it holds accumulators, of [`DataType::partial_size`] bytes each.
    pub partial: bool,
}

/// Where a fold's result goes.
#[derive(Clone, Copy, Debug)]
pub struct Output {
    /// The first element, at any alignment.
    pub start: *mut u8,
    /// `Some(ranks)` for a final result: an average is divided by `ranks`, and 16-bit floats are
    /// rounded. `None` for accumulators. NaNs are canonical in both.
    pub finish: Option<usize>,
    /// Asks for stores that bypass the cache. It is a hint, and never changes the result.
    pub streaming: bool,
}

/// The code for one type and operation on this CPU.
#[derive(Clone, Copy, Debug)]
pub struct Kernel {
    loops: &'static Loops,
    set: InstructionSet,
    data_type: DataType,
    averages: bool,
}

impl Kernel {
    /// Looks the kernel up, without allocating or locking.
    #[inline]
    pub fn new(data_type: DataType, op: Op) -> Result<Kernel, UnsupportedOp> {
        // SAFETY: the CPU has that instruction set.
        unsafe { Self::with_instruction_set(instruction_set(), data_type, op) }
    }

    /// Looks the kernel up in a given form.
    ///
    /// # Safety
    ///
    /// `set` is available.
    #[inline]
    pub unsafe fn with_instruction_set(
        set: InstructionSet,
        data_type: DataType,
        op: Op,
    ) -> Result<Kernel, UnsupportedOp> {
        let loops =
            LOOPS[data_type as usize][op as usize].ok_or(UnsupportedOp { data_type, op })?;
        Ok(Kernel { loops, set, data_type, averages: op == Op::Avg })
    }

    /// Writes the left fold of `sources`, `count` elements each, to `output`, in one pass. With no
    /// source it writes nothing. Streaming stores are fenced before it returns.
    ///
    /// Another process may change a source meanwhile: that makes the result meaningless and does no
    /// other harm, since no address or bound depends on the data.
    ///
    /// # Safety
    ///
    /// Each source is readable, and the output writable, for `count` elements of its own width. The
    /// output either overlaps no source, or has the same start and width as those that it overlaps.
    #[inline]
    pub unsafe fn fold(&self, sources: &[Source], output: Output, count: usize) {
        let target = Target {
            start: output.start,
            narrow: output.finish.is_some(),
            divisor: output.finish.filter(|_| self.averages),
            streaming: false,
        };
        // The loops are called through pointers, so no arithmetic can move out of the guard's reach.
        let _mode = self.data_type.is_float().then(float_mode::Standard::enter);
        // SAFETY: the caller's promise.
        unsafe {
            if count < self.loops.portable.step {
                (self.loops.scalar.run)(sources, &target, 0, count);
            } else {
                self.fold_long(sources, target, output.streaming, count);
            }
        }
    }

    /// Cuts the elements into a head up to the output's next cache line, whole blocks, and a tail.
    unsafe fn fold_long(&self, sources: &[Source], target: Target, streaming: bool, count: usize) {
        let width =
            if target.narrow { self.data_type.size() } else { self.data_type.partial_size() };
        let to_line = target.start.addr().wrapping_neg() % CACHE_LINE;
        let aligns = count * width >= ALIGN_FROM && to_line & (width - 1) == 0;
        let head = if aligns { to_line >> width.trailing_zeros() } else { 0 };
        // In place, each line has just been read into the cache, so there is no read to save.
        let streaming =
            streaming && aligns && sources.iter().all(|source| source.start != target.start);
        // SAFETY: the caller's promise covers `0..count`, the constructor's covers the instruction
        // set, and streaming starts at a cache line.
        unsafe {
            self.fold_edge(sources, &target, 0, head);
            let tail = self.loops.widest(self.set).cover(
                sources,
                &Target { streaming, ..target },
                head,
                count,
            );
            self.fold_edge(sources, &target, tail, count);
        }
        if streaming {
            vector::fence_streams();
        }
    }

    #[inline(always)]
    unsafe fn fold_edge(&self, sources: &[Source], target: &Target, from: usize, to: usize) {
        // SAFETY: the caller's promise covers `from..to`, and every CPU has these two forms.
        unsafe {
            let rest = self.loops.portable.cover(sources, target, from, to);
            self.loops.scalar.cover(sources, target, rest, to);
        }
    }
}

/// The loops of each type and operation, indexed by their discriminants.
static LOOPS: [[Option<&Loops>; Op::ALL.len()]; DataType::ALL.len()] = {
    let mut table = [[None; Op::ALL.len()]; DataType::ALL.len()];
    let mut cell = 0;
    while cell < DataType::ALL.len() * Op::ALL.len() {
        let (data_type, op) = (DataType::ALL[cell / Op::ALL.len()], Op::ALL[cell % Op::ALL.len()]);
        table[data_type as usize][op as usize] = select(data_type, op);
        assert!(select(data_type, op).is_some() == op.supports(data_type));
        cell += 1;
    }
    table
};

const fn select(data_type: DataType, op: Op) -> Option<&'static Loops> {
    // Only comparisons depend on the sign, so signed types share the other loops of unsigned ones.
    macro_rules! integer {
        ($ordered:ty, $bits:ty) => {
            match op {
                Op::Sum => Some(Loops::of::<Native<$bits>, Sum>()),
                Op::Prod => Some(Loops::of::<Native<$bits>, Prod>()),
                Op::Min => Some(Loops::of::<Native<$ordered>, Min>()),
                Op::Max => Some(Loops::of::<Native<$ordered>, Max>()),
                Op::And => Some(Loops::of::<Native<$bits>, And>()),
                Op::Or => Some(Loops::of::<Native<$bits>, Or>()),
                Op::Xor => Some(Loops::of::<Native<$bits>, Xor>()),
                Op::Avg => None,
            }
        };
    }
    macro_rules! float {
        ($format:ty) => {
            match op {
                Op::Sum | Op::Avg => Some(Loops::of::<$format, Sum>()),
                Op::Prod => Some(Loops::of::<$format, Prod>()),
                Op::Min => Some(Loops::of::<$format, Min>()),
                Op::Max => Some(Loops::of::<$format, Max>()),
                Op::And | Op::Or | Op::Xor => None,
            }
        };
    }
    match data_type {
        DataType::I8 => integer!(i8, u8),
        DataType::I16 => integer!(i16, u16),
        DataType::I32 => integer!(i32, u32),
        DataType::I64 => integer!(i64, u64),
        DataType::U8 => integer!(u8, u8),
        DataType::U16 => integer!(u16, u16),
        DataType::U32 => integer!(u32, u32),
        DataType::U64 => integer!(u64, u64),
        DataType::F16 => float!(HalfFloat),
        DataType::Bf16 => float!(BrainFloat),
        DataType::F32 => float!(Native<f32>),
        DataType::F64 => float!(Native<f64>),
    }
}
