//! `cargo xtask soak`: very many calls must leave a rank holding what it held after the first few.

use std::process::{Command, ExitCode};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use clap::builder::{PossibleValuesParser, TypedValueParser};
use clap::value_parser;

use crate::cluster::random_text;
use crate::ranks::protocol::{Event, Orders, Usage};
use crate::ranks::{self, BuildFlags, Exit, Program, Ranks, Record};
use crate::table;

/// The first and the last calls, which are compared. The caches fill and turn over in so many.
const LEAST_STRETCH: u64 = 10_000;
const LONGEST_SILENCE: Duration = Duration::from_secs(300);
const PROGRESS_PERIOD: Duration = Duration::from_secs(30);
const LINES_OF_LOG: usize = 40;

#[derive(clap::Args)]
pub struct Args {
    /// How many calls on each link
    #[arg(long, value_name = "N", default_value_t = 1_000_000, value_parser = value_parser!(u64).range(2 * LEAST_STRETCH..))]
    calls: u64,
    #[arg(long, value_name = "N", default_value_t = 3, value_parser = value_parser!(u8).range(2..=6))]
    ranks: u8,
    /// The links, one after the other. Verbs needs a device
    #[arg(
        long,
        value_name = "L",
        value_delimiter = ',',
        default_value = "shm,tcp",
        ignore_case = true
    )]
    #[arg(value_parser = PossibleValuesParser::new(["shm", "tcp", "verbs"]).map(|link| link.to_lowercase()))]
    link: Vec<String>,
    /// Decides the calls
    #[arg(long, value_name = "S", default_value_t = 1)]
    seed: u64,
    #[command(flatten)]
    build: BuildFlags,
}

struct Measure {
    name: &'static str,
    of: fn(&Usage) -> u64,
    /// Bytes rise and fall with the caches, so their peak counts. Of other things the median does,
    /// since a connection or a thread may be just ending.
    is_peak: bool,
    /// By how much it may grow, and still be flat.
    noise: u64,
}

const MEASURES: [Measure; 5] = [
    Measure {
        name: "resident KiB",
        of: |it| it.resident_bytes >> 10,
        is_peak: true,
        noise: 16 << 10,
    },
    Measure { name: "heap KiB", of: |it| it.heap_bytes >> 10, is_peak: true, noise: 512 },
    Measure { name: "mappings", of: |it| it.mappings, is_peak: false, noise: 8 },
    Measure { name: "descriptors", of: |it| it.descriptors, is_peak: false, noise: 0 },
    Measure { name: "threads", of: |it| it.threads, is_peak: false, noise: 0 },
];

impl Measure {
    /// In the warm-up, and at the end.
    fn compare(&self, samples: &[Usage]) -> [u64; 2] {
        let calls = samples.last().map_or(0, |last| last.calls);
        let stretch = (calls / 10).max(LEAST_STRETCH);
        [0..=stretch, calls.saturating_sub(stretch)..=calls].map(|range| {
            let within = samples.iter().filter(|sample| range.contains(&sample.calls));
            let mut values: Vec<_> = within.map(self.of).collect();
            values.sort_unstable();
            if self.is_peak { values.last() } else { values.get(values.len() / 2) }
                .map_or(0, |&it| it)
        })
    }

    fn is_flat(&self, [warm, end]: [u64; 2]) -> bool {
        end <= warm + self.noise
    }
}

pub fn run(args: &Args) -> Result<ExitCode> {
    let program = args.build.build()?;
    let heading = ["link", "rank", "what", "after warm-up", "at the end", "may grow by", ""];
    let (mut rows, mut is_flat) = (vec![heading.map(String::from)], true);
    for link in &args.link {
        let records = soak(args, &program, link)?;
        for measure in &MEASURES {
            for (rank, record) in records.iter().enumerate() {
                let values = measure.compare(&samples(record).collect::<Vec<_>>());
                is_flat &= measure.is_flat(values);
                let verdict = if measure.is_flat(values) { "flat" } else { "GREW" };
                let [rank, warm, end, noise] =
                    [rank as u64, values[0], values[1], measure.noise].map(|it| it.to_string());
                rows.push([
                    link.clone(),
                    rank,
                    measure.name.into(),
                    warm,
                    end,
                    noise,
                    verdict.into(),
                ]);
            }
        }
    }
    println!();
    table::print(&rows);
    Ok(if is_flat { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

fn samples(record: &Record) -> impl DoubleEndedIterator<Item = Usage> {
    record
        .events()
        .filter_map(|event| if let Event::Used(usage) = event { Some(*usage) } else { None })
}

/// Fails unless every rank makes all its calls, with right results.
fn soak(args: &Args, program: &Program, link: &str) -> Result<Vec<Record>> {
    let (size, token) = (usize::from(args.ranks), random_text()?);
    let orders = Orders::Soak { seed: args.seed, calls: args.calls };
    let command = |rank| {
        let mut command = Command::new(&program.path);
        command
            .env("IBCOMM_TRANSPORT", link)
            .env("IBCOMM_TIMEOUT", (LONGEST_SILENCE / 2).as_secs().to_string());
        program.enlist(&mut command, &orders, (rank, size), &token).map(|()| Some(command))
    };
    let mut ranks = Ranks::spawn((0..size).map(command).collect::<Result<_>>()?)?;

    let started = Instant::now();
    let (mut calls, mut moved, mut shown) = (0, started, started);
    while !ranks.have_ended() && moved.elapsed() < LONGEST_SILENCE {
        ranks.listen()?;
        if let Some(latest) = samples(&ranks.records[0]).next_back().filter(|it| it.calls > calls) {
            (calls, moved) = (latest.calls, Instant::now());
        }
        if shown.elapsed() > PROGRESS_PERIOD {
            shown = Instant::now();
            println!("{link}: {calls} of {} calls, {:.0?}", args.calls, started.elapsed());
        }
    }

    let mut problems = Vec::new();
    for (rank, record) in ranks.records.iter().enumerate() {
        let mut own = record.complaints(&vec![link; size - 1]);
        if !record.has_finished() || record.exit != Some(Exit::Code(0)) {
            own.push(
                record.exit.map_or("it hung".into(), |exit| format!("it ended with {exit:?}")),
            );
        }
        problems.extend(own.first().map(|problem| format!("rank {rank}: {problem}")));
    }
    if !problems.is_empty() {
        let log = ranks::log(&ranks.records);
        println!("{}", log[log.len().saturating_sub(LINES_OF_LOG)..].join("\n"));
    }
    ensure!(problems.is_empty(), "over {link}, after {calls} calls:\n{}", problems.join("\n"));
    let rounds = samples(&ranks.records[0]).count();
    println!(
        "{link}: {calls} calls, and {rounds} splits, aborts and shrinks, in {:.0?}",
        started.elapsed()
    );
    Ok(std::mem::take(&mut ranks.records))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_byte_a_call_is_a_leak_but_a_cache_that_turns_over_is_none() {
        let grown = |leak: u64| {
            let sample = |round: u64| Usage {
                calls: 1000 * round,
                resident_bytes: 50 << 20,
                heap_bytes: ((round % 7) << 20) + leak * 1000 * round,
                mappings: 80,
                descriptors: 30 + u64::from(round.is_multiple_of(999)) + leak * round / 500,
                threads: 3,
            };
            let samples: Vec<_> = (1..=1000).map(sample).collect();
            let grown =
                MEASURES.iter().filter(|measure| !measure.is_flat(measure.compare(&samples)));
            grown.map(|measure| measure.name).collect::<Vec<_>>()
        };
        assert_eq!(grown(0), [""; 0]);
        assert_eq!(grown(1), ["heap KiB", "descriptors"]);
    }
}
