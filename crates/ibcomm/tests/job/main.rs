//! Whole jobs, on real processes.

mod arguments;
mod data;
#[cfg(any(feature = "cuda", feature = "opencl"))]
mod devices;
mod diagnosis;
mod failures;
mod forks;
mod groups;
mod harness;
mod hosts;
mod matrix;
mod memory;
mod messages;
mod model;
#[cfg(feature = "nvtx")]
mod nvtx;
mod programs;
mod recovery;
mod requests;
mod resources;
mod results;
mod startup;
mod strangers;
mod trace;
#[cfg(feature = "verbs")]
mod verbs;
