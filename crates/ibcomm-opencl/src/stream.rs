//! The caller's command queues.

use std::marker::PhantomData;
use std::mem::ManuallyDrop;
use std::ptr;
use std::sync::Arc;

use ibcomm_staging::internal::{Device, RawStream, StreamHandle};
use ibcomm_staging::{DeviceError, DeviceStream};
use opencl3::command_queue::CommandQueue;
use opencl3::types::cl_command_queue;

use crate::OpenCl;
use crate::accelerator::Accelerator;

/// Wraps a queue without owning it.
///
/// # Safety
///
/// The queue must be live while the result is in use.
pub(crate) unsafe fn borrow_queue(handle: StreamHandle) -> ManuallyDrop<CommandQueue> {
    // Only launches look at the number of dimensions, and every device has one.
    ManuallyDrop::new(CommandQueue::new(ptr::with_exposed_provenance_mut(handle.0), 1))
}

impl DeviceStream<OpenCl> for CommandQueue {}

// SAFETY: a `CommandQueue` owns its handle, and `device` is the device of that handle.
unsafe impl RawStream<OpenCl> for CommandQueue {
    fn device(&self) -> Result<Arc<dyn Device>, DeviceError> {
        Ok(Accelerator::of_queue(self)?)
    }

    fn handle(&self) -> StreamHandle {
        StreamHandle(self.get().expose_provenance())
    }
}

/// A command queue that other code owns.
#[derive(Clone, Debug)]
pub struct ExternalStream<'a> {
    accelerator: Arc<Accelerator>,
    handle: StreamHandle,
    queue: PhantomData<&'a CommandQueue>,
}

impl ExternalStream<'_> {
    /// Wraps a `cl_command_queue`, in order or not. Null is refused.
    ///
    /// # Safety
    ///
    /// The queue must stay live while the result, or a clone of it, is in use.
    pub unsafe fn from_raw(queue: cl_command_queue) -> Result<Self, DeviceError> {
        if queue.is_null() {
            return Err(DeviceError::InvalidArgument("the command queue is null".into()));
        }
        let handle = StreamHandle(queue.expose_provenance());
        // SAFETY: the caller vouches for the queue.
        let queue = unsafe { borrow_queue(handle) };
        Ok(Self { accelerator: Accelerator::of_queue(&queue)?, handle, queue: PhantomData })
    }
}

impl DeviceStream<OpenCl> for ExternalStream<'_> {}

// SAFETY: `from_raw` found the queue's device, and its caller vouches for the queue's lifetime.
unsafe impl RawStream<OpenCl> for ExternalStream<'_> {
    fn device(&self) -> Result<Arc<dyn Device>, DeviceError> {
        Ok(self.accelerator.clone())
    }

    fn handle(&self) -> StreamHandle {
        self.handle
    }
}
