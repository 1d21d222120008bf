use std::io;

/// Why a link stopped working. A link that has returned an error is only good for
/// [`revoke`](crate::Link::revoke).
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum LinkError {
    /// The peer closed its end, exited or took back its loans, and nothing more can come.
    #[error("the peer has gone")]
    Disconnected,
    /// The peer sent something that no ibcomm rank sends.
    #[error("the peer broke the link's protocol: {0}")]
    Protocol(&'static str),
    /// A system call failed.
    #[error("could not {action}: {cause}")]
    System {
        /// What was being done.
        action: &'static str,
        /// What the system said.
        cause: io::Error,
    },
    /// The adapter or its driver failed. The text names the remedy where there is one.
    #[error(transparent)]
    Adapter(Box<dyn std::error::Error + Send + Sync>),
    /// Device memory that the peer lent could not be read.
    #[error(transparent)]
    Device(Box<dyn std::error::Error + Send + Sync>),
}

impl LinkError {
    pub(crate) fn system<E: Into<io::Error>>(action: &'static str) -> impl FnOnce(E) -> Self {
        move |cause| Self::System { action, cause: cause.into() }
    }
}
