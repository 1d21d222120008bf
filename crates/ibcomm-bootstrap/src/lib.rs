//! How the ranks of an ibcomm job find each other.
//!
//! A [`Bootstrap`] lets all ranks trade a few small records. [`Launch`] reads a process's place
//! in its job from the launcher's variables, and [`Rendezvous`] is a bootstrap over sockets:
//!
//! ```
//! use std::time::{Duration, Instant};
//! use ibcomm_bootstrap::{Bootstrap, Launch, Rendezvous};
//!
//! let mut job = Rendezvous::new(Launch::from_env()?);
//! let greeting = format!("hello from rank {}", job.rank());
//! let deadline = Instant::now() + Duration::from_secs(60);
//! let greetings = job.allgather(greeting.as_bytes(), Some(deadline), &mut || {})?;
//! assert_eq!(greetings.len(), job.size());
//! # Ok::<(), ibcomm_bootstrap::BootstrapError>(())
//! ```

#![deny(unsafe_code)]

mod bootstrap;
mod environment;
mod error;
mod filter;
mod fork;
#[cfg(any(test, feature = "_fuzz"))]
mod fuzz;
mod host;
mod interface;
mod launch;
mod rendezvous;
mod token;

#[doc(hidden)]
pub mod handshake;

pub use bootstrap::{Bootstrap, WaitHook};
pub use error::BootstrapError;
pub use launch::{Launch, Launcher};
pub use rendezvous::Rendezvous;
pub use token::Token;

/// For ibcomm's own crates. Anything here may change in any release.
#[doc(hidden)]
pub mod internal {
    pub use crate::bootstrap::Preferences;
    pub use crate::environment::variable;
    pub use crate::filter::{NameFilter, NameFilterError};
    pub use crate::fork::{NotInherited, Origin};
    pub use crate::handshake;
    pub use crate::host::{HostId, host_name};
    pub use crate::interface::{Interface, choose_address, interfaces};
    pub use crate::rendezvous::door::open_files_limit;

    /// Entry points for `cargo xtask fuzz`.
    #[cfg(any(test, feature = "_fuzz"))]
    pub mod fuzz {
        pub use crate::fuzz::{handshake, rendezvous};
    }
}

#[cfg(test)]
fn seeded() -> proptest::test_runner::Config {
    use proptest::test_runner::{Config, RngSeed};
    Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}
