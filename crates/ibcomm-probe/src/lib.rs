//! Finds the OFED, Winverbs, CUDA, NVTX, OpenCL and MPI SDKs, for build scripts and tools.
//!
//! Each SDK has one function. It returns what it found, or an [`Error`] that lists every place it
//! tried and says what to install. A variable that points at nothing is an error, never a reason
//! to look elsewhere.
//!
//! ```no_run
//! use ibcomm_probe::{Cuda, Environment};
//!
//! for variable in Cuda::VARIABLES {
//!     println!("cargo::rerun-if-env-changed={variable}");
//! }
//! match ibcomm_probe::cuda(&Environment::current()) {
//!     Ok(cuda) => println!("CUDA {} at {}", cuda.version(), cuda.nvcc().display()),
//!     Err(error) => eprintln!("{error}"),
//! }
//! ```

#![forbid(unsafe_code)]

mod cuda;
mod environment;
mod error;
mod mpi;
mod nvtx;
mod ofed;
mod opencl;
mod pkg_config;
mod search;
mod version;
mod winverbs;

#[doc(hidden)]
pub mod internal;

pub use cuda::{Cuda, cuda};
pub use environment::Environment;
pub use error::{Attempt, Error};
pub use mpi::{Mpi, mpi};
pub use nvtx::{Nvtx, nvtx};
pub use ofed::{Ofed, ofed};
pub use opencl::{OpenCl, opencl};
pub use version::Version;
pub use winverbs::{Winverbs, winverbs};
