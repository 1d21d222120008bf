//! What a call is, and how its messages say so.

use std::any::TypeId;
use std::fmt;

use bytemuck::Pod;
use ibcomm_reduce::{DataType, Element, Op, bf16, f16};
use ibcomm_transport::Stamp;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Operation {
    Allreduce(Op),
    Broadcast {
        root: usize,
    },
    Barrier,
    Close,
    /// A collective that used up its number and did nothing else.
    Refused,
    Send {
        to: usize,
    },
    Receive {
        from: usize,
    },
}

impl Operation {
    #[inline]
    pub(crate) fn is_collective(self) -> bool {
        !matches!(self, Self::Send { .. } | Self::Receive { .. })
    }
}

/// Everything about a call that ranks must agree on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Call {
    pub(crate) operation: Operation,
    /// `None` for plain data of a type that cannot be reduced.
    pub(crate) data_type: Option<DataType>,
    pub(crate) bytes: usize,
}

impl Call {
    #[inline]
    pub(crate) fn allreduce<T: Element>(op: Op, bytes: usize) -> Self {
        Self { operation: Operation::Allreduce(op), data_type: Some(T::TYPE), bytes }
    }

    #[inline]
    pub(crate) fn moving<T: Pod>(operation: Operation, bytes: usize) -> Self {
        macro_rules! first_match {
            ($($known:ty),*) => {
                None$(.or((TypeId::of::<T>() == TypeId::of::<$known>()).then_some(<$known>::TYPE)))*
            };
        }
        let data_type =
            first_match!(i8, i16, i32, i64, isize, u8, u16, u32, u64, usize, f16, bf16, f32, f64);
        Self { operation, data_type, bytes }
    }

    #[inline]
    pub(crate) fn without_data(operation: Operation) -> Self {
        Self { operation, data_type: None, bytes: 0 }
    }

    /// The part of the stamp that says what kind of call this is.
    pub(crate) fn code(&self) -> u64 {
        fn index_in<T: PartialEq>(all: &[T], value: &T) -> usize {
            all.iter().position(|known| known == value).unwrap_or(all.len())
        }
        let (operation, detail) = match self.operation {
            Operation::Allreduce(op) => (0, index_in(&Op::ALL[..], &op)),
            Operation::Broadcast { root } => (1, root),
            Operation::Barrier => (2, 0),
            Operation::Close => (3, 0),
            Operation::Refused => (4, 0),
            // Both ends of a message give it the same stamp.
            Operation::Send { .. } | Operation::Receive { .. } => (5, 0),
        };
        let data_type = self.data_type.map_or(0xff, |known| index_in(&DataType::ALL[..], &known));
        operation | (data_type as u64) << 8 | (detail as u64) << 16
    }

    /// `number` counts this rank's collectives, or its messages to one peer, from one.
    #[inline]
    pub(crate) fn stamp(&self, number: u64, code: u64) -> Stamp {
        Stamp([number, code, self.bytes as u64])
    }

    /// The number and the call in a stamp, unless it is malformed.
    pub(crate) fn of(Stamp([number, code, bytes]): Stamp) -> Option<(u64, Self)> {
        let detail = (code >> 16) as usize;
        let operation = match code as u8 {
            0 => Operation::Allreduce(*Op::ALL.get(detail)?),
            1 => Operation::Broadcast { root: detail },
            2 => Operation::Barrier,
            3 => Operation::Close,
            4 => Operation::Refused,
            5 => Operation::Send { to: 0 },
            _ => return None,
        };
        let data_type = DataType::ALL.get(usize::from((code >> 8) as u8)).copied();
        Some((number, Self { operation, data_type, bytes: bytes as usize }))
    }
}

impl fmt::Display for Call {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let data = match self.data_type {
            Some(data_type) => format!("{} {data_type}", self.bytes / data_type.size()),
            None => format!("{} bytes", self.bytes),
        };
        match self.operation {
            Operation::Allreduce(op) => write!(f, "allreduce({data}, {op})"),
            Operation::Broadcast { root } => write!(f, "broadcast({data}, root {root})"),
            Operation::Barrier => f.write_str("barrier"),
            Operation::Close => f.write_str("close"),
            Operation::Refused => f.write_str("a call that was refused for its arguments"),
            Operation::Send { .. } | Operation::Receive { .. } => f.write_str(&data),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stamp_tells_every_collective_apart() {
        let reductions = Op::ALL.iter().map(|&op| Operation::Allreduce(op));
        let others = [0, 1, 1 << 31].map(|root| Operation::Broadcast { root });
        for operation in reductions.chain(others).chain([
            Operation::Barrier,
            Operation::Close,
            Operation::Refused,
        ]) {
            for data_type in DataType::ALL.iter().copied().map(Some).chain([None]) {
                let call = Call { operation, data_type, bytes: 5 << 32 };
                assert_eq!(Call::of(call.stamp(1 << 40, call.code())), Some((1 << 40, call)));
            }
        }
    }

    #[test]
    fn moved_data_keeps_its_type_where_it_has_one() {
        let describe = |call: Call| call.to_string();
        let broadcast = Operation::Broadcast { root: 2 };
        assert_eq!(describe(Call::moving::<bf16>(broadcast, 6)), "broadcast(3 bf16, root 2)");
        assert_eq!(describe(Call::moving::<[u8; 3]>(broadcast, 6)), "broadcast(6 bytes, root 2)");
    }
}
