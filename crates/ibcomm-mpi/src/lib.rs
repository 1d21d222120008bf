//! Starts ibcomm from an MPI communicator.
//!
//! [`MpiBootstrap`] is a [`Bootstrap`](ibcomm_bootstrap::Bootstrap) that needs no root address and
//! no token. Hand it to ibcomm's `Communicator::builder().bootstrap(…)`, or use it alone:
//!
//! ```no_run
//! use ibcomm_bootstrap::Bootstrap;
//! use ibcomm_mpi::{MpiBootstrap, mpi};
//!
//! let universe = mpi::initialize().expect("MPI is not initialised yet");
//! let mut job = MpiBootstrap::new(&universe.world())?;
//! let greetings = job.allgather(b"hello", None, &mut || {})?;
//! assert_eq!(greetings.len(), job.size());
//! # Ok::<(), ibcomm_bootstrap::BootstrapError>(())
//! ```

mod bootstrap;
mod progress;
mod request;
mod runtime;

pub use bootstrap::MpiBootstrap;
pub use mpi;
