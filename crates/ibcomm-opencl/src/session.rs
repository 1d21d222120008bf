//! A device, a queue and memory, for programs with no OpenCL code of their own.

use std::sync::Arc;

use bytemuck::Pod;
use ibcomm_staging::internal::{Device, allocate_memory, locate_beside};
use ibcomm_staging::{DeviceError, DeviceMemory, DeviceMemoryMut};
use opencl3::command_queue::CommandQueue;

use crate::OpenCl;
use crate::accelerator::Accelerator;
use crate::driver::failed;
use crate::memory::OwnedMemory;
use crate::queue::{start_download, start_upload};

/// One device and an in-order queue on it. Sessions on one device share a context, so each can use
/// the others' memory.
#[derive(Debug)]
pub struct Session {
    queue: CommandQueue,
    accelerator: Arc<Accelerator>,
}

impl Session {
    /// Opens device number `index`, modulo the number of devices, so that a local rank will do.
    ///
    /// The devices are the GPUs of all platforms. Only where there is none do the others count.
    pub fn open(index: usize) -> Result<Self, DeviceError> {
        let accelerator = Accelerator::open(index)?;
        Ok(Self { queue: accelerator.command_queue()?, accelerator })
    }

    /// The queue to pass to a collective.
    pub fn stream(&self) -> &CommandQueue {
        &self.queue
    }

    /// The device's name, such as `opencl:0 (NVIDIA H100)`.
    pub fn name(&self) -> &str {
        self.accelerator.name()
    }

    /// Allocates `len` elements, all zero.
    pub fn alloc<T: Pod>(&self, len: usize) -> Result<Memory<T>, DeviceError> {
        // SAFETY: it makes a writable buffer of that many bytes.
        unsafe { allocate_memory(len, |bytes| OwnedMemory::new(&self.accelerator, bytes, bytes)) }
    }

    /// Copies `from` to device memory of the same length, and waits until it is there.
    pub fn upload<T: Pod>(
        &self,
        to: &mut impl DeviceMemoryMut<OpenCl, Element = T>,
        from: &[T],
    ) -> Result<(), DeviceError> {
        let Some(to) = locate_beside(&*self.accelerator, to, from)? else { return Ok(()) };
        // SAFETY: both ranges are that long, and stay borrowed until the copy has ended.
        let copy =
            unsafe { start_upload(&self.queue, from.as_ptr().cast(), to, size_of_val(from)) };
        copy?.wait().map_err(failed("clWaitForEvents"))
    }

    /// Copies device memory to a slice of the same length, after the work on the session's queue.
    pub fn download<T: Pod>(
        &self,
        from: &impl DeviceMemory<OpenCl, Element = T>,
        to: &mut [T],
    ) -> Result<(), DeviceError> {
        let Some(from) = locate_beside(&*self.accelerator, from, to)? else { return Ok(()) };
        let (bytes, to) = (size_of_val(to), to.as_mut_ptr().cast());
        // SAFETY: both ranges are that long, and stay borrowed until the copy has ended.
        let copy = unsafe { start_download(&self.queue, from, to, bytes) };
        copy?.wait().map_err(failed("clWaitForEvents"))
    }
}

/// Device memory from [`Session::alloc`], which is freed when dropped. It may outlive the session.
pub type Memory<T> = ibcomm_staging::Memory<OpenCl, T>;
