//! Runs the program as a user would.

mod bench;
mod check;
mod features;
mod plan;
mod program;
mod run;
mod trace;

use std::process::{Command, Output};

const IBCOMM: &str = env!("CARGO_BIN_EXE_ibcomm");

/// The program with the words of `line` as arguments, or as variables if they start with `IBCOMM_`.
fn ibcomm(line: &str) -> Command {
    let mut command = Command::new(IBCOMM);
    command.env("IBCOMM_TIMEOUT", "60");
    for word in line.split_whitespace() {
        match word.split_once('=').filter(|_| word.starts_with("IBCOMM_")) {
            Some((name, value)) => command.env(name, value),
            None => command.arg(word),
        };
    }
    command
}

#[derive(Debug)]
struct Ended {
    stdout: String,
    stderr: String,
}

impl Ended {
    #[track_caller]
    fn with(code: i32, output: Output) -> Self {
        let text = |bytes| String::from_utf8(bytes).unwrap();
        let ended = Self { stdout: text(output.stdout), stderr: text(output.stderr) };
        assert_eq!(output.status.code(), Some(code), "{}{}", ended.stdout, ended.stderr);
        ended
    }
}

/// Returns what a command printed. It must have nothing to complain of.
#[track_caller]
fn succeeds(line: &str) -> String {
    let ended = Ended::with(0, ibcomm(line).output().unwrap());
    assert_eq!(ended.stderr, "", "{line}");
    ended.stdout
}

#[track_caller]
fn fails(line: &str, code: i32, words: &str) {
    let ended = Ended::with(code, ibcomm(line).output().unwrap());
    assert!(ended.stderr.contains(words), "{line}: no {words:?} in {}", ended.stderr);
}
