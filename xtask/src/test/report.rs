//! The closing table.

use std::time::Duration;

use super::tally::Counts;
use crate::table;

#[derive(Default)]
pub struct Report {
    rows: Vec<Row>,
}

struct Row {
    name: String,
    counts: Counts,
    time: Duration,
    note: String,
}

impl Report {
    pub fn ran(&mut self, name: &str, counts: Counts, time: Duration, note: &str) {
        self.rows.push(Row { name: name.to_owned(), counts, time, note: note.to_owned() });
    }

    /// A suite that did not run counts as one skip.
    pub fn skipped(&mut self, name: &str, reason: String) {
        let counts = Counts { skipped: [(reason, 1)].into(), ..Counts::default() };
        self.ran(name, counts, Duration::ZERO, "");
    }

    /// A suite that should have run, and did not, counts as one failure.
    pub fn failed(&mut self, name: &str, reason: &str) {
        self.ran(name, Counts { failed: 1, ..Counts::default() }, Duration::ZERO, reason);
    }

    pub fn succeeded(&self) -> bool {
        self.rows.iter().all(|row| row.counts.failed == 0)
    }

    pub fn print(&self) {
        let heading = ["suite", "result", "passed", "failed", "skipped", "time", ""];
        let mut lines = vec![heading.map(str::to_owned)];
        let mut totals = [0; 3];
        for Row { name, counts, time, note } in &self.rows {
            let numbers = [counts.passed, counts.failed, counts.skipped.values().sum()];
            totals.iter_mut().zip(numbers).for_each(|(total, number)| *total += number);
            let result = match numbers {
                [_, (1..), _] => "FAILED",
                [0, 0, (1..)] => "skipped",
                _ => "ok",
            };
            let skips = counts.skipped.keys().map(|reason| format!("skipped: {reason}"));
            let mut notes = (!note.is_empty()).then(|| note.clone()).into_iter().chain(skips);
            let [passed, failed, skipped] = numbers.map(|number| number.to_string());
            let (time, note) = (format!("{} s", time.as_secs()), notes.next().unwrap_or_default());
            lines.push([name.clone(), result.to_owned(), passed, failed, skipped, time, note]);
            for note in notes {
                let mut line: [String; 7] = Default::default();
                line[6] = note;
                lines.push(line);
            }
        }
        println!();
        table::print(&lines);
        let [passed, failed, skipped] = totals;
        println!("\n{passed} passed, {failed} failed, {skipped} skipped");
    }
}
