//! Keeps the program's own MPI messages moving while it waits in ibcomm.

use std::ffi::c_int;
use std::ops::RangeInclusive;
use std::thread::ThreadId;

use ibcomm_bootstrap::WaitHook;
use mpi::{Threading, ffi};

use crate::runtime;

/// The highest tags that every MPI supports.
const UNLIKELY_TAGS: RangeInclusive<c_int> = 32_760..=32_767;

/// A hook for a program at thread `level`, in which `home` is known to be allowed to call MPI.
pub fn hook(level: Threading, home: ThreadId) -> WaitHook {
    Box::new(move || {
        if (level == Threading::Multiple || std::thread::current().id() == home)
            && let Some(_running) = runtime::running()
        {
            poke();
        }
    })
}

/// A probe drives MPI's progress only if it finds nothing, so this one looks where the program
/// has hardly left a message: from this process to itself, with a rare tag.
fn poke() {
    for tag in UNLIKELY_TAGS {
        let mut found = 0;
        // SAFETY: MPI is running and this thread may call it. A probe takes no message.
        unsafe {
            ffi::MPI_Iprobe(0, tag, ffi::RSMPI_COMM_SELF, &mut found, ffi::RSMPI_STATUS_IGNORE)
        };
        if found == 0 {
            return;
        }
    }
}
