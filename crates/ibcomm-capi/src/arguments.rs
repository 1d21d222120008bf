//! The way in: pointers, numbers and text as C passes them.

use std::ffi::{CStr, c_char, c_int};
use std::{fmt, ptr};

use ibcomm::internal::untyped;
use ibcomm::{Error, ErrorKind, Result};

#[cold]
pub fn invalid(why: impl fmt::Display) -> Error {
    untyped::error(ErrorKind::InvalidArgument, why)
}

#[cold]
pub fn null(name: &str) -> Error {
    invalid(format_args!("`{name}` is NULL"))
}

/// A rank, or another number that must not be negative.
#[inline]
pub fn natural(name: &str, number: c_int) -> Result<usize> {
    number.try_into().map_err(|_| invalid(format_args!("`{name}` is {number}, which is negative")))
}

/// The place for a pointer that a function makes. It holds null until the function has succeeded.
///
/// # Safety
///
/// `place` must be null or writable.
pub unsafe fn place_for<'a, T>(name: &str, place: *mut *mut T) -> Result<&'a mut *mut T> {
    let mut place = ptr::NonNull::new(place).ok_or_else(|| null(name))?;
    // SAFETY: it is writable, and initialised before it is borrowed.
    unsafe {
        place.write(ptr::null_mut());
        Ok(place.as_mut())
    }
}

/// # Safety
///
/// `text` must be null or a C string.
pub unsafe fn optional_text<'a>(text: *const c_char) -> Option<&'a CStr> {
    // SAFETY: the same contract.
    (!text.is_null()).then(|| unsafe { CStr::from_ptr(text) })
}

/// # Safety
///
/// As for [`optional_text`].
pub unsafe fn text<'a>(name: &str, text: *const c_char) -> Result<&'a str> {
    // SAFETY: the same contract.
    let text = unsafe { optional_text(text) }.ok_or_else(|| null(name))?;
    text.to_str().map_err(|_| invalid(format_args!("`{name}` is not UTF-8: {text:?}")))
}
