//! A pool of memory that network adapters and other processes can read.
//!
//! The pool owns its pages. It takes them from one anonymous file in segments, registers each
//! segment once, and hands out parts of them as [`Buffer`]s, which it reuses when they are dropped.
//!
//! ```
//! use ibcomm_pool::Pool;
//!
//! let pool = Pool::builder().limit(64 << 20).build()?;
//! let mut gradients = pool.alloc::<f32>(1000)?;
//! gradients[7] = 1.5;
//! assert_eq!(gradients.iter().sum::<f32>(), 1.5);
//! # Ok::<(), ibcomm_pool::PoolError>(())
//! ```

mod buffer;
mod error;
mod fork;
mod free_list;
mod locator;
mod mapping;
mod peer;
mod pool;
mod registration;
mod segment;

pub use buffer::Buffer;
pub use error::PoolError;
pub use pool::{Pool, PoolBuilder, PoolStats};
pub use registration::{Keys, MemoryKind, Region, Registrar, Registration};

/// What sibling crates need. Not part of the stable interface.
#[doc(hidden)]
pub mod internal {
    pub use crate::locator::{Location, Locator};
    pub use crate::mapping::{Mapping, create_file, sealed_len};
    pub use crate::peer::PeerPool;
}
