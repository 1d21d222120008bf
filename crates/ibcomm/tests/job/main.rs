//! Whole jobs, on real processes.

mod arguments;
mod data;
#[cfg(any(feature = "cuda", feature = "opencl"))]
mod devices;
mod failures;
mod harness;
mod matrix;
mod memory;
mod messages;
#[cfg(feature = "nvtx")]
mod nvtx;
mod resources;
mod results;
#[cfg(feature = "verbs")]
mod verbs;
