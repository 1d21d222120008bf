//! What ibcomm's own build scripts and tools share. No promise of stability.

pub mod architectures;
pub mod nvcc;

mod libclang;

pub use libclang::has_libclang;
