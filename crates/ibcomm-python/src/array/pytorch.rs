//! What PyTorch knows of a tensor, and DLPack has no word for. Other arrays lack these methods.

use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::PyString;

use super::{Array, Role};
use crate::error::Result;

/// Refuses a tensor whose memory does not hold its values.
pub(super) fn check(object: &Bound<'_, PyAny>, array: &Array, role: Role<'_>) -> Result<()> {
    let py = object.py();
    let Some(is_neg) = object.getattr_opt(intern!(py, "is_neg"))? else { return Ok(()) };
    let ask = |object: &Bound<'_, PyAny>, name: &Bound<'_, PyString>| {
        object.call_method0(name)?.extract::<usize>()
    };
    if is_neg.call0()?.is_truthy()? {
        return Err(role.refuse("is a negated view: call resolve_neg()"));
    }
    if array.element.is_complex() && ask(object, intern!(py, "is_conj"))? != 0 {
        return Err(role.refuse("is a conjugate view: call resolve_conj()"));
    }
    // FSDP frees a storage under its views, and a wrapper such as DTensor never had one.
    let storage = object.call_method0(intern!(py, "untyped_storage"))?;
    let extent = || PyResult::Ok((ask(&storage, intern!(py, "data_ptr"))?, storage.len()?));
    match extent().is_ok_and(|(start, bytes)| array.place.lies_within(start, bytes)) {
        true => Ok(()),
        false => Err(role.refuse("has no memory of its own")),
    }
}

/// The name of a layout that is not dense, such as `torch.sparse_coo`.
pub(super) fn odd_layout(object: &Bound<'_, PyAny>) -> Option<String> {
    let layout = object.getattr("layout").ok()?.to_string();
    (layout.starts_with("torch.") && layout != "torch.strided").then_some(layout)
}
