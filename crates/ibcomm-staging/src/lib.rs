//! The device trait, and the pipeline between device memory and links.
//!
//! ibcomm runs the same plans on device memory as on the host. This crate does their steps there:
//!
//! - A **send** copies a chunk to a slot, and gives the slot to the link once the copy is done.
//!   The slot is pinned pool memory, or, for a peer that has opened it, exported device memory.
//! - A **receive** or a **reduction** brings each peer's chunk to the device, unless it is there
//!   already, and queues a copy or one kernel behind it.
//!
//! Several chunks are at different stages at once, on several streams. Only the host ever waits
//! for another rank. `ibcomm-cuda` and `ibcomm-opencl` provide the devices; the public traits let
//! code work with either:
//!
//! ```
//! use ibcomm_staging::{DeviceMemoryMut, DeviceStream};
//!
//! fn synchronise<B>(stream: &impl DeviceStream<B>, gradients: &mut impl DeviceMemoryMut<B, Element = f32>) {
//!     // comm.on(stream).allreduce_in_place(gradients, Op::Avg)
//! }
//! ```

mod call;
mod caller;
mod device;
mod error;
#[cfg(any(test, feature = "_fuzz"))]
mod fuzz;
mod inbound;
mod ipc;
mod memory;
mod outbound;
mod queues;
mod stage;

pub use caller::{DeviceMemory, DeviceMemoryMut, DeviceStream, OwnedDeviceMemory};
pub use error::DeviceError;
pub use memory::Memory;

/// What sibling crates need. Not part of the stable interface.
#[doc(hidden)]
pub mod internal {
    /// Entry points for fuzzers.
    #[cfg(any(test, feature = "_fuzz"))]
    pub mod fuzz {
        pub use crate::fuzz::*;
    }
    pub use crate::call::{DeviceCall, DeviceJob, StageFault};
    pub use crate::caller::{RawMemory, RawStream};
    pub use crate::device::*;
    pub use crate::memory::{allocate_memory, locate_beside};
    pub use crate::queues::After;
    pub use crate::stage::{Role, Stage, StageOptions};
}
