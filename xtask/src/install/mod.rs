//! `cargo xtask install`: the C library, the program and the MPI drop-in, under one prefix.

pub mod check;
#[cfg(test)]
mod header;
mod layout;

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use anyhow::{Context, Result};
use ibcomm_probe::Environment;

use crate::cuda_options::CudaOptions;
use crate::feature_flags::{Destination, FeatureFlags};
use crate::machine::{self, Feature, Machine};
use crate::process;
use layout::Built;

#[derive(clap::Args)]
pub struct Args {
    /// Where to put bin, include and lib. The result may be moved
    #[arg(long, value_name = "DIR")]
    prefix: PathBuf,
    /// Install an unoptimised build
    #[arg(long)]
    debug: bool,
    #[command(flatten)]
    features: FeatureFlags,
    #[command(flatten)]
    cuda: CudaOptions,
}

pub fn run(args: &Args) -> Result<()> {
    let prefix = writable(&args.prefix)?;
    let machine = Machine::probe(args.cuda.apply(Environment::current()));
    let features = args.cuda.imply_cuda(&args.features).choose(&machine, Destination::Here)?;
    let mut cargo = cargo(&machine, &features)?;
    cargo.args((!args.debug).then_some("--release"));
    for file in Built::by(cargo)?.install(&prefix, &features)? {
        println!("Installed {}", file.display());
    }
    println!("For CMake:      -D CMAKE_PREFIX_PATH={}", process::quote(&prefix));
    println!("For pkg-config: PKG_CONFIG_PATH={}", process::quote(prefix.join("lib/pkgconfig")));
    Ok(())
}

/// The command that builds all that is installed.
pub fn cargo(machine: &Machine, features: &[Feature]) -> Result<Command> {
    let mut cargo = process::cargo(&["build", "-p", "ibcomm-capi", "-p", "ibcomm-cli"]);
    // Here MPI is a package, and a feature of none.
    let (mpi, others): (Vec<_>, Vec<_>) = features.iter().partition(|&&it| it == Feature::Mpi);
    if !mpi.is_empty() {
        cargo.args(["-p", "ibcomm-pmpi"]);
    }
    if !others.is_empty() {
        cargo.args(["--features", &machine::names(&others)]);
    }
    machine.hand_over(&mut cargo, features)?;
    Ok(cargo)
}

/// Makes the prefix, so that a bad one fails before the build and not after it.
fn writable(prefix: &Path) -> Result<PathBuf> {
    // A shell leaves the tilde of `--prefix=~/x` alone.
    let prefix = match prefix.strip_prefix("~") {
        Ok(rest) => env::home_dir().context("HOME is not set")?.join(rest),
        Err(_) => std::path::absolute(prefix)?,
    };
    fs::create_dir_all(&prefix)
        .and_then(|()| tempfile::tempfile_in(&prefix))
        .with_context(|| format!("can't write to {}", prefix.display()))?;
    Ok(prefix)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_prefix_is_made_or_named_as_unusable() {
        let folder = tempfile::tempdir().unwrap();
        assert!(writable(&folder.path().join("a/b")).unwrap().is_dir());
        fs::write(folder.path().join("file"), "").unwrap();
        let refusal = writable(&folder.path().join("file")).unwrap_err().to_string();
        assert!(refusal.starts_with("can't write to") && refusal.ends_with("/file"), "{refusal}");
    }
}
