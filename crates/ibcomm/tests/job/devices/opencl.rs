//! OpenCL memory.

super::test_device!(opencl);
