//! `cargo xtask drop-in`: builds `libibcomm_pmpi.so` for an MPI, and tries it on real programs.

mod programs;

use std::ffi::OsString;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, anyhow, ensure};
use ibcomm_probe::{Environment, Mpi};

use crate::cluster::peer_bench::peers::{self, Name, Peer};
use crate::machine::{Feature, Machine};
use crate::{folders, interrupt, process, table};

const LIBRARY: &str = "libibcomm_pmpi.so";

#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    action: Action,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Build it in release for one MPI, and print where it is
    Build {
        /// That MPI's compiler wrapper [default: the one that `cargo xtask probe` finds]
        #[arg(long, value_name = "PATH")]
        mpicc: Option<PathBuf>,
        /// Or one that `cargo xtask setup --peers` has installed
        #[arg(long, short, conflicts_with = "mpicc", ignore_case = true)]
        peer: Option<Name>,
        /// Let it serve communicators across hosts, over InfiniBand or RoCE
        #[arg(long)]
        verbs: bool,
    },
    /// With each MPI: run its tests, and then Fortran, IMB-MPI1, LAMMPS and HPCC with and without it
    Check {
        /// The MPIs [default: all that are installed]
        #[arg(long, short, value_delimiter = ',', ignore_case = true)]
        peer: Vec<Name>,
    },
}

pub fn run(args: &Args) -> Result<()> {
    match &args.action {
        Action::Build { mpicc, peer, verbs } => {
            let variables = match (mpicc, peer) {
                (Some(mpicc), _) => peers::choosing_wrapper(mpicc),
                (None, Some(name)) => peers::choose(&[*name])?.swap_remove(0).variables,
                (None, None) => Vec::new(),
            };
            let library = process::quote(build(&variables, *verbs)?);
            println!("To use it:\n  mpirun -n 2 env LD_PRELOAD={library} PROGRAM");
            Ok(())
        }
        Action::Check { peer } => check(&peers::choose(peer)?),
    }
}

/// Builds it in release for the MPI that `variables` choose.
pub fn build(variables: &[(&str, OsString)], with_verbs: bool) -> Result<PathBuf> {
    let set = |env: Environment, (name, value): &(&str, OsString)| env.with(name, value);
    let machine = Machine::probe(variables.iter().fold(Environment::current(), set));
    let mpi = machine.mpi.as_ref().map_err(|error| anyhow!("{error}"))?;
    let mut cargo = process::cargo(&["build", "--release", "-p", "ibcomm-pmpi"]);
    cargo.envs(variables.iter().cloned());
    machine.hand_over(&mut cargo, &[Feature::Mpi])?;
    if with_verbs {
        machine.compiles(Feature::Verbs).map_err(|why| anyhow!("can't build verbs: {why}"))?;
        machine.hand_over(cargo.args(["--features", "verbs"]), &[Feature::Verbs])?;
    }
    process::run(&mut cargo)?;
    keep("release", &folders::output(&format!("drop-in/{}", folder_name(mpi)))?)
}

fn folder_name(mpi: &Mpi) -> String {
    let words: Vec<_> =
        [mpi.vendor().or(Some("mpi")), mpi.version()].into_iter().flatten().collect();
    words.join("-").to_lowercase().replace(' ', "-")
}

/// Copies the library to `folder`, since a build for another MPI would replace it.
fn keep(profile: &str, folder: &Path) -> Result<PathBuf> {
    let built = folders::output("drop-in")?.join("../..").join(profile).join(LIBRARY);
    let copy = folder.join(LIBRARY);
    // A running job may have the old one mapped.
    let _ = fs::remove_file(&copy);
    fs::copy(&built, &copy).with_context(|| format!("copying {}", built.display()))?;
    Ok(copy)
}

fn check(peers: &[Peer]) -> Result<()> {
    let _deferred = interrupt::defer();
    let (mut rows, mut failures) = (Vec::new(), 0);
    for peer in peers.iter().filter(|peer| peer.name != Name::Ucc) {
        println!("\n== {}", peer.label);
        let mut record = |name: &str, result: Result<String>| {
            if let Err(error) = &result {
                eprintln!("error: {error:#}");
                failures += 1;
            }
            rows.push([peer.label.clone(), name.to_owned(), result.unwrap_or("FAILED".into())]);
            interrupt::check()
        };
        let scratch = tempfile::tempdir()?;
        process::run(&mut cargo_for(peer, &["build", "--lib", "--tests"]))?;
        let library = keep("debug", scratch.path())?;
        let tests = process::run(&mut cargo_for(peer, &["test", "--test", "drop_in"]));
        record("tests", tests.map(|()| "ok".to_owned()))?;
        for program in programs::ALL {
            record(program.name, program.compare(peer, &library, scratch.path()))?;
        }
    }
    println!();
    table::print(&rows);
    ensure!(!rows.is_empty(), "UCC is no MPI of its own");
    ensure!(failures == 0, "{failures} of the checks failed");
    Ok(())
}

fn cargo_for(peer: &Peer, args: &[&str]) -> Command {
    let mut cargo = process::cargo(args);
    cargo.args(["-p", "ibcomm-pmpi"]).envs(peer.variables.clone());
    cargo
}
