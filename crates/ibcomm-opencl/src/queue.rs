//! An in-order command queue of the library's own. Its commands' events serve as its marks.

use std::collections::VecDeque;
use std::ptr;
use std::sync::Arc;

use ibcomm_staging::DeviceError;
use ibcomm_staging::internal::{DevicePtr, Fold, Mark, Queue, StreamHandle};
use opencl3::command_queue::{
    CommandQueue, enqueue_copy_buffer, enqueue_read_buffer, enqueue_write_buffer,
};
use opencl3::event::{CL_COMPLETE, Event};
use opencl3::types::CL_NON_BLOCKING;

use crate::driver::{Object, failed};
use crate::kernels::Kernels;
use crate::stream::borrow_queue;

/// More commands than a pipeline keeps outstanding, so that their list seldom has to grow.
const INITIAL_COMMANDS: usize = 256;

/// Queues a copy to the host.
///
/// # Safety
///
/// Both ranges must be valid, and be left alone, until the event is complete.
pub(crate) unsafe fn start_download(
    queue: &CommandQueue,
    from: DevicePtr,
    to: *mut u8,
    len: usize,
) -> Result<Event, DeviceError> {
    let (queue, buffer, at) = (queue.get(), Object::of(from).0, from.offset as usize);
    // SAFETY: the caller vouches for both ranges.
    unsafe {
        enqueue_read_buffer(queue, buffer, CL_NON_BLOCKING, at, len, to.cast(), 0, ptr::null())
    }
    .map(Event::new)
    .map_err(failed("clEnqueueReadBuffer"))
}

/// Queues a copy to the device.
///
/// # Safety
///
/// As for [`start_download`].
pub(crate) unsafe fn start_upload(
    queue: &CommandQueue,
    from: *const u8,
    to: DevicePtr,
    len: usize,
) -> Result<Event, DeviceError> {
    let (queue, buffer, at) = (queue.get(), Object::of(to).0, to.offset as usize);
    // SAFETY: the caller vouches for both ranges.
    unsafe {
        enqueue_write_buffer(queue, buffer, CL_NON_BLOCKING, at, len, from.cast(), 0, ptr::null())
    }
    .map(Event::new)
    .map_err(failed("clEnqueueWriteBuffer"))
}

/// A command that has not been seen to end.
struct Command {
    event: Event,
    /// The last mark that is passed once it has ended.
    passes: Mark,
}

pub(crate) struct ClQueue {
    /// Oldest first.
    outstanding: VecDeque<Command>,
    marked: Mark,
    reached: Mark,
    queue: CommandQueue,
    kernels: Arc<Kernels>,
}

impl ClQueue {
    pub(crate) fn new(queue: CommandQueue, kernels: Arc<Kernels>) -> Self {
        let outstanding = VecDeque::with_capacity(INITIAL_COMMANDS);
        Self { outstanding, marked: 0, reached: 0, queue, kernels }
    }

    fn track(&mut self, queued: Result<Event, DeviceError>) -> Result<(), DeviceError> {
        self.outstanding.push_back(Command { event: queued?, passes: self.marked });
        Ok(())
    }
}

impl Queue for ClQueue {
    unsafe fn mark_on(&mut self, stream: StreamHandle) -> Result<Mark, DeviceError> {
        // SAFETY: the caller vouches for the stream.
        let theirs = unsafe { borrow_queue(stream) };
        // SAFETY: there is no event to be invalid. With none, a marker follows all earlier
        // commands, on an out-of-order queue too.
        let marker = unsafe { theirs.enqueue_marker_with_wait_list(&[]) }
            .map_err(failed("clEnqueueMarkerWithWaitList"))?;
        // Asking after an event does not submit its command.
        theirs.flush().map_err(failed("clFlush"))?;
        self.marked += 1;
        self.outstanding.push_back(Command { event: marker, passes: self.marked });
        Ok(self.marked)
    }

    unsafe fn download(
        &mut self,
        from: DevicePtr,
        to: *mut u8,
        len: usize,
    ) -> Result<(), DeviceError> {
        // SAFETY: the caller vouches for both ranges.
        self.track(unsafe { start_download(&self.queue, from, to, len) })
    }

    unsafe fn upload(
        &mut self,
        from: *const u8,
        to: DevicePtr,
        len: usize,
    ) -> Result<(), DeviceError> {
        // SAFETY: the caller vouches for both ranges.
        self.track(unsafe { start_upload(&self.queue, from, to, len) })
    }

    unsafe fn copy(
        &mut self,
        from: DevicePtr,
        to: DevicePtr,
        len: usize,
    ) -> Result<(), DeviceError> {
        let (queue, source, target) = (self.queue.get(), Object::of(from).0, Object::of(to).0);
        let (from, to) = (from.offset as usize, to.offset as usize);
        // SAFETY: the caller vouches for both ranges.
        let copy =
            unsafe { enqueue_copy_buffer(queue, source, target, from, to, len, 0, ptr::null()) };
        self.track(copy.map(Event::new).map_err(failed("clEnqueueCopyBuffer")))
    }

    unsafe fn fold(&mut self, fold: &Fold<'_>) -> Result<(), DeviceError> {
        // SAFETY: the caller vouches for the operands.
        self.track(unsafe { self.kernels.launch(&self.queue, fold) })
    }

    fn mark(&mut self) -> Result<Mark, DeviceError> {
        self.queue.flush().map_err(failed("clFlush"))?;
        self.marked += 1;
        match self.outstanding.back_mut() {
            Some(last) => last.passes = self.marked,
            None => self.reached = self.marked,
        }
        Ok(self.marked)
    }

    fn reached(&mut self) -> Result<Mark, DeviceError> {
        while let Some(Command { event, passes }) = self.outstanding.front() {
            match event.command_execution_status().map_err(failed("clGetEventInfo"))?.0 {
                // This returns at once. Unlike the query, it makes the command's writes visible.
                CL_COMPLETE => event.wait().map_err(failed("clWaitForEvents"))?,
                code @ ..0 => return Err(failed("an OpenCL command")(code)),
                _ => break,
            }
            self.reached = *passes;
            self.outstanding.pop_front();
        }
        Ok(self.reached)
    }

    fn drain(&mut self) -> Result<(), DeviceError> {
        let outcome = self.queue.finish().map_err(failed("clFinish")).and_then(|()| self.reached());
        self.outstanding.clear();
        self.reached = self.marked;
        outcome.map(drop)
    }
}

impl Drop for ClQueue {
    fn drop(&mut self) {
        let _ = self.drain();
    }
}
