//! Device memory that the library owns.

use std::ptr;

use ibcomm_staging::DeviceError;
use ibcomm_staging::internal::{Allocation, Device, DevicePtr, ExportHandle};
use opencl3::error_codes::{
    CL_INVALID_BUFFER_SIZE, CL_MEM_OBJECT_ALLOCATION_FAILURE, CL_OUT_OF_HOST_MEMORY,
    CL_OUT_OF_RESOURCES, ClError,
};
use opencl3::memory::{Buffer, CL_MEM_READ_WRITE, ClMem};

use crate::accelerator::Accelerator;
use crate::driver::{Object, failed};

#[derive(Debug)]
pub(crate) struct OwnedMemory(Buffer<u8>);

impl OwnedMemory {
    /// Allocates `len` bytes, and clears the first `zeroed`. That is at least one, since drivers
    /// put off allocating, and so running out of memory, until a buffer is first used.
    pub(crate) fn new(on: &Accelerator, len: usize, zeroed: usize) -> Result<Self, DeviceError> {
        let explain = |call| {
            move |code: ClError| match code.0 {
                CL_INVALID_BUFFER_SIZE
                | CL_MEM_OBJECT_ALLOCATION_FAILURE
                | CL_OUT_OF_HOST_MEMORY
                | CL_OUT_OF_RESOURCES => {
                    DeviceError::OutOfMemory { device: on.name().into(), bytes: len }
                }
                _ => failed(call)(code),
            }
        };
        // SAFETY: no host memory is given.
        let mut buffer =
            unsafe { Buffer::create(&on.context, CL_MEM_READ_WRITE, len, ptr::null_mut()) }
                .map_err(explain("clCreateBuffer"))?;
        let queue = on.command_queue()?;
        // SAFETY: nothing else knows the buffer yet, and the driver checks the range.
        unsafe { queue.enqueue_fill_buffer(&mut buffer, &[0_u8], 0, zeroed, &[]) }
            .and_then(|cleared| cleared.wait())
            .map_err(explain("clEnqueueFillBuffer"))?;
        Ok(Self(buffer))
    }
}

impl Allocation for OwnedMemory {
    fn start(&self) -> DevicePtr {
        Object(self.0.get()).byte(0)
    }

    fn export(&self) -> Result<ExportHandle, DeviceError> {
        Err(not_shareable())
    }
}

pub(crate) fn not_shareable() -> DeviceError {
    DeviceError::Unsupported("OpenCL can't share memory between processes".into())
}
