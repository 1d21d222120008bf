//! CUDA device memory for ibcomm.
