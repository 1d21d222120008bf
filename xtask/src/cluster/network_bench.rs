//! `cargo xtask bench-network`: how much of a shaped link an allreduce gets.

use std::path::Path;
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clap::value_parser;
use ibcomm_probe::Environment;
use serde_json::Value;

use super::bridge::{self, Bridge};
use super::namespace::Namespace;
use super::{execute, launchers};
use crate::machine::{self, Machine};
use crate::process::{self, Job};
use crate::selection::Selection;
use crate::{interrupt, table};

const LIMIT: Duration = Duration::from_secs(600);

#[derive(clap::Args)]
pub struct Args {
    /// How many namespace hosts
    #[arg(long, default_value_t = 4, value_parser = value_parser!(u8).range(2..=64))]
    hosts: u8,
    /// The ranks on each host, for one run each
    #[arg(long, default_value = "1,2", value_delimiter = ',', value_parser = value_parser!(u8).range(1..=16))]
    ranks_per_host: Vec<u8>,
    /// What each host may send
    #[arg(long, default_value = "1gbit", value_parser = bridge::parse_rate)]
    rate: u64,
    /// The size of the allreduce
    #[arg(long, default_value = "64M")]
    size: String,
}

pub fn run(args: &Args) -> Result<()> {
    let machine = Machine::probe(Environment::current());
    let available = Namespace::available(&machine.env);
    available
        .and(machine::need_programs(&machine.env, &["iperf3"]))
        .map_err(|why| anyhow::anyhow!("{why}"))?;
    let built = Selection::new(Vec::new()).build(&machine, &["--release"])?;
    let program = built.iter().find(|it| it.target == "ibcomm").context("no program was built")?;

    let _deferred = interrupt::defer();
    let bridge = Bridge::new(args.hosts.into(), Some(args.rate))?;
    let stream = plain_stream(&bridge)?;
    println!("One plain TCP stream: {:.1} Mbit/s", stream * 8e-6);
    let heading = [
        "ranks a host",
        "algorithm",
        "ms",
        "bus bandwidth",
        "of the stream",
        "of the first's time",
    ];
    let (mut rows, mut first) = (vec![heading.map(String::from)], None);
    for &ranks in &args.ranks_per_host {
        let row = allreduce(&bridge, &program.path, ranks.into(), &args.size)?;
        let figure =
            |name: &str| row["out_of_place"][name].as_f64().context("the report lacks a figure");
        let (time, bandwidth) = (figure("time_us")?, figure("busbw")? * 1e9);
        rows.push([
            ranks.to_string(),
            row["algorithm"].as_str().unwrap_or_default().to_owned(),
            format!("{:.1}", time / 1e3),
            format!("{:.1} Mbit/s", bandwidth * 8e-6),
            format!("{:.1}%", 100.0 * bandwidth / stream),
            format!("{:.3}", time / *first.get_or_insert(time)),
        ]);
    }
    table::print(&rows);
    Ok(())
}

/// The bytes a second that iperf3 gets from the first host to the second.
fn plain_stream(bridge: &Bridge) -> Result<f64> {
    let mut server = bridge.hosts[1].command("iperf3");
    server.args(["--server", "--one-off", "--forceflush"]);
    let (_server, output) = Job::spawn(server)?;
    let mut lines = process::lines(output);
    ensure!(lines.any(|line| line.contains("listening")), "iperf3 did not start");
    let mut client = bridge.hosts[0].command("iperf3");
    client.args(["--client", &bridge::address(1), "--time", "4", "--omit", "1", "--json"]);
    let report: Value = serde_json::from_str(&process::read(&mut client)?)?;
    let bits = report["end"]["sum_received"]["bits_per_second"].as_f64();
    Ok(bits.context("iperf3 gave no rate")? / 8.0)
}

/// The row that `ibcomm bench` gives.
fn allreduce(bridge: &Bridge, program: &Path, ranks_per_host: usize, size: &str) -> Result<Value> {
    let mut bench = Command::new(program);
    bench.args(["bench", "-b", size, "-e", size, "-n", "5", "-w", "1", "-a", "max", "--json"]);
    let layout = vec![ranks_per_host; bridge.hosts.len()];
    let outcome = execute::here(launchers::on_bridge(bridge, &bench, &layout), LIMIT)?;
    let output = outcome.output.join("\n");
    ensure!(outcome.failure.is_none(), "the allreduce failed:\n{output}");
    let report: Value = serde_json::from_str(&output).with_context(|| output.clone())?;
    Ok(report["rows"][0].clone())
}
