//! How a test says that it can't run.

use std::env;
use std::fmt::Display;

/// Says that the test is skipped for want of `need`, such as `verbs`.
///
/// # Panics
///
/// If `IBCOMM_TEST_REQUIRE` asks for `need`.
#[track_caller]
pub fn skip(need: &str, why: impl Display) {
    let required = env::var("IBCOMM_TEST_REQUIRE").unwrap_or_default();
    assert!(!asks_for(&required, need), "{need} was asked for, but can't run: {why}");
    println!("skipped: {why}");
}

fn asks_for(required: &str, need: &str) -> bool {
    // Nothing can install a GPU, so that must be asked for by name.
    let includes = |word| word == need || (word == "all" && need != "cuda");
    required.to_lowercase().split([',', ' ']).any(includes)
}

#[test]
fn all_asks_for_everything_but_a_gpu() {
    assert!(asks_for("ALL", "verbs") && asks_for("mpi, Cuda", "cuda"));
    assert!(!asks_for("all", "cuda") && !asks_for("mpi", "verbs") && !asks_for("", "mpi"));
}
