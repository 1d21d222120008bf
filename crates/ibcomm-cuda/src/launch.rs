//! Which kernel runs a fold, and with what arguments. Nothing here calls the driver.

use std::ffi::CString;

use ibcomm_reduce::{DataType, Op};
use ibcomm_staging::DeviceError;
use ibcomm_staging::internal::{Fold, MAX_SOURCES, key_flip};

use crate::driver::sys::{
    FOLD_MAX_SOURCES, FOLD_PACK_BYTES, FOLD_THREADS, FOLD_UNROLL, FoldArguments,
};

const _: () = assert!(FOLD_MAX_SOURCES as usize == MAX_SOURCES);

/// CUDA's limit. The kernels loop, so any grid covers any count.
const MAX_BLOCKS: u64 = i32::MAX as u64;

/// One of the entry points of `kernels/fold.cu`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Kernel {
    /// The type that it works on, which may only share its bits with the call's.
    lane: DataType,
    /// `Sum` stands for `Avg` too, and `Min` for `Max`.
    op: Op,
    /// Whether some operands are `f32` partials of a 16-bit float.
    mixed: bool,
}

impl Kernel {
    /// More than any [`index`](Self::index).
    pub(crate) const SLOTS: usize = DataType::ALL.len() * Op::ALL.len() * 2;

    pub(crate) fn choose(data_type: DataType, op: Op, partials: bool) -> Result<Self, DeviceError> {
        if !op.supports(data_type) {
            return Err(DeviceError::Unsupported(format!("{op} is not defined on {data_type}")));
        }
        let bitwise = matches!(op, Op::And | Op::Or | Op::Xor);
        let lane = match data_type.size() {
            _ if data_type.is_float() => data_type,
            4.. if bitwise => DataType::U32,
            _ if bitwise => DataType::U8,
            1 => DataType::U8,
            2 => DataType::U16,
            4 => DataType::U32,
            _ => DataType::U64,
        };
        let op = match op {
            Op::Avg => Op::Sum,
            Op::Max => Op::Min,
            other => other,
        };
        Ok(Self { lane, op, mixed: partials && lane.partial_size() != lane.size() })
    }

    pub(crate) fn index(self) -> usize {
        (self.lane as usize * Op::ALL.len() + self.op as usize) * 2 + usize::from(self.mixed)
    }

    pub(crate) fn name(self) -> CString {
        let mixed = if self.mixed { "_mixed" } else { "" };
        let op = if self.op == Op::Min { "extreme".to_owned() } else { self.op.to_string() };
        CString::new(format!("ibcomm_fold_{}{mixed}_{op}", self.lane)).unwrap_or_default()
    }
}

#[derive(Debug)]
pub(crate) struct Launch {
    pub(crate) kernel: Kernel,
    pub(crate) blocks: u32,
    pub(crate) arguments: FoldArguments,
}

impl Launch {
    pub(crate) fn new(fold: &Fold<'_>) -> Result<Self, DeviceError> {
        let Fold { data_type, op, sources, output, finish, count } = *fold;
        if !(1..=MAX_SOURCES).contains(&sources.len()) {
            let why = format!("a fold takes 1 to {MAX_SOURCES} sources, not {}", sources.len());
            return Err(DeviceError::InvalidArgument(why));
        }
        // Each operand's bit in `wide`, its address, and whether it is partial.
        let operands = (sources.iter().enumerate())
            .map(|(bit, source)| (bit, source.start.offset, source.partial))
            .chain([(MAX_SOURCES, output.offset, finish.is_none())]);
        let kernel = Kernel::choose(data_type, op, operands.clone().any(|(.., partial)| partial))?;
        let width = |partial| if partial { kernel.lane.partial_size() } else { kernel.lane.size() };
        let lanes = u64::from(FOLD_PACK_BYTES) / width(kernel.mixed) as u64;
        let count = count as u64 * (data_type.size() / kernel.lane.size()) as u64;

        let mut arguments = FoldArguments {
            output: output.offset,
            count,
            key_flip: key_flip(data_type, op),
            divisor: finish.filter(|_| op == Op::Avg).unwrap_or(1) as f64,
            source_count: sources.len() as u32,
            ..FoldArguments::default()
        };
        for (address, source) in arguments.sources.iter_mut().zip(sources) {
            *address = source.start.offset;
        }

        // Packs need every operand to reach a pack's boundary after the same number of elements.
        let head_of =
            |address: u64, partial| (address / width(partial) as u64).wrapping_neg() % lanes;
        let head = head_of(output.offset, finish.is_none());
        let mut in_step = true;
        for (bit, address, partial) in operands {
            // A misaligned access would ruin the context, for its other users too.
            if !address.is_multiple_of(width(partial) as u64) {
                let why = format!("the address {address:#x} is not aligned for {data_type}");
                return Err(DeviceError::InvalidArgument(why));
            }
            in_step &= head_of(address, partial) == head;
            arguments.wide |= u32::from(partial) << bit;
        }
        if in_step && head < count {
            (arguments.head, arguments.packs) = (head, (count - head) / lanes);
        }

        let items = arguments.packs.max(count - arguments.packs * lanes);
        let blocks = items.div_ceil(u64::from(FOLD_THREADS * FOLD_UNROLL)).clamp(1, MAX_BLOCKS);
        Ok(Self { kernel, blocks: blocks as u32, arguments })
    }
}
