//! The little of MPI that is used. Only `PMPI_` names are called, so nothing comes back here.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::ptr::NonNull;

/// A communicator, group, datatype, operation or request. `header.c` checks its size.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(transparent)]
pub struct Handle(Raw);

#[cfg(open_mpi)]
type Raw = usize;
#[cfg(not(open_mpi))]
type Raw = c_int;

impl Handle {
    pub const UNSET: Self = Self(0);
}

pub const SUCCESS: c_int = 0;

#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(C)]
#[allow(dead_code, reason = "header.c makes them")]
pub enum Kind {
    Signed,
    Unsigned,
    Bytes,
    Real,
    Complex,
}

#[repr(C)]
pub struct Datatype {
    pub handle: Handle,
    pub kind: Kind,
}

#[repr(C)]
pub struct Header {
    datatypes: *const Datatype,
    datatype_count: usize,
    pub in_place: *mut c_void,
    pub status_ignore: *mut c_void,
    pub comm_null: Handle,
    pub comm_self: Handle,
    pub comm_world: Handle,
    pub datatype_null: Handle,
    pub byte: Handle,
    /// Sum, product, least, greatest, and the bitwise and, or and exclusive or.
    pub ops: [Handle; 7],
    pub err_other: c_int,
    pub max_error_string: c_int,
}

impl Header {
    pub fn datatypes(&self) -> &[Datatype] {
        // SAFETY: `header.c` gives the address and length of a constant array.
        unsafe { std::slice::from_raw_parts(self.datatypes, self.datatype_count) }
    }
}

type Address = *mut c_void;
pub type OnCopy =
    unsafe extern "C" fn(Handle, c_int, Address, Address, Address, *mut c_int) -> c_int;
pub type OnDelete = unsafe extern "C" fn(Handle, c_int, Address, Address) -> c_int;

// An error handler may throw a C++ exception.
unsafe extern "C-unwind" {
    #[link_name = "ibcomm_mpi_header"]
    pub safe static HEADER: Header;

    pub safe fn PMPI_Initialized(flag: &mut c_int) -> c_int;
    pub safe fn PMPI_Finalized(flag: &mut c_int) -> c_int;
    pub fn PMPI_Get_library_version(text: *mut u8, len: &mut c_int) -> c_int;
    pub fn PMPI_Finalize() -> c_int;
    pub fn PMPI_Type_size(datatype: Handle, size: &mut c_int) -> c_int;

    pub fn PMPI_Comm_rank(comm: Handle, rank: &mut c_int) -> c_int;
    pub fn PMPI_Comm_size(comm: Handle, size: &mut c_int) -> c_int;
    pub fn PMPI_Comm_test_inter(comm: Handle, flag: &mut c_int) -> c_int;
    pub fn PMPI_Comm_group(comm: Handle, group: &mut Handle) -> c_int;
    pub fn PMPI_Group_intersection(one: Handle, other: Handle, both: &mut Handle) -> c_int;
    pub fn PMPI_Group_size(group: Handle, size: &mut c_int) -> c_int;
    pub fn PMPI_Group_free(group: &mut Handle) -> c_int;
    pub fn PMPI_Comm_create_keyval(
        copy: OnCopy,
        delete: OnDelete,
        key: &mut c_int,
        state: Address,
    ) -> c_int;
    pub fn PMPI_Comm_set_attr(comm: Handle, key: c_int, value: Address) -> c_int;
    pub fn PMPI_Comm_get_attr(
        comm: Handle,
        key: c_int,
        value: &mut Address,
        found: &mut c_int,
    ) -> c_int;

    pub fn PMPI_Add_error_code(class: c_int, code: &mut c_int) -> c_int;
    pub fn PMPI_Add_error_string(code: c_int, text: *const c_char) -> c_int;
    pub fn PMPI_Comm_call_errhandler(comm: Handle, code: c_int) -> c_int;

    pub fn PMPI_Iprobe(
        source: c_int,
        tag: c_int,
        comm: Handle,
        found: &mut c_int,
        status: Address,
    ) -> c_int;
    pub fn PMPI_Test(request: &mut Handle, is_done: &mut c_int, status: Address) -> c_int;
    pub fn PMPI_Iallgather(
        send: *const u8,
        send_count: c_int,
        send_type: Handle,
        receive: *mut u8,
        receive_count: c_int,
        receive_type: Handle,
        comm: Handle,
        request: &mut Handle,
    ) -> c_int;
}

/// An error is the MPI's code, which it has already given to an error handler.
pub fn check(code: c_int) -> Result<(), c_int> {
    if code == SUCCESS { Ok(()) } else { Err(code) }
}

/// A symbol that the process may or may not have.
pub fn symbol(name: &CStr) -> Option<NonNull<c_void>> {
    // SAFETY: the name ends with a zero.
    NonNull::new(unsafe { libc::dlsym(libc::RTLD_DEFAULT, name.as_ptr()) })
}
