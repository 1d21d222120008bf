//! The functions of MPI's C interface that this library replaces.

use std::ffi::{c_int, c_void};
use std::panic::catch_unwind;

use crate::call::{Call, Spread};
use crate::mpi::{self, Handle};
use crate::process;

/// Defines `$name`, which serves `$call` on `$comm` or else hands its arguments to `$own`.
macro_rules! replace {
    ($name:ident, $own:ident, ($($argument:ident: $Type:ty),*), $comm:ident, $call:expr) => {
        /// # Safety
        /// As for the MPI's own.
        #[unsafe(no_mangle)]
        pub unsafe extern "C-unwind" fn $name($($argument: $Type,)* $comm: Handle) -> c_int {
            unsafe extern "C-unwind" {
                fn $own($($argument: $Type,)* $comm: Handle) -> c_int;
            }
            // SAFETY: the caller's promise.
            unsafe { process::serve($comm, $call).unwrap_or_else(|| $own($($argument,)* $comm)) }
        }
    };
}

macro_rules! reduction {
    ($name:ident, $own:ident, $count:ident: $Count:ty, $($root:ident,)? => $spread:expr) => {
        replace!(
            $name, $own,
            (send: *const c_void, receive: *mut c_void, $count: $Count, datatype: Handle, op: Handle
                $(, $root: c_int)?),
            comm, Call::Reduction { send, receive, datatype, op, spread: $spread }
        );
    };
}

replace!(MPI_Barrier, PMPI_Barrier, (), comm, Call::Barrier);
reduction!(MPI_Allreduce, PMPI_Allreduce, count: c_int, => Spread::All { count: count.into() });
reduction!(MPI_Reduce, PMPI_Reduce, count: c_int, root,
    => Spread::Root { count: count.into(), root });
reduction!(MPI_Reduce_scatter_block, PMPI_Reduce_scatter_block, count: c_int,
    => Spread::Blocks { count: count.into() });
reduction!(MPI_Reduce_scatter, PMPI_Reduce_scatter, counts: *const c_int,
    => Spread::Parts { counts });

/// One rank may use these where another uses the plain forms.
#[cfg(large_counts)]
mod large_counts {
    use super::*;

    reduction!(MPI_Allreduce_c, PMPI_Allreduce_c, count: i64, => Spread::All { count });
    reduction!(MPI_Reduce_c, PMPI_Reduce_c, count: i64, root, => Spread::Root { count, root });
    reduction!(MPI_Reduce_scatter_block_c, PMPI_Reduce_scatter_block_c, count: i64,
        => Spread::Blocks { count });
    reduction!(MPI_Reduce_scatter_c, PMPI_Reduce_scatter_c, counts: *const i64,
        => Spread::LargeParts { counts });
}

macro_rules! freeing {
    ($name:ident, $own:ident) => {
        /// # Safety
        /// As for the MPI's own.
        #[unsafe(no_mangle)]
        pub unsafe extern "C-unwind" fn $name(comm: *mut Handle) -> c_int {
            unsafe extern "C-unwind" {
                fn $own(comm: *mut Handle) -> c_int;
            }
            // SAFETY: the caller's promise.
            unsafe { process::freeing(*comm.as_ref().unwrap_or(&Handle::UNSET), || $own(comm)) }
        }
    };
}

freeing!(MPI_Comm_free, PMPI_Comm_free);
freeing!(MPI_Comm_disconnect, PMPI_Comm_disconnect);

/// Ends the service before any of the program's own clean-up callbacks runs, so that the calls in
/// those go to the MPI on every rank. It waits for other ranks only afterwards, since one of them
/// may need a message from such a callback in order to get here.
///
/// # Safety
/// As for the MPI's own.
#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn MPI_Finalize() -> c_int {
    // SAFETY: the caller's promise.
    unsafe {
        let was_serving = catch_unwind(|| process::stop_serving()).unwrap_or(false);
        let code = mpi::PMPI_Finalize();
        if was_serving {
            let _ = catch_unwind(|| process::finish(|| ()));
        }
        code
    }
}
