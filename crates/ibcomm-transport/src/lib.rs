//! Links between two ranks: shared memory, TCP and verbs, behind one trait.

mod error;
mod link;

pub use error::LinkError;
pub use link::*;
