//! Tests of the kernels and of the public interface.

mod harness;
mod kernels;
mod known_values;
mod names;
mod slices;
