//! Refusing a forked child the use of its parent's communicators.

use ibcomm_bootstrap::internal as bootstrap;

use crate::{Error, Result};

/// The process that made something.
#[derive(Clone, Copy)]
pub(crate) struct Origin(bootstrap::Origin);

impl Origin {
    pub(crate) fn here() -> Self {
        Self(bootstrap::Origin::here())
    }

    /// Fails in a forked child.
    #[inline]
    pub(crate) fn check(self) -> Result<()> {
        match self.0.is_an_ancestor() {
            false => Ok(()),
            true => Err(Error::invalid("a forked child cannot use its parent's communicator")),
        }
    }
}
