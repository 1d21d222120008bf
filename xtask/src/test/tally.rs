//! Counts results in the output of test programs.

use std::collections::BTreeMap;

/// Tests that are told `--show-output` reveal that they skipped themselves.
pub const TEST_FLAGS: [&str; 3] = ["--show-output", "--color", "never"];

#[derive(Debug, Default, PartialEq, Eq)]
pub struct Counts {
    pub passed: usize,
    pub failed: usize,
    /// How many were skipped, by reason.
    pub skipped: BTreeMap<String, usize>,
}

#[derive(Default)]
pub struct Tally {
    counts: Counts,
    /// The running program's latest summary. Tests that start their own program as ranks pass on
    /// its summaries too, so only the last one counts.
    summary: (usize, usize),
    skips: usize,
    in_passed_output: bool,
    test_has_skipped: bool,
}

impl Tally {
    /// Takes one line, and prints it unless it is a passed test's output.
    pub fn show(&mut self, line: &str) {
        if self.read(line) {
            println!("{line}");
        }
    }

    fn read(&mut self, line: &str) -> bool {
        let text = line.trim_start();
        if text.starts_with("Running ") || text.starts_with("Doc-tests ") {
            self.end_program();
        } else if line == "successes:" || line == "failures:" {
            self.in_passed_output = line == "successes:";
        } else if line.starts_with("---- ") {
            self.test_has_skipped = false;
        } else if let Some(summary) = line.strip_prefix("test result: ") {
            self.summary = (count(summary, "passed"), count(summary, "failed"));
            self.in_passed_output = false;
        } else if let Some(reason) = skip_reason(line)
            && !(self.in_passed_output && self.test_has_skipped)
        {
            self.test_has_skipped = true;
            self.skips += 1;
            *self.counts.skipped.entry(reason.to_owned()).or_default() += 1;
        }
        !self.in_passed_output
    }

    fn end_program(&mut self) {
        let (passed, failed) = std::mem::take(&mut self.summary);
        // To the harness, a test that skipped itself has passed.
        self.counts.passed += passed.saturating_sub(std::mem::take(&mut self.skips));
        self.counts.failed += failed;
        self.in_passed_output = false;
    }

    /// A run that failed counts at least one failure, even if it crashed before its summary.
    pub fn finish(mut self, succeeded: bool) -> Counts {
        self.end_program();
        self.counts.failed = if succeeded { 0 } else { self.counts.failed.max(1) };
        self.counts
    }
}

fn skip_reason(line: &str) -> Option<&str> {
    // With one test thread, the line starts with the test's name.
    let text = line.split_once(" ... ").map_or(line, |(_, rest)| rest);
    text.strip_prefix("skipped: ").map(str::trim)
}

fn count(summary: &str, word: &str) -> usize {
    let number = |part: &str| part.strip_suffix(word)?.split_whitespace().last()?.parse().ok();
    summary.split(';').find_map(number).unwrap_or(0)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn check(output: &str, succeeded: bool) -> (usize, usize, Vec<(String, usize)>) {
        let mut tally = Tally::default();
        output.lines().for_each(|line| _ = tally.read(line));
        let counts = tally.finish(succeeded);
        (counts.passed, counts.failed, counts.skipped.into_iter().collect())
    }

    #[test]
    fn programs_add_up_but_their_ranks_do_not() {
        let output = "     Running tests/a.rs\n\
            test result: ok. 1 passed; 0 failed; 0 ignored\n\
            test result: FAILED. 10 passed; 2 failed; 0 ignored\n   Doc-tests a\n\
            test result: ok. 3 passed; 0 failed; 0 ignored";
        assert_eq!(check(output, false), (13, 2, vec![]));
    }

    #[test]
    fn a_test_that_skips_has_not_passed() {
        let output = "test c ... skipped: no MPI\nsuccesses:\n\
            ---- a stdout ----\nskipped: no device\nskipped: no device\n\
            ---- b stdout ----\nskipped: no device\n\
            test result: ok. 5 passed; 0 failed; 0 ignored";
        assert_eq!(
            check(output, true),
            (2, 0, vec![("no MPI".into(), 1), ("no device".into(), 2)])
        );
    }

    #[test]
    fn a_crash_is_a_failure() {
        assert_eq!(check("running 3 tests", false), (0, 1, vec![]));
    }
}
