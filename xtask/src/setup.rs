//! `cargo xtask setup`.

use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use ibcomm_probe::Environment;

use crate::cluster::peer_bench::peers;
use crate::process::is_root;
use crate::python::{self, Python};
use crate::softroce::Image;
use crate::{folders, process};

/// Debian packages, by what they are for.
const PACKAGES: &[(&str, &str)] = &[
    ("build scripts", "g++ make cmake pkg-config python3 libclang-dev"),
    ("Python's linters", "python3-venv"),
    ("verbs", "libibverbs-dev ibverbs-providers ibverbs-utils libnl-3-dev libnl-route-3-dev"),
    ("MPI", "openmpi-bin libopenmpi-dev"),
    ("OpenCL on the CPU", "ocl-icd-libopencl1 pocl-opencl-icd"),
    ("network namespaces", "iproute2 iperf3"),
    ("Soft-RoCE guests", "qemu-system-x86 busybox-static cpio kmod xz-utils zstd"),
    ("a one-node Slurm", "slurmctld slurmd slurm-client munge"),
];

/// CUDA's compiler, headers and link stub, without the large libraries.
const CUDA_PACKAGES: &str = "cuda-version=13.0 cuda-nvcc-tools cuda-nvvm-tools cuda-driver-dev cuda-cudart-dev cuda-nvtx-dev";

/// Held to one release, since each new one finds new faults.
const PYTHON_PACKAGES: [&str; 2] = ["ruff==0.17.*", "mypy==2.5.*"];

/// Programs that `cargo xtask drop-in check` runs, and the compiler for its Fortran one.
const APPLICATIONS: &[(&str, &str)] = &[("MPI programs", "lammps hpcc gfortran")];

/// The folder and the conda-forge packages of each peer that comes from there.
const CONDA_PEERS: [(&str, &str); 2] = [("openmpi5", "openmpi=5 ucc"), ("mpich", "mpich=5")];

#[derive(clap::Args)]
pub struct Args {
    /// Also install the other MPI libraries and the MPI programs that ibcomm is compared with
    #[arg(long)]
    peers: bool,
    /// Don't ask first
    #[arg(long, short)]
    yes: bool,
}

struct Step {
    purpose: String,
    action: Action,
}

enum Action {
    Run(Command),
    BuildGuestImage,
}

pub fn run(args: &Args) -> Result<()> {
    let env = Environment::current();
    ensure!(
        env.program("apt-get").is_some(),
        "setup needs Debian or Ubuntu; elsewhere, `cargo xtask probe` says what to install"
    );
    let (steps, left_out) = plan(&env, args.peers)?;
    for reason in &left_out {
        println!("Left out: {reason}");
    }
    if steps.is_empty() {
        println!("Nothing to install.");
        return Ok(());
    }
    println!("Setup will:");
    for step in &steps {
        println!("- {}", step.purpose);
        if let Action::Run(command) = &step.action {
            println!("    {}", process::shell_line(command));
        }
    }
    ensure!(args.yes || confirmed()?, "nothing was installed; `--yes` skips the question");
    for step in steps {
        match step.action {
            Action::Run(mut command) => process::run(&mut command)?,
            Action::BuildGuestImage => drop(Image::get()?),
        }
    }
    Ok(())
}

/// The steps that are still needed, and what can't be installed here.
fn plan(env: &Environment, with_peers: bool) -> Result<(Vec<Step>, Vec<String>)> {
    let (mut steps, mut left_out) = (Vec::new(), Vec::new());
    let mut run =
        |purpose: String, command| steps.push(Step { purpose, action: Action::Run(command) });

    let wanted = [PACKAGES, if with_peers { APPLICATIONS } else { &[] }].concat();
    let (purposes, packages) = missing_packages(&wanted, &package_states()?);
    let needs_image = cfg!(target_arch = "x86_64") && Image::cached()?.is_none();
    if !packages.is_empty() || (needs_image && Image::kernel_packages().is_err()) {
        let mut update = as_root("apt-get");
        update.args(["update", "--quiet"]);
        run("refresh the package lists".into(), update);
    }
    if !packages.is_empty() {
        let mut install = as_root("sh");
        install.arg(folders::workspace().join("xtask/scripts/install-packages")).args(packages);
        run(format!("install packages, starting no daemon, for {}", purposes.join(", ")), install);
    }

    if let Err(error) = ibcomm_probe::cuda(env) {
        let prefix = cuda_prefix()?;
        if error.bad_override.is_some() || prefix.join("bin/nvcc").exists() {
            left_out.push(format!("CUDA: {}; see `cargo xtask probe`", error.summary()));
        } else if env.program("micromamba").is_none() {
            left_out.push("CUDA: it comes through micromamba, which is not on PATH".to_owned());
        } else {
            let platform = if cfg!(target_arch = "aarch64") { "aarch64" } else { "64" };
            let mut create = from_conda_forge(&prefix, CUDA_PACKAGES);
            create.arg(format!("cuda-nvcc-dev_linux-{platform}"));
            run("install CUDA's compiler (about 325 MB) from conda-forge".into(), create);
        }
    }

    let linters = folders::tool("python")?;
    if ["ruff", "mypy"].iter().any(|tool| env.program(linters.join("bin").join(tool)).is_none()) {
        let [create, install] = from_pypi(&linters, &PYTHON_PACKAGES);
        run("make a Python environment for the linters".into(), create);
        run("install ruff and mypy there".into(), install);
    }

    if let Err(error) = Python::find(env) {
        if env.variable(python::VARIABLE).is_some() {
            left_out.push(format!("PyTorch: {error}"));
        } else if env.program("micromamba").is_none() {
            left_out.push("PyTorch: it comes through micromamba, which is not on PATH".to_owned());
        } else {
            let create = from_conda_forge(&python::prefix()?, python::PACKAGES);
            run("install PyTorch for the CPU (about 2 GB) from conda-forge".into(), create);
        }
    }

    if with_peers {
        plan_peers(env, &mut run, &mut left_out)?;
    }

    if needs_image {
        let cache = folders::cache()?;
        let purpose = format!("download a kernel, and make the guest image in {}", cache.display());
        steps.push(Step { purpose, action: Action::BuildGuestImage });
    }
    Ok((steps, left_out))
}

fn plan_peers(
    env: &Environment,
    run: &mut impl FnMut(String, Command),
    left_out: &mut Vec<String>,
) -> Result<()> {
    for (folder, packages) in CONDA_PEERS {
        let prefix = peers::prefix(folder)?;
        if prefix.join("bin/mpicc").exists() {
            continue;
        }
        if env.program("micromamba").is_some() {
            run(
                format!("install {packages} from conda-forge"),
                from_conda_forge(&prefix, packages),
            );
        } else {
            left_out.push(format!("{folder}: it comes through micromamba, which is not on PATH"));
        }
    }
    let intel = peers::prefix("intel")?;
    if !cfg!(target_arch = "x86_64") {
        left_out.push("Intel MPI: it is only for x86-64".to_owned());
    } else if !intel.join("bin/mpicc").exists() {
        let [create, install] = from_pypi(&intel, &["impi-rt", "impi-devel"]);
        run("make a Python environment for Intel MPI".into(), create);
        run("install Intel MPI there, under Intel's licence".into(), install);
    }
    Ok(())
}

fn from_conda_forge(prefix: &Path, packages: &str) -> Command {
    let mut create = Command::new("micromamba");
    create.args("create --yes --quiet --override-channels -c conda-forge -p".split(' '));
    create.arg(prefix).args(packages.split(' '));
    create
}

/// The commands that make a Python environment, and install `packages` there.
fn from_pypi(folder: &Path, packages: &[&str]) -> [Command; 2] {
    let mut create = Command::new("/usr/bin/python3");
    create.args(["-m", "venv"]).arg(folder);
    let mut install = Command::new(folder.join("bin/pip"));
    install.args(["install", "--quiet"]).args(packages);
    [create, install]
}

fn package_states() -> Result<String> {
    let format = "${db:Status-Status} ${Package} ${Provides}\n";
    process::read(Command::new("dpkg-query").args(["--show", "--showformat", format]))
}

/// The purposes that lack a package, and those packages.
fn missing_packages<'a>(
    wanted: &[(&'a str, &'a str)],
    states: &str,
) -> (Vec<&'a str>, Vec<&'a str>) {
    let installed = states.lines().filter_map(|line| line.strip_prefix("installed "));
    let installed: Vec<_> = installed.flat_map(|line| line.split([' ', ','])).collect();
    let (mut purposes, mut packages) = (Vec::new(), Vec::new());
    for &(purpose, names) in wanted {
        let before = packages.len();
        packages.extend(names.split(' ').filter(|name| !installed.contains(name)));
        purposes.extend((packages.len() > before).then_some(purpose));
    }
    (purposes, packages)
}

/// `/opt/cuda` where possible, since plain cargo then needs no variable.
fn cuda_prefix() -> Result<PathBuf> {
    let system = Path::new("/opt/cuda");
    let is_free = !system.exists() || system.join("conda-meta").is_dir();
    if is_root() && is_free { Ok(system.to_owned()) } else { folders::tool("cuda") }
}

fn as_root(program: &str) -> Command {
    let mut command = Command::new(if is_root() { program } else { "sudo" });
    command.args((!is_root()).then_some(program)).stdin(Stdio::null());
    command
}

fn confirmed() -> Result<bool> {
    print!("Go on? [y/N] ");
    io::stdout().flush()?;
    let mut answer = String::new();
    io::stdin().read_line(&mut answer).context("reading the answer")?;
    Ok(matches!(answer.trim().to_lowercase().as_str(), "y" | "yes"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_is_missing_is_installed() {
        let all = PACKAGES.iter().flat_map(|(_, names)| names.split(' '));
        let states: String = all.map(|name| format!("installed {name} \n")).collect();
        assert_eq!(missing_packages(PACKAGES, &states), (vec![], vec![]));

        let states = states
            .replace("installed munge", "config-files munge")
            .replace("installed pkg-config ", "installed pkgconf pkg-config (= 1.8), other");
        assert_eq!(missing_packages(PACKAGES, &states), (vec!["a one-node Slurm"], vec!["munge"]));
    }
}
