//! `cargo xtask fuzz`.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use ibcomm_probe::Environment;

use crate::machine::{Feature, Machine};
use crate::{folders, interrupt, process, table};

/// Coverage for libFuzzer. Unlike the sanitizers, it needs no nightly compiler.
const RUSTFLAGS: &str = "--cfg=fuzzing -Cpasses=sancov-module \
    -Cllvm-args=-sanitizer-coverage-level=4 -Cllvm-args=-sanitizer-coverage-inline-8bit-counters \
    -Cllvm-args=-sanitizer-coverage-pc-table -Cllvm-args=-sanitizer-coverage-trace-compares";
/// An input that takes longer than this, or a process that grows larger, is a fault.
const LIMITS: [&str; 2] = ["-timeout=30", "-rss_limit_mb=1024"];

#[derive(clap::Args)]
pub struct Args {
    /// The decoders to feed, such as `shm` or `control` [default: all]
    #[arg(value_name = "TARGET")]
    targets: Vec<String>,
    /// How long to feed each: `20`, `20s`, `10m`
    #[arg(long, default_value = "20s", value_parser = parse_time)]
    time: Duration,
}

fn parse_time(text: &str) -> Result<Duration> {
    let time =
        text.parse().map(Duration::from_secs).or_else(|_| humantime::parse_duration(text))?;
    // libFuzzer counts whole seconds in an `int`, and takes zero to mean for ever.
    ensure!((1..=i32::MAX as u64).contains(&time.as_secs()), "it must be from 1s to 68years");
    Ok(time)
}

/// Runs every target even if one fails, so that one run shows all that there is to fix.
pub fn run(args: &Args) -> Result<()> {
    let program = build()?;
    // Its errors are only libFuzzer's warnings that there is no sanitizer.
    let listing = Command::new(&program).env_remove("IBCOMM_FUZZ_TARGET").output()?;
    ensure!(listing.status.success(), "{}", String::from_utf8_lossy(&listing.stderr));
    let known: Vec<_> = String::from_utf8(listing.stdout)?.lines().map(str::to_owned).collect();
    let targets = if args.targets.is_empty() { &known } else { &args.targets };
    for target in targets {
        ensure!(known.contains(target), "no target `{target}`; there are {}", known.join(", "));
    }
    let mut rows = vec![["target", "inputs", "edges", "outcome"].map(String::from)];
    let mut failures = 0;
    for target in targets {
        let (tally, passed) = feed(&program, target, args.time)?;
        failures += usize::from(!passed);
        let outcome = if passed { "ok" } else { "FAILED" };
        rows.push([target.clone(), tally.inputs, tally.edges, outcome.into()]);
    }
    table::print(&rows);
    ensure!(failures == 0, "{failures} of the targets failed");
    Ok(())
}

fn build() -> Result<PathBuf> {
    let machine = Machine::probe(Environment::current());
    // Naming the target keeps the flags away from build scripts.
    let mut cargo = process::cargo(&["build", "-p", "ibcomm-fuzz", "--target", "host-tuple"]);
    cargo.args(["--profile", "fuzz", "--message-format", "json-render-diagnostics"]);
    cargo.env("RUSTFLAGS", RUSTFLAGS).env_remove("CARGO_ENCODED_RUSTFLAGS");
    match machine.runs(Feature::Verbs) {
        Ok(()) => machine.hand_over(cargo.args(["--features", "verbs"]), &[Feature::Verbs])?,
        Err(obstacle) => println!("leaving out the verbs targets: {}", obstacle.summary()),
    }
    println!("$ {}", process::shell_line(&cargo));
    let messages = process::read(&mut cargo)?;
    let program = messages.lines().rev().find_map(|line| {
        let message: serde_json::Value = serde_json::from_str(line).ok()?;
        message["executable"].as_str().map(PathBuf::from)
    });
    program.context("cargo built no fuzzer")
}

/// What libFuzzer last said of its progress.
#[derive(Default)]
struct Tally {
    inputs: String,
    edges: String,
}

impl Tally {
    /// Takes in a line such as `#4096 pulse cov: 12 ft: 30`, and says whether it was one.
    fn note(&mut self, line: &str) -> bool {
        let words: Vec<_> = line.strip_prefix('#').unwrap_or("").split_whitespace().collect();
        let [inputs, _, "cov:", edges, ..] = words[..] else { return false };
        *self = Self { inputs: inputs.into(), edges: edges.into() };
        true
    }
}

/// The corpus is kept, so a later run goes on from where this one got.
fn feed(program: &Path, target: &str, time: Duration) -> Result<(Tally, bool)> {
    let corpus = folders::output(&format!("fuzz/{target}"))?;
    let mut fuzzer = Command::new(program);
    fuzzer.env("IBCOMM_FUZZ_TARGET", target).env("IBCOMM_FUZZ_CORPUS", &corpus);
    fuzzer.args(LIMITS).arg(format!("-max_total_time={}", time.as_secs()));
    fuzzer.arg(format!("-artifact_prefix={}-", corpus.display())).arg(&corpus);
    println!("$ {}", process::shell_line(&fuzzer));
    let (mut tally, mut report) = (Tally::default(), Vec::new());
    let status = process::stream(fuzzer, |line| {
        if tally.note(&line) {
            report.clear();
        } else {
            report.push(line);
        }
    })?;
    interrupt::check()?;
    if !status.success() {
        eprintln!("{}", report.join("\n"));
        let program = process::quote(program);
        eprintln!("to repeat it: IBCOMM_FUZZ_TARGET={target} {program} THAT_FILE");
    }
    Ok((tally, status.success()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_time_is_whole_seconds_and_never_for_ever() {
        assert_eq!(parse_time("20").unwrap(), Duration::from_secs(20));
        assert_eq!(parse_time("2m").unwrap(), Duration::from_secs(120));
        assert!(["0", "500ms", "100years", "soon"].iter().all(|text| parse_time(text).is_err()));
    }

    #[test]
    fn only_lines_of_progress_count() {
        let mut tally = Tally::default();
        assert!(tally.note("#4096\tDONE   cov: 12 ft: 30 corp: 3/9b lim: 43 exec/s: 0 rss: 27Mb"));
        assert!(!tally.note("###### Recommended dictionary. ######") && !tally.note("INFO: Seed"));
        assert_eq!([tally.inputs, tally.edges], ["4096", "12"]);
    }
}
