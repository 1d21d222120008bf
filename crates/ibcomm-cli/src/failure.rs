//! Errors, and the exit codes that go with them.

use ibcomm::DeviceError;

use crate::output;

pub const USAGE: u8 = 1;
pub const WRONG_RESULT: u8 = 5;
pub const PEER_FAILED: u8 = 6;

/// An error with an exit code of its own.
#[derive(Debug, thiserror::Error)]
#[error("{message}")]
struct Failure {
    code: u8,
    message: String,
    is_shared: bool,
}

pub fn with_code(code: u8, message: String) -> anyhow::Error {
    Failure { code, message, is_shared: false }.into()
}

/// A failure that all ranks know of, so that one report is enough.
pub fn shared(code: u8, message: String) -> anyhow::Error {
    Failure { code, message, is_shared: true }.into()
}

pub fn is_shared(error: &anyhow::Error) -> bool {
    error.downcast_ref().is_some_and(|failure: &Failure| failure.is_shared)
}

#[cfg(not(all(feature = "cuda", feature = "opencl", feature = "verbs")))]
pub fn not_built(feature: impl std::fmt::Display) -> anyhow::Error {
    const UNSUPPORTED: u8 = 4;
    let remedy = format!("rebuild with `cargo xtask build` or `--features {feature}`");
    with_code(UNSUPPORTED, format!("this build has no {feature}: {remedy}"))
}

/// The exit code for `error`. One that no cause claims was the user's input.
pub fn code(error: &anyhow::Error) -> u8 {
    let claimed = error.chain().find_map(|cause| {
        let own = cause.downcast_ref().map(|failure: &Failure| failure.code);
        let device = || cause.downcast_ref::<DeviceError>().cloned().map(ibcomm::Error::from);
        own.or_else(|| cause.downcast_ref().cloned().or_else(device).map(|error| error.code()))
    });
    claimed.unwrap_or(USAGE)
}

/// Prints `error`, and returns its exit code.
pub fn report(error: &anyhow::Error) -> u8 {
    output::complain(format_args!("{error:#}"));
    code(error)
}
