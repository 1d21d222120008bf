//! What a collective call is, and how its messages say so.

use std::any::TypeId;
use std::fmt;

use bytemuck::Pod;
use ibcomm_reduce::{DataType, Element, Op, bf16, f16};
use ibcomm_transport::Stamp;

/// A collective, with its operation and its root where it has them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[expect(missing_docs, reason = "the names of the calls")]
pub enum Operation {
    Allreduce(Op),
    Reduce(Op, usize),
    ReduceScatter(Op),
    Broadcast(usize),
    Allgather,
    Alltoall,
    Gather(usize),
    Scatter(usize),
    Barrier,
    Split,
    Close,
    /// A collective that used up its number and did nothing else.
    Refused,
}

impl Operation {
    pub(crate) fn op(self) -> Option<Op> {
        match self {
            Self::Allreduce(op) | Self::Reduce(op, _) | Self::ReduceScatter(op) => Some(op),
            _ => None,
        }
    }

    pub(crate) fn root(self) -> Option<usize> {
        match self {
            Self::Reduce(_, root) | Self::Broadcast(root) => Some(root),
            Self::Gather(root) | Self::Scatter(root) => Some(root),
            _ => None,
        }
    }

    /// Every operation, with this op and root where it has them.
    fn all(op: Op, root: usize) -> [Self; Self::NAMES.len()] {
        use Operation::*;
        [
            Allreduce(op),
            Reduce(op, root),
            ReduceScatter(op),
            Broadcast(root),
            Allgather,
            Alltoall,
            Gather(root),
            Scatter(root),
            Barrier,
            Split,
            Close,
            Refused,
        ]
    }

    /// In the order of [`all`](Self::all).
    pub(crate) const NAMES: [&str; 12] = [
        "allreduce",
        "reduce",
        "reduce_scatter",
        "broadcast",
        "allgather",
        "alltoall",
        "gather",
        "scatter",
        "barrier",
        "split",
        "close",
        "a call that was refused for its arguments",
    ];

    /// Its place in [`NAMES`](Self::NAMES).
    pub(crate) fn index(self) -> usize {
        index_in(&Self::all(self.op().unwrap_or(Op::Sum), self.root().unwrap_or(0)), &self)
    }
}

fn index_in<T: PartialEq>(all: &[T], value: &T) -> usize {
    all.iter().position(|known| known == value).unwrap_or(all.len())
}

/// The type of a call's elements, as far as ranks can compare it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Content(pub(crate) Option<DataType>);

impl Content {
    /// Plain data of a type that cannot be reduced, or none.
    pub(crate) const BYTES: Self = Self(None);

    #[inline]
    pub(crate) fn of<T: Pod>() -> Self {
        macro_rules! first_match {
            ($($known:ty),*) => {
                None$(.or((TypeId::of::<T>() == TypeId::of::<$known>()).then_some(<$known>::TYPE)))*
            };
        }
        Self(first_match!(i8, i16, i32, i64, isize, u8, u16, u32, u64, usize, f16, bf16, f32, f64))
    }

    #[inline]
    pub(crate) fn code(self) -> u8 {
        self.0.map_or(u8::MAX, |known| index_in(&DataType::ALL, &known) as u8)
    }

    #[inline]
    pub(crate) fn from_code(code: u8) -> Self {
        Self(DataType::ALL.get(usize::from(code)).copied())
    }

    /// Such as `5 f32`.
    pub(crate) fn amount(self, bytes: usize) -> String {
        match self.0 {
            Some(data_type) => format!("{} {data_type}", bytes / data_type.size()),
            None => format!("{bytes} bytes"),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Size {
    /// Of the data, or of one rank's part where there are parts.
    Bytes(usize),
    /// A fingerprint of uneven counts. It is zero for an alltoall, where each pair has its own.
    Counts(u64),
}

/// Everything about a collective that ranks must agree on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Call {
    pub(crate) operation: Operation,
    pub(crate) content: Content,
    pub(crate) size: Size,
}

impl Call {
    pub(crate) fn without_data(operation: Operation) -> Self {
        Self { operation, content: Content::BYTES, size: Size::Bytes(0) }
    }

    /// `number` counts this rank's collectives, from one.
    pub(crate) fn stamp(&self, number: u64) -> Stamp {
        let (is_uneven, size) = match self.size {
            Size::Bytes(bytes) => (0, bytes as u64),
            Size::Counts(fingerprint) => (1, fingerprint),
        };
        let op = self.operation.op().map_or(0, |op| index_in(&Op::ALL, &op)) as u8;
        let kind = [self.operation.index() as u8, self.content.code(), op, is_uneven];
        let root = self.operation.root().unwrap_or(0) as u64;
        Stamp([number, u64::from(u32::from_le_bytes(kind)) | root << 32, size])
    }

    /// Whether the call hears from every rank. It has no root, so its stamp has room for a digest of
    /// the calls before it, which may have differed without exchanging a message.
    #[inline]
    pub(crate) fn is_checkpoint(Stamp([_, code, _]): Stamp) -> bool {
        const CHECKPOINTS: u16 = 0b0111_0011_0101;
        CHECKPOINTS >> (code & 0xf) & 1 == 1
    }

    /// Such as `call 7, barrier`.
    pub(crate) fn describe(stamp: Stamp) -> String {
        let known = Self::of(stamp).map(|(number, call)| format!("call {number}, {call}"));
        known.unwrap_or_else(|| "an unknown call".to_owned())
    }

    /// The number and the call in a stamp, unless it is malformed.
    pub(crate) fn of(Stamp([number, code, size]): Stamp) -> Option<(u64, Self)> {
        let [operation, content, op, is_uneven] = (code as u32).to_le_bytes();
        let operations = Operation::all(*Op::ALL.get(usize::from(op))?, (code >> 32) as usize);
        let call = Self {
            operation: *operations.get(usize::from(operation))?,
            content: Content::from_code(content),
            size: if is_uneven == 0 { Size::Bytes(size as usize) } else { Size::Counts(size) },
        };
        Some((number, call))
    }
}

impl fmt::Display for Call {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        use Operation::*;
        f.write_str(Operation::NAMES[self.operation.index()])?;
        let elements = self.content.0.map_or("bytes".to_owned(), |known| known.to_string());
        match (self.operation, self.size) {
            (Barrier | Split | Close | Refused, _) => return Ok(()),
            (Allreduce(_) | Reduce(..) | Broadcast(_), Size::Bytes(bytes)) => {
                write!(f, "({}", self.content.amount(bytes))
            }
            (_, Size::Bytes(bytes)) => write!(f, "({} a rank", self.content.amount(bytes)),
            (Alltoall, Size::Counts(_)) => write!(f, "(uneven counts of {elements}"),
            (_, Size::Counts(fingerprint)) => {
                write!(f, "(uneven counts of {elements} with fingerprint {fingerprint:016x}")
            }
        }?;
        self.operation.op().map_or(Ok(()), |op| write!(f, ", {op}"))?;
        self.operation.root().map_or(Ok(()), |root| write!(f, ", root {root}"))?;
        f.write_str(")")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stamp_tells_every_collective_apart() {
        let details = Op::ALL.into_iter().zip([0, 1, 1 << 31].into_iter().cycle());
        for operation in details.flat_map(|(op, root)| Operation::all(op, root)) {
            for content in DataType::ALL.into_iter().map(Some).chain([None]).map(Content) {
                for size in [Size::Bytes(5 << 32), Size::Counts(5 << 32)] {
                    let call = Call { operation, content, size };
                    assert_eq!(Call::of(call.stamp(1 << 40)), Some((1 << 40, call)));
                    let is_rootless = operation.root().is_none() && operation != Operation::Refused;
                    assert_eq!(Call::is_checkpoint(call.stamp(1)), is_rootless);
                }
            }
        }
    }

    #[test]
    fn a_call_is_described_by_all_that_must_agree() {
        let text =
            |operation, content| Call { operation, content, size: Size::Bytes(6) }.to_string();
        let (halves, pixels) = (Content::of::<bf16>(), Content::of::<[u8; 3]>());
        assert_eq!(text(Operation::Reduce(Op::Max, 2), halves), "reduce(3 bf16, max, root 2)");
        assert_eq!(text(Operation::Gather(1), pixels), "gather(6 bytes a rank, root 1)");
        assert_eq!(text(Operation::Barrier, Content::BYTES), "barrier");
    }
}
