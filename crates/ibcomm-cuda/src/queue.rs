//! A stream of the library's own, with events for its marks.

use std::collections::VecDeque;
use std::ptr;
use std::sync::Arc;

use ibcomm_staging::DeviceError;
use ibcomm_staging::internal::{DevicePtr, Fold, Mark, Queue, StreamHandle};

use crate::context::Context;
use crate::driver::{Failure, Handle, call, sys};
use crate::kernels::Kernels;
use crate::launch::Launch;

/// More marks than a pipeline keeps outstanding, so that the ring seldom has to grow.
const INITIAL_EVENTS: usize = 64;

pub(crate) struct CudaQueue {
    stream: Handle<sys::CUstream>,
    /// The events of the marks not yet reached, oldest first, and then at least one that is free.
    ring: VecDeque<Handle<sys::CUevent>>,
    marked: Mark,
    reached: Mark,
    kernels: Arc<Kernels>,
    context: Arc<Context>,
}

impl CudaQueue {
    pub(crate) fn new(context: &Arc<Context>, kernels: &Arc<Kernels>) -> Result<Self, Failure> {
        let _entered = context.enter()?;
        let (mut stream, mut least, mut greatest) = (ptr::null_mut(), 0, 0);
        // SAFETY: a context is current.
        unsafe {
            // Other ranks wait for this work, so it goes ahead of the application's.
            call!(cuCtxGetStreamPriorityRange(&mut least, &mut greatest))?;
            call!(cuStreamCreateWithPriority(&mut stream, sys::CU_STREAM_NON_BLOCKING, greatest))?;
        }
        let mut queue = Self {
            stream: Handle(stream),
            ring: VecDeque::with_capacity(INITIAL_EVENTS),
            marked: 0,
            reached: 0,
            kernels: kernels.clone(),
            context: context.clone(),
        };
        (0..INITIAL_EVENTS).try_for_each(|_| queue.add_event())?;
        Ok(queue)
    }

    fn add_event(&mut self) -> Result<(), Failure> {
        let _entered = self.context.enter()?;
        let mut event = ptr::null_mut();
        // SAFETY: a context is current.
        unsafe { call!(cuEventCreate(&mut event, sys::CU_EVENT_DISABLE_TIMING)) }?;
        self.ring.push_back(Handle(event));
        Ok(())
    }

    fn outstanding(&self) -> usize {
        (self.marked - self.reached) as usize
    }

    /// # Safety
    ///
    /// `stream` must be live.
    unsafe fn record(&mut self, stream: sys::CUstream) -> Result<Mark, DeviceError> {
        let is_full = |queue: &Self| queue.outstanding() + 1 == queue.ring.len();
        if is_full(self) {
            self.reached()?;
            if is_full(self) {
                self.add_event()?;
            }
        }
        let _entered = self.context.enter()?;
        // SAFETY: the caller vouches for the stream, and the event lives as long as `self`.
        unsafe { call!(cuEventRecord(self.ring[self.outstanding()].0, stream)) }?;
        self.marked += 1;
        Ok(self.marked)
    }
}

impl Queue for CudaQueue {
    unsafe fn mark_on(&mut self, stream: StreamHandle) -> Result<Mark, DeviceError> {
        // SAFETY: the caller vouches for its stream.
        unsafe { self.record(ptr::with_exposed_provenance_mut(stream.0)) }
    }

    unsafe fn download(
        &mut self,
        from: DevicePtr,
        to: *mut u8,
        len: usize,
    ) -> Result<(), DeviceError> {
        let _entered = self.context.enter()?;
        // SAFETY: the caller vouches for both ranges.
        Ok(unsafe { call!(cuMemcpyDtoHAsync_v2(to.cast(), from.offset, len, self.stream.0)) }?)
    }

    unsafe fn upload(
        &mut self,
        from: *const u8,
        to: DevicePtr,
        len: usize,
    ) -> Result<(), DeviceError> {
        let _entered = self.context.enter()?;
        // SAFETY: the caller vouches for both ranges.
        Ok(unsafe { call!(cuMemcpyHtoDAsync_v2(to.offset, from.cast(), len, self.stream.0)) }?)
    }

    unsafe fn copy(
        &mut self,
        from: DevicePtr,
        to: DevicePtr,
        len: usize,
    ) -> Result<(), DeviceError> {
        let _entered = self.context.enter()?;
        // SAFETY: the caller vouches for both ranges.
        Ok(unsafe { call!(cuMemcpyDtoDAsync_v2(to.offset, from.offset, len, self.stream.0)) }?)
    }

    unsafe fn fold(&mut self, fold: &Fold<'_>) -> Result<(), DeviceError> {
        let launch = Launch::new(fold)?;
        let _entered = self.context.enter()?;
        // SAFETY: the caller vouches for the operands, and `drop` drains the stream.
        unsafe { self.kernels.launch(launch, self.stream.0) }
    }

    fn mark(&mut self) -> Result<Mark, DeviceError> {
        // SAFETY: the stream lives as long as `self`.
        unsafe { self.record(self.stream.0) }
    }

    fn reached(&mut self) -> Result<Mark, DeviceError> {
        if self.reached < self.marked {
            let _entered = self.context.enter()?;
            while self.reached < self.marked {
                // SAFETY: the event lives as long as `self`.
                match unsafe { call!(cuEventQuery(self.ring[0].0)) } {
                    Err(failure) if failure.code == sys::CUDA_ERROR_NOT_READY => break,
                    other => other?,
                }
                self.ring.rotate_left(1);
                self.reached += 1;
            }
        }
        Ok(self.reached)
    }

    fn drain(&mut self) -> Result<(), DeviceError> {
        let _entered = self.context.enter()?;
        // SAFETY: the stream lives as long as `self`. An error means that the context has died,
        // and runs nothing any more.
        unsafe { call!(cuStreamSynchronize(self.stream.0)) }?;
        self.reached = self.marked;
        Ok(())
    }
}

impl Drop for CudaQueue {
    fn drop(&mut self) {
        let _ = self.drain();
        // SAFETY: these are this queue's own, and are not used again.
        self.context.release(|| unsafe {
            call!(cuStreamDestroy_v2(self.stream.0))?;
            self.ring.iter().try_for_each(|event| call!(cuEventDestroy_v2(event.0)))
        });
    }
}
