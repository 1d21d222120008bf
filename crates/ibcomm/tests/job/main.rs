//! Whole jobs, on real processes.

mod arguments;
mod data;
#[cfg(any(feature = "cuda", feature = "opencl"))]
mod devices;
mod failures;
mod groups;
mod harness;
mod matrix;
mod memory;
mod messages;
mod model;
#[cfg(feature = "nvtx")]
mod nvtx;
mod programs;
mod requests;
mod resources;
mod results;
#[cfg(feature = "verbs")]
mod verbs;
