//! `cargo xtask test-cluster`: one matrix and the examples, on each kind of cluster.

pub mod bridge;
mod cases;
mod execute;
mod fabric;
mod hostfile;
mod launchers;
pub mod namespace;
pub mod network_bench;
pub mod peer_bench;
mod plan;
mod report;
mod slurm;
mod weights;

use std::fs;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clap::{ValueEnum, value_parser};
use ibcomm_probe::Environment;

use crate::feature_flags::{Destination, FeatureFlags};
use crate::machine::Machine;
use crate::selection::{Kind, Selection};
use crate::{folders, interrupt, softroce};
use cases::Workload;
use fabric::{Cluster, Fabric, Site};
pub use launchers::{Mpirun, confine_mpi};
use plan::Planner;
use report::Report;

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(10 * 60);

#[derive(clap::Args)]
pub struct Args {
    /// The fabrics, which then must run [default: every one that can]
    #[arg(long, value_name = "F", value_delimiter = ',', ignore_case = true)]
    fabric: Vec<Fabric>,
    /// How many hosts, on fabrics that have several [default: 3 namespaces, 2 guests, all real ones]
    #[arg(long, value_name = "N", value_parser = value_parser!(u16).range(1..))]
    hosts: Option<u16>,
    /// How many ranks on all hosts together; a list runs the matrix with each
    #[arg(long, value_name = "N", value_delimiter = ',', value_parser = value_parser!(u16).range(1..=4096))]
    ranks: Vec<u16>,
    /// What each namespace host can send: 1gbit, 100mbit
    #[arg(long, value_name = "R", value_parser = bridge::parse_rate)]
    rate: Option<u64>,
    /// Real hosts that see this checkout at the same path [default: $NODEFILE, $PBS_NODEFILE]
    #[arg(long, value_name = "FILE")]
    hostfile: Option<PathBuf>,
    /// The cases, which then must run [default: those that suit each fabric]
    #[arg(long, value_name = "CASE", value_delimiter = ',', ignore_case = true)]
    case: Vec<Workload>,
    /// Only these checks of the matrix: ring/f32/1021, ring/f32 or ring
    #[arg(long, value_name = "CHECKS")]
    only: Option<String>,
    /// Move only a few megabytes in each matrix, as the guests always do
    #[arg(long)]
    quick: bool,
    /// How long each case may take: 90, 90s or 10m [default: 10m]
    #[arg(long, value_name = "T", value_parser = softroce::duration)]
    timeout: Option<Duration>,
    /// Test a release build
    #[arg(long)]
    release: bool,
    #[command(flatten)]
    features: FeatureFlags,
}

pub fn run(args: &Args) -> Result<ExitCode> {
    let machine = Machine::probe(Environment::current());
    let site = site(args, &machine.env)?;
    let (fabrics, are_named) = fabrics(args, &site)?;
    let features = args.features.choose(&machine, Destination::Here)?;
    let planner = Planner { args, machine: &machine, site: &site, features: &features };
    fabrics.iter().try_for_each(|&fabric| planner.hosts(fabric).map(drop))?;
    let flags: &[_] = if args.release { &["--release"] } else { &[] };
    let built = Selection::new(features.clone()).build(&machine, flags)?;

    // The run has its own copies, which no other build replaces, where real hosts can see them.
    let _deferred = interrupt::defer();
    let folder = tempfile::Builder::new().prefix("run-").tempdir_in(folders::output("cluster")?)?;
    let bin = folder.path().join("bin");
    fs::create_dir(&bin)?;
    for program in built.iter().filter(|executable| executable.kind == Kind::Program) {
        fs::copy(&program.path, bin.join(&program.target))?;
    }

    let mut report = Report::new(args);
    for fabric in fabrics {
        println!("\n== {fabric}");
        if let Err(obstacle) = fabric.available(&machine, &site, &features) {
            report.not_run(fabric, None, are_named, &format!("{obstacle:#}"));
        } else if let Err(error) = test(fabric, &planner, folder.path(), &mut report) {
            interrupt::check()?;
            report.not_run(fabric, None, true, &format!("{error:#}"));
        }
        interrupt::check()?;
    }
    Ok(if report.finish() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

fn site(args: &Args, env: &Environment) -> Result<Site> {
    let from_env = ["NODEFILE", "PBS_NODEFILE"].iter().find_map(|name| env.variable(name));
    let is_wanted = args.fabric.is_empty() || args.fabric.contains(&Fabric::Hostfile);
    ensure!(is_wanted || args.hostfile.is_none(), "--hostfile is for --fabric hostfile");
    let file = args.hostfile.as_deref().or(from_env.map(Path::new)).filter(|_| is_wanted);
    Ok(Site { hostfile: file.map(hostfile::read).transpose()?, allocation: allocation(env)? })
}

/// How many nodes the Slurm allocation has. A shell that came to a node by ssh may have a job's id,
/// but nothing else of it.
fn allocation(env: &Environment) -> Result<Option<usize>> {
    let nodes = env.variable("SLURM_JOB_ID").and(env.variable("SLURM_JOB_NUM_NODES"));
    let count = nodes.map(|nodes| nodes.to_string_lossy().parse()).transpose();
    count.context("SLURM_JOB_NUM_NODES is not a number")
}

/// The fabrics to run, and whether the user named them.
fn fabrics(args: &Args, site: &Site) -> Result<(Vec<Fabric>, bool)> {
    let mut named = args.fabric.clone();
    named.extend(args.hostfile.as_ref().filter(|_| named.is_empty()).map(|_| Fabric::Hostfile));
    let mut fabrics = Fabric::value_variants().to_vec();
    fabrics.retain(|fabric| named.is_empty() || named.contains(fabric));

    let has_namespaces = fabrics.contains(&Fabric::Netns)
        || (fabrics.contains(&Fabric::Hostfile) && site.hostfile.is_none());
    ensure!(args.rate.is_none() || has_namespaces, "--rate shapes only network namespaces");
    if let (Some(hosts), Some(&ranks)) = (args.hosts, args.ranks.iter().min()) {
        ensure!(ranks >= hosts, "{ranks} ranks can't fill {hosts} hosts: --ranks counts all ranks");
    }
    Ok((fabrics, !named.is_empty()))
}

fn test(fabric: Fabric, planner: &Planner, folder: &Path, report: &mut Report) -> Result<()> {
    let Planner { args, machine, site, .. } = planner;
    let mut cases = Vec::new();
    for workload in planner.workloads(fabric) {
        match planner.obstacle(fabric, workload) {
            Some(why) => {
                report.not_run(fabric, Some(workload.to_string()), !args.case.is_empty(), &why)
            }
            None => cases.extend(planner.cases(fabric, workload, folder)?),
        }
    }
    if cases.is_empty() {
        return Ok(());
    }
    let timeout = args.timeout.unwrap_or(DEFAULT_TIMEOUT);
    report.lap();
    let mut done = 0;
    let mut record = |case: &_, outcome| {
        done += 1;
        report.ran(fabric, case, &outcome, folder, (done, cases.len()));
    };
    if fabric == Fabric::Softroce {
        println!("Booting the guests");
        return execute::in_guests(&cases, folder, timeout, record);
    }
    let scratch = tempfile::Builder::new().prefix("ibcomm-").tempdir()?;
    let hosts = planner.hosts(fabric)?.len();
    let cluster = Cluster::start(fabric, site, hosts, args.rate, scratch.path())?;
    for case in &cases {
        let commands = cluster.commands(case, machine, scratch.path())?;
        record(case, execute::here(commands, timeout)?);
    }
    Ok(())
}

/// 128 random bits, in hexadecimal.
pub fn random_text() -> Result<String> {
    let mut bytes = [0; 16];
    fs::File::open("/dev/urandom")?.read_exact(&mut bytes)?;
    Ok(format!("{:032x}", u128::from_le_bytes(bytes)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_job_id_alone_is_no_allocation() {
        let nodes = |id, nodes| {
            let env = Environment::rooted("").with("SLURM_JOB_ID", id);
            allocation(&env.with("SLURM_JOB_NUM_NODES", nodes)).ok()
        };
        assert_eq!(nodes("7", "3"), Some(Some(3)));
        assert_eq!(nodes("7", ""), Some(None));
        assert_eq!(nodes("", "3"), Some(None));
        assert_eq!(nodes("7", "many"), None);
    }
}
