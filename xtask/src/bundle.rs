//! `cargo xtask bundle`: programs and tests for a node with no Rust, no network and no checkout.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use ibcomm_probe::Environment;

use crate::cuda_options::CudaOptions;
use crate::feature_flags::{Destination, FeatureFlags};
use crate::machine::{self, Feature, Machine};
use crate::python::site;
use crate::selection::{Executable, Kind, Selection};
use crate::{folders, interrupt, process};

const NAME: &str = "ibcomm-bundle";

const MOST_BYTES: u64 = 50_000_000;

const FILES: [&str; 4] =
    ["xtask/bundle/run", "xtask/bundle/gpu_bench.py", "xtask/bundle/gpu_ddp.py", "LICENSE"];

/// Their tests say something about a node: its CPU, kernel or network.
const MORE_TESTS: [&str; 4] =
    ["ibcomm-bootstrap", "ibcomm-pool", "ibcomm-reduce", "ibcomm-transport"];

/// Their tests find programs through paths that are fixed at compile time.
const NO_TESTS: [&str; 4] = ["ibcomm-capi", "ibcomm-cli", "ibcomm-examples", "ibcomm-pmpi"];

/// The run script's parts that test a feature.
const PARTS: [(&str, Feature); 4] = [
    ("mpi", Feature::Mpi),
    ("opencl", Feature::Opencl),
    ("verbs", Feature::Verbs),
    ("gpu", Feature::Cuda),
];

#[derive(clap::Args)]
#[command(after_help = "The bundle is for another machine, so it has every feature that compiles.")]
pub struct Args {
    /// The archive to write [default: target/xtask/bundle/ibcomm-bundle.tar.gz]
    #[arg(long, short, value_name = "FILE")]
    output: Option<PathBuf>,
    /// Pack the unoptimised build that `cargo xtask test` makes
    #[arg(long)]
    debug: bool,
    #[command(flatten)]
    features: FeatureFlags,
    #[command(flatten)]
    cuda: CudaOptions,
}

pub fn run(args: &Args) -> Result<()> {
    let machine = Machine::probe(args.cuda.apply(Environment::current()));
    let features = args.cuda.imply_cuda(&args.features).choose(&machine, Destination::Elsewhere)?;
    let archive = match &args.output {
        Some(path) => std::path::absolute(path)?,
        None => folders::output("bundle")?.join(format!("{NAME}.tar.gz")),
    };
    let destination = archive.parent().filter(|_| !archive.is_dir());
    let destination = destination.context("--output names a folder, not a file")?;
    fs::create_dir_all(destination)
        .with_context(|| format!("creating {}", destination.display()))?;

    let selection = Selection::new(features).and(if args.debug { &[] } else { &MORE_TESTS });
    let flags: &[_] = if args.debug { &["--tests"] } else { &["--tests", "--release"] };
    let built = selection.build(&machine, flags)?;

    let _deferred = interrupt::defer();
    let work = tempfile::Builder::new().prefix(".unfinished-").tempdir_in(destination)?;
    let root = work.path().join(NAME);
    add_executables(&root, &built)?;
    add_spares(&root, &machine, &selection.features)?;
    if selection.features.contains(&Feature::Cuda) {
        site::make(&root.join("python"), &selection, &machine, flags)?;
    }
    for file in FILES {
        let source = folders::workspace().join(file);
        copy(&source, &root.join(source.file_name().unwrap_or_default()))?;
    }
    fs::write(root.join("features"), machine::names(&selection.features) + "\n")?;

    let mut tar = Command::new("tar");
    tar.current_dir(work.path()).args(["--owner=0", "--group=0", "-czf", "archive", NAME]);
    process::read(&mut tar)?;
    let bytes = work.path().join("archive").metadata()?.len();
    let size = format!("{:.1} MB", bytes as f64 / 1e6);
    ensure!(bytes < MOST_BYTES, "the bundle would be {size}, over 50 MB; try --without");
    fs::rename(work.path().join("archive"), &archive)?;

    let name = process::quote(archive.file_name().unwrap_or_default());
    println!("Wrote {} ({size}). On the node:", archive.display());
    println!("  tar -xzf {name} && {NAME}/run");
    Ok(())
}

/// Fills `bin` and `tests`, where `list` has a line for each run: its part, file and arguments.
fn add_executables(root: &Path, built: &[Executable]) -> Result<()> {
    let mut list = String::new();
    for executable in built {
        let Executable { package, target, kind, .. } = executable;
        let name = match kind {
            // Only xtask can drive it.
            Kind::Program if package == "ibcomm-chaos" => continue,
            Kind::Program => format!("bin/{target}"),
            _ if NO_TESTS.contains(&package.as_str()) => continue,
            Kind::UnitTests => format!("tests/{package}"),
            Kind::IntegrationTests => format!("tests/{package}.{target}"),
        };
        let runs = PARTS.map(|(part, feature)| (part, executable.filter_for(feature)));
        for (part, filter) in [("cpu", executable.filter_for_cpu())].into_iter().chain(runs) {
            list.extend(filter.map(|filter| format!("{part} {name} {}\n", filter.join(" "))));
        }
        copy(&executable.path, &root.join(&name))?;
        process::read(Command::new("strip").arg(root.join(&name)))?;
    }
    Ok(fs::write(root.join("tests/list"), list)?)
}

/// Libraries without which the programs would not start at all. The script uses each folder only
/// on a node that lacks its library, where they find no device.
fn add_spares(root: &Path, machine: &Machine, features: &[Feature]) -> Result<()> {
    if let (true, Some(stub)) = (features.contains(&Feature::Cuda), machine.cuda_stub()) {
        copy(&stub, &root.join("spare/libcuda.so.1/libcuda.so.1"))?;
    }
    if let (true, Ok(ofed)) = (features.contains(&Feature::Verbs), &machine.ofed) {
        let (verbs, folder) = ("libibverbs.so.1", root.join("spare/libibverbs.so.1"));
        copy(&ofed.library().join(verbs), &folder.join(verbs))?;
        let needed = process::read(Command::new("ldd").arg(folder.join(verbs)))?;
        for (name, place) in needed.lines().filter_map(|line| line.trim().split_once(" => ")) {
            if let (true, Some((path, _))) = (name.starts_with("libnl"), place.rsplit_once(" (")) {
                copy(Path::new(path), &folder.join(name))?;
            }
        }
    }
    Ok(())
}

fn copy(from: &Path, to: &Path) -> Result<()> {
    to.parent().map(fs::create_dir_all).transpose()?;
    fs::copy(from, to).map(drop).with_context(|| format!("copying {}", from.display()))
}
