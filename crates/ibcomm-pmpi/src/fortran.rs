//! The Fortran routines that would go straight to `PMPI_`: all of Open MPI's, and some of the MPICH
//! family's `mpi_f08`. Were they left out, a Fortran rank and a C rank would never meet.
//!
//! `mpi_f08` passes the same arguments as `mpif.h`, but may leave the last one out.

use std::ffi::c_int;

use crate::c;
use crate::mpi::Handle;

/// Defines each of `$names` as a routine that stores the code that `$body` gives.
macro_rules! routine {
    ($($name:ident),* => $arguments:tt $body:block) => {
        $(routine!(@one $name $arguments $body);)*
    };
    (@one $name:ident ($($argument:ident: $Type:ty),*) $body:block) => {
        #[unsafe(no_mangle)]
        unsafe extern "C-unwind" fn $name($($argument: $Type,)* error: Option<&mut c_int>) {
            // SAFETY: the caller keeps MPI's rules, which are the same in C.
            let code = unsafe { $body };
            if let Some(error) = error {
                *error = code;
            }
        }
    };
}

routine!(mpi_finalize_f08_ => () { c::MPI_Finalize() });

// These handles are the same in both languages.
#[cfg(not(open_mpi))]
routine!(mpi_barrier_f08_ => (comm: &Handle) { c::MPI_Barrier(*comm) });
#[cfg(not(open_mpi))]
routine!(mpi_comm_free_f08_ => (comm: *mut Handle) { c::MPI_Comm_free(comm) });
#[cfg(not(open_mpi))]
routine!(mpi_comm_disconnect_f08_ => (comm: *mut Handle) { c::MPI_Comm_disconnect(comm) });

#[cfg(open_mpi)]
mod open_mpi {
    use std::ffi::c_void;
    use std::ptr;

    use super::*;
    use crate::mpi::{HEADER, SUCCESS};

    unsafe extern "C-unwind" {
        static mpi_fortran_in_place_: c_int;
        static mpi_fortran_bottom_: c_int;
        fn PMPI_Comm_f2c(comm: c_int) -> Handle;
        fn PMPI_Comm_c2f(comm: Handle) -> c_int;
        fn PMPI_Type_f2c(datatype: c_int) -> Handle;
        fn PMPI_Op_f2c(op: c_int) -> Handle;
    }

    /// Fortran's `MPI_IN_PLACE` and `MPI_BOTTOM` are variables, which are known by their address.
    fn buffer(address: *mut c_void) -> *mut c_void {
        if ptr::addr_eq(address, &raw const mpi_fortran_in_place_) {
            HEADER.in_place
        } else if ptr::addr_eq(address, &raw const mpi_fortran_bottom_) {
            ptr::null_mut()
        } else {
            address
        }
    }

    macro_rules! reduction {
        ($($name:ident),* => $in_c:ident($count:ident $($root:ident)?) $count_in_c:expr) => {
            routine!($($name),* => (
                send: *mut c_void, receive: *mut c_void, $count: *const c_int, datatype: &c_int,
                op: &c_int, $($root: &c_int,)? comm: &c_int
            ) {
                let (datatype, op) = (PMPI_Type_f2c(*datatype), PMPI_Op_f2c(*op));
                let (send, receive, comm) = (buffer(send), buffer(receive), PMPI_Comm_f2c(*comm));
                c::$in_c(send, receive, $count_in_c, datatype, op, $(*$root,)? comm)
            });
        };
    }

    macro_rules! freeing {
        ($($name:ident),* => $in_c:ident) => {
            routine!($($name),* => (comm: &mut c_int) {
                let mut in_c = PMPI_Comm_f2c(*comm);
                let code = c::$in_c(&mut in_c);
                if code == SUCCESS {
                    *comm = PMPI_Comm_c2f(in_c);
                }
                code
            });
        };
    }

    freeing!(mpi_comm_free_, mpi_comm_free_f08_ => MPI_Comm_free);
    freeing!(mpi_comm_disconnect_, mpi_comm_disconnect_f08_ => MPI_Comm_disconnect);
    routine!(mpi_finalize_ => () { c::MPI_Finalize() });
    routine!(mpi_barrier_, mpi_barrier_f08_ => (comm: &c_int) {
        c::MPI_Barrier(PMPI_Comm_f2c(*comm))
    });
    reduction!(mpi_allreduce_, mpi_allreduce_f08_ => MPI_Allreduce(count) *count);
    reduction!(mpi_reduce_, mpi_reduce_f08_ => MPI_Reduce(count root) *count);
    reduction!(mpi_reduce_scatter_block_, mpi_reduce_scatter_block_f08_
        => MPI_Reduce_scatter_block(count) *count);
    reduction!(mpi_reduce_scatter_, mpi_reduce_scatter_f08_ => MPI_Reduce_scatter(counts) counts);
}
