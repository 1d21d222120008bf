//! Arrays through DLPack 1.3, and through the capsules of its earlier versions.

use std::ffi::{c_int, c_void};
use std::ptr::{self, NonNull};

use pyo3::exceptions::PyTypeError;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyCapsule, PyDict};

use super::element::Kind;
use super::{Array, Element, Export, Place, Role, Stream, list};
use crate::error::{Failure, Result};

const MAJOR_VERSION: u32 = 1;
const CPU: i32 = 1;
const CUDA: i32 = 2;
const CUDA_HOST: i32 = 3;
const CUDA_MANAGED: i32 = 13;
const READ_ONLY: u64 = 1;
const IS_COPIED: u64 = 2;

/// `DLTensor`, which is also how an unversioned `DLManagedTensor` starts.
#[repr(C)]
struct Tensor {
    data: *mut c_void,
    device_type: i32,
    device_id: i32,
    ndim: i32,
    code: u8,
    bits: u8,
    lanes: u16,
    shape: *const i64,
    strides: *const i64,
    byte_offset: u64,
}

/// `DLManagedTensorVersioned`. In another major version, only what precedes the flags is the same.
#[repr(C)]
struct Versioned {
    version: [u32; 2],
    context: *mut c_void,
    deleter: Option<unsafe extern "C" fn(*mut Versioned)>,
    flags: u64,
    tensor: Tensor,
}

/// `DLPackExchangeAPI`. In another major version, only the version is the same.
#[repr(C)]
struct Exchange {
    version: [u32; 2],
    previous: *const c_void,
    allocate: *const c_void,
    export: unsafe extern "C" fn(*mut c_void, *mut *mut Versioned) -> c_int,
    import: *const c_void,
    borrow: *const c_void,
    current_stream: unsafe extern "C" fn(i32, i32, *mut *mut c_void) -> c_int,
}

/// A tensor that is ours to delete.
pub struct Managed(NonNull<Versioned>);

// SAFETY: it is only read, and only dropped with the GIL.
unsafe impl Send for Managed {}
// SAFETY: as for `Send`.
unsafe impl Sync for Managed {}

impl Drop for Managed {
    fn drop(&mut self) {
        // SAFETY: it is live, and this is its only deletion.
        unsafe { (*self.0.as_ptr()).deleter.into_iter().for_each(|delete| delete(self.0.as_ptr())) }
    }
}

/// Reads an array through its type's table of C functions, which is much faster than `__dlpack__`
/// and tells the library's current stream. Returns none if that can't serve.
pub(super) fn read_directly(
    object: &Bound<'_, PyAny>,
    role: Role<'_>,
    wanted: Option<Stream>,
) -> Result<Option<Array>> {
    let py = object.py();
    let table = object.get_type().getattr_opt(intern!(py, "__dlpack_c_exchange_api__"))?;
    let table = table.and_then(|table| {
        table.cast::<PyCapsule>().ok()?.pointer_checked(Some(c"dlpack_exchange_api")).ok()
    });
    // SAFETY: a capsule of that name holds a table that lives as long as the process.
    let Some(table) = table.filter(|it| unsafe { it.cast::<u32>().read() } == MAJOR_VERSION) else {
        return Ok(None);
    };
    // SAFETY: as above, and it has this version's layout.
    let table = unsafe { table.cast::<Exchange>().as_ref() };
    let mut exported = ptr::null_mut();
    // SAFETY: the object is of the table's type, and this thread has the GIL.
    let status = unsafe { (table.export)(object.as_ptr().cast(), &mut exported) };
    let Some(managed) = NonNull::new(exported).filter(|_| status == 0).map(Managed) else {
        return Err(role.unexported(object, PyErr::fetch(py)));
    };
    // SAFETY: `managed` keeps it.
    let tensor = unsafe { open(managed.0, role) }?;

    let mut stream = None;
    if let Some(gpu) = gpu_of(tensor.device_type, tensor.device_id) {
        let mut handle = ptr::null_mut();
        // SAFETY: it only writes the handle.
        if unsafe { (table.current_stream)(tensor.device_type, tensor.device_id, &mut handle) } != 0
        {
            return Err(role.unexported(object, PyErr::fetch(py)));
        }
        stream = Some(Stream { gpu, handle: handle.expose_provenance().max(Stream::DEFAULT) });
        if wanted.is_some_and(|wanted| wanted.gpu == gpu) && wanted != stream {
            return Ok(None);
        }
    }
    tensor.to_array(role, stream, Export::Managed(managed)).map(Some)
}

/// Reads an array through `__dlpack__`. Its producer makes the call's stream wait for it.
pub(super) fn read(
    object: &Bound<'_, PyAny>,
    role: Role<'_>,
    wanted: Option<Stream>,
) -> Result<Array> {
    let py = object.py();
    let unexported = |error| role.unexported(object, error);
    let device = object.call_method0(intern!(py, "__dlpack_device__")).and_then(|it| it.extract());
    let (device_type, device_id) = device.map_err(unexported)?;
    let stream = gpu_of(device_type, device_id).map(|gpu| {
        wanted.filter(|it| it.gpu == gpu).unwrap_or(Stream { gpu, handle: Stream::DEFAULT })
    });
    let exported = export(object, stream).map_err(unexported)?;
    let inside = |name| exported.cast::<PyCapsule>().ok()?.pointer_checked(Some(name)).ok();
    let tensor = if let Some(versioned) = inside(c"dltensor_versioned") {
        // SAFETY: a capsule of that name holds one, and the array keeps the capsule.
        unsafe { open(versioned.cast(), role) }?
    } else {
        let tensor = inside(c"dltensor").ok_or_else(|| role.refuse("gave no DLPack capsule"))?;
        // SAFETY: as above.
        unsafe { tensor.cast::<Tensor>().as_ref() }
    };
    tensor.to_array(role, stream, Export::Capsule(exported.unbind()))
}

fn export<'py>(object: &Bound<'py, PyAny>, stream: Option<Stream>) -> PyResult<Bound<'py, PyAny>> {
    let (py, options) = (object.py(), PyDict::new(object.py()));
    options.set_item(intern!(py, "stream"), stream.map(|stream| stream.handle))?;
    let versioned = options.copy()?;
    versioned.set_item(intern!(py, "max_version"), (MAJOR_VERSION, 3))?;
    versioned.set_item(intern!(py, "copy"), false)?;
    let ask = |options| object.call_method(intern!(py, "__dlpack__"), (), Some(options));
    match ask(&versioned) {
        // A producer from before version 1.0 does not know those keywords.
        Err(error) if error.is_instance_of::<PyTypeError>(py) => ask(&options),
        outcome => outcome,
    }
}

/// # Safety
///
/// `versioned` must be live while the result is in use.
unsafe fn open<'a>(versioned: NonNull<Versioned>, role: Role<'_>) -> Result<&'a Tensor> {
    // SAFETY: the same contract.
    let major = unsafe { versioned.cast::<u32>().read() };
    if major != MAJOR_VERSION {
        return Err(role.refuse(format_args!("is of DLPack {major}, which is not known here")));
    }
    // SAFETY: the same contract, and it has this version's layout.
    let Versioned { flags, tensor, .. } = unsafe { versioned.as_ref() };
    if role.is_written && flags & IS_COPIED != 0 {
        return Err(role.refuse("was exported as a copy, so the result would be lost"));
    }
    role.check_access(flags & READ_ONLY != 0).map(|()| tensor)
}

fn gpu_of(device_type: i32, device_id: i32) -> Option<usize> {
    matches!(device_type, CUDA | CUDA_MANAGED).then_some(device_id as usize)
}

impl Tensor {
    fn kind(&self) -> Kind {
        match (self.code, self.lanes) {
            (0, 1) => Kind::Int,
            (1, 1) => Kind::Uint,
            (2, 1) => Kind::Float,
            (4, 1) => Kind::Bfloat,
            (5, 1) => Kind::Complex,
            (6, 1) => Kind::Bool,
            _ => Kind::Other,
        }
    }

    /// `export` must keep this tensor, and `stream` be the producer's or one that it was given.
    fn to_array(&self, role: Role<'_>, stream: Option<Stream>, export: Export) -> Result<Array> {
        let bits = usize::from(self.bits) * usize::from(self.lanes);
        if !bits.is_multiple_of(8) {
            return Err(role.refuse(format_args!("has elements of {bits} bits")));
        }
        let element = Element::new(self.kind(), bits / 8);
        // SAFETY: the producer keeps both with the tensor.
        let [shape, strides] = [self.shape, self.strides].map(|it| unsafe { list(it, self.ndim) });
        let axes = shape.unwrap_or_default().iter().enumerate();
        let axes = axes.map(|(axis, &len)| (len, strides.map(|all| all[axis])));
        let bytes = role.contiguous_bytes(axes, 1, element)?;
        let address = self.data.expose_provenance().wrapping_add(self.byte_offset as usize);
        let place = match (self.device_type, stream) {
            _ if bytes == 0 => Place::NOWHERE,
            _ if self.data.is_null() => return Err(role.refuse("has no memory of its own")),
            (CPU | CUDA_HOST, _) => Place::on_host(address, bytes),
            (CUDA | CUDA_MANAGED, Some(stream)) => {
                // SAFETY: the default stream lasts, and a library keeps its current one.
                unsafe { Place::on_device(address, bytes, stream) }?
            }
            (other, _) => {
                return Err(Failure::unsupported(format_args!(
                    "{} is on a device of DLPack type {other}; only the host and CUDA work",
                    role.what
                )));
            }
        };
        Ok(Array { element, place, export })
    }
}
