//! The element types, as values and as a trait.

use std::fmt;
use std::str::FromStr;

use bytemuck::Pod;
use half::{bf16, f16};

/// The type of the elements in a reduction.
///
/// It prints as Rust spells it (`f32`, `bf16`), and parses from that or from the names of NCCL and
/// NumPy (`float`, `half`, `int32`, `bfloat16`), in any letter case.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum DataType {
    /// [`i8`]
    I8,
    /// [`i16`]
    I16,
    /// [`i32`]
    I32,
    /// [`i64`] and [`isize`]
    I64,
    /// [`u8`]
    U8,
    /// [`u16`]
    U16,
    /// [`u32`]
    U32,
    /// [`u64`] and [`usize`]
    U64,
    /// [`struct@f16`]: IEEE 754 half precision
    F16,
    /// [`bf16`]: the upper half of an `f32`
    Bf16,
    /// [`f32`]
    F32,
    /// [`f64`]
    F64,
}

impl DataType {
    /// Every type, in the order of declaration.
    #[doc(hidden)]
    pub const ALL: [DataType; 12] = [
        Self::I8,
        Self::I16,
        Self::I32,
        Self::I64,
        Self::U8,
        Self::U16,
        Self::U32,
        Self::U64,
        Self::F16,
        Self::Bf16,
        Self::F32,
        Self::F64,
    ];

    /// The bytes in one element.
    pub const fn size(self) -> usize {
        match self {
            Self::I8 | Self::U8 => 1,
            Self::I16 | Self::U16 | Self::F16 | Self::Bf16 => 2,
            Self::I32 | Self::U32 | Self::F32 => 4,
            Self::I64 | Self::U64 | Self::F64 => 8,
        }
    }

    /// The bytes in one element of an unfinished result: 16-bit floats accumulate in `f32`.
    #[doc(hidden)]
    pub const fn partial_size(self) -> usize {
        match self {
            Self::F16 | Self::Bf16 => 4,
            _ => self.size(),
        }
    }

    /// Whether this is a floating-point type.
    pub const fn is_float(self) -> bool {
        matches!(self, Self::F16 | Self::Bf16 | Self::F32 | Self::F64)
    }

    /// The type's own name, then the others that it goes by.
    const fn names(self) -> &'static [&'static str] {
        match self {
            Self::I8 => &["i8", "int8"],
            Self::I16 => &["i16", "int16"],
            Self::I32 => &["i32", "int32", "int"],
            Self::I64 => &["i64", "int64", "isize"],
            Self::U8 => &["u8", "uint8"],
            Self::U16 => &["u16", "uint16"],
            Self::U32 => &["u32", "uint32", "uint"],
            Self::U64 => &["u64", "uint64", "usize"],
            Self::F16 => &["f16", "float16", "fp16", "half"],
            Self::Bf16 => &["bf16", "bfloat16"],
            Self::F32 => &["f32", "float32", "fp32", "float"],
            Self::F64 => &["f64", "float64", "fp64", "double"],
        }
    }
}

impl fmt::Display for DataType {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(self.names()[0])
    }
}

impl FromStr for DataType {
    type Err = crate::ParseError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        crate::error::parse("data type", text, &Self::ALL, Self::names)
    }
}

/// A type that can be reduced: the integers of up to 64 bits, [`struct@f16`], [`bf16`], `f32` and
/// `f64`. The trait is sealed.
pub trait Element: Pod + Send + Sync + sealed::Sealed {
    /// The value that stands for this type.
    const TYPE: DataType;
}

mod sealed {
    pub trait Sealed {}
}

macro_rules! elements {
    ($($element:ty => $variant:ident),*) => {$(
        impl sealed::Sealed for $element {}

        impl Element for $element {
            const TYPE: DataType = DataType::$variant;
        }

        const _: () = assert!(size_of::<$element>() == DataType::$variant.size());
    )*};
}

elements!(i8 => I8, i16 => I16, i32 => I32, i64 => I64, isize => I64);
elements!(u8 => U8, u16 => U16, u32 => U32, u64 => U64, usize => U64);
elements!(f16 => F16, bf16 => Bf16, f32 => F32, f64 => F64);
