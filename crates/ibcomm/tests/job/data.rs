//! Inputs that any rank can work out for every other, and the results that they must give.

use bytemuck::{cast_slice, pod_collect_to_vec};
use ibcomm::{DataType, Element, Op, bf16, f16};
use ibcomm_reduce::internal::reference;

/// Calls a generic function with each element type.
macro_rules! for_each_type {
    ($function:ident $arguments:tt) => {
        for_each_type!($function $arguments: i8 i16 i32 i64 isize u8 u16 u32 u64 usize f16 bf16 f32 f64)
    };
    ($function:ident $arguments:tt: $($element:ident)*) => {{
        use ibcomm::{bf16, f16};
        $($function::<$element> $arguments;)*
    }};
}
pub(crate) use for_each_type;

/// Limits, denormals, NaNs and arbitrary bits.
pub fn wild<T: Element>(rank: usize, len: usize) -> Vec<T> {
    pod_collect_to_vec(&reference::samples(T::TYPE, false, len, (len + rank * 7919) as u64))
}

/// Floats whose sums and products over a dozen ranks are exact in `f32`, in any order, but whose
/// sums are not in 16 bits.
fn exact<T: Element>(op: Op, rank: usize, len: usize) -> Vec<T> {
    let values = wild::<u8>(rank, len).into_iter().enumerate().map(|(index, byte)| {
        let byte = byte.wrapping_add((index % 251) as u8);
        match op {
            Op::Prod => [1.0, -1.0, 2.0, 0.5, 3.0, -1.5][usize::from(byte) % 6],
            _ => f32::from(byte) * if index % 2 == 0 { 1.0 } else { 16.0 },
        }
    });
    fn collect<S: Element, T: Element>(values: impl Iterator<Item = S>) -> Vec<T> {
        cast_slice(&values.collect::<Vec<_>>()).to_vec()
    }
    match T::TYPE {
        DataType::F16 => collect(values.map(f16::from_f32)),
        DataType::Bf16 => collect(values.map(bf16::from_f32)),
        DataType::F32 => collect(values),
        _ => collect(values.map(f64::from)),
    }
}

/// Each rank's input, such that the result does not depend on the order of the reduction.
pub fn order_free<T: Element>(op: Op, ranks: usize, len: usize) -> Vec<Vec<T>> {
    let rounds = T::TYPE.is_float() && !matches!(op, Op::Min | Op::Max);
    (0..ranks).map(|rank| if rounds { exact(op, rank, len) } else { wild(rank, len) }).collect()
}

/// The left fold in rank order.
pub fn reduced<T: Element>(op: Op, inputs: &[Vec<T>]) -> Vec<T> {
    let inputs: Vec<&[u8]> = inputs.iter().map(|input| cast_slice(input)).collect();
    pod_collect_to_vec(&reference::reduce(T::TYPE, op, &inputs))
}

#[track_caller]
pub fn assert_same_bits<T: Element>(got: &[T], expected: &[T], case: impl std::fmt::Debug) {
    if cast_slice::<T, u8>(got) == cast_slice::<T, u8>(expected) {
        return;
    }
    let bits = |value: &T| bytemuck::bytes_of(value).to_vec();
    let first = got.iter().zip(expected).enumerate().find(|(_, (a, b))| bits(a) != bits(b));
    let first = first.map(|(index, (got, expected))| (index, bits(got), bits(expected)));
    panic!("{} {case:?}: (index, got, expected) = {first:?}", T::TYPE);
}
