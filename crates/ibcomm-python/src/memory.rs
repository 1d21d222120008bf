//! Pool memory that NumPy can build an array on.

use std::ffi::c_int;
use std::ptr::NonNull;

use ibcomm::Buffer;
use pyo3::ffi;
use pyo3::prelude::*;

/// Words, since the pool aligns a buffer to its elements.
pub type Word = u128;

/// Zeroed bytes of the pool, through the buffer protocol.
#[pyclass(frozen, module = "ibcomm._native")]
pub struct Memory {
    start: NonNull<Word>,
    buffer_bytes: isize,
    _buffer: Buffer<Word>,
}

// SAFETY: `start` points into the buffer, whose elements Rust never touches again.
unsafe impl Send for Memory {}
// SAFETY: as for `Send`.
unsafe impl Sync for Memory {}

impl Memory {
    pub fn new(mut buffer: Buffer<Word>) -> Self {
        let buffer_bytes = size_of_val(&*buffer).cast_signed();
        Self { start: NonNull::from(&mut *buffer).cast(), buffer_bytes, _buffer: buffer }
    }
}

#[pymethods]
impl Memory {
    unsafe fn __getbuffer__(
        this: Bound<'_, Self>,
        view: *mut ffi::Py_buffer,
        flags: c_int,
    ) -> PyResult<()> {
        let (start, bytes) = (this.get().start.as_ptr().cast(), this.get().buffer_bytes);
        // SAFETY: Python gave the view, which takes a reference to the memory's owner.
        match unsafe { ffi::PyBuffer_FillInfo(view, this.as_ptr(), start, bytes, 0, flags) } {
            0 => Ok(()),
            _ => Err(PyErr::fetch(this.py())),
        }
    }
}
