//! A rank's arrays, wherever they lie, and the library's calls on them.

#[cfg(any(feature = "cuda", feature = "opencl"))]
mod device;
mod host;

use std::fmt;
use std::time::Duration;

use anyhow::{Context, Result};
use ibcomm::{Communicator, DataType, Op};
use serde::Serialize;

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Device {
    Cpu,
    Cuda,
    Opencl,
}

/// The kinds of host memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Memory {
    /// The program's own memory
    Slice,
    /// The library's memory, which peers read without a copy
    Buffer,
}

/// One of a rank's two arrays. A call in place uses only the input.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Array {
    Input,
    Output,
}

/// One call of the library. What reads one array and writes another reads the input.
#[derive(Clone, Copy, Debug)]
pub enum Call {
    Allreduce { op: Op, into: Array },
    Broadcast { root: usize, array: Array },
    Send { to: usize },
    Recv { from: usize, into: Array },
    Barrier,
}

/// The type and lengths of a rank's arrays.
#[derive(Clone, Copy, Debug)]
pub struct Shape {
    pub data_type: DataType,
    /// The elements of the input, and of the output.
    pub lens: [usize; 2],
    pub memory: Memory,
}

/// An input and an output of one element type.
pub trait Arrays {
    /// Replaces all of an array by what `fill` writes.
    fn write(&mut self, array: Array, fill: &mut dyn FnMut(&mut [u8])) -> Result<()>;

    fn read(&mut self, array: Array) -> Result<&[u8]>;

    /// Makes `calls` so many times over, and returns how long that took.
    fn repeat(&mut self, comm: &mut Communicator, calls: &[Call], times: u32) -> Result<Duration>;
}

/// The body of [`Arrays::repeat`]. Host and device calls have the same names, but share no trait.
macro_rules! repeat {
    ($comm:ident, $target:expr, $input:ident, $output:ident, $calls:ident, $times:ident) => {{
        use $crate::memory::Array::{Input, Output};
        let start = std::time::Instant::now();
        for _ in 0..$times {
            for &call in $calls {
                match call {
                    Call::Allreduce { op, into: Input } => $target.allreduce_in_place($input, op),
                    Call::Allreduce { op, into: Output } => {
                        $target.allreduce(&*$input, $output, op)
                    }
                    Call::Broadcast { root, array: Input } => $target.broadcast($input, root),
                    Call::Broadcast { root, array: Output } => $target.broadcast($output, root),
                    Call::Send { to } => $target.send(&*$input, to),
                    Call::Recv { from, into: Input } => $target.recv($input, from),
                    Call::Recv { from, into: Output } => $target.recv($output, from),
                    Call::Barrier => $comm.barrier(),
                }?;
            }
        }
        Ok(start.elapsed())
    }};
}
use repeat;

/// Where a rank keeps its arrays: the host, or one GPU.
pub trait Place {
    fn name(&self) -> &str;

    fn alloc(&self, comm: &Communicator, shape: Shape) -> Result<Box<dyn Arrays>>;
}

impl Device {
    /// Opens device number `index`, modulo the number that there are.
    #[cfg_attr(not(any(feature = "cuda", feature = "opencl")), expect(unused_variables))]
    pub fn open(self, index: usize) -> Result<Box<dyn Place>> {
        match self {
            Self::Cpu => Ok(Box::new(host::Host)),
            #[cfg(feature = "cuda")]
            Self::Cuda => Ok(device::place(ibcomm::cuda::Session::open(index)?)),
            #[cfg(feature = "opencl")]
            Self::Opencl => Ok(device::place(ibcomm::opencl::Session::open(index)?)),
            #[cfg(not(all(feature = "cuda", feature = "opencl")))]
            _ => Err(crate::failure::not_built(self)),
        }
    }
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

/// Like `vec![0; len]`, but a length that is too great is an error.
fn zeroed<T: bytemuck::Zeroable>(len: usize) -> Result<Vec<T>> {
    let bytes = len.saturating_mul(size_of::<T>());
    let array = bytemuck::try_zeroed_vec(len).ok();
    array.with_context(|| format!("this host has no memory for an array of {bytes} bytes"))
}
