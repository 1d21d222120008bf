//! The caller's streams.

use std::ffi::c_void;
use std::marker::PhantomData;
use std::sync::Arc;

use cust::stream::Stream;
use ibcomm_staging::internal::{Device, RawStream, StreamHandle};
use ibcomm_staging::{DeviceError, DeviceStream};

use crate::Cuda;
use crate::gpu::Gpu;

// `cuda.h` defines these with casts, which bindgen skips.
const CU_STREAM_LEGACY: usize = 1;
const CU_STREAM_PER_THREAD: usize = 2;

impl DeviceStream<Cuda> for Stream {}

// SAFETY: a `Stream` owns its handle, and `device` is the GPU of that handle.
unsafe impl RawStream<Cuda> for Stream {
    fn device(&self) -> Result<Arc<dyn Device>, DeviceError> {
        // SAFETY: a `Stream` is live, and never a default stream.
        Ok(unsafe { Gpu::of_stream(self.as_inner().cast()) }?)
    }

    fn handle(&self) -> StreamHandle {
        StreamHandle(self.as_inner().expose_provenance())
    }
}

/// A stream that other code owns, such as PyTorch's, or a GPU's default stream.
#[derive(Clone, Debug)]
pub struct ExternalStream<'a> {
    gpu: Arc<Gpu>,
    handle: usize,
    stream: PhantomData<&'a ()>,
}

impl ExternalStream<'_> {
    /// The default (legacy) stream of the GPU with this ordinal.
    pub fn default_of(ordinal: usize) -> Result<Self, DeviceError> {
        Ok(Self { gpu: Gpu::open(ordinal)?, handle: 0, stream: PhantomData })
    }

    /// Wraps a `CUstream` or `cudaStream_t` of the GPU with this ordinal. Null is its default stream.
    ///
    /// A stream of another GPU, or of a context other than the primary one, is refused. So is the
    /// per-thread default stream, which would name another stream on ibcomm's threads.
    ///
    /// # Safety
    ///
    /// The stream must not be destroyed while the result, or a clone of it, is in use.
    pub unsafe fn from_raw(ordinal: usize, stream: *mut c_void) -> Result<Self, DeviceError> {
        let handle = stream.expose_provenance();
        let gpu = match handle {
            0 | CU_STREAM_LEGACY => return Self::default_of(ordinal),
            CU_STREAM_PER_THREAD => {
                let why = "the per-thread default stream can't be used; create a stream instead";
                return Err(DeviceError::InvalidArgument(why.into()));
            }
            // SAFETY: the caller vouches for the stream.
            _ => unsafe { Gpu::of_stream(stream.cast()) }?,
        };
        if gpu.context.ordinal != ordinal {
            let why = format!("the stream is on {}, not on cuda:{ordinal}", gpu.context.name);
            return Err(DeviceError::InvalidArgument(why));
        }
        Ok(Self { gpu, handle, stream: PhantomData })
    }
}

impl DeviceStream<Cuda> for ExternalStream<'_> {}

// SAFETY: the constructors checked the stream's GPU, and their callers vouch for its lifetime.
unsafe impl RawStream<Cuda> for ExternalStream<'_> {
    fn device(&self) -> Result<Arc<dyn Device>, DeviceError> {
        Ok(self.gpu.clone())
    }

    fn handle(&self) -> StreamHandle {
        StreamHandle(self.handle)
    }
}
