//! OpenCL device memory for ibcomm.
