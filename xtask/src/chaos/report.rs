//! The closing tables.

use std::collections::BTreeMap;
use std::time::Duration;

use super::fault::{Fault, Link, Memory, name};
use super::judge::{PROMPTLY, Promise, Verdict};
use super::scenario::Scenario;
use crate::table;

#[derive(Default)]
pub struct Report {
    /// A fault has a row for each promise that its errors came under.
    rows: BTreeMap<(Fault, Option<Promise>), Row>,
    places: BTreeMap<(Link, Memory), usize>,
    at_start_up: usize,
    second_kills: usize,
    pub runs: usize,
    pub failed: usize,
    pub slow: usize,
}

#[derive(Default)]
struct Row {
    runs: usize,
    failed: usize,
    slow: usize,
    slowest: Option<Duration>,
    recoveries: usize,
    slowest_recovery: Option<Duration>,
}

impl Report {
    pub fn add(&mut self, scenario: &Scenario, verdict: &Verdict) {
        let (promise, time) = verdict.detection.unzip();
        let (failed, slow) =
            (usize::from(!verdict.problems.is_empty()), usize::from(verdict.is_slow()));
        let row = self.rows.entry((scenario.fault, promise)).or_default();
        row.runs += 1;
        row.failed += failed;
        row.slow += slow;
        row.slowest = row.slowest.max(time);
        row.recoveries += usize::from(verdict.recovery.is_some());
        row.slowest_recovery = row.slowest_recovery.max(verdict.recovery);

        *self.places.entry((scenario.link, scenario.memory)).or_default() += 1;
        self.at_start_up += usize::from(scenario.is_at_start_up());
        self.second_kills += usize::from(scenario.second_victim.is_some());
        self.runs += 1;
        self.failed += failed;
        self.slow += slow;
    }

    pub fn print(&self) {
        let seconds = |time: Option<Duration>| {
            time.map(|it| format!("{:.3} s", it.as_secs_f64())).unwrap_or_default()
        };
        let heading = [
            "fault",
            "runs",
            "failed",
            "slowest detection",
            "promised",
            "too slow",
            "went on",
            "slowest shrink",
        ];
        let mut lines = vec![heading.map(String::from)];
        for (&(fault, promise), row) in &self.rows {
            let promised = match promise {
                None if fault.is_harmless() => "no error".to_owned(),
                None => String::new(),
                Some(Promise::NextMeeting) => "by the next barrier".to_owned(),
                Some(Promise::Promptly) => format!("{PROMPTLY:?}"),
                Some(Promise::Liveness(limit)) => format!("liveness {limit:?} + {PROMPTLY:?}"),
                Some(Promise::Timeout(limit)) => format!("timeout {limit:?} + {PROMPTLY:?}"),
            };
            let [runs, failed, slow, went_on] =
                [row.runs, row.failed, row.slow, row.recoveries].map(|count| count.to_string());
            let (slowest, shrink) = (seconds(row.slowest), seconds(row.slowest_recovery));
            lines.push([name(fault), runs, failed, slowest, promised, slow, went_on, shrink]);
        }
        println!();
        table::print(&lines);

        let place = |(&(link, memory), runs): (&(Link, Memory), _)| {
            format!("{}/{} {runs}", name(link), name(memory))
        };
        println!(
            "\nRuns by link and memory: {}",
            self.places.iter().map(place).collect::<Vec<_>>().join(", ")
        );
        println!(
            "{} faults came at start-up; {} runs killed a second rank in the shrink.",
            self.at_start_up, self.second_kills
        );
        let prompt =
            self.rows.iter().filter(|((_, promise), _)| *promise == Some(Promise::Promptly));
        if let slowest @ Some(_) = prompt.filter_map(|(_, row)| row.slowest).max() {
            println!("Slowest detection where {PROMPTLY:?} is promised: {}", seconds(slowest));
        }
    }
}
