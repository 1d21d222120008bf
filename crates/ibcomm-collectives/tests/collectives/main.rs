//! The algorithms, the checker, the scheduler and the cost model.

mod algorithms;
mod support;
