//! Keeps the program's own MPI messages moving while it waits in ibcomm.

use std::cell::Cell;
use std::ffi::c_int;
use std::ops::RangeInclusive;

use crate::mpi::{self, HEADER};

/// The highest tags that every MPI supports.
const UNLIKELY_TAGS: RangeInclusive<c_int> = 32_760..=32_767;

thread_local! {
    static IS_OURS: Cell<bool> = const { Cell::new(false) };
}

/// Makes [`poke`] do nothing on this thread, which the program does not know of.
pub fn keep_this_thread_out_of_mpi() {
    IS_OURS.set(true);
}

/// A probe drives MPI's progress only if it finds nothing, so this one looks where the program
/// has hardly left a message: from this process to itself, with a rare tag.
pub fn poke() {
    for tag in UNLIKELY_TAGS.filter(|_| !IS_OURS.get()) {
        let mut found = 0;
        // SAFETY: the program's threads get here only from inside an MPI call. A probe takes no
        // message.
        unsafe { mpi::PMPI_Iprobe(0, tag, HEADER.comm_self, &mut found, HEADER.status_ignore) };
        if found == 0 {
            return;
        }
    }
}
