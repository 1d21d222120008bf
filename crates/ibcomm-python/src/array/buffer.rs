//! Arrays through the buffer protocol: NumPy's, `bytes`, `array.array` and so on.

use std::ffi::CStr;

use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::types::PyMemoryView;

use super::element::Kind;
use super::{Array, Element, Export, Place, Role, list};
use crate::error::Result;

/// It is boxed because it may point into itself.
pub struct View(Box<ffi::Py_buffer>);

// SAFETY: it is only read, and only dropped with the GIL.
unsafe impl Send for View {}
// SAFETY: as for `Send`.
unsafe impl Sync for View {}

impl View {
    pub(super) fn of(object: &Bound<'_, PyAny>) -> PyResult<Self> {
        let mut view = Box::new(ffi::Py_buffer::new());
        // SAFETY: both are live, and this thread has the GIL.
        match unsafe { ffi::PyObject_GetBuffer(object.as_ptr(), &mut *view, ffi::PyBUF_RECORDS_RO) }
        {
            0 => Ok(Self(view)),
            _ => Err(PyErr::fetch(object.py())),
        }
    }

    pub(super) fn into_array(self, object: &Bound<'_, PyAny>, role: Role<'_>) -> Result<Array> {
        let view = &*self.0;
        // SAFETY: the exporter keeps all three until the view is released.
        let (format, shape, strides) = unsafe {
            let format = (!view.format.is_null()).then(|| CStr::from_ptr(view.format));
            (format.unwrap_or(c"B"), list(view.shape, view.ndim), list(view.strides, view.ndim))
        };
        let kind = match (format.to_bytes(), view.itemsize) {
            // What ctypes says of a union or a packed structure.
            (b"B", 2..) => Kind::Other,
            (format, _) => kind_of(format).map_err(|why| role.refuse(why))?,
        };
        if role.is_written && matches!(kind, Kind::Other) && omits_fields(object).unwrap_or(false) {
            return Err(role.refuse("is a view of some fields, and this call writes whole records"));
        }
        let element = Element::new(kind, view.itemsize.cast_unsigned());
        let axes = shape.unwrap_or_default().iter().enumerate();
        let axes = axes.map(|(axis, &len)| (len as i64, strides.map(|all| all[axis] as i64)));
        let bytes = role.contiguous_bytes(axes, view.itemsize as i64, element)?;
        role.check_access(view.readonly != 0)?;
        let place = Place::on_host(view.buf.expose_provenance(), bytes);
        Ok(Array { element, place, export: Export::Buffer(self) })
    }
}

impl Drop for View {
    fn drop(&mut self) {
        // SAFETY: it was filled in, and an `Export` is dropped with the GIL.
        unsafe { ffi::PyBuffer_Release(&mut *self.0) };
    }
}

/// In NumPy's `records[["a"]]` the other fields pass for padding. So records with gaps are taken for
/// such a view, unless alignment explains the gaps and their owner has no more fields.
#[cold]
fn omits_fields(object: &Bound<'_, PyAny>) -> PyResult<bool> {
    let array = object.cast::<PyMemoryView>().map_or(Ok(object.clone()), |it| it.getattr("obj"))?;
    let dtype = array.getattr("dtype")?;
    let names: Vec<String> = dtype.getattr("names")?.extract()?;
    let fields = names.iter().map(|name| Ok((name, dtype.get_item(name)?)));
    let fields = fields.collect::<PyResult<Vec<_>>>()?;
    let numpy = object.py().import("numpy")?;
    let size_of = |dtype: &Bound<'_, PyAny>| dtype.getattr("itemsize")?.extract::<usize>();
    let laid_out = |aligns: bool| size_of(&numpy.call_method1("dtype", (fields.clone(), aligns))?);
    let owners_fields = || array.getattr("base")?.getattr("dtype")?.getattr("names")?.len();
    let size = size_of(&dtype)?;
    Ok(size > laid_out(false)?
        && (size != laid_out(true)? || owners_fields().is_ok_and(|all| all > names.len())))
}

/// Reads a format of the `struct` module.
fn kind_of(format: &[u8]) -> std::result::Result<Kind, &'static str> {
    let native = format.iter().position(|code| !b"@=<".contains(code)).unwrap_or(0);
    Ok(match &format[native..] {
        [b'b' | b'h' | b'i' | b'l' | b'q' | b'n'] => Kind::Int,
        [b'B' | b'H' | b'I' | b'L' | b'Q' | b'N'] => Kind::Uint,
        [b'e' | b'f' | b'd'] => Kind::Float,
        [b'Z', b'f' | b'd'] | [b'F' | b'D'] => Kind::Complex,
        [b'?'] => Kind::Bool,
        _ => {
            // The names of a record's fields stand between colons.
            for code in format.split(|&code| code == b':').step_by(2).flatten() {
                match code {
                    b'>' | b'!' => return Err("is byte-swapped: convert it to the native order"),
                    b'O' => return Err("holds Python objects, which cannot be sent"),
                    _ => {}
                }
            }
            Kind::Other
        }
    })
}
