//! What can go wrong.

use crate::{DataType, Op};

/// An operation was asked for on a type that it is not defined on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{op} is not defined on {data_type}: it needs {} type", if .data_type.is_float() { "an integer" } else { "a floating-point" })]
#[non_exhaustive]
pub struct UnsupportedOp {
    /// The type of the elements.
    pub data_type: DataType,
    /// The operation.
    pub op: Op,
}

/// Why slices could not be reduced.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum ReduceError {
    /// The operation is not defined on the type.
    #[error(transparent)]
    UnsupportedOp(#[from] UnsupportedOp),
    /// There is nothing to reduce.
    #[error("a reduction needs at least one source")]
    NoSources,
    /// A source is not as long as the output.
    #[error("source {index} has {len} elements, but the output has {expected}")]
    LengthMismatch {
        /// The source's place in the list.
        index: usize,
        /// Its length.
        len: usize,
        /// The output's length.
        expected: usize,
    },
}

/// A text names no [`DataType`], or no [`Op`].
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("unknown {kind} {text:?}: expected one of {expected}")]
pub struct ParseError {
    kind: &'static str,
    text: String,
    expected: String,
}

/// Finds the one of `choices` that has `text` among its names.
pub(crate) fn parse<T: Copy>(
    kind: &'static str,
    text: &str,
    choices: &[T],
    names: fn(T) -> &'static [&'static str],
) -> Result<T, ParseError> {
    let text = text.trim();
    let matches = |choice: &T| names(*choice).iter().any(|name| name.eq_ignore_ascii_case(text));
    choices.iter().copied().find(matches).ok_or_else(|| {
        let expected: Vec<_> = choices.iter().map(|choice| names(*choice)[0]).collect();
        ParseError { kind, text: text.to_owned(), expected: expected.join(", ") }
    })
}
