//! Element types, reduction operations and SIMD kernels for ibcomm.
