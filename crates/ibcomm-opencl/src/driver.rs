//! The driver's errors and handles, in the terms of the device traits.

use std::ptr;
use std::sync::{Mutex, MutexGuard, PoisonError};

use ibcomm_staging::DeviceError;
use ibcomm_staging::internal::DevicePtr;
use opencl3::error_codes::ClError;
use opencl3::memory::ClMem;
use opencl3::types::cl_mem;

/// Turns an error code of the function `call` into an error.
pub(crate) fn failed<E: Into<ClError>>(call: &'static str) -> impl Fn(E) -> DeviceError {
    move |code| {
        let code = code.into();
        DeviceError::Driver { call, cause: format!("{code} ({})", code.0) }
    }
}

/// Locks state that a panic can't leave half changed.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// A live memory object that someone else owns.
#[derive(Clone, Copy)]
pub(crate) struct Object(pub(crate) cl_mem);

impl Object {
    pub(crate) fn of(byte: DevicePtr) -> Self {
        Self(ptr::with_exposed_provenance_mut(byte.object))
    }

    pub(crate) fn byte(self, offset: usize) -> DevicePtr {
        DevicePtr { object: self.0.expose_provenance(), offset: offset as u64 }
    }
}

impl ClMem for Object {
    fn get(&self) -> cl_mem {
        self.0
    }

    fn get_mut(&mut self) -> cl_mem {
        self.0
    }
}
