//! Element types, reduction operations and SIMD kernels for ibcomm.
//!
//! The crate combines any number of slices element by element, in one pass over memory, with the
//! widest vector instructions that the CPU has.
//!
//! ```
//! use ibcomm_reduce::{Op, bf16, reduce, reduce_in_place};
//!
//! let mut mean = [0.0_f32; 2];
//! reduce(&[&[1.0, 2.0], &[2.0, 4.0], &[6.0, 6.0]], &mut mean, Op::Avg)?;
//! assert_eq!(mean, [3.0, 4.0]);
//!
//! // In bf16, 256 + 1 is 256. Nothing is lost here, since only the final sum is rounded.
//! let (mut total, one) = ([bf16::from_f32(256.0)], [bf16::ONE]);
//! reduce_in_place(&mut total, &[&one, &one], Op::Sum)?;
//! assert_eq!(total[0].to_f32(), 258.0);
//! # Ok::<(), ibcomm_reduce::ReduceError>(())
//! ```
//!
//! # Results
//!
//! The same input gives the same bits on every CPU:
//!
//! - Each element is the left fold of the sources, in their order.
//! - Integers wrap.
//! - [`struct@f16`] and [`bf16`] are reduced in `f32` and rounded once, at the end.
//! - [`Op::Min`] and [`Op::Max`] propagate NaN, and order -0 below +0.
//! - A NaN result is the canonical one: positive, quiet, with no payload.
//! - Rounding is to nearest, ties to even, and denormals are kept, whatever floating-point mode the
//!   calling thread has set.

#[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
compile_error!("ibcomm runs on x86-64 and aarch64");

mod caches;
mod data_type;
mod error;
mod instruction_set;
mod kernel;
mod op;
mod prefetch;
mod reference;
mod slices;
mod streaming;

pub use data_type::{DataType, Element};
pub use error::{ParseError, ReduceError, UnsupportedOp};
pub use half::{bf16, f16};
pub use instruction_set::{InstructionSet, instruction_set};
pub use op::Op;
pub use slices::{reduce, reduce_in_place};

/// For the other ibcomm crates. Not covered by semantic versioning.
#[doc(hidden)]
pub mod internal {
    pub use crate::caches::core_cache_bytes;
    pub use crate::kernel::float_mode::in_standard_float_mode;
    pub use crate::kernel::vector::CACHE_LINE;
    pub use crate::kernel::{Kernel, Output, Source};
    pub use crate::prefetch::{PREFETCH_BYTES, prefetch, prefetch_for_writing};
    pub use crate::streaming::{copy_streaming, copy_streaming_with, streaming_threshold};

    /// The plain scalar definition of every result, which tests hold the kernels to.
    pub mod reference {
        pub use crate::reference::{Source, fold, reduce, samples};
    }
}
