//! The driver's raw calls, and their results as errors.

use std::ffi::{CStr, c_char};
use std::ptr;

use ibcomm_staging::DeviceError;

#[allow(non_camel_case_types, non_snake_case, non_upper_case_globals, dead_code, clippy::all)]
#[allow(unused_imports, clippy::undocumented_unsafe_blocks)]
pub(crate) mod sys {
    include!(concat!(env!("OUT_DIR"), "/bindings.rs"));
}

/// Calls the driver, and gives a `Result<(), Failure>`.
macro_rules! call {
    ($function:ident($($argument:expr),* $(,)?)) => {
        $crate::driver::Failure::check(
            stringify!($function),
            $crate::driver::sys::$function($($argument),*),
        )
    };
}
pub(crate) use call;

/// A driver call that failed. Making one allocates nothing, since some are expected.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Failure {
    call: &'static str,
    pub(crate) code: sys::CUresult,
}

impl Failure {
    #[inline]
    pub(crate) fn check(call: &'static str, code: sys::CUresult) -> Result<(), Self> {
        if code == sys::CUDA_SUCCESS { Ok(()) } else { Err(Self { call, code }) }
    }

    /// The error's name and description.
    pub(crate) fn cause(self) -> String {
        type Lookup = unsafe extern "C" fn(sys::CUresult, *mut *const c_char) -> sys::CUresult;
        let look_up = |lookup: Lookup| {
            let mut text = ptr::null();
            // SAFETY: the driver stores a static C string, or null for a code that it doesn't know.
            unsafe {
                lookup(self.code, &mut text);
                (!text.is_null()).then(|| CStr::from_ptr(text).to_string_lossy())
            }
        };
        match (look_up(sys::cuGetErrorName), look_up(sys::cuGetErrorString)) {
            (Some(name), Some(description)) => format!("{name} ({description})"),
            _ => format!("CUDA error {}", self.code),
        }
    }
}

impl From<Failure> for DeviceError {
    #[cold]
    fn from(failure: Failure) -> Self {
        Self::Driver { call: failure.call.trim_end_matches("_v2"), cause: failure.cause() }
    }
}

/// Names the driver call behind one of `cust`'s errors.
pub(crate) fn failed(call: &'static str) -> impl Fn(cust::error::CudaError) -> DeviceError {
    move |error| DeviceError::Driver { call, cause: error.to_string() }
}

/// One of the driver's objects.
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Handle<T>(pub(crate) T);

// SAFETY: the driver's objects belong to no thread, and its calls are thread-safe.
unsafe impl<T> Send for Handle<*mut T> {}
// SAFETY: as for `Send`.
unsafe impl<T> Sync for Handle<*mut T> {}
