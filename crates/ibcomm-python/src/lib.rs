//! The extension module `ibcomm._native`. The Python package beside it is its only user, and holds
//! the public interface and the PyTorch backend.
//!
//! No thread waits for a lock or a peer while it holds the GIL, and the library's own threads never
//! take the GIL.

mod array;
mod bootstrap;
mod call;
mod engine;
mod error;
mod memory;
mod request;
mod wait;

#[pyo3::pymodule]
mod _native {
    #[pymodule_export]
    use crate::engine::Engine;
    #[pymodule_export]
    use crate::memory::Memory;
    #[pymodule_export]
    use crate::request::{Endings, Request};

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");
}
