//! The OpenCL device, on whichever driver is installed. PoCL will do.

mod absence;
mod kernels;
mod memory;
mod ordering;
mod rig;
