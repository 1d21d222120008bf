//! The algorithms, the checker, the scheduler and the cost model.

mod algorithms;
mod broken_plans;
mod cost;
mod numbers;
mod pipeline;
mod placement;
mod support;
