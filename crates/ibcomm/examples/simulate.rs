//! What `cargo xtask simulate` runs: one collective's sweep. It fails if `auto` chooses badly.

use std::error::Error;
use std::process::ExitCode;

use ibcomm::internal::{Cluster, Row, Sweep};

/// How many times as long as the best algorithm `auto` may take.
const TOLERANCE: f64 = 1.10;

fn main() -> Result<ExitCode, Box<dyn Error>> {
    let args: Vec<String> = std::env::args().skip(1).collect();
    let [collective, data_type, hosts, seats, rails, is_tcp, seed, sizes @ ..] = &args[..] else {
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
