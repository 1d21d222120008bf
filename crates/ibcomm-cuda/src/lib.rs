//! CUDA device memory for ibcomm.
//!
//! A collective on a GPU takes a stream and device memory. Both may be [`cust`]'s own, or raw
//! handles from elsewhere:
//!
//! | | from `cust` | part of a buffer, `f16`, `bf16` | raw |
//! |---|---|---|---|
//! | stream | [`Stream`](cust::stream::Stream) | | [`ExternalStream`] |
//! | memory | [`DeviceBuffer`](cust::memory::DeviceBuffer), [`DeviceSlice`](cust::memory::DeviceSlice) | [`View`], [`ViewMut`] | [`View::from_raw`], [`ViewMut::from_raw`] |
//!
//! ```no_run
//! use ibcomm_cuda::cust::prelude::*;
//! use ibcomm_cuda::{ViewMut, cust};
//!
//! let _context = cust::quick_init()?;
//! let stream = Stream::new(StreamFlags::DEFAULT, None)?;
//! let mut bits = DeviceBuffer::<u16>::zeroed(4096)?;
//! let mut gradients = ViewMut::new(&mut bits)?.cast::<half::bf16>()?.slice(..1000)?;
//! // With a communicator: comm.on(&stream).allreduce_in_place(&mut gradients, Op::Sum)?;
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! A program with no CUDA code of its own needs only a [`Session`]:
//!
//! ```no_run
//! let session = ibcomm_cuda::Session::open(0)?;
//! let mut memory = session.alloc::<f32>(3)?;
//! session.upload(&mut memory, &[1.0, 2.0, 3.0])?;
//! let mut back = [0.0; 3];
//! session.download(&memory, &mut back)?;
//! # Ok::<(), ibcomm_cuda::DeviceError>(())
//! ```
//!
//! Everything runs in the GPU's primary context, the one that `cust`, the CUDA runtime and PyTorch
//! use. The calling thread's current context is left as it was.
//!
//! Building needs a CUDA toolkit and libclang. A program that uses this crate links the driver, so
//! it starts only where `libcuda.so.1` is installed.

mod context;
mod driver;
mod gpu;
mod ipc;
mod kernels;
mod launch;
mod memory;
mod pin;
mod pointer;
mod queue;
mod session;
mod stream;
mod view;

pub use cust;
pub use ibcomm_staging::DeviceError;
pub use session::{Memory, Session};
pub use stream::ExternalStream;
pub use view::{View, ViewMut};

/// Marks streams and memory as CUDA's, so that they can't be mixed with another device's.
#[derive(Clone, Copy, Debug)]
pub enum Cuda {}
