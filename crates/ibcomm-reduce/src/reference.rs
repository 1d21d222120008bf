//! The definition of every result, one element at a time. It shares no code with the kernels.
//!
//! It is for tests: it panics on misuse, and expects the thread's floating-point mode to be standard.

use bytemuck::{Pod, pod_read_unaligned};
use half::{bf16, f16};

use crate::{DataType, Op};

/// One operand of [`fold`].
#[derive(Clone, Copy, Debug)]
pub struct Source<'a> {
    /// Its elements.
    pub bytes: &'a [u8],
    /// Whether they are accumulators.
    pub partial: bool,
}

/// The final result of reducing one contribution from each rank, in rank order.
pub fn reduce(data_type: DataType, op: Op, ranks: &[impl AsRef<[u8]>]) -> Vec<u8> {
    let sources: Vec<_> =
        ranks.iter().map(|bytes| Source { bytes: bytes.as_ref(), partial: false }).collect();
    fold(data_type, op, &sources, Some(ranks.len()))
}

/// What [`Kernel::fold`](crate::internal::Kernel::fold) writes.
pub fn fold(data_type: DataType, op: Op, sources: &[Source<'_>], finish: Option<usize>) -> Vec<u8> {
    assert!(op.supports(data_type), "{op} is not defined on {data_type}");
    macro_rules! integer {
        ($integer:ty) => {{
            let totals = left_fold(
                sources,
                |value: $integer| value,
                |left, right| match op {
                    Op::Sum => left.wrapping_add(right),
                    Op::Prod => left.wrapping_mul(right),
                    Op::Min => left.min(right),
                    Op::Max => left.max(right),
                    Op::And => left & right,
                    Op::Or => left | right,
                    Op::Xor => left ^ right,
                    Op::Avg => unreachable!(),
                },
            );
            to_bytes(totals.into_iter())
        }};
    }
    macro_rules! float {
        ($stored:ty, $wide:ty, $narrow:expr, $nan:literal) => {{
            let totals = left_fold(
                sources,
                |value: $stored| <$wide>::from(value),
                |left, right| match op {
                    _ if left.is_nan() || right.is_nan() => <$wide>::NAN,
                    Op::Sum | Op::Avg => left + right,
                    Op::Prod => left * right,
                    Op::Min => std::cmp::min_by(left, right, <$wide>::total_cmp),
                    Op::Max => std::cmp::max_by(left, right, <$wide>::total_cmp),
                    Op::And | Op::Or | Op::Xor => unreachable!(),
                },
            );
            let totals = totals.into_iter().map(|total| match finish {
                Some(ranks) if op == Op::Avg => total / ranks as $wide,
                _ => total,
            });
            let totals =
                totals.map(|total| if total.is_nan() { <$wide>::from_bits($nan) } else { total });
            if finish.is_some() { to_bytes(totals.map($narrow)) } else { to_bytes(totals) }
        }};
    }
    match data_type {
        DataType::I8 => integer!(i8),
        DataType::I16 => integer!(i16),
        DataType::I32 => integer!(i32),
        DataType::I64 => integer!(i64),
        DataType::U8 => integer!(u8),
        DataType::U16 => integer!(u16),
        DataType::U32 => integer!(u32),
        DataType::U64 => integer!(u64),
        DataType::F16 => float!(f16, f32, f16::from_f32, 0x7FC0_0000),
        DataType::Bf16 => float!(bf16, f32, bf16::from_f32, 0x7FC0_0000),
        DataType::F32 => float!(f32, f32, std::convert::identity, 0x7FC0_0000),
        DataType::F64 => float!(f64, f64, std::convert::identity, 0x7FF8_0000_0000_0000),
    }
}

fn left_fold<S: Pod, W: Pod>(
    sources: &[Source<'_>],
    widen: fn(S) -> W,
    combine: impl Fn(W, W) -> W,
) -> Vec<W> {
    let values = |source: &Source<'_>| -> Vec<W> {
        if source.partial {
            source.bytes.chunks(size_of::<W>()).map(pod_read_unaligned).collect()
        } else {
            source.bytes.chunks(size_of::<S>()).map(pod_read_unaligned).map(widen).collect()
        }
    };
    let totals = sources.iter().map(values).reduce(|totals, next| {
        assert_eq!(totals.len(), next.len(), "the sources differ in length");
        totals.into_iter().zip(next).map(|(left, right)| combine(left, right)).collect()
    });
    totals.expect("a fold needs a source")
}

fn to_bytes<T: Pod>(values: impl Iterator<Item = T>) -> Vec<u8> {
    bytemuck::cast_slice(&values.collect::<Vec<_>>()).to_vec()
}

/// `count` elements (accumulators if `partial`) that find faults, the same for the same `seed`.
///
/// They mix the type's limits, zeros, denormals, infinities and NaNs with arbitrary bits and with
/// floats near one, whose sums have to be rounded. The mix varies with the index alone, so that even
/// a fold of many sources has elements that no NaN drowns.
pub fn samples(data_type: DataType, partial: bool, count: usize, seed: u64) -> Vec<u8> {
    let data_type = if partial && data_type.partial_size() > data_type.size() {
        DataType::F32
    } else {
        data_type
    };
    let size = data_type.size();
    let sign = 1_u64 << (8 * size - 1);
    let fraction_bits = match data_type {
        DataType::F16 => 10,
        DataType::Bf16 => 7,
        DataType::F32 => 23,
        DataType::F64 => 52,
        _ => 0,
    };
    let min_normal = 1_u64 << fraction_bits;
    let infinity = sign - min_normal;
    let one = infinity >> 1 & infinity;
    let limits =
        [0, 1, min_normal - 1, min_normal, one, infinity - 1, infinity, infinity + 1, sign - 1];

    let mut bytes = Vec::with_capacity(count * size);
    for index in 0..count as u64 {
        let random = scramble(scramble(seed).wrapping_add(index));
        let magnitude = match scramble(index) % 8 {
            0 | 1 => limits[(random >> 8) as usize % limits.len()],
            2 => (random >> 8) % (2 * min_normal),
            3..=5 if data_type.is_float() => {
                one - 2 * min_normal + (random >> 8) % (4 * min_normal)
            }
            // Odd factors keep a long product from reaching zero.
            3 | 4 => scramble(random) | 1,
            _ => scramble(random),
        };
        let bits = magnitude ^ if random & 1 == 0 { 0 } else { sign };
        bytes.extend_from_slice(&bits.to_le_bytes()[..size]);
    }
    bytes
}

/// The output function of SplitMix64.
fn scramble(value: u64) -> u64 {
    let value = value.wrapping_add(0x9E37_79B9_7F4A_7C15);
    let value = (value ^ value >> 30).wrapping_mul(0xBF58_476D_1CE4_E5B9);
    let value = (value ^ value >> 27).wrapping_mul(0x94D0_49BB_1331_11EB);
    value ^ value >> 31
}
