//! What `cargo xtask simulate` runs: one collective's sweep, or fault schedules.

use std::collections::{BTreeMap, BTreeSet};
use std::error::Error;
use std::panic::{self, AssertUnwindSafe};
use std::process::ExitCode;

use ibcomm::internal::{Cluster, Faults, Row, Sweep, simulate_shrink};

/// How many times as long as the best algorithm `auto` may take.
const TOLERANCE: f64 = 1.10;
/// After this many failed schedules, more would say nothing new.
const MOST_FAILURES: usize = 10;

fn main() -> Result<ExitCode, Box<dyn Error>> {
    let args: Vec<String> = std::env::args().skip(1).collect();
    match &args[..] {
        [mode, count, seed] if mode == "faults" => faults(count.parse()?, seed.parse()?),
        _ => sweep(&args),
    }
}

/// Fails if a schedule breaks a promise.
fn faults(count: u64, first_seed: u64) -> Result<ExitCode, Box<dyn Error>> {
    let (faults, seeds) = (Faults::new()?, (0..count).map(|it| first_seed.wrapping_add(it)));
    let failures = tally("fault schedules", seeds.clone(), |seed| faults.run(seed))
        + tally("shrink schedules", seeds, |seed| Ok(["shrink", simulate_shrink(seed)?]));
    Ok(if failures > 0 { ExitCode::FAILURE } else { ExitCode::SUCCESS })
}

/// Runs `seeds`, prints how many of each kind had each ending, and returns how many failed.
fn tally(
    title: &str,
    seeds: impl Iterator<Item = u64>,
    run: impl Fn(u64) -> Result<[&'static str; 2], String>,
) -> usize {
    let (mut kinds, mut failures) = (BTreeMap::<_, BTreeMap<_, u64>>::new(), 0);
    for seed in seeds {
        let outcome = panic::catch_unwind(AssertUnwindSafe(|| run(seed)));
        match outcome.unwrap_or_else(|_| Err("it panicked".to_owned())) {
            Ok([kind, ending]) => *kinds.entry(kind).or_default().entry(ending).or_default() += 1,
            Err(breach) => {
                println!("FAILED, again with `--faults 1 --seed {seed}`: {breach}");
                failures += 1;
            }
        }
        if failures == MOST_FAILURES {
            break;
        }
    }
    let endings: BTreeSet<_> = kinds.values().flat_map(BTreeMap::keys).collect();
    let names: String = endings.iter().map(|ending| format!("  {ending:>8}")).collect();
    println!("\n{title:16}{:>8}{names}", "passed");
    for (kind, counts) in &kinds {
        let cell = |ending: &&&str| {
            format!("  {:1$}", counts.get(**ending).unwrap_or(&0), ending.len().max(8))
        };
        let cells: String = endings.iter().map(cell).collect();
        println!("{kind:16}{:8}{cells}", counts.values().sum::<u64>());
    }
    let passed: u64 = kinds.values().flat_map(BTreeMap::values).sum();
    println!("{passed} {title} passed, and {failures} failed.");
    failures
}

/// Fails if `auto` chooses badly.
fn sweep(args: &[String]) -> Result<ExitCode, Box<dyn Error>> {
    let [collective, data_type, hosts, seats, rails, is_tcp, seed, sizes @ ..] = args else {
        return Err("run this through `cargo xtask simulate`".into());
    };
    let cluster = Cluster::uniform(hosts.parse()?, seats.parse()?, rails.parse()?, is_tcp.parse()?);
    let mut sweep = Sweep::new(&cluster, collective, data_type.parse()?, seed.parse()?)?;
    let mut worst = None;
    for size in sizes {
        let Some(Row { bytes, chosen, ratio, times }) = sweep.measure(size.parse()?)? else {
            continue;
        };
        if worst.is_none() {
            let names: String = times.iter().map(|(name, _)| format!("{name:>13}")).collect();
            println!("\n{collective} of {data_type}\n{:>11}{names}  {:13}ratio", "bytes", "auto");
        }
        let cell = |&(_, time): &(_, Option<f64>)| match time {
            Some(nanoseconds) => format!("{:13.1}", nanoseconds / 1e3),
            None => format!("{:>13}", "slower"),
        };
        let cells: String = times.iter().map(cell).collect();
        let verdict = if ratio > TOLERANCE { "  too slow" } else { "" };
        println!("{bytes:11}{cells}  {chosen:13}{ratio:.3}{verdict}");
        worst = Some(ratio.max(worst.unwrap_or(ratio)));
    }
    let worst = worst.ok_or("every size is less than one element for each rank")?;
    Ok(if worst > TOLERANCE { ExitCode::FAILURE } else { ExitCode::SUCCESS })
}
