//! The CUDA device, on whichever `libcuda.so.1` is loaded: a real driver, or the stand-in.

mod child;
mod contexts;
mod errors;
mod folds;
mod ipc;
mod memory;
mod misuse;
mod queues;
mod rig;
