//! `cargo xtask simulate`.

use anyhow::{Context, Result, ensure};
use clap::builder::PossibleValuesParser;
use clap::value_parser;

use crate::{interrupt, process};

const COLLECTIVES: [&str; 8] = [
    "allreduce",
    "broadcast",
    "reduce",
    "reduce_scatter",
    "allgather",
    "alltoall",
    "gather",
    "scatter",
];
/// The plans of all ranks together grow with the square of their number, to some GiB at 1024.
const MOST_RANKS: u32 = 2048;

#[derive(clap::Args)]
pub struct Args {
    #[arg(
        value_name = "COLLECTIVE",
        default_value = "allreduce",
        ignore_case = true,
        value_parser = PossibleValuesParser::new(COLLECTIVES)
    )]
    collectives: Vec<String>,
    #[arg(long, default_value_t = 128, value_parser = value_parser!(u16).range(1..))]
    hosts: u16,
    #[arg(long, default_value_t = 8, value_parser = value_parser!(u16).range(1..))]
    ranks_per_host: u16,
    /// The verbs adapters of each host
    #[arg(long, default_value_t = 8, value_parser = value_parser!(u16).range(1..))]
    rails: u16,
    /// Join the hosts by TCP, over one adapter each
    #[arg(long, conflicts_with = "rails")]
    tcp: bool,
    /// The element type, such as f32 or bf16
    #[arg(long = "type", value_name = "TYPE", default_value = "f32")]
    data_type: String,
    /// Sizes of the whole array, such as 4k,1.5M [default: 8, and 16 to 1G by factors of 4]
    #[arg(long, value_delimiter = ',', value_parser = size)]
    sizes: Vec<u64>,
    /// Instead of timing, run this many schedules of faults, and as many of shrinks
    #[arg(
        long,
        value_name = "N",
        value_parser = value_parser!(u64).range(1..),
        conflicts_with_all = [
            "collectives", "hosts", "ranks_per_host", "rails", "tcp", "data_type", "sizes"
        ]
    )]
    faults: Option<u64>,
    /// Decides how latencies vary. With --faults, the first schedule's seed
    #[arg(long, default_value_t = 1)]
    seed: u64,
}

fn size(text: &str) -> Result<u64, parse_size::Error> {
    parse_size::Config::new().with_binary().parse_size(text.trim())
}

pub fn run(args: &Args) -> Result<()> {
    let ranks = u32::from(args.hosts) * u32::from(args.ranks_per_host);
    ensure!(ranks <= MOST_RANKS, "{ranks} ranks are too many: the limit is {MOST_RANKS}");
    let sizes = match &args.sizes[..] {
        [] => [8].into_iter().chain((2..=15).map(|power| 4_u64.pow(power))).collect(),
        given => given.to_vec(),
    };
    let cargo = |verb| {
        let mut cargo = process::cargo(&[verb, "--release", "--package=ibcomm"]);
        cargo.args(["--features=_simulation", "--example=simulate"]);
        cargo
    };
    process::run(&mut cargo("build"))?;
    if let Some(count) = args.faults {
        let mut faults = cargo("run");
        faults.args(["--quiet", "--", "faults"]).args([count, args.seed].map(|it| it.to_string()));
        let status = faults.status().context("can't start cargo")?;
        interrupt::check()?;
        ensure!(status.success(), "a schedule failed");
        return Ok(());
    }

    println!("Simulated microseconds. \"slower\": abandoned, at 1.25 times another's time.");
    let mut failed = Vec::new();
    for collective in args.collectives.iter().map(|name| name.to_lowercase()) {
        let mut sweep = cargo("run");
        sweep.args(["--quiet", "--", &collective, &args.data_type]);
        sweep.args([args.hosts, args.ranks_per_host, args.rails].map(|count| count.to_string()));
        sweep.args([args.tcp.to_string(), args.seed.to_string()]);
        let status = sweep.args(sizes.iter().map(u64::to_string)).status();
        if !status.context("can't start cargo")?.success() {
            failed.push(collective);
        }
        interrupt::check()?;
    }
    ensure!(failed.is_empty(), "the sweep failed for {}", failed.join(", "));
    Ok(())
}
