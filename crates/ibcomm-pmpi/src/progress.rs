//! Keeps the program's own MPI messages moving while it waits in ibcomm.

use std::cell::Cell;
use std::ffi::c_int;
use std::ops::RangeInclusive;
use std::time::{Duration, Instant};

use rustix::time::{ClockId, Nsecs, clock_gettime};

use crate::mpi::{self, HEADER, Handle};

/// The highest tags that every MPI supports.
const UNLIKELY_TAGS: RangeInclusive<c_int> = 32_760..=32_767;

/// A probe may move only one fragment of a long message, and costs little when there is none.
const MOST_PROBES: usize = 64;
/// An MPI may yield the CPU in each probe.
const LONGEST_POKE: Duration = Duration::from_micros(200);

thread_local! {
    static IS_OFF: Cell<bool> = const { Cell::new(false) };
    static LAST_TICK: Cell<Nsecs> = const { Cell::new(0) };
}

/// Makes [`poke`] do nothing during `work`: its thread is ibcomm's, or its communicator is gone.
pub fn without_mpi<T>(work: impl FnOnce() -> T) -> T {
    IS_OFF.set(true);
    let result = work();
    IS_OFF.set(false);
    result
}

/// Pokes once in each of the kernel's ticks. A rank that always comes last never waits, and its
/// peers may be making these calls until a message to it has arrived.
///
/// # Safety
/// As for [`poke`].
#[inline]
pub unsafe fn poke_now_and_then(comm: Handle) {
    let tick = clock_gettime(ClockId::MonotonicCoarse).tv_nsec;
    if LAST_TICK.replace(tick) != tick {
        // SAFETY: the caller's promise.
        unsafe { poke(comm) };
    }
}

/// A probe drives MPI's progress only if it finds nothing, so this one looks where the program
/// has hardly left a message: from this process to itself, with a rare tag. `MPI_COMM_SELF` would
/// not do, since MPICH makes no progress for a communicator of one.
///
/// # Safety
/// Unless it is inside [`without_mpi`], this thread may call MPI, and `comm` is alive.
pub unsafe fn poke(comm: Handle) {
    if IS_OFF.get() {
        return;
    }
    let (started, mut rank, mut tags) = (Instant::now(), 0, UNLIKELY_TAGS.peekable());
    // SAFETY: the caller's promise.
    unsafe { mpi::PMPI_Comm_rank(comm, &mut rank) };
    for _ in 0..MOST_PROBES {
        let (Some(&tag), mut found) = (tags.peek(), 0) else { return };
        // SAFETY: the caller's promise. A probe takes no message.
        unsafe { mpi::PMPI_Iprobe(rank, tag, comm, &mut found, HEADER.status_ignore) };
        tags.next_if(|_| found != 0);
        if started.elapsed() >= LONGEST_POKE {
            return;
        }
    }
}
