//! Tests of the pool, through its public and its hidden interface.

mod allocation;
mod locator;
mod peer;
mod random_use;
mod registration;
mod support;
