//! The safe interface: slices in, a slice out.

use crate::kernel::{Kernel, Output, Source};
use crate::streaming::streaming_threshold;
use crate::{Element, Op, ReduceError};

/// Combines `sources` element by element, in their order, into `output`.
///
/// # Errors
///
/// If `op` is not defined on `T`, if there is no source, or if one is not as long as `output`.
pub fn reduce<T: Element>(sources: &[&[T]], output: &mut [T], op: Op) -> Result<(), ReduceError> {
    fold(false, sources, output, op)
}

/// Combines `data` and then `sources` element by element, in their order, into `data`.
///
/// # Errors
///
/// If `op` is not defined on `T`, or if a source is not as long as `data`.
pub fn reduce_in_place<T: Element>(
    data: &mut [T],
    sources: &[&[T]],
    op: Op,
) -> Result<(), ReduceError> {
    fold(true, sources, data, op)
}

fn fold<T: Element>(
    in_place: bool,
    sources: &[&[T]],
    output: &mut [T],
    op: Op,
) -> Result<(), ReduceError> {
    let kernel = Kernel::new(T::TYPE, op)?;
    let count = output.len();
    if let Some(index) = sources.iter().position(|source| source.len() != count) {
        return Err(ReduceError::LengthMismatch {
            index,
            len: sources[index].len(),
            expected: count,
        });
    }
    let streaming = size_of_val(output) >= streaming_threshold();
    let start = output.as_mut_ptr();
    let starts = in_place
        .then_some(start.cast_const())
        .into_iter()
        .chain(sources.iter().map(|source| source.as_ptr()));
    let sources: Vec<_> =
        starts.map(|start| Source { start: start.cast(), partial: false }).collect();
    if sources.is_empty() {
        return Err(ReduceError::NoSources);
    }
    let output = Output { start: start.cast(), finish: Some(sources.len()), streaming };
    // SAFETY: every range is a borrowed slice of `count` elements, and the output's borrow is exclusive.
    unsafe { kernel.fold(&sources, output, count) };
    Ok(())
}
