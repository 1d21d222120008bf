//! Running part of a test in another process: this program again, with only that test.

use std::process::{self, Command, Output};
use std::{env, thread};

const ROLE: &str = "IBCOMM_TEST_CHILD";

/// What the parent passed to [`command`], if this process is a child.
pub fn role() -> Option<String> {
    env::var(ROLE).ok()
}

/// Runs the current test again, with a role.
pub fn command(role: &str) -> Command {
    let mut command = Command::new(env::current_exe().unwrap());
    command.args(["--exact", thread::current().name().unwrap(), "--nocapture"]).env(ROLE, role);
    command
}

/// Runs `body` in a child that has these variables. A child passes over the test's other cases, and
/// gets `None` for them.
pub fn run(case: &str, variables: &[(&str, &str)], body: impl FnOnce()) -> Option<Output> {
    let Some(role) = role() else {
        return Some(command(case).envs(variables.iter().copied()).output().unwrap());
    };
    if role == case {
        body();
        finish();
    }
    None
}

/// Ends a child that has done its part. The harness would say "ok" even if no test had run.
pub fn finish() -> ! {
    process::exit(FINISHED)
}

const FINISHED: i32 = 42;

#[track_caller]
pub fn assert_finished(output: &Output) {
    let stderr = String::from_utf8_lossy(&output.stderr);
    assert_eq!(output.status.code(), Some(FINISHED), "the child said: {stderr}");
}

/// Expects `body` to pass in a child that has these variables.
#[track_caller]
pub fn check(variables: &[(&str, &str)], body: impl FnOnce()) {
    if let Some(output) = run(&format!("{variables:?}"), variables, body) {
        assert_finished(&output);
    }
}
