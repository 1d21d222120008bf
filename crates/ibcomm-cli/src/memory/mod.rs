//! A rank's arrays, wherever they lie, and the library's calls on them.

#[cfg(any(feature = "cuda", feature = "opencl"))]
mod device;
mod host;

use std::fmt;
use std::time::Duration;

use anyhow::{Context, Result};
use ibcomm::{Communicator, DataType, Op};
use serde::Serialize;

use crate::collective::Collective;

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

/// One call of the library. It ignores the arguments that its collective lacks.
#[derive(Clone, Debug)]
pub struct Call {
    pub collective: Collective,
    pub in_place: bool,
    /// The lengths of uneven parts. The second list is what an alltoall receives.
    pub counts: Option<[Vec<usize>; 2]>,
    pub op: Op,
    pub root: usize,
    pub to: usize,
    pub from: usize,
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

    /// Makes `call` so many times over, and returns how long that took.
    fn repeat(&mut self, comm: &mut Communicator, call: &Call, times: u32) -> Result<Duration>;
}

/// The body of [`Arrays::repeat`]. Host and device calls have the same names, but share no trait.
macro_rules! repeat {
    ($comm:ident, $target:expr, $input:ident, $output:ident, $call:ident, $times:ident) => {{
        use $crate::collective::Collective::*;
        let &Call { collective, in_place, ref counts, op, root, to, from } = $call;
        let start = std::time::Instant::now();
        for _ in 0..$times {
            match (collective, counts, in_place) {
                (Allreduce, _, false) => $target.allreduce(&*$input, $output, op),
                (Allreduce, _, true) => $target.allreduce_in_place($input, op),
                (Broadcast, _, false) => $target.broadcast($output, root),
                (Broadcast, _, true) => $target.broadcast($input, root),
                (Reduce, _, false) => $target.reduce(&*$input, $output, op, root),
                (Reduce, _, true) => $target.reduce_in_place($input, op, root),
                (ReduceScatter, None, false) => $target.reduce_scatter(&*$input, $output, op),
                (ReduceScatter, None, true) => $target.reduce_scatter_in_place($input, op),
                (ReduceScatter, Some([counts, _]), false) => {
                    $target.reduce_scatter_uneven(&*$input, $output, counts, op)
                }
                (ReduceScatter, Some([counts, _]), true) => {
                    $target.reduce_scatter_uneven_in_place($input, counts, op)
                }
                (Allgather, None, false) => $target.allgather(&*$input, $output),
                (Allgather, None, true) => $target.allgather_in_place($input),
                (Allgather, Some([counts, _]), false) => {
                    $target.allgather_uneven(&*$input, $output, counts)
                }
                (Allgather, Some([counts, _]), true) => {
                    $target.allgather_uneven_in_place($input, counts)
                }
                (Alltoall, None, false) => $target.alltoall(&*$input, $output),
                (Alltoall, None, true) => $target.alltoall_in_place($input),
                (Alltoall, Some([sent, received]), _) => {
                    $target.alltoall_uneven(&*$input, $output, sent, received)
                }
                (Gather, None, false) => $target.gather(&*$input, $output, root),
                (Gather, None, true) => $target.gather_in_place($input, root),
                (Gather, Some([counts, _]), false) => {
                    $target.gather_uneven(&*$input, $output, counts, root)
                }
                (Gather, Some([counts, _]), true) => {
                    $target.gather_uneven_in_place($input, counts, root)
                }
                (Scatter, None, false) => $target.scatter(&*$input, $output, root),
                (Scatter, None, true) => $target.scatter_in_place($input, root),
                (Scatter, Some([counts, _]), false) => {
                    $target.scatter_uneven(&*$input, $output, counts, root)
                }
                (Scatter, Some([counts, _]), true) => {
                    $target.scatter_uneven_in_place($input, counts, root)
                }
                (Sendrecv, ..) => $target.sendrecv(&*$input, $output, to, from),
                (Barrier, ..) => $comm.barrier(),
            }?;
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
