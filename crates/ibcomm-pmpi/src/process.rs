//! What the whole process shares, from the first call to `MPI_Finalize`.

use std::cell::{Cell, RefCell};
use std::ffi::{c_int, c_void};
use std::mem::ManuallyDrop;
use std::panic::catch_unwind;
use std::ptr;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Once, OnceLock};

use crate::attribute::{self, Attribute};
use crate::call::Call;
use crate::elements::Elements;
use crate::mpi::{self, HEADER, Handle, SUCCESS};
use crate::settings::Settings;
use crate::{budget, progress};

pub struct Process {
    /// The key of each communicator's [`Attribute`].
    pub key: c_int,
    pub elements: Elements,
    pub settings: Settings,
}

/// Why a call has failed.
pub enum Fault {
    /// The MPI has raised this code itself.
    Raised(c_int),
    /// The error handler has yet to hear of this one.
    Ours(c_int),
}

static PROCESS: OnceLock<Option<Process>> = OnceLock::new();
static HAS_STOPPED: AtomicBool = AtomicBool::new(false);

/// Served calls are added when their communicator ends, which keeps this off their path.
pub static SERVED: AtomicU64 = AtomicU64::new(0);
static PASSED: AtomicU64 = AtomicU64::new(0);

thread_local! {
    static IS_STARTING: Cell<bool> = const { Cell::new(false) };
    /// A callback of one may free another. It has no destructor, so it works during exit too.
    static BEING_FREED: RefCell<ManuallyDrop<Vec<Handle>>> =
        const { RefCell::new(ManuallyDrop::new(Vec::new())) };
}

/// The call's result, or `None` if it is the MPI's to make.
///
/// # Safety
/// This thread may call MPI, and the arguments keep its rules.
#[inline]
pub unsafe fn serve(comm: Handle, call: Call) -> Option<c_int> {
    // SAFETY: the caller's promise.
    let outcome = catch_unwind(|| unsafe {
        let process = Process::get().filter(|_| {
            comm != HEADER.comm_null && !BEING_FREED.with_borrow(|all| all.contains(&comm))
        })?;
        match Attribute::of(process, comm) {
            Ok(attribute) => Attribute::serve(attribute, process, comm, call),
            Err(code) => Some(Err(Fault::Raised(code))),
        }
    });
    match outcome.unwrap_or(Some(Err(Fault::Ours(HEADER.err_other)))) {
        Some(Ok(())) => Some(SUCCESS),
        Some(Err(Fault::Raised(code))) => Some(code),
        Some(Err(Fault::Ours(code))) => {
            // SAFETY: the caller's promise. Nothing is borrowed now, so the handler may do anything.
            unsafe { mpi::PMPI_Comm_call_errhandler(comm, code) };
            Some(code)
        }
        None => {
            PASSED.fetch_add(1, Relaxed);
            None
        }
    }
}

/// Runs `work`, whose calls to MPI may come back here. Those go to the MPI.
pub fn starting<T>(work: impl FnOnce() -> T) -> T {
    struct Reset;
    impl Drop for Reset {
        fn drop(&mut self) {
            IS_STARTING.set(false);
        }
    }
    IS_STARTING.set(true);
    let _reset = Reset;
    work()
}

/// Runs `free`, during which the program's callbacks may still make calls on `comm`. Those go to the
/// MPI: an attribute that was attached now would outlive `comm`, and pass to its handle's next owner.
pub fn freeing(comm: Handle, free: impl FnOnce() -> c_int) -> c_int {
    struct Reset;
    impl Drop for Reset {
        fn drop(&mut self) {
            BEING_FREED.with_borrow_mut(|all| {
                all.pop();
                all.shrink_to_fit();
            });
        }
    }
    BEING_FREED.with_borrow_mut(|all| all.push(comm));
    let _reset = Reset;
    free()
}

/// Begins to close every communicator. False if that had been done.
///
/// # Safety
/// No thread is in a call.
pub unsafe fn stop_serving() -> bool {
    let was_serving = !HAS_STOPPED.swap(true, Relaxed);
    // SAFETY: the caller's promise.
    unsafe { attribute::end_all() };
    was_serving
}

/// Waits until every communicator has closed, and says what was served.
pub fn finish(waiting: impl Fn()) {
    start_log();
    let communicators = budget::await_closings(waiting);
    let (served, passed) = (SERVED.load(Relaxed), PASSED.load(Relaxed));
    tracing::info!(
        "process {} served {served} calls on {communicators} communicators, and passed {passed} to the MPI",
        std::process::id()
    );
}

impl Process {
    /// `None` while all calls go to the MPI.
    ///
    /// # Safety
    /// If MPI is running, this thread may call it.
    #[inline]
    unsafe fn get() -> Option<&'static Self> {
        if HAS_STOPPED.load(Relaxed) || IS_STARTING.get() {
            return None;
        }
        // SAFETY: the caller's promise.
        PROCESS.get().map_or_else(|| unsafe { Self::get_first() }, Option::as_ref)
    }

    #[cold]
    unsafe fn get_first() -> Option<&'static Self> {
        let (mut has_begun, mut has_ended) = (0, 0);
        mpi::PMPI_Initialized(&mut has_begun);
        mpi::PMPI_Finalized(&mut has_ended);
        (has_begun != 0 && has_ended == 0).then_some(())?;
        // SAFETY: MPI is running.
        starting(|| PROCESS.get_or_init(|| unsafe { Self::new() }).as_ref())
    }

    unsafe fn new() -> Option<Self> {
        start_log();
        is_the_right_mpi().then_some(())?;
        // SAFETY: the caller's promise.
        unsafe {
            let watch = new_key(on_finalize)?;
            mpi::check(mpi::PMPI_Comm_set_attr(HEADER.comm_self, watch, ptr::null_mut())).ok()?;
            let key = new_key(attribute::on_delete)?;
            Some(Self { key, elements: Elements::new(), settings: Settings::read() })
        }
    }
}

/// This library has its own copy of `tracing`, so a Rust program keeps its own subscriber.
fn start_log() {
    static STARTED: Once = Once::new();
    STARTED.call_once(|| {
        if let Err(why) = ibcomm::internal::start_log() {
            tracing::warn!("{why}");
        }
    });
}

/// Handles differ between the two families, so the wrong build can only fail obscurely.
fn is_the_right_mpi() -> bool {
    // Twice the longest that any MPI asks for.
    let (mut text, mut len) = (vec![0; 1 << 14], 0);
    // SAFETY: there is room, and any thread may make this call at any time.
    unsafe { mpi::PMPI_Get_library_version(text.as_mut_ptr(), &mut len) };
    let text = String::from_utf8_lossy(&text);
    let name = text.split(['\0', '\n', ',']).next().unwrap_or_default();
    let is_right = name.contains("Open MPI") == cfg!(open_mpi);
    if !is_right {
        tracing::error!(
            "libibcomm_pmpi.so was built for the MPI in {}, but this program uses {name}: build it \
             with that one's mpicc",
            env!("MPI_LIBRARY")
        );
    }
    is_right
}

/// A key for attributes that `MPI_Comm_dup` does not copy.
unsafe fn new_key(on_delete: mpi::OnDelete) -> Option<c_int> {
    unsafe extern "C" fn on_copy(
        _: Handle,
        _: c_int,
        _: *mut c_void,
        _: *mut c_void,
        _: *mut c_void,
        is_copied: *mut c_int,
    ) -> c_int {
        // SAFETY: MPI passes the address of its flag.
        unsafe { *is_copied = 0 };
        SUCCESS
    }
    let mut key = 0;
    // SAFETY: the caller's promise. The callbacks take no state.
    let code =
        unsafe { mpi::PMPI_Comm_create_keyval(on_copy, on_delete, &mut key, ptr::null_mut()) };
    mpi::check(code).ok().map(|()| key)
}

/// For a program that reaches `PMPI_Finalize` by another way than this library's `MPI_Finalize`.
/// The first thing that it does is to delete the attributes of `MPI_COMM_SELF`.
unsafe extern "C" fn on_finalize(_: Handle, _: c_int, _: *mut c_void, _: *mut c_void) -> c_int {
    // SAFETY: this thread is in `PMPI_Finalize`, where MPI still works.
    let _ = catch_unwind(|| unsafe {
        if stop_serving() {
            finish(|| progress::poke(HEADER.comm_world));
        }
    });
    SUCCESS
}
