//! Starts ibcomm from an MPI communicator.
