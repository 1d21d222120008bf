//! Element types and operations. Their numbers never meet, so that swapped arguments are refused.

use std::ffi::c_int;
use std::mem::MaybeUninit;

use ibcomm::{DataType, Op, Result};

use self::ibcomm_data_type_t::*;
use self::ibcomm_op_t::*;
use crate::arguments::invalid;

/// The type of a call's elements. Buffers must be aligned to it.
#[repr(i32)]
#[derive(Clone, Copy)]
pub enum ibcomm_data_type_t {
    /// Plain bytes, such as those of structures. They can be moved, but not reduced.
    IBCOMM_BYTE = 1,
    IBCOMM_I8 = 2,
    IBCOMM_I16 = 3,
    IBCOMM_I32 = 4,
    IBCOMM_I64 = 5,
    IBCOMM_U8 = 6,
    IBCOMM_U16 = 7,
    IBCOMM_U32 = 8,
    IBCOMM_U64 = 9,
    /// IEEE 754 half precision. It is reduced as `float`, and rounded once.
    IBCOMM_F16 = 10,
    /// The upper half of a `float`. It is reduced as `float`, and rounded once.
    IBCOMM_BF16 = 11,
    /// `float`.
    IBCOMM_F32 = 12,
    /// `double`.
    IBCOMM_F64 = 13,
}

/// How elements are reduced. Integers wrap. In a minimum or maximum a NaN wins, and -0 is below +0.
#[repr(i32)]
#[derive(Clone, Copy)]
pub enum ibcomm_op_t {
    IBCOMM_SUM = 101,
    IBCOMM_PROD = 102,
    IBCOMM_MIN = 103,
    IBCOMM_MAX = 104,
    /// The sum divided by the number of ranks. For floats only.
    IBCOMM_AVG = 105,
    /// Bitwise, for integers only, as are the next two.
    IBCOMM_AND = 106,
    IBCOMM_OR = 107,
    IBCOMM_XOR = 108,
}

const DATA_TYPES: [(ibcomm_data_type_t, Option<DataType>); DataType::ALL.len() + 1] = [
    (IBCOMM_BYTE, None),
    (IBCOMM_I8, Some(DataType::I8)),
    (IBCOMM_I16, Some(DataType::I16)),
    (IBCOMM_I32, Some(DataType::I32)),
    (IBCOMM_I64, Some(DataType::I64)),
    (IBCOMM_U8, Some(DataType::U8)),
    (IBCOMM_U16, Some(DataType::U16)),
    (IBCOMM_U32, Some(DataType::U32)),
    (IBCOMM_U64, Some(DataType::U64)),
    (IBCOMM_F16, Some(DataType::F16)),
    (IBCOMM_BF16, Some(DataType::Bf16)),
    (IBCOMM_F32, Some(DataType::F32)),
    (IBCOMM_F64, Some(DataType::F64)),
];

const OPS: [(ibcomm_op_t, Op); Op::ALL.len()] = [
    (IBCOMM_SUM, Op::Sum),
    (IBCOMM_PROD, Op::Prod),
    (IBCOMM_MIN, Op::Min),
    (IBCOMM_MAX, Op::Max),
    (IBCOMM_AVG, Op::Avg),
    (IBCOMM_AND, Op::And),
    (IBCOMM_OR, Op::Or),
    (IBCOMM_XOR, Op::Xor),
];

// C may pass any number for an enumeration, which a Rust one must never hold. So they arrive in a
// `MaybeUninit`, which the header does not show.

/// # Safety
///
/// `given` must hold some number.
#[inline]
pub unsafe fn data_type(given: MaybeUninit<ibcomm_data_type_t>) -> Result<Option<DataType>> {
    // SAFETY: the same contract.
    let number: c_int = unsafe { std::mem::transmute(given) };
    let known = DATA_TYPES.iter().find(|(name, _)| *name as c_int == number).map(|it| it.1);
    known.ok_or_else(|| invalid(format_args!("`data_type` is {number}, no ibcomm_data_type_t")))
}

/// # Safety
///
/// `given` must hold some number.
#[inline]
pub unsafe fn op(given: MaybeUninit<ibcomm_op_t>) -> Result<Op> {
    // SAFETY: the same contract.
    let number: c_int = unsafe { std::mem::transmute(given) };
    let known = OPS.iter().find(|(name, _)| *name as c_int == number).map(|it| it.1);
    known.ok_or_else(|| invalid(format_args!("`op` is {number}, no ibcomm_op_t")))
}
