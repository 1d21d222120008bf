//! What each MPI communicator carries: whether it is served, and by which ibcomm communicator.

use std::cell::Cell;
use std::collections::BTreeSet;
use std::ffi::{CString, c_int, c_void};
use std::fmt::Display;
use std::panic::catch_unwind;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::{mem, ptr};

use crate::budget::{CALLS_WORTH_A_START, Twin};
use crate::call::{Call, Place};
use crate::mpi::{self, HEADER, Handle, SUCCESS};
use crate::process::{self, Fault, Process};
use crate::progress;
use crate::start::{self, Breakdown, Outcome};

/// MPI lets one thread at a time make a collective call on a communicator, so this needs no lock.
pub struct Attribute {
    place: Place,
    state: State,
}

/// It changes alike on all ranks, unless a call fails.
enum State {
    /// This many calls that could have been served have gone to the MPI.
    Undecided(u32),
    Served(Twin),
    WithMpi,
    /// Every call that would be served gives this error code.
    Failed(c_int),
}

/// The addresses of the attributes that have been served. `MPI_Finalize` deletes only some.
static SERVED: Mutex<BTreeSet<usize>> = Mutex::new(BTreeSet::new());
/// MPI reuses handles, so each deletion voids what all threads remember.
static DELETIONS: AtomicU64 = AtomicU64::new(1);

/// A communicator, the count of deletions when it was looked up, and its attribute.
type Recent = (Handle, u64, *mut Attribute);

thread_local! {
    /// Asking the MPI takes a lock and a search.
    static RECENT: Cell<[Recent; 4]> = const { Cell::new([(Handle::UNSET, 0, ptr::null_mut()); 4]) };
}

fn served() -> MutexGuard<'static, BTreeSet<usize>> {
    SERVED.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Attribute {
    /// # Safety
    /// This thread is making a collective call on `comm`.
    #[inline]
    pub unsafe fn of(process: &Process, comm: Handle) -> Result<*mut Self, c_int> {
        let (mut recent, deletions) = (RECENT.get(), DELETIONS.load(Relaxed));
        if let Some(hit) = recent.iter().find(|it| (it.0, it.1) == (comm, deletions)) {
            return Ok(hit.2);
        }
        // SAFETY: the caller's promise.
        let attribute = unsafe { Self::find_or_attach(process, comm) }?;
        recent.rotate_right(1);
        recent[0] = (comm, deletions, attribute);
        RECENT.set(recent);
        Ok(attribute)
    }

    #[cold]
    unsafe fn find_or_attach(process: &Process, comm: Handle) -> Result<*mut Self, c_int> {
        let (mut value, mut found, mut is_inter, mut rank, mut size) =
            (ptr::null_mut(), 0, 0, 0, 0);
        // SAFETY: the caller's promise. `on_delete` frees the box.
        unsafe {
            mpi::check(mpi::PMPI_Comm_get_attr(comm, process.key, &mut value, &mut found))?;
            if found != 0 {
                return Ok(value.cast());
            }
            mpi::check(mpi::PMPI_Comm_test_inter(comm, &mut is_inter))?;
            mpi::check(mpi::PMPI_Comm_rank(comm, &mut rank))?;
            mpi::check(mpi::PMPI_Comm_size(comm, &mut size))?;
            let place = Place { rank: rank as usize, size: size as usize, parts: Vec::new() };
            // A rank that is alone only copies, which is not worth a thread.
            let may_serve = is_inter == 0 && size > 1 && ranks_of_this_job(comm, size)? == size;
            let state = if may_serve { State::Undecided(0) } else { State::WithMpi };
            let attribute = Box::into_raw(Box::new(Self { place, state }));
            mpi::check(mpi::PMPI_Comm_set_attr(comm, process.key, attribute.cast()))?;
            Ok(attribute)
        }
    }

    /// `None` if the call is the MPI's to make.
    ///
    /// # Safety
    /// `this` is the attribute of `comm`, on which this thread is making `call` by MPI's rules.
    #[inline]
    pub unsafe fn serve(
        this: *mut Self,
        process: &Process,
        comm: Handle,
        call: Call,
    ) -> Option<Result<(), Fault>> {
        // SAFETY: the caller's promise.
        let Self { place, state } = unsafe { &mut *this };
        if matches!(state, State::WithMpi) {
            return None;
        }
        let (rank, size) = (place.rank, place.size);
        // SAFETY: the caller's promise.
        let call = unsafe { call.check(&process.elements, place) }?;
        if let State::Undecided(calls @ (0 | CALLS_WORTH_A_START)) = *state {
            // SAFETY: all ranks are in this same call.
            let vote = || unsafe { start::vote(process, comm, rank, size, calls == 0) };
            *state = match process::starting(vote) {
                Outcome::Served(twin) => {
                    served().insert(this.expose_provenance());
                    State::Served(twin)
                }
                Outcome::Later => State::Undecided(calls),
                Outcome::Never => State::WithMpi,
                Outcome::Broken(Breakdown::TimedOut) => State::Failed(error_code(
                    "not all ranks reached the communicator's first call in time (IBCOMM_TIMEOUT)",
                )),
                Outcome::Broken(Breakdown::Raised(code)) => {
                    *state = State::Failed(code);
                    return Some(Err(Fault::Raised(code)));
                }
            };
        }
        match state {
            State::Served(twin) => {
                twin.calls += 1;
                // SAFETY: the caller's promise.
                unsafe { progress::poke_now_and_then(comm) };
                // SAFETY: the caller's promise. No rank of a served communicator has GPU buffers.
                let result = unsafe { call.run(&mut twin.comm) }.map_err(error_code);
                if let Err(code) = result {
                    // Closing also ends the wait of ranks that know nothing of the failure.
                    state.change_to(State::Failed(code));
                }
                Some(result.map_err(Fault::Ours))
            }
            State::Undecided(calls) => {
                *calls += 1;
                None
            }
            State::WithMpi => None,
            State::Failed(code) => Some(Err(Fault::Ours(*code))),
        }
    }
}

impl State {
    fn change_to(&mut self, next: Self) {
        if let Self::Served(twin) = mem::replace(self, next) {
            process::SERVED.fetch_add(twin.calls, Relaxed);
            twin.close_in_background();
        }
    }
}

/// How many of the `size` ranks of `comm` are in this process's `MPI_COMM_WORLD`. A job that was
/// spawned or connected to may not have preloaded this library, and would never answer a vote.
///
/// # Safety
/// This thread may call MPI, and `comm` is a live intracommunicator.
unsafe fn ranks_of_this_job(comm: Handle, size: c_int) -> Result<c_int, c_int> {
    if comm == HEADER.comm_world {
        return Ok(size);
    }
    let ([mut members, mut world, mut both], mut count) = ([Handle::UNSET; 3], 0);
    // SAFETY: the caller's promise. This process is in all three groups, so none is predefined.
    unsafe {
        mpi::check(mpi::PMPI_Comm_group(comm, &mut members))?;
        mpi::check(mpi::PMPI_Comm_group(HEADER.comm_world, &mut world))?;
        mpi::check(mpi::PMPI_Group_intersection(members, world, &mut both))?;
        mpi::check(mpi::PMPI_Group_size(both, &mut count))?;
        for mut group in [members, world, both] {
            mpi::check(mpi::PMPI_Group_free(&mut group))?;
        }
    }
    Ok(count)
}

/// A new code of class `MPI_ERR_OTHER`, whose string is the error's text.
#[cold]
fn error_code(error: impl Display) -> c_int {
    // An MPI keeps only the start of a long text, and a fatal handler may show none of it.
    tracing::error!("{error}");
    let mut text = format!("ibcomm: {error}").replace('\0', " ");
    text.truncate(text.floor_char_boundary(HEADER.max_error_string as usize - 2));
    let (text, mut code) = (CString::new(text).unwrap_or_default(), 0);
    // SAFETY: only threads that are in an MPI call get here.
    let is_added = unsafe {
        mpi::PMPI_Add_error_code(HEADER.err_other, &mut code) == SUCCESS
            && mpi::PMPI_Add_error_string(code, text.as_ptr()) == SUCCESS
    };
    if is_added { code } else { HEADER.err_other }
}

/// MPI calls this when the communicator is freed.
pub unsafe extern "C" fn on_delete(
    _: Handle,
    _: c_int,
    value: *mut c_void,
    _: *mut c_void,
) -> c_int {
    let _ = catch_unwind(|| {
        DELETIONS.fetch_add(1, Relaxed);
        served().remove(&value.addr());
        // SAFETY: it is the box that was attached, and no call is using it.
        unsafe { Box::from_raw(value.cast::<Attribute>()) }.state.change_to(State::WithMpi);
    });
    SUCCESS
}

/// Begins to close every ibcomm communicator.
///
/// # Safety
/// No thread is in a call.
pub unsafe fn end_all() {
    for address in mem::take(&mut *served()) {
        // SAFETY: an attribute leaves the set before it is freed, and no call is using it.
        let attribute = unsafe { &mut *ptr::with_exposed_provenance_mut::<Attribute>(address) };
        attribute.state.change_to(State::WithMpi);
    }
}
