//! Why start-up failed.

use std::error::Error;
use std::io;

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
        Self::Io { action: action.into(), cause: cause.into() }
    }
}
