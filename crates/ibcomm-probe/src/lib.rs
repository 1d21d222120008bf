//! Finds the OFED, Winverbs, CUDA, NVTX, OpenCL and MPI SDKs.
