//! The device trait on one GPU, and the registry that keeps it to one for each.

use std::ptr::{self, NonNull};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

use ibcomm_reduce::{DataType, Op};
use ibcomm_staging::DeviceError;
use ibcomm_staging::internal::{Allocation, Device, DevicePtr, ExportHandle, Queue};

use crate::context::{Context, Entered};
use crate::driver::{call, sys};
use crate::kernels::Kernels;
use crate::launch::Kernel;
use crate::memory::OwnedMemory;
use crate::pin::Pin;
use crate::queue::CudaQueue;
use crate::{ipc, pointer};

/// The driver shares whole blocks of this size, so a smaller export would expose its neighbours.
const EXPORT_GRANULE: usize = 2 << 20;

static OPEN: Mutex<Vec<Weak<Gpu>>> = Mutex::new(Vec::new());

/// Locks state that a panic can't leave half changed.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

#[derive(Debug)]
pub(crate) struct Gpu {
    pub(crate) context: Arc<Context>,
    kernels: Arc<Kernels>,
}

impl Gpu {
    pub(crate) fn open(ordinal: usize) -> Result<Arc<Self>, DeviceError> {
        let mut open = lock(&OPEN);
        if let Some(gpu) = find(&open, |context| context.ordinal == ordinal) {
            return Ok(gpu);
        }
        let context = Arc::new(Context::retain(ordinal)?);
        let gpu = Arc::new(Self { kernels: Arc::new(Kernels::new(context.clone())), context });
        open.retain(|gpu| gpu.strong_count() > 0);
        open.push(Arc::downgrade(&gpu));
        Ok(gpu)
    }

    /// The GPU in whose primary context a stream was made.
    ///
    /// # Safety
    ///
    /// The stream must be live, and not one of the default streams.
    pub(crate) unsafe fn of_stream(stream: sys::CUstream) -> Result<Arc<Self>, DeviceError> {
        let mut owner = ptr::null_mut();
        // SAFETY: the caller vouches for the stream.
        unsafe { call!(cuStreamGetCtx(stream, &mut owner)) }?;
        if let Some(gpu) = find(&lock(&OPEN), |context| context.raw() == owner) {
            return Ok(gpu);
        }
        let mut ordinal = 0;
        // SAFETY: a live stream's context is live.
        unsafe {
            let _entered = Entered::new(owner)?;
            call!(cuCtxGetDevice(&mut ordinal))?;
        }
        let gpu = Self::open(ordinal as usize)?;
        if gpu.context.raw() != owner {
            return Err(DeviceError::InvalidArgument(format!(
                "the stream is not in the primary context of {}, where ibcomm works",
                gpu.context.name
            )));
        }
        Ok(gpu)
    }
}

fn find(open: &[Weak<Gpu>], wanted: impl Fn(&Context) -> bool) -> Option<Arc<Gpu>> {
    open.iter().filter_map(Weak::upgrade).find(|gpu| wanted(&gpu.context))
}

impl Device for Gpu {
    fn name(&self) -> &str {
        &self.context.name
    }

    fn check_memory(&self, start: DevicePtr, len: usize) -> Result<(), DeviceError> {
        pointer::check(&self.context, start.offset, len)
    }

    fn prepare(&self, data_type: DataType, op: Op) -> Result<(), DeviceError> {
        [false, true]
            .into_iter()
            .try_for_each(|partials| self.kernels.load(Kernel::choose(data_type, op, partials)?))
    }

    fn allocate(&self, len: usize) -> Result<Box<dyn Allocation>, DeviceError> {
        let len = len.max(1).checked_next_multiple_of(EXPORT_GRANULE).unwrap_or(len);
        Ok(Box::new(OwnedMemory::new(&self.context, len)?))
    }

    fn can_share(&self) -> bool {
        true
    }

    fn import(
        &self,
        handle: &ExportHandle,
        len: usize,
    ) -> Result<Box<dyn Allocation>, DeviceError> {
        Ok(Box::new(ipc::import(&self.context, handle, len)?))
    }

    unsafe fn pin(&self, start: NonNull<u8>, len: usize) -> Result<Box<dyn Send>, DeviceError> {
        // SAFETY: the contracts are the same.
        Ok(Box::new(unsafe { Pin::new(&self.context, start, len) }?))
    }

    fn queue(&self) -> Result<Box<dyn Queue>, DeviceError> {
        Ok(Box::new(CudaQueue::new(&self.context, &self.kernels)?))
    }
}
