//! Progress, the closing table, and the commands that repeat what failed.

use std::path::Path;
use std::process::Command;
use std::time::Instant;

use super::Args;
use super::cases::{Case, Outcome};
use super::fabric::Fabric;
use crate::machine::names;
use crate::{process, table};

const SHOWN_LINES: usize = 40;

pub struct Report<'a> {
    args: &'a Args,
    rows: Vec<[String; 7]>,
    /// A command for each failure.
    repeats: Vec<String>,
    /// When the last row ended.
    since: Instant,
}

impl<'a> Report<'a> {
    pub fn new(args: &'a Args) -> Self {
        let heading = ["fabric", "case", "hosts", "ranks", "result", "time", ""].map(Into::into);
        Self { args, rows: vec![heading], repeats: Vec::new(), since: Instant::now() }
    }

    /// `progress` is the case's number on its fabric, and how many that has.
    pub fn ran(
        &mut self,
        fabric: Fabric,
        case: &Case,
        outcome: &Outcome,
        folder: &Path,
        progress: (usize, usize),
    ) {
        let (hosts, ranks) = (case.layout.len().to_string(), case.ranks().to_string());
        let workload = case.workload.to_string();
        let (result, note) = match case.judge(outcome, folder) {
            Ok(note) => ("ok", note),
            Err(error) => {
                let lines: Vec<_> =
                    outcome.output.iter().filter(|l| !l.starts_with("ok ")).collect();
                let last = &lines[lines.len().saturating_sub(SHOWN_LINES)..];
                last.iter().for_each(|line| println!("  | {line}"));
                let mut flags = vec!["--case", &workload, "--hosts", &hosts, "--ranks", &ranks];
                let only = outcome.failed_check().or(self.args.only.as_deref());
                flags.extend(only.into_iter().flat_map(|only| ["--only", only]));
                self.repeats.push(self.repeat(fabric, &flags));
                ("FAILED", format!("{error:#}"))
            }
        };
        let time = format!("{:.1} s", self.lap());
        let (number, total) = progress;
        println!("[{number}/{total}] {workload}, hosts {hosts}, ranks {ranks}: {result} ({time})");
        self.rows.push([fabric.to_string(), workload, hosts, ranks, result.into(), time, note]);
    }

    /// Records what did not run. If it `was_asked_for`, that is a failure.
    pub fn not_run(
        &mut self,
        fabric: Fabric,
        case: Option<String>,
        was_asked_for: bool,
        why: &str,
    ) {
        if was_asked_for {
            let hosts = self.args.hosts.map(|hosts| hosts.to_string());
            let flags = [("--case", case.as_deref()), ("--hosts", hosts.as_deref())];
            let flags = flags.into_iter().filter_map(|(flag, value)| Some([flag, value?]));
            self.repeats.push(self.repeat(fabric, &flags.flatten().collect::<Vec<_>>()));
        }
        let (result, case) =
            (if was_asked_for { "FAILED" } else { "skipped" }, case.unwrap_or("all".into()));
        println!("{case}: {result}: {why}");
        let why = why.lines().next().unwrap_or_default();
        self.rows.push([&fabric.to_string(), &case, "", "", result, "", why].map(Into::into));
    }

    /// The seconds since this was last called.
    pub fn lap(&mut self) -> f64 {
        std::mem::replace(&mut self.since, Instant::now()).elapsed().as_secs_f64()
    }

    /// Prints the table, and returns whether something ran and nothing failed.
    pub fn finish(&self) -> bool {
        println!();
        table::print(&self.rows);
        let count = |result| self.rows.iter().filter(|row| row[4] == result).count();
        let [passed, failed, skipped] = ["ok", "FAILED", "skipped"].map(count);
        println!("\n{passed} passed, {failed} failed, {skipped} skipped");
        if failed > 0 {
            println!("To repeat what failed:\n  {}", self.repeats.join("\n  "));
        }
        passed > 0 && failed == 0
    }

    fn repeat(&self, fabric: Fabric, flags: &[&str]) -> String {
        let Args { rate, hostfile, quick, release, timeout, features, .. } = self.args;
        let mut line = Command::new("cargo");
        line.args(["xtask", "test-cluster", "--fabric", &fabric.to_string()]).args(flags);
        if let (Some(file), Fabric::Hostfile) = (hostfile, fabric) {
            line.arg("--hostfile").arg(file);
        } else if let (Some(rate), Fabric::Netns | Fabric::Hostfile) = (rate, fabric) {
            line.arg(format!("--rate={rate}bit"));
        }
        line.args(quick.then_some("--quick")).args(release.then_some("--release"));
        if let Some(timeout) = timeout {
            line.arg(format!("--timeout={}", humantime::format_duration(*timeout)));
        }
        for (flag, features) in [("with", &features.with), ("without", &features.without)] {
            line.args((!features.is_empty()).then(|| format!("--{flag}={}", names(features))));
        }
        process::shell_line(&line)
    }
}
