//! `cargo xtask build`.

use anyhow::Result;
use ibcomm_probe::Environment;
use ibcomm_probe::internal::nvcc;

use crate::cuda_options::CudaOptions;
use crate::feature_flags::{Destination, FeatureFlags};
use crate::machine::{Feature, Machine};
use crate::{folders, process};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    features: FeatureFlags,
    /// Print the commands, and run none
    #[arg(long)]
    dry_run: bool,
    #[command(flatten)]
    cuda: CudaOptions,
}

pub fn run(args: &Args) -> Result<()> {
    let machine = Machine::probe(args.cuda.apply(Environment::current()));
    let cuda_options = nvcc::Options::from_env(&machine.env)?;
    let features = args.cuda.imply_cuda(&args.features).choose(&machine, Destination::Here)?;

    let mut cargo = process::cargo(&["build", "--release", "--bins", "--examples"]);
    machine.select(&mut cargo, &["ibcomm-cli", "ibcomm-examples"], &features)?;
    // A dry run shows the flags wherever there is a toolkit, driver or not.
    if let (true, Ok(cuda)) = (args.dry_run || features.contains(&Feature::Cuda), &machine.cuda) {
        let nvcc = nvcc::command(cuda, &cuda_options, &folders::workspace())?;
        println!("With cuda, the kernels are compiled by: {}", process::shell_line(&nvcc));
    }
    if args.dry_run {
        println!("$ {}", process::shell_line(&cargo));
        return Ok(());
    }
    process::run(&mut cargo)
}
