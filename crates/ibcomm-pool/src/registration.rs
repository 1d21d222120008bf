//! How a network adapter learns about the pool's memory.

use std::error::Error;
use std::ptr::NonNull;

/// Where a [`Region`] lives.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum MemoryKind {
    /// Ordinary host memory.
    Host,
}

/// One segment of the pool, in whole pages.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Region {
    /// Its first byte.
    pub start: NonNull<u8>,
    /// Its length in bytes.
    pub len: usize,
    /// Where it lives.
    pub kind: MemoryKind,
}

/// What an adapter's work requests use to name registered memory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Keys {
    /// For requests that this process posts.
    pub local: u32,
    /// For requests that a peer posts.
    pub remote: u32,
}

/// A region's registration, which ends when it is dropped.
pub trait Registration: Send + Sync {
    /// The region's keys.
    fn keys(&self) -> Keys;
}

/// Registers each segment of a pool, once, when the pool grows.
pub trait Registrar: Send + Sync {
    /// Registers `region`. Peers may be allowed to read it, never to write it.
    ///
    /// # Safety
    ///
    /// The region must stay mapped until the registration is dropped.
    unsafe fn register(
        &self,
        region: Region,
    ) -> Result<Box<dyn Registration>, Box<dyn Error + Send + Sync>>;
}
