//! A GPU's primary context, and making it current for a moment.

use std::marker::PhantomData;
use std::ptr;

use cust::device::Device;
use ibcomm_staging::DeviceError;

use crate::driver::{Failure, Handle, call, failed, sys};

/// Starts the driver, and counts the GPUs: at least one.
pub(crate) fn gpu_count() -> Result<usize, DeviceError> {
    let absent = |why: String| {
        let narrowed = std::env::var("CUDA_VISIBLE_DEVICES")
            .map(|list| format!("; CUDA_VISIBLE_DEVICES is `{list}`"));
        DeviceError::NoDevice(format!("{why}{}", narrowed.unwrap_or_default()))
    };
    // SAFETY: it may be called at any time, and any number of times.
    let count = match unsafe { call!(cuInit(0)) } {
        Ok(()) => Device::num_devices().map_err(failed("cuDeviceGetCount"))?,
        Err(failure) if failure.code == sys::CUDA_ERROR_NO_DEVICE => 0,
        Err(failure) => {
            return Err(absent(format!("the CUDA driver could not start: {}", failure.cause())));
        }
    };
    if count == 0 { Err(absent("the CUDA driver finds no GPU".into())) } else { Ok(count as usize) }
}

/// The identity of a GPU, which is the same in every process.
pub(crate) fn uuid(device: Device) -> Result<[u8; 16], Failure> {
    let mut uuid = sys::CUuuid::default();
    // SAFETY: the device is one that the driver gave.
    unsafe { call!(cuDeviceGetUuid_v2(&mut uuid, device.as_raw())) }?;
    Ok(bytemuck::cast(uuid.bytes))
}

/// One reference to a primary context. Whatever lives in the context holds it.
#[derive(Debug)]
pub(crate) struct Context {
    handle: Handle<sys::CUcontext>,
    pub(crate) device: Device,
    pub(crate) ordinal: usize,
    pub(crate) name: String,
}

impl Context {
    pub(crate) fn retain(ordinal: usize) -> Result<Self, DeviceError> {
        let count = gpu_count()?;
        if ordinal >= count {
            let why = format!("cuda:{ordinal} was asked for, and the last is cuda:{}", count - 1);
            return Err(DeviceError::NoDevice(why));
        }
        let device = Device::get_device(ordinal as u32).map_err(failed("cuDeviceGet"))?;
        let model = device.name().map_err(failed("cuDeviceGetName"))?;
        let mut handle = ptr::null_mut();
        // SAFETY: the device is one that the driver gave; `drop` releases the reference.
        unsafe { call!(cuDevicePrimaryCtxRetain(&mut handle, device.as_raw())) }?;
        let name = format!("cuda:{ordinal} ({model})");
        Ok(Self { handle: Handle(handle), device, ordinal, name })
    }

    pub(crate) fn raw(&self) -> sys::CUcontext {
        self.handle.0
    }

    /// Makes the context current until the result is dropped.
    #[inline]
    pub(crate) fn enter(&self) -> Result<Entered<'_>, Failure> {
        // SAFETY: the context is retained for as long as `self` is borrowed.
        unsafe { Entered::new(self.raw()) }
    }

    /// Frees something of this context. A failure means that the context is dead, or that the
    /// process is ending, and either frees it anyway.
    pub(crate) fn release(&self, free: impl FnOnce() -> Result<(), Failure>) {
        let _ = self.enter().and_then(|_entered| free());
    }

    /// The error of a call that wanted `bytes` of device memory.
    pub(crate) fn shortage(&self, failure: Failure, bytes: usize) -> DeviceError {
        if failure.code == sys::CUDA_ERROR_OUT_OF_MEMORY {
            DeviceError::OutOfMemory { device: self.name.clone(), bytes }
        } else {
            failure.into()
        }
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        // SAFETY: this gives back the one reference that `retain` took.
        let _ = unsafe { call!(cuDevicePrimaryCtxRelease_v2(self.device.as_raw())) };
    }
}

/// Gives the thread its former context and capture mode back when dropped.
///
/// While the application captures a graph on any stream, a thread in the default mode may not even
/// query an event or wait for a stream: that call fails, and so does the capture.
pub(crate) struct Entered<'a> {
    pushed: bool,
    former_mode: sys::CUstreamCaptureMode,
    // The pointer keeps it on its thread.
    context: PhantomData<(&'a Context, *const ())>,
}

impl Entered<'_> {
    /// # Safety
    ///
    /// The context must stay alive until the result is dropped.
    #[inline]
    pub(crate) unsafe fn new(context: sys::CUcontext) -> Result<Self, Failure> {
        let mut current = ptr::null_mut();
        // SAFETY: the caller vouches for the context.
        unsafe {
            call!(cuCtxGetCurrent(&mut current))?;
            if current != context {
                call!(cuCtxPushCurrent_v2(context))?;
            }
        }
        let former_mode = sys::CU_STREAM_CAPTURE_MODE_RELAXED;
        let mut entered = Self { pushed: current != context, former_mode, context: PhantomData };
        // SAFETY: it only swaps a setting of this thread's.
        unsafe { call!(cuThreadExchangeStreamCaptureMode(&mut entered.former_mode)) }?;
        Ok(entered)
    }
}

impl Drop for Entered<'_> {
    #[inline]
    fn drop(&mut self) {
        // SAFETY: this undoes the swap in `new`, on the same thread.
        let _ = unsafe { call!(cuThreadExchangeStreamCaptureMode(&mut self.former_mode)) };
        if self.pushed {
            let mut popped = ptr::null_mut();
            // SAFETY: this pops what `new` pushed, on the same thread.
            let _ = unsafe { call!(cuCtxPopCurrent_v2(&mut popped)) };
        }
    }
}
