//! The caller's arrays. Whatever could be misread is refused by name.

mod buffer;
mod dlpack;
mod element;
mod place;
mod pytorch;

use std::fmt::Display;

use pyo3::prelude::*;
use pyo3::{ffi, intern};

pub use self::element::Element;
pub use self::place::{Place, Stream};
use crate::error::{Failure, Result};

/// One contiguous run of elements.
pub struct Array {
    pub element: Element,
    pub place: Place,
    pub export: Export,
}

/// Keeps an array's memory where it is. It must be dropped with the GIL.
#[expect(dead_code, reason = "they are only dropped")]
pub enum Export {
    Buffer(buffer::View),
    Managed(dlpack::Managed),
    /// One that is left unconsumed, so that its producer's destructor frees it.
    Capsule(Py<PyAny>),
}

impl Array {
    /// `what` names it in errors. Device memory is ordered on `stream`, if the call has one yet.
    pub fn read(
        what: &str,
        object: &Bound<'_, PyAny>,
        is_written: bool,
        stream: Option<Stream>,
    ) -> Result<Self> {
        let role = Role { what, is_written };
        let array = Self::export(object, role, stream)?;
        if !matches!(array.export, Export::Buffer(_)) && !array.place.is_empty() {
            pytorch::check(object, &array, role)?;
        }
        Ok(array)
    }

    #[inline]
    fn export(object: &Bound<'_, PyAny>, role: Role<'_>, stream: Option<Stream>) -> Result<Self> {
        let py = object.py();
        let has_dlpack = || object.hasattr(intern!(py, "__dlpack__"));
        // SAFETY: it is a live object.
        if unsafe { ffi::PyObject_CheckBuffer(object.as_ptr()) } != 0 {
            let error = match buffer::View::of(object) {
                Ok(view) => return view.into_array(object, role),
                Err(error) => error,
            };
            // Device arrays may offer a buffer, and then refuse it.
            if !has_dlpack()? {
                return Err(role.unexported(object, error));
            }
        } else if let Some(array) = dlpack::read_directly(object, role, stream)? {
            return Ok(array);
        } else if !has_dlpack()? {
            let name = object.get_type().name()?;
            return Err(role.refuse(format_args!(
                "is a {name}, not an array: it has neither DLPack nor the buffer protocol"
            )));
        }
        dlpack::read(object, role, stream)
    }

    /// The element type of a call with this input and `output`.
    #[inline]
    pub fn shared_element(&self, output: &Self) -> Result<Element> {
        match (self.place.is_empty(), output.place.is_empty()) {
            _ if self.element == output.element && self.place.is_beside(&output.place) => {
                Ok(self.element)
            }
            (_, true) => Ok(self.element),
            (true, _) => Ok(output.element),
            _ => Err(Failure::invalid(format_args!(
                "the input is {} on {}, but the output is {} on {}",
                self.element, self.place, output.element, output.place
            ))),
        }
    }
}

/// What a call wants of an array.
#[derive(Clone, Copy)]
struct Role<'a> {
    what: &'a str,
    is_written: bool,
}

impl Role<'_> {
    fn refuse(self, why: impl Display) -> Failure {
        Failure::invalid(format_args!("{} {why}", self.what))
    }

    fn unexported(self, object: &Bound<'_, PyAny>, error: PyErr) -> Failure {
        if let Some(layout) = pytorch::odd_layout(object) {
            return self.refuse(format_args!("is {layout}, not dense"));
        }
        Failure::because(object.py(), format_args!("{} cannot be exported", self.what), error)
    }

    #[inline]
    fn check_access(self, is_read_only: bool) -> Result<()> {
        match self.is_written && is_read_only {
            true => Err(self.refuse("is read-only, and this call writes to it")),
            false => Ok(()),
        }
    }

    /// The bytes of an array with these axes, each a length and a stride in `unit`s per element.
    #[inline]
    fn contiguous_bytes(
        self,
        axes: impl DoubleEndedIterator<Item = (i64, Option<i64>)> + Clone,
        unit: i64,
        element: Element,
    ) -> Result<usize> {
        let times = |bytes: usize, (len, _)| bytes.checked_mul(usize::try_from(len).ok()?);
        match axes.clone().try_fold(element.size(), times) {
            None => Err(self.refuse("has an impossible shape")),
            Some(bytes) if bytes == 0 || is_dense(axes.clone().rev(), unit) => Ok(bytes),
            // Whether the other ranks' arrays have that order too cannot be checked.
            _ if is_dense(axes, unit) => Err(self.refuse(
                "is Fortran-ordered, not C-contiguous: pass its transpose on every rank, or a copy",
            )),
            _ => Err(self.refuse("is strided, not C-contiguous: pass a contiguous copy")),
        }
    }
}

/// Whether each axis steps over exactly those before it.
#[inline]
fn is_dense(mut axes: impl Iterator<Item = (i64, Option<i64>)>, unit: i64) -> bool {
    let step = |span: i64, (len, stride): (i64, Option<i64>)| {
        (len == 1 || stride.is_none_or(|stride| stride == span)).then(|| span.saturating_mul(len))
    };
    axes.try_fold(unit, step).is_some()
}

/// # Safety
///
/// Unless it is null, `start` must point to `len` values that outlive the result.
unsafe fn list<'a, T>(start: *const T, len: i32) -> Option<&'a [T]> {
    // SAFETY: the same contract.
    (!start.is_null()).then(|| unsafe { std::slice::from_raw_parts(start, len.max(0) as usize) })
}
