//! Tests of the pool, through its public and its hidden interface.

mod allocation;
mod fork;
mod locator;
mod peer;
mod random_use;
mod registration;
mod support;
