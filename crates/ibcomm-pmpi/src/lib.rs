//! `libibcomm_pmpi.so`, which runs an unchanged MPI program's reductions and barriers on ibcomm.
//!
//! ```sh
//! MPICC=/path/to/mpicc cargo build --release -p ibcomm-pmpi
//! mpirun -n 4 env LD_PRELOAD=$PWD/target/release/libibcomm_pmpi.so IBCOMM_LOG=info ./program
//! ```
//!
//! It defines `MPI_Allreduce`, `MPI_Reduce`, `MPI_Reduce_scatter`, `MPI_Reduce_scatter_block` and
//! `MPI_Barrier`, and hands what it does not serve to their `PMPI_` forms. It has no Rust interface.
//!
//! All ranks must decide alike whether a call is served. So the decision depends only on arguments
//! that MPI requires to be equal on all ranks, and on a vote at a communicator's first such call.

mod attribute;
mod budget;
mod c;
mod call;
mod elements;
mod fortran;
mod mpi;
mod process;
mod progress;
mod settings;
mod start;
