//! The Python package's tests.

use std::ffi::OsString;

use anyhow::Result;

use super::require;
use super::tally::Counts;
use crate::cluster::bridge::{self, Bridge};
use crate::cluster::namespace::Namespace;
use crate::machine::Machine;
use crate::python::{Python, site};
use crate::selection::Selection;
use crate::{folders, process};

/// Tests the package as `selection` builds it. It may need `library_path` to load.
pub fn run(
    python: &Python,
    machine: &Machine,
    selection: &Selection,
    library_path: Option<OsString>,
    required: &str,
) -> Result<Counts> {
    let site = folders::output("python")?;
    site::make(&site, selection, machine, &[])?;
    let mut pytest = python.module("pytest")?;
    pytest.args(["--verbose", "--color=no", "-rsfE"]).env("PYTHONPATH", site);
    pytest.env(require::VARIABLE, required);
    pytest.envs(library_path.map(|path| ("LD_LIBRARY_PATH", path)));

    let network = Namespace::available(&machine.env).ok().map(|()| Bridge::new(2, None));
    let network = network.transpose()?;
    if let Some(Bridge { hosts, .. }) = &network {
        let enter = hosts.iter().map(|host| process::shell_line(&host.command("env")));
        pytest.env("IBCOMM_TEST_HOSTS", enter.collect::<Vec<_>>().join(";"));
        pytest.env("IBCOMM_TEST_FIRST_HOST", bridge::address(0));
    }

    println!("$ {}", process::shell_line(&pytest));
    let mut counts = Counts::default();
    let status = process::stream(pytest, |line| {
        println!("{line}");
        count(&line, &mut counts);
    })?;
    counts.failed = if status.success() { 0 } else { counts.failed.max(1) };
    Ok(counts)
}

/// Reads a line of pytest's closing summary.
fn count(line: &str, counts: &mut Counts) {
    let skips = line.strip_prefix("SKIPPED [").and_then(|rest| {
        let (number, rest) = rest.split_once("] ")?;
        Some((number.parse::<usize>().ok()?, rest.split_once(": ")?.1))
    });
    if let Some((number, reason)) = skips {
        *counts.skipped.entry(reason.to_owned()).or_default() += number;
    } else if line.starts_with('=') {
        let words: Vec<_> = line.split([' ', ',']).collect();
        for pair in words.windows(2) {
            match (pair[0].parse::<usize>(), pair[1]) {
                (Ok(number), "passed") => counts.passed += number,
                (Ok(number), "failed" | "error" | "errors") => counts.failed += number,
                _ => {}
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_summary_is_counted_once() {
        let output = "tests/test_a.py::test_b PASSED [ 50%]\n\
            SKIPPED [2] tests/job.py:40: no GPU: none\n\
            ==== 1 failed, 30 passed, 2 skipped, 2 errors in 3.20s ====";
        let mut counts = Counts::default();
        output.lines().for_each(|line| count(line, &mut counts));
        let skipped = [("no GPU: none".to_owned(), 2)].into();
        assert_eq!(counts, Counts { passed: 30, failed: 3, skipped });
    }
}
