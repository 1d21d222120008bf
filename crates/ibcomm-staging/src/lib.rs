//! The device trait, and the pipeline between device memory and links.

mod caller;
mod device;
mod error;

pub use caller::{DeviceMemory, DeviceMemoryMut, DeviceStream};
pub use error::DeviceError;

/// What sibling crates need. Not part of the stable interface.
#[doc(hidden)]
pub mod internal {
    pub use crate::caller::{RawMemory, RawStream};
    pub use crate::device::*;
}
