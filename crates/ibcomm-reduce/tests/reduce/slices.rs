//! The safe interface.

use ibcomm_reduce::internal::streaming_threshold;
use ibcomm_reduce::{Op, ReduceError, reduce, reduce_in_place};

#[test]
fn data_in_place_is_the_first_source_and_counts_in_an_average() {
    let mut data = [1e30_f32, 3.0];
    reduce_in_place(&mut data, &[&[-1e30, 4.0], &[3.0, 5.0]], Op::Avg).unwrap();
    assert_eq!(data, [1.0, 4.0]);
    reduce_in_place(&mut data, &[], Op::Avg).unwrap();
    assert_eq!(data, [1.0, 4.0]);
}

#[test]
fn an_output_large_enough_to_stream() {
    let input: Vec<u64> = (0..streaming_threshold() as u64 / 8 + 3).collect();
    let mut output = vec![0; input.len()];
    reduce(&[&input, &input], &mut output, Op::Sum).unwrap();
    assert!(output.iter().zip(&input).all(|(sum, value)| *sum == 2 * value));
}

#[test]
fn empty_slices_are_fine() {
    assert_eq!(reduce::<f64>(&[&[], &[]], &mut [], Op::Max), Ok(()));
}

#[test]
fn bad_arguments_are_refused_and_nothing_is_written() {
    let mut output = [7, 7];
    assert_eq!(reduce(&[], &mut output, Op::Sum), Err(ReduceError::NoSources));
    let error = reduce(&[&[1, 2], &[1]], &mut output, Op::Sum).unwrap_err();
    assert_eq!(error, ReduceError::LengthMismatch { index: 1, len: 1, expected: 2 });
    let error = reduce(&[&[1, 2]], &mut output, Op::Avg).unwrap_err();
    assert_eq!(error.to_string(), "avg is not defined on i32: it needs a floating-point type");
    assert_eq!(output, [7, 7]);
    let error = reduce_in_place(&mut [1_f32], &[], Op::Xor).unwrap_err();
    assert_eq!(error.to_string(), "xor is not defined on f32: it needs an integer type");
}
