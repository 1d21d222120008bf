//! Element types, and how those that the library lacks map to its own.

use std::fmt;

use ibcomm::{DataType, Op};

use crate::error::{Failure, Result};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Int,
    Uint,
    Float,
    Bfloat,
    Complex,
    Bool,
    /// It can only be moved.
    Other,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Element {
    kind: Kind,
    size: usize,
}

impl Element {
    pub const BYTE: Self = Self::new(Kind::Other, 1);

    pub const fn new(kind: Kind, size: usize) -> Self {
        Self { kind, size }
    }

    pub fn size(self) -> usize {
        self.size
    }

    pub fn is_complex(self) -> bool {
        self.kind == Kind::Complex
    }

    /// What the library sees. With none, it sees bytes.
    #[inline]
    pub fn data_type(self) -> Option<DataType> {
        Some(match (self.kind, self.size) {
            (Kind::Int, 1) => DataType::I8,
            (Kind::Int, 2) => DataType::I16,
            (Kind::Int, 4) => DataType::I32,
            (Kind::Int, 8) => DataType::I64,
            (Kind::Uint | Kind::Bool, 1) => DataType::U8,
            (Kind::Uint, 2) => DataType::U16,
            (Kind::Uint, 4) => DataType::U32,
            (Kind::Uint, 8) => DataType::U64,
            (Kind::Bfloat, 2) => DataType::Bf16,
            (Kind::Float, 2) | (Kind::Complex, 4) => DataType::F16,
            (Kind::Float, 4) | (Kind::Complex, 8) => DataType::F32,
            (Kind::Float, 8) | (Kind::Complex, 16) => DataType::F64,
            _ => return None,
        })
    }

    /// How many of the library's elements one of these is.
    pub fn parts(self) -> usize {
        self.size / self.data_type().map_or(1, DataType::size)
    }

    /// The library's operation that does `op` on this type.
    #[inline]
    pub fn op_for(self, op: Op) -> Result<Op> {
        match (self.kind, op) {
            _ if self.data_type().is_none() => None,
            (Kind::Bool, Op::Sum | Op::Max | Op::Or) => Some(Op::Max),
            (Kind::Bool, Op::Prod | Op::Min | Op::And) => Some(Op::Min),
            (Kind::Bool, Op::Xor) | (Kind::Complex, Op::Sum | Op::Avg) => Some(op),
            (Kind::Bool | Kind::Complex, _) => None,
            _ => Some(op),
        }
        .ok_or_else(|| Failure::invalid(format_args!("{op} is not defined on {self}")))
    }
}

impl fmt::Display for Element {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let family = match self.kind {
            Kind::Int => "int",
            Kind::Uint => "uint",
            Kind::Float => "float",
            Kind::Bfloat => "bfloat",
            Kind::Complex => "complex",
            Kind::Bool => return f.write_str("bool"),
            Kind::Other => return write!(f, "plain {}-byte items", self.size),
        };
        write!(f, "{family}{}", self.size * 8)
    }
}
