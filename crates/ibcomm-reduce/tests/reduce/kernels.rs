//! Each form that the CPU has equals the scalar reference, bit for bit.

use std::hint::black_box;

use bytemuck::cast_slice;
use ibcomm_reduce::internal::{
    Kernel, copy_streaming_with, in_standard_float_mode, reference, streaming_threshold,
};
use ibcomm_reduce::{DataType, Op, bf16, f16, instruction_set};
use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::{Config, RngSeed, TestRunner};

use crate::harness::{Case, Guarded, MODES, Operand, forms, pairs, swap_mode};

fn any_case(data_type: DataType, op: Op) -> impl Strategy<Value = Case> {
    let offset = || prop_oneof![0..64_usize, (0..8_usize).prop_map(|words| words * 8)];
    let operand =
        (any::<bool>(), offset()).prop_map(|(partial, offset)| Operand { partial, offset });
    let operands = prop_oneof![
        prop::collection::vec(operand.clone(), 2),
        prop::collection::vec(operand, 1..7)
    ];
    let finish = prop::option::of(1..1000_usize);
    (operands, finish, offset(), any::<Option<Index>>(), any::<bool>(), select(&MODES[..]))
        .prop_map(move |(operands, finish, output_offset, in_place, streaming, mode)| {
            let in_place = in_place.map(|index| index.index(operands.len()));
            Case { data_type, op, operands, finish, output_offset, in_place, streaming, mode }
        })
}

#[test]
fn any_fold_equals_the_reference() {
    let forms = forms();
    for (seed, (data_type, op)) in (0..).zip(pairs()) {
        let config = Config {
            cases: 64,
            rng_seed: RngSeed::Fixed(seed),
            failure_persistence: None,
            ..Config::default()
        };
        let count = prop_oneof![0..300_usize, 0..5000 / data_type.size()];
        let outcome = TestRunner::new(config).run(
            &(any_case(data_type, op), count, any::<u64>()),
            |(case, count, seed)| {
                case.check_samples(&forms, count, seed);
                Ok(())
            },
        );
        outcome.unwrap();
    }
}

#[test]
fn every_length_past_one_turn_of_the_widest_loop() {
    let forms = forms();
    for (data_type, op) in pairs().filter(|(_, op)| *op == Op::Sum) {
        for count in 0..=700 / data_type.partial_size() + 1 {
            Case::plain(data_type, op, 2).check_samples(&forms, count, count as u64);
        }
    }
}

#[test]
fn streaming_at_every_alignment() {
    let forms = forms();
    for data_type in [DataType::U8, DataType::F16, DataType::Bf16, DataType::F32, DataType::I64] {
        for output_offset in 0..64 {
            for finish in [Some(2), None] {
                let case = Case {
                    output_offset,
                    finish,
                    streaming: true,
                    ..Case::plain(data_type, Op::Sum, 2)
                };
                case.check_samples(&forms, 2500 / data_type.size(), 1);
            }
        }
    }
}

#[test]
fn hundreds_of_sources() {
    let forms = forms();
    for (data_type, op) in pairs() {
        Case { in_place: Some(150), ..Case::plain(data_type, op, 200) }
            .check_samples(&forms, 163, 2);
    }
}

#[test]
fn every_float_operation_in_every_mode() {
    let forms = forms();
    for (data_type, op) in pairs().filter(|(data_type, _)| data_type.is_float()) {
        for mode in MODES {
            Case { mode, ..Case::plain(data_type, op, 3) }.check_samples(&forms, 3, 3);
            Case { mode, ..Case::plain(data_type, op, 3) }.check_samples(&forms, 1031, 4);
        }
    }
}

#[test]
fn other_arithmetic_can_ignore_the_mode_too() {
    let work = || [black_box(f32::MIN_POSITIVE) / 2.0, black_box(1.0) / 3.0].map(f32::to_bits);
    for mode in MODES {
        let usual = swap_mode(mode);
        let bits = in_standard_float_mode(work);
        assert_eq!((swap_mode(usual), bits), (mode, [1 << 22, 0x3EAA_AAAB]));
    }
}

#[test]
fn every_16_bit_float_widens_exactly() {
    let forms = forms();
    let every: Vec<u16> = (0..=u16::MAX).collect();
    for data_type in [DataType::F16, DataType::Bf16] {
        Case { finish: None, ..Case::plain(data_type, Op::Sum, 1) }
            .check(&forms, &[cast_slice(&every).to_vec()]);
    }
}

#[test]
fn every_16_bit_float_meets_others_near_and_far() {
    let forms = forms();
    let every: Vec<u16> = (0..=u16::MAX).collect();
    for data_type in [DataType::F16, DataType::Bf16] {
        Case::plain(data_type, Op::Sum, 1).check(&forms, &[cast_slice(&every).to_vec()]);
        for (op, distance) in
            [(Op::Sum, 1), (Op::Sum, 0x8181), (Op::Prod, 0x1235), (Op::Max, 0x8000)]
        {
            let others: Vec<_> = every.iter().map(|bits| bits.wrapping_add(distance)).collect();
            Case::plain(data_type, op, 2)
                .check(&forms, &[&every, &others].map(|bits| cast_slice(bits).to_vec()));
        }
    }
}

#[test]
fn rounding_is_right_around_every_16_bit_float_and_every_tie() {
    let forms = forms();
    for data_type in [DataType::F16, DataType::Bf16] {
        let value = |bits| match data_type {
            DataType::F16 if bits & 0x7FFF == 0x7C00 => {
                65536_f32.copysign(f16::from_bits(bits).to_f32())
            }
            DataType::F16 => f16::from_bits(bits).to_f32(),
            _ => bf16::from_bits(bits).to_f32(),
        };
        let tie = |bits: u16| match data_type {
            DataType::F16 => value(bits).midpoint(value(bits.wrapping_add(1))).to_bits(),
            _ => value(bits).to_bits() | 0x8000,
        };
        let centres = (0..=u16::MAX).flat_map(|bits| [value(bits).to_bits(), tie(bits)]);
        let wide: Vec<u32> =
            centres.flat_map(|bits| [bits.wrapping_sub(1), bits, bits.wrapping_add(1)]).collect();
        let case = Case {
            operands: vec![Operand { partial: true, offset: 0 }],
            ..Case::plain(data_type, Op::Sum, 1)
        };
        case.check(&forms, &[cast_slice(&wide).to_vec()]);
    }
}

#[test]
fn a_chain_of_partials_equals_one_pass() {
    let forms = forms();
    for (data_type, op) in pairs() {
        let ranks: Vec<_> =
            (0..3).map(|rank| reference::samples(data_type, false, 333, rank)).collect();
        let partial =
            Case { finish: None, ..Case::plain(data_type, op, 2) }.check(&forms, &ranks[..2]);
        let mut last = Case { finish: Some(3), ..Case::plain(data_type, op, 2) };
        last.operands[0].partial = true;
        let chained = last.check(&forms, &[partial, ranks[2].clone()]);
        assert!(chained == reference::reduce(data_type, op, &ranks), "{op} of {data_type}");
    }
}

#[test]
fn only_supported_pairs_have_a_kernel() {
    assert_eq!(pairs().count(), 8 * 7 + 4 * 5);
    for (data_type, op) in
        DataType::ALL.into_iter().flat_map(|data_type| Op::ALL.map(|op| (data_type, op)))
    {
        assert_eq!(
            Kernel::new(data_type, op).is_ok(),
            op.supports(data_type),
            "{op} of {data_type}"
        );
    }
}

#[test]
fn the_widest_form_is_chosen() {
    assert_eq!(instruction_set(), forms()[0]);
}

#[test]
fn streaming_copies_are_exact() {
    for set in forms() {
        for len in [0, 1, 63, 64, 65, 127, 128, 1000, 4099] {
            let bytes = reference::samples(DataType::U8, false, len, 5);
            for offset in 0..64 {
                let (mut from, mut to) =
                    (Guarded::new(&bytes, offset * 7 % 64), Guarded::new(&vec![0x5A; len], offset));
                // SAFETY: the set is available, and these are two allocations of `len` bytes.
                unsafe { copy_streaming_with(set, from.start(), to.start(), len) };
                assert!(to.contents() == bytes, "{set}, {len} bytes at offset {offset}");
            }
        }
    }
}

#[test]
fn outputs_that_fit_a_core_s_own_cache_are_not_streamed() {
    assert!((1 << 20..=16 << 20).contains(&streaming_threshold()));
}
