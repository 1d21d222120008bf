//! A GPU, a stream and memory, for programs with no CUDA code of their own.

use std::sync::Arc;

use bytemuck::Pod;
use cust::stream::{Stream, StreamFlags};
use ibcomm_staging::internal::{Device, allocate_memory, locate_beside};
use ibcomm_staging::{DeviceError, DeviceMemory, DeviceMemoryMut};

use crate::Cuda;
use crate::context::gpu_count;
use crate::driver::{Failure, call, failed, sys};
use crate::gpu::Gpu;
use crate::memory::OwnedMemory;

/// One GPU and a stream on it. Its methods work on any thread, and need no current context.
#[derive(Debug)]
pub struct Session {
    // Dropped before the context that it lives in.
    stream: Stream,
    gpu: Arc<Gpu>,
}

impl Session {
    /// Opens GPU number `index`, modulo the number of GPUs, so that a local rank will do.
    pub fn open(index: usize) -> Result<Self, DeviceError> {
        let gpu = Gpu::open(index % gpu_count()?)?;
        let stream = {
            let _entered = gpu.context.enter()?;
            Stream::new(StreamFlags::DEFAULT, None).map_err(failed("cuStreamCreate"))?
        };
        Ok(Self { stream, gpu })
    }

    /// The stream to pass to a collective.
    pub fn stream(&self) -> &Stream {
        &self.stream
    }

    /// The GPU's name, such as `cuda:0 (NVIDIA H100)`.
    pub fn name(&self) -> &str {
        self.gpu.name()
    }

    /// Allocates `len` elements, all zero.
    pub fn alloc<T: Pod>(&self, len: usize) -> Result<Memory<T>, DeviceError> {
        let zeroed = |bytes| {
            let memory = OwnedMemory::new(&self.gpu.context, bytes)?;
            // SAFETY: the range is the new allocation, which outlives `run`.
            self.run(|stream| unsafe { call!(cuMemsetD8Async(memory.address, 0, bytes, stream)) })?;
            Ok(memory)
        };
        // SAFETY: it allocates that many bytes on a GPU.
        unsafe { allocate_memory(len, zeroed) }
    }

    /// Copies `from` to device memory of the same length, and waits until it is there.
    pub fn upload<T: Pod>(
        &self,
        to: &mut impl DeviceMemoryMut<Cuda, Element = T>,
        from: &[T],
    ) -> Result<(), DeviceError> {
        let Some(to) = locate_beside(&*self.gpu, to, from)? else { return Ok(()) };
        let (from, bytes) = (from.as_ptr().cast(), size_of_val(from));
        // SAFETY: both ranges are that long, and stay borrowed until `run` has waited.
        self.run(|stream| unsafe { call!(cuMemcpyHtoDAsync_v2(to.offset, from, bytes, stream)) })
    }

    /// Copies device memory to a slice of the same length, after the work on the session's stream.
    pub fn download<T: Pod>(
        &self,
        from: &impl DeviceMemory<Cuda, Element = T>,
        to: &mut [T],
    ) -> Result<(), DeviceError> {
        let Some(from) = locate_beside(&*self.gpu, from, to)? else { return Ok(()) };
        let (bytes, to) = (size_of_val(to), to.as_mut_ptr().cast());
        // SAFETY: both ranges are that long, and stay borrowed until `run` has waited.
        self.run(|stream| unsafe { call!(cuMemcpyDtoHAsync_v2(to, from.offset, bytes, stream)) })
    }

    /// Queues work on the stream, and waits for it.
    fn run(
        &self,
        work: impl FnOnce(sys::CUstream) -> Result<(), Failure>,
    ) -> Result<(), DeviceError> {
        let _entered = self.gpu.context.enter()?;
        let stream = self.stream.as_inner().cast();
        work(stream)?;
        // SAFETY: the stream lives as long as `self`.
        Ok(unsafe { call!(cuStreamSynchronize(stream)) }?)
    }
}

/// Device memory from [`Session::alloc`], which is freed when dropped. It may outlive the session.
pub type Memory<T> = ibcomm_staging::Memory<Cuda, T>;
