//! `cargo xtask bench-torch`.

use anyhow::Result;
use ibcomm_probe::Environment;

use super::{Python, site};
use crate::{folders, process};

#[derive(clap::Args)]
pub struct Args {
    /// The sizes of the f32 sums
    #[arg(long, value_name = "LIST", value_delimiter = ',', value_parser = parse_size)]
    #[arg(default_value = "8,1k,16k,256k,1M,4M,32M,256M")]
    sizes: Vec<u64>,
    /// How many runs to take the median of
    #[arg(long, default_value_t = 5, value_parser = clap::value_parser!(u32).range(1..))]
    runs: u32,
}

fn parse_size(text: &str) -> Result<u64> {
    let size = parse_size::Config::new().with_binary().parse_size(text.trim())?;
    anyhow::ensure!(size > 0 && size.is_multiple_of(4), "it must be a positive multiple of 4");
    Ok(size)
}

pub fn run(args: &Args) -> Result<()> {
    let python = Python::find(&Environment::current())?;
    let site = folders::output("bench-torch")?;
    site::make_with(&site, process::cargo(&["build", "--release", "-p", site::PACKAGE]))?;
    let mut job = python.torchrun()?;
    job.env("PYTHONPATH", site).arg("xtask/src/python/bench.py").arg(args.runs.to_string());
    process::run(job.args(args.sizes.iter().map(u64::to_string)))
}
