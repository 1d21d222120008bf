//! Whether MPI may be called, here and now.

use std::ffi::{c_int, c_void};
use std::ptr;
use std::sync::{OnceLock, PoisonError, RwLock, RwLockReadGuard};

use ibcomm_bootstrap::BootstrapError;
use mpi::{Threading, ffi};

/// Set as `MPI_Finalize` begins, which waits here for calls on other threads to end.
static FINALIZING: RwLock<bool> = RwLock::new(false);

/// Keeps MPI from being finalised while it lives.
pub struct Running {
    _guard: RwLockReadGuard<'static, bool>,
}

/// `None` once `MPI_Finalize` has begun. It counts only after a successful [`attach`].
pub fn running() -> Option<Running> {
    let finalizing = FINALIZING.try_read().ok()?;
    (!*finalizing).then_some(Running { _guard: finalizing })
}

/// Checks that this thread may call MPI, arranges to hear of its end, and returns its level.
pub fn attach() -> Result<(Running, Threading), BootstrapError> {
    static WATCH: OnceLock<c_int> = OnceLock::new();

    let running = running().filter(|_| mpi::is_initialized() && !mpi::is_finalized());
    let running = running.ok_or_else(not_running)?;
    let level = mpi::environment::threading_support();
    if matches!(level, Threading::Single | Threading::Funneled) && !is_main_thread() {
        return Err(misuse(format!(
            "at thread level {level:?}, only the thread that initialised MPI may use it"
        )));
    }
    check("watch for MPI_Finalize", *WATCH.get_or_init(watch_for_finalize))?;
    Ok((running, level))
}

fn is_main_thread() -> bool {
    let mut is_main = 0;
    // SAFETY: MPI is running, and any thread may make this call at any thread level.
    unsafe { ffi::MPI_Is_thread_main(&mut is_main) };
    is_main != 0
}

/// The first thing that `MPI_Finalize` does is to delete the attributes of `MPI_COMM_SELF`.
fn watch_for_finalize() -> c_int {
    unsafe extern "C" fn do_not_copy(
        _: ffi::MPI_Comm,
        _: c_int,
        _: *mut c_void,
        _: *mut c_void,
        _: *mut c_void,
        copied: *mut c_int,
    ) -> c_int {
        // SAFETY: MPI passes the address of its flag.
        unsafe { *copied = 0 };
        SUCCESS
    }
    extern "C" fn deleted(_: ffi::MPI_Comm, _: c_int, _: *mut c_void, _: *mut c_void) -> c_int {
        *FINALIZING.write().unwrap_or_else(PoisonError::into_inner) = true;
        SUCCESS
    }

    let mut key = 0;
    // SAFETY: `attach` has checked that this thread may call MPI. The callbacks use no state.
    unsafe {
        match ffi::MPI_Comm_create_keyval(
            Some(do_not_copy),
            Some(deleted),
            &mut key,
            ptr::null_mut(),
        ) {
            SUCCESS => ffi::MPI_Comm_set_attr(ffi::RSMPI_COMM_SELF, key, ptr::null_mut()),
            error => error,
        }
    }
}

const SUCCESS: c_int = ffi::MPI_SUCCESS as c_int;

/// Turns an MPI result into ours. Errors come back only if the program's handler lets them.
pub fn check(action: &str, code: c_int) -> Result<(), BootstrapError> {
    if code == SUCCESS {
        return Ok(());
    }
    let mut text = [0_u8; ffi::MPI_MAX_ERROR_STRING as usize];
    let mut len = 0;
    // SAFETY: the code came from MPI, and the buffer has the length that MPI asks for.
    unsafe { ffi::MPI_Error_string(code, text.as_mut_ptr().cast(), &mut len) };
    let text = String::from_utf8_lossy(text.get(..len as usize).unwrap_or_default());
    Err(BootstrapError::Other(format!("cannot {action}: MPI error {code}: {text}").into()))
}

pub fn not_running() -> BootstrapError {
    misuse("MPI is not initialised, or is already finalised")
}

/// A mistake of the caller's, which is an invalid argument and no failure of the network.
pub fn misuse(reason: impl Into<String>) -> BootstrapError {
    BootstrapError::Setting { variable: "MPI bootstrap", reason: reason.into() }
}
