//! Element types, reduction operations and SIMD kernels for ibcomm.

mod data_type;
mod error;
mod op;

pub use data_type::{DataType, Element};
pub use error::{ParseError, UnsupportedOp};
pub use half::{bf16, f16};
pub use op::Op;
