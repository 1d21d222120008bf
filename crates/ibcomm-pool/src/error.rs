use std::io;

/// Why the pool could not provide memory.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum PoolError {
    /// The request would take the pool past its limit.
    #[error(
        "{requested} more bytes would take the pool, which holds {held}, past its limit of {limit}"
    )]
    Limit {
        /// Bytes asked for.
        requested: u128,
        /// Bytes that the pool holds.
        held: usize,
        /// The most that it may hold.
        limit: usize,
    },
    /// The element type needs more alignment than a page has.
    #[error("the pool cannot align memory to {0} bytes")]
    Alignment(usize),
    /// The pool was inherited through `fork`.
    #[error("a forked child cannot take memory from its parent's pool")]
    Inherited,
    /// The operating system refused.
    #[error("the pool could not get {bytes} bytes of shareable memory: {cause}")]
    System {
        /// Bytes asked for.
        bytes: usize,
        /// What the system said.
        cause: io::Error,
    },
    /// The [`Registrar`](crate::Registrar) refused.
    #[error(transparent)]
    Registration(Box<dyn std::error::Error + Send + Sync>),
}
