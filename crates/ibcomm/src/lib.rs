//! Fast collective communication over verbs, shared memory and TCP, on host and GPU memory.
