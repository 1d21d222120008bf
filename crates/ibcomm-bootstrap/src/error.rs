//! Why start-up failed.

use std::error::Error;
use std::io;

use rustix::io::Errno;

/// Why the ranks could not meet, or could not trade their records.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum BootstrapError {
    /// A setting is missing or bad, or the ranks disagree about it.
    #[error("{variable}: {reason}")]
    Setting {
        /// The environment variable that stands for the setting.
        variable: &'static str,
        /// What is wrong with it.
        reason: String,
    },

    /// The deadline passed. The text names the missing ranks.
    #[error("start-up timed out: {0}")]
    Timeout(String),

    /// Another rank died or gave up. The text names it.
    #[error("start-up failed: {0}")]
    PeerFailed(String),

    /// The operating system refused something.
    #[error("cannot {action}: {cause}")]
    Io {
        /// What was tried, such as "listen on 10.0.0.1:29400".
        action: String,
        /// The system's answer.
        cause: io::Error,
    },

    /// Any other failure, such as one of a [`Bootstrap`](crate::Bootstrap) of your own.
    #[error(transparent)]
    Other(Box<dyn Error + Send + Sync>),
}

impl BootstrapError {
    pub(crate) fn setting(variable: &'static str, reason: impl Into<String>) -> Self {
        Self::Setting { variable, reason: reason.into() }
    }

    pub(crate) fn io(action: impl Into<String>, cause: impl Into<io::Error>) -> Self {
        let (mut action, cause) = (action.into(), cause.into());
        if is_out_of_files(&cause) {
            action += " within the limit on open files (raise it with `ulimit -n`)";
        }
        Self::Io { action, cause }
    }
}

pub(crate) fn is_out_of_files(error: &io::Error) -> bool {
    matches!(Errno::from_io_error(error), Some(Errno::MFILE | Errno::NFILE))
}
