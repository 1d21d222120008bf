//! OpenCL device memory for ibcomm.
//!
//! A collective on an OpenCL device takes a command queue, in order or not, and memory of the
//! queue's context. Both may be [`opencl3`]'s own, or raw handles from elsewhere:
//!
//! | | from `opencl3` | part of a buffer, another type | raw |
//! |---|---|---|---|
//! | stream | [`CommandQueue`](opencl3::command_queue::CommandQueue) | | [`ExternalStream`] |
//! | memory | [`Buffer`](opencl3::memory::Buffer) | [`View`], [`ViewMut`] | [`View::from_raw`], [`ViewMut::from_raw`] |
//!
//! ```no_run
//! # use ibcomm_opencl::opencl3::{command_queue::CommandQueue, memory::Buffer};
//! # use ibcomm_opencl::{DeviceError, ViewMut};
//! # use ibcomm_reduce::bf16;
//! fn step(queue: &CommandQueue, bits: &mut Buffer<u16>) -> Result<(), DeviceError> {
//!     let mut gradients = ViewMut::new(bits)?.cast::<bf16>()?.slice(..1000)?;
//!     // With a communicator: comm.on(queue).allreduce_in_place(&mut gradients, Op::Sum)?;
//!     Ok(())
//! }
//! ```
//!
//! A program with no OpenCL code of its own needs only a [`Session`]:
//!
//! ```no_run
//! let session = ibcomm_opencl::Session::open(0)?;
//! let mut counts = session.alloc::<u32>(2)?;
//! session.upload(&mut counts, &[7, 11])?;
//! # Ok::<(), ibcomm_opencl::DeviceError>(())
//! ```
//!
//! Building needs no SDK: `libOpenCL.so.1` is opened at run time. The device needs OpenCL 1.2 and
//! a compiler, which the first reduction of each element type runs.
//!
//! Results have the same bits as the host's. A reduction is refused where the device can't promise
//! that: floats if it flushes denormals, `f64` if it has none, and an average if its division is
//! not correctly rounded.
//!
//! OpenCL can neither share memory between processes nor pin memory that it did not allocate, so
//! data always passes through the host, at the speed of the driver's ordinary copies.

mod accelerator;
mod arithmetic;
mod discovery;
mod driver;
mod kernels;
mod memory;
mod queue;
mod session;
mod span;
mod stream;
mod view;

pub use ibcomm_staging::DeviceError;
pub use opencl3;
pub use session::{Memory, Session};
pub use stream::ExternalStream;
pub use view::{View, ViewMut};

/// Marks streams and memory as OpenCL's, so that they can't be mixed with another device's.
#[derive(Clone, Copy, Debug)]
pub enum OpenCl {}
