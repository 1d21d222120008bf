//! The caller's streams.

use std::ffi::c_void;
use std::marker::PhantomData;
use std::ptr;
use std::sync::Arc;

use cust::stream::Stream;
use ibcomm_staging::internal::{Device, RawStream, StreamHandle};
use ibcomm_staging::{DeviceError, DeviceStream};

use crate::Cuda;
use crate::driver::{call, sys};
use crate::gpu::Gpu;

// `cuda.h` defines these with casts, which bindgen skips.
const CU_STREAM_LEGACY: usize = 1;
const CU_STREAM_PER_THREAD: usize = 2;

/// Refuses a stream that is being captured. A call asks for its device before it begins, so the
/// communicator stays usable.
///
/// # Safety
///
/// The stream must be a live one of `gpu`.
unsafe fn unless_captured(
    gpu: Arc<Gpu>,
    stream: StreamHandle,
) -> Result<Arc<dyn Device>, DeviceError> {
    let (stream, mut status) =
        (ptr::with_exposed_provenance_mut(stream.0), sys::CU_STREAM_CAPTURE_STATUS_NONE);
    // SAFETY: the caller vouches for the stream.
    let asked = gpu
        .context
        .enter()
        .and_then(|_entered| unsafe { call!(cuStreamIsCapturing(stream, &mut status)) });
    match asked {
        Ok(()) if status == sys::CU_STREAM_CAPTURE_STATUS_NONE => Ok(gpu),
        // That code means the default stream, while a stream that it would wait for is captured.
        Err(failure) if failure.code != sys::CUDA_ERROR_STREAM_CAPTURE_IMPLICIT => {
            Err(failure.into())
        }
        _ => Err(DeviceError::InvalidArgument(
            "the stream is being captured, and a CUDA graph can't hold a collective".into(),
        )),
    }
}

impl DeviceStream<Cuda> for Stream {}

// SAFETY: a `Stream` owns its handle, and `device` is the GPU of that handle.
unsafe impl RawStream<Cuda> for Stream {
    fn device(&self) -> Result<Arc<dyn Device>, DeviceError> {
        // SAFETY: a `Stream` is live, and never a default stream.
        unsafe { unless_captured(Gpu::of_stream(self.as_inner().cast())?, self.handle()) }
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
        // SAFETY: as for the whole implementation.
        unsafe { unless_captured(self.gpu.clone(), self.handle()) }
    }

    fn handle(&self) -> StreamHandle {
        StreamHandle(self.handle)
    }
}
