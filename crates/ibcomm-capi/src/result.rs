//! The way out: result codes, each thread's last error, and the end of the road for a panic.

use std::any::Any;
use std::cell::RefCell;
use std::ffi::{CString, c_char, c_int};
use std::panic::{self, AssertUnwindSafe};

use ibcomm::{Error, ErrorKind, Result};

use self::ibcomm_error_kind_t::*;
use self::ibcomm_result_t::*;

/// How a function ended. The values are the exit codes of the `ibcomm` program.
#[repr(i32)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ibcomm_result_t {
    IBCOMM_SUCCESS = 0,
    /// An argument or a setting was refused, or ranks made different calls.
    IBCOMM_ERROR_INVALID_ARGUMENT = 1,
    /// A link failed, or the system refused a resource.
    IBCOMM_ERROR_TRANSPORT = 2,
    /// A GPU or its driver failed, or has no memory left.
    IBCOMM_ERROR_DEVICE = 3,
    /// This build, or this device, cannot do what was asked.
    IBCOMM_ERROR_UNSUPPORTED = 4,
    /// The library found a fault in itself.
    IBCOMM_ERROR_WRONG_RESULT = 5,
    /// A rank failed, aborted, closed or was late.
    IBCOMM_ERROR_PEER = 6,
}

/// What went wrong, in more detail than a result gives.
#[repr(i32)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ibcomm_error_kind_t {
    /// No function has failed on this thread.
    IBCOMM_KIND_NONE = 0,
    /// An argument or a setting was refused. The communicator stays usable.
    IBCOMM_KIND_INVALID_ARGUMENT = 1,
    /// Ranks made different calls, or have different settings.
    IBCOMM_KIND_MISMATCH = 2,
    IBCOMM_KIND_TRANSPORT = 3,
    IBCOMM_KIND_DEVICE = 4,
    IBCOMM_KIND_UNSUPPORTED = 5,
    /// Another rank died, failed or stopped answering.
    IBCOMM_KIND_PEER_FAILED = 6,
    /// Another rank closed its communicator while this one still needed it.
    IBCOMM_KIND_PEER_CLOSED = 7,
    /// A rank that is alive took longer than the timeout.
    IBCOMM_KIND_TIMEOUT = 8,
    /// A rank aborted the communicator, or began to shrink it.
    IBCOMM_KIND_ABORTED = 9,
    /// The other ranks have shrunk the communicator without this one.
    IBCOMM_KIND_VOTED_OUT = 10,
    /// Too few ranks took part in a shrink.
    IBCOMM_KIND_NO_MAJORITY = 11,
    /// The library found a fault in itself.
    IBCOMM_KIND_INTERNAL = 12,
}

struct Failure {
    result: ibcomm_result_t,
    kind: ibcomm_error_kind_t,
    rank: Option<usize>,
    text: CString,
}

thread_local! {
    static LAST: RefCell<Option<Failure>> = const { RefCell::new(None) };
}

impl Failure {
    fn of(error: &Error) -> Self {
        let result = match error.code() {
            1 => IBCOMM_ERROR_INVALID_ARGUMENT,
            2 => IBCOMM_ERROR_TRANSPORT,
            3 => IBCOMM_ERROR_DEVICE,
            4 => IBCOMM_ERROR_UNSUPPORTED,
            6 => IBCOMM_ERROR_PEER,
            _ => IBCOMM_ERROR_WRONG_RESULT,
        };
        let kind = match error.kind() {
            ErrorKind::InvalidArgument => IBCOMM_KIND_INVALID_ARGUMENT,
            ErrorKind::Mismatch => IBCOMM_KIND_MISMATCH,
            ErrorKind::Transport => IBCOMM_KIND_TRANSPORT,
            ErrorKind::Device => IBCOMM_KIND_DEVICE,
            ErrorKind::Unsupported => IBCOMM_KIND_UNSUPPORTED,
            ErrorKind::PeerFailed => IBCOMM_KIND_PEER_FAILED,
            ErrorKind::PeerClosed => IBCOMM_KIND_PEER_CLOSED,
            ErrorKind::Timeout => IBCOMM_KIND_TIMEOUT,
            ErrorKind::Aborted => IBCOMM_KIND_ABORTED,
            ErrorKind::VotedOut => IBCOMM_KIND_VOTED_OUT,
            ErrorKind::NoMajority => IBCOMM_KIND_NO_MAJORITY,
            _ => IBCOMM_KIND_INTERNAL,
        };
        Self { result, kind, rank: error.rank(), text: c_text(&error.to_string()) }
    }

    fn of_panic(payload: &(dyn Any + Send)) -> Self {
        let formatted = payload.downcast_ref::<String>().map(String::as_str);
        let why = formatted.or(payload.downcast_ref().copied()).unwrap_or("a panic");
        let text = c_text(&format!("internal error in ibcomm: {why}"));
        Self { result: IBCOMM_ERROR_WRONG_RESULT, kind: IBCOMM_KIND_INTERNAL, rank: None, text }
    }

    #[cold]
    fn record(self) -> ibcomm_result_t {
        let result = self.result;
        // Exit handlers run after the thread's variables have ended. They still get the result.
        let _ = LAST.try_with(|last| last.replace(Some(self)));
        result
    }
}

/// A rank in another language may abort with any text.
fn c_text(text: &str) -> CString {
    CString::new(text.replace('\0', "\\0")).unwrap_or_default()
}

/// Runs the body of an exported function, so that neither an error nor a panic leaves it.
#[inline]
pub fn guard(body: impl FnOnce() -> Result<()>) -> ibcomm_result_t {
    match panic::catch_unwind(AssertUnwindSafe(body)) {
        Ok(Ok(())) => IBCOMM_SUCCESS,
        Ok(Err(error)) => Failure::of(&error).record(),
        Err(payload) => Failure::of_panic(&*payload).record(),
    }
}

/// As [`guard`], for a function that returns `otherwise` in place of a result code.
pub fn guard_value<T>(otherwise: T, body: impl FnOnce() -> Result<T>) -> T {
    let mut value = otherwise;
    guard(|| body().map(|made| value = made));
    value
}

fn last<T>(read: impl FnOnce(&Failure) -> T) -> Option<T> {
    LAST.try_with(|last| last.borrow().as_ref().map(read)).ok().flatten()
}

/// Why the last function that failed on this thread did so, or "" if none has. The text names the
/// ranks and values involved, and is valid until the next failure on this thread.
#[unsafe(no_mangle)]
pub extern "C" fn ibcomm_last_error() -> *const c_char {
    last(|failure| failure.text.as_ptr()).unwrap_or(c"".as_ptr())
}

/// The kind of that error.
#[unsafe(no_mangle)]
pub extern "C" fn ibcomm_last_error_kind() -> ibcomm_error_kind_t {
    last(|failure| failure.kind).unwrap_or(IBCOMM_KIND_NONE)
}

/// The rank that died, aborted, closed or was late, or -1 if that error is not about one.
#[unsafe(no_mangle)]
pub extern "C" fn ibcomm_last_error_rank() -> c_int {
    last(|failure| failure.rank?.try_into().ok()).flatten().unwrap_or(-1)
}

#[cfg(test)]
mod tests {
    use std::ffi::{CStr, c_void};
    use std::ptr;

    use ibcomm::internal::untyped;

    use super::*;
    use crate::builder::*;

    fn last_text() -> String {
        // SAFETY: the text lasts until this thread's next failure.
        unsafe { CStr::from_ptr(ibcomm_last_error()) }.to_str().unwrap().to_owned()
    }

    #[test]
    fn a_panic_becomes_a_result() {
        unsafe extern "C-unwind" fn panics(
            _: *mut c_void,
            _: *const c_void,
            _: *mut c_void,
            bytes: usize,
        ) -> c_int {
            panic!("asked for {bytes} bytes")
        }
        let (mut builder, mut comm) = (ptr::null_mut(), ptr::dangling_mut());
        // SAFETY: the builder lives until it is destroyed, and the callback needs no context.
        unsafe {
            ibcomm_builder_create(&mut builder);
            ibcomm_builder_bootstrap(builder, 0, 1, Some(panics), ptr::null_mut());
            assert_eq!(ibcomm_builder_build(builder, &mut comm), IBCOMM_ERROR_WRONG_RESULT);
            ibcomm_builder_destroy(builder);
        }
        assert!(comm.is_null());
        assert_eq!(ibcomm_last_error_kind(), IBCOMM_KIND_INTERNAL);
        assert_eq!(last_text(), "internal error in ibcomm: asked for 8 bytes");

        assert_eq!(guard_value(-1, || panic!("plain text")), -1);
        assert_eq!(last_text(), "internal error in ibcomm: plain text");
    }

    #[test]
    fn each_kind_has_its_permanent_numbers() {
        use ErrorKind::*;
        for (kind, numbers) in [
            (InvalidArgument, (1, 1)),
            (Mismatch, (1, 2)),
            (Transport, (2, 3)),
            (Device, (3, 4)),
            (Unsupported, (4, 5)),
            (PeerFailed, (6, 6)),
            (PeerClosed, (6, 7)),
            (Timeout, (6, 8)),
            (Aborted, (6, 9)),
            (VotedOut, (6, 10)),
            (NoMajority, (6, 11)),
        ] {
            let result = guard(|| Err(untyped::error(kind, "cut\0short")));
            assert_eq!((result as u8, ibcomm_last_error_kind() as u8), numbers, "{kind:?}");
            assert_eq!(last_text(), "cut\\0short");
        }
    }
}
