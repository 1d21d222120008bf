//! Fast collective communication over verbs, shared memory and TCP, on host and GPU memory.
//!
//! Every rank of a job makes a [`Communicator`], and then the same collective calls in the same
//! order. Start the job with `ibcomm run`, `mpirun`, `srun` or `torchrun`; a program that is
//! started on its own is a world of one.
//!
//! ```
//! use ibcomm::{Communicator, Op};
//!
//! let mut comm = Communicator::from_env()?;
//!
//! let mut total = [0.0];
//! comm.allreduce(&[2.5_f32], &mut total, Op::Sum)?;
//! assert_eq!(total, [2.5 * comm.size() as f32]);
//!
//! // Peers and network adapters read a `Buffer` without a copy.
//! let mut gradients = comm.alloc::<f32>(1 << 20)?;
//! comm.allreduce_in_place(&mut gradients, Op::Avg)?;
//!
//! comm.close()?;
//! # Ok::<(), ibcomm::Error>(())
//! ```
//!
//! Every rank gets the same bits. Ranks that disagree about a call, and ranks that die, give an
//! [`Error`] that names them, never a hang or a wrong result. The others can then
//! [`shrink`](Communicator::shrink) the communicator and go on.
//!
//! | feature | adds |
//! |---|---|
//! | `verbs` | InfiniBand and RoCE links |
//! | `cuda`, `opencl` | device memory for [`Communicator::on`], in the modules of those names |
//! | `nvtx` | a named range for each call and its phases, in the `ibcomm` domain |

mod abort;
mod bell;
mod builder;
mod call;
mod calls;
mod communicator;
mod control;
mod engine;
mod error;
mod fork;
#[cfg(any(test, feature = "_fuzz"))]
mod fuzz;
mod geometry;
#[cfg(feature = "_log")]
mod log;
mod order;
mod settings;
mod startup;
mod stats;
mod sync;
mod trace;

pub use abort::AbortHandle;
pub use builder::Builder;
pub use bytemuck::Pod;
pub use calls::{OnDevice, OwnedBuffer, Request, RequestError, Scope, ScopeOnDevice};
pub use communicator::Communicator;
pub use error::{Error, ErrorKind, Result};
pub use ibcomm_bootstrap::{
    Bootstrap, BootstrapError, Launch, Launcher, Rendezvous, Token, WaitHook,
};
pub use ibcomm_collectives::Algorithm;
#[cfg(feature = "cuda")]
pub use ibcomm_cuda as cuda;
#[cfg(feature = "opencl")]
pub use ibcomm_opencl as opencl;
pub use ibcomm_pool::Buffer;
pub use ibcomm_reduce::{DataType, Element, Op, bf16, f16};
pub use ibcomm_staging::{
    DeviceError, DeviceMemory, DeviceMemoryMut, DeviceStream, OwnedDeviceMemory,
};
pub use ibcomm_transport::LinkKind;
pub use stats::Stats;

/// What sibling crates need. Not part of the stable interface.
#[doc(hidden)]
pub mod internal {
    pub use crate::calls::untyped;
    #[cfg(any(test, feature = "_simulation"))]
    pub use crate::engine::simulation::*;
    pub use crate::engine::{DEFAULT_CHUNK_BYTES, EAGER_BYTES};
    #[cfg(any(test, feature = "_fuzz"))]
    pub mod fuzz {
        pub use crate::fuzz::*;
    }
    #[cfg(feature = "_log")]
    pub use crate::log::start_log;
    pub use crate::settings::{ALL_LINKS, parse_duration, parse_size, parse_switch};
}
