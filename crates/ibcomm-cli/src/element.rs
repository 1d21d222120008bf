//! From a [`DataType`] to the Rust type that it stands for, and from numbers to its bytes.

use anyhow::{Result, ensure};
use ibcomm::{DataType, Op, bf16, f16};

/// Evaluates `$body` with `$T` standing for the Rust type of `$data_type`.
macro_rules! with_element {
    ($data_type:expr, $T:ident => $body:expr) => {
        $crate::element::with_element!($data_type, $T => $body;
            I8 i8, I16 i16, I32 i32, I64 i64, U8 u8, U16 u16, U32 u32, U64 u64,
            F16 ibcomm::f16, Bf16 ibcomm::bf16, F32 f32, F64 f64)
    };
    ($data_type:expr, $T:ident => $body:expr; $($variant:ident $element:ty),*) => {
        match $data_type {
            $(ibcomm::DataType::$variant => {
                type $T = $element;
                $body
            })*
            other => unreachable!("{other} is newer than this program"),
        }
    };
}
pub(crate) use with_element;

pub fn require_support(op: Op, data_type: DataType) -> Result<()> {
    let needed = if data_type.is_float() { "an integer" } else { "a floating-point" };
    ensure!(op.supports(data_type), "{op} is not defined on {data_type}: give -d {needed} type");
    Ok(())
}

/// The bits of `value`, rounded to a floating-point type.
pub fn float_bits(data_type: DataType, value: f64) -> u64 {
    match data_type {
        DataType::F16 => f16::from_f64(value).to_bits().into(),
        DataType::Bf16 => bf16::from_f64(value).to_bits().into(),
        DataType::F32 => (value as f32).to_bits().into(),
        _ => value.to_bits(),
    }
}

/// The value that `bits` stand for in a floating-point type.
pub fn float_value(data_type: DataType, bits: u64) -> f64 {
    match data_type {
        DataType::F16 => f16::from_bits(bits as u16).into(),
        DataType::Bf16 => bf16::from_bits(bits as u16).into(),
        DataType::F32 => f32::from_bits(bits as u32).into(),
        _ => f64::from_bits(bits),
    }
}

/// The bits in the significand of a floating-point type.
pub fn precision(data_type: DataType) -> u32 {
    match data_type {
        DataType::F16 => f16::MANTISSA_DIGITS,
        DataType::Bf16 => bf16::MANTISSA_DIGITS,
        DataType::F32 => f32::MANTISSA_DIGITS,
        _ => f64::MANTISSA_DIGITS,
    }
}

/// The type in which floats of this type are added and multiplied.
pub fn accumulator(data_type: DataType) -> DataType {
    if data_type == DataType::F64 { DataType::F64 } else { DataType::F32 }
}

/// Fills `elements` with the low bytes of each of `bits`.
pub fn store(data_type: DataType, bits: impl Iterator<Item = u64>, elements: &mut [u8]) {
    fn store_as<const SIZE: usize>(bits: impl Iterator<Item = u64>, elements: &mut [u8]) {
        for (element, bits) in elements.as_chunks_mut::<SIZE>().0.iter_mut().zip(bits) {
            element.copy_from_slice(&bits.to_le_bytes()[..SIZE]);
        }
    }
    match data_type.size() {
        1 => store_as::<1>(bits, elements),
        2 => store_as::<2>(bits, elements),
        4 => store_as::<4>(bits, elements),
        _ => store_as::<8>(bits, elements),
    }
}

/// The bits of one element.
pub fn load(element: &[u8]) -> u64 {
    element.iter().rfold(0, |bits, &byte| bits << 8 | u64::from(byte))
}

/// One element, as a number in text.
pub fn show(data_type: DataType, element: &[u8]) -> String {
    with_element!(data_type, T => format!("{:?}", bytemuck::pod_read_unaligned::<T>(element)))
}

/// The elements of a result that are wrong: how many, and the first few.
#[derive(Debug, Default)]
pub struct Differences {
    pub count: u64,
    pub first: Vec<String>,
}

impl Differences {
    const SHOWN: usize = 5;

    pub fn add(&mut self, data_type: DataType, index: usize, found: &[u8], expected: &[u8]) {
        self.count += 1;
        if self.first.len() < Self::SHOWN {
            let (found, expected) = (show(data_type, found), show(data_type, expected));
            self.first.push(format!("element {index} is {found}, expected {expected}"));
        }
    }

    /// Adds the elements whose bits differ, in a run that starts at element `start`.
    pub fn compare(&mut self, data_type: DataType, start: usize, found: &[u8], expected: &[u8]) {
        if found != expected {
            let pairs = found.chunks(data_type.size()).zip(expected.chunks(data_type.size()));
            for (index, (found, expected)) in (start..).zip(pairs).filter(|(_, (a, b))| a != b) {
                self.add(data_type, index, found, expected);
            }
        }
    }
}
