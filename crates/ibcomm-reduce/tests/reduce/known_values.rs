//! The promised results, written out, so that the reference is checked too.

use bytemuck::{bytes_of, cast};
use ibcomm_reduce::{Element, Op, bf16, f16};

use crate::harness::{Case, MODES, forms};

/// Folds one value from each rank, in enough lanes to reach every loop, in every mode.
#[track_caller]
fn check<T: Element>(op: Op, ranks: &[T], expected: T) {
    const LANES: usize = 512 + 128 + 32 + 1;
    let inputs: Vec<_> = ranks.iter().map(|value| bytes_of(value).repeat(LANES)).collect();
    let forms = forms();
    for mode in MODES {
        let result = Case { mode, ..Case::plain(T::TYPE, op, ranks.len()) }.check(&forms, &inputs);
        assert_eq!(&result[..size_of::<T>()], bytes_of(&expected));
    }
}

#[test]
fn integers_wrap() {
    check(Op::Sum, &[i8::MAX, 1], i8::MIN);
    check(Op::Sum, &[u64::MAX, 3], 2);
    check(Op::Sum, &[isize::MIN, -1], isize::MAX);
    check(Op::Prod, &[i32::MIN, -1], i32::MIN);
    check(Op::Prod, &[200_u8, 3], 88);
}

#[test]
fn integers_compare_by_their_sign() {
    check(Op::Min, &[1, -1_i16], -1);
    check(Op::Min, &[1, u16::MAX], 1);
    check(Op::Max, &[i64::MIN, 0], 0);
    check(Op::Max, &[1 << 63, 0_usize], 1 << 63);
}

#[test]
fn bitwise_operations() {
    check(Op::And, &[0b1100_u32, 0b1010], 0b1000);
    check(Op::Or, &[0b1100_u32, 0b1010], 0b1110);
    check(Op::Xor, &[0b1100_u32, 0b1010], 0b0110);
}

#[test]
fn negative_zero_is_below_zero_in_either_order() {
    for zeros in [[0.0_f32, -0.0], [-0.0, 0.0]] {
        check(Op::Min, &zeros, -0.0);
        check(Op::Max, &zeros, 0.0);
        check(Op::Min, &zeros.map(f64::from), -0.0);
        check(Op::Max, &zeros.map(bf16::from_f32), bf16::ZERO);
        check(Op::Min, &zeros.map(f16::from_f32), f16::NEG_ZERO);
    }
    check(Op::Sum, &[-0.0_f32, -0.0], -0.0);
}

#[test]
fn a_nan_from_any_rank_becomes_the_canonical_one() {
    fn from_each_rank<T: Element>(number: T, nan: T, canonical: T) {
        for op in [Op::Sum, Op::Prod, Op::Min, Op::Max, Op::Avg] {
            for ranks in
                [&[nan][..], &[nan, number, number], &[number, nan, number], &[number, number, nan]]
            {
                check(op, ranks, canonical);
            }
        }
    }
    from_each_rank(f16::ONE, cast(0xFC01_u16), cast(0x7E00_u16));
    from_each_rank(bf16::ONE, cast(0xFFFF_u16), cast(0x7FC0_u16));
    from_each_rank(1_f32, cast(0xFF80_0001_u32), cast(0x7FC0_0000_u32));
    from_each_rank(1_f64, cast(u64::MAX), cast(0x7FF8_0000_0000_0000_u64));
    check(Op::Sum, &[f32::INFINITY, f32::NEG_INFINITY], cast(0x7FC0_0000_u32));
}

#[test]
fn denormals_are_kept() {
    check(Op::Sum, &[1, 2].map(f16::from_bits), f16::from_bits(3));
    check(Op::Sum, &[1, 2].map(bf16::from_bits), bf16::from_bits(3));
    check(Op::Max, &[1, 2].map(f32::from_bits), f32::from_bits(2));
    check(Op::Prod, &[f64::MIN_POSITIVE, 0.5], f64::from_bits(1 << 51));
}

#[test]
fn short_floats_are_rounded_once() {
    check(Op::Sum, &[256.0, 1.0, 1.0].map(bf16::from_f32), bf16::from_f32(258.0));
    check(Op::Sum, &[2048.0, 1.0, 1.0].map(f16::from_f32), f16::from_f32(2050.0));
    check(Op::Avg, &[f16::MAX; 4], f16::MAX);
    check(Op::Sum, &[f16::MAX; 2], f16::INFINITY);
}

#[test]
fn ties_round_to_even() {
    check(Op::Sum, &[256.0, 1.0].map(bf16::from_f32), bf16::from_f32(256.0));
    check(Op::Sum, &[258.0, 1.0].map(bf16::from_f32), bf16::from_f32(260.0));
    check(Op::Sum, &[16_777_216_f32, 1.0], 16_777_216.0);
    check(Op::Sum, &[16_777_218_f32, 1.0], 16_777_220.0);
}

#[test]
fn an_average_is_a_true_division() {
    // Five times the nearest f32 to a third would be one place higher.
    check(Op::Avg, &[1_f32, 2.0, 2.0], f32::from_bits(0x3FD5_5555));
}

#[test]
fn sources_are_folded_from_the_left() {
    check(Op::Sum, &[1e30_f32, -1e30, 1.0], 1.0);
    check(Op::Sum, &[1.0, 1e30_f32, -1e30], 0.0);
}
