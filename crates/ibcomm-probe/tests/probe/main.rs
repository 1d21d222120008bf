//! Every probe, on folder trees that the tests make.

#![cfg(unix)]

mod cuda;
mod mpi;
mod nvcc;
mod nvtx;
mod ofed;
mod opencl;
mod tree;
mod winverbs;
