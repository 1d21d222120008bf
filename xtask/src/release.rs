//! `cargo xtask check-release`: uses the project from outside, as its users do.

use std::fs;
use std::path::Path;
use std::process::{Command, ExitCode};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, ensure};
use clap::ValueEnum;
use ibcomm_probe::Environment;

use crate::cluster::{Mpirun, confine_mpi};
use crate::machine::{Feature, Machine};
use crate::python::Python;
use crate::softroce::Guests;
use crate::{folders, interrupt, process, table};

const GUEST_TIMEOUT: Duration = Duration::from_secs(300);

const UNPUBLISHED: &[&str] = &[
    "ibcomm-chaos",
    "ibcomm-examples",
    "ibcomm-fuzz",
    "ibcomm-python",
    "ibcomm-testing",
    "ibcomm-versus",
    "xtask",
];

#[derive(clap::Args)]
pub struct Args {
    /// The checks to run [default: all of them]
    #[arg(value_name = "CHECK", value_delimiter = ',', ignore_case = true)]
    checks: Vec<Check>,
    /// Install an unoptimised program, make the packages without compiling each again, and leave
    /// out wheel and pip unless they are named
    #[arg(long)]
    quick: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
enum Check {
    /// A new project builds and checks a plan with only ibcomm-collectives
    Plan,
    /// A new rsmpi project does an allreduce with ibcomm and ibcomm-mpi
    Allreduce,
    /// A new project plays ping-pong with only ibcomm-verbs and ibcomm-pool
    Pingpong,
    /// `cargo install --git` gives a working ibcomm
    Install,
    /// `cargo package` succeeds for the libraries and the program
    Package,
    /// The wheel, installed in a new Python environment, runs the DDP example
    Wheel,
    /// So does what `pip install git+URL` installs
    Pip,
}

/// A user's view: a git URL, and an empty folder outside the checkout.
struct Outside<'a> {
    url: String,
    folder: &'a Path,
    machine: Machine,
    quick: bool,
}

pub fn run(args: &Args) -> Result<ExitCode> {
    let _deferred = interrupt::defer();
    let folder = tempfile::Builder::new().prefix("ibcomm-release-").tempdir()?;
    let outside = Outside {
        url: snapshot(&folder.path().join("ibcomm.git"))?,
        folder: folder.path(),
        machine: Machine::probe(Environment::current()),
        quick: args.quick,
    };
    let is_default = |check: &Check| !(args.quick && matches!(check, Check::Wheel | Check::Pip));
    let is_chosen = |check: &&Check| {
        if args.checks.is_empty() { is_default(check) } else { args.checks.contains(check) }
    };
    let (mut rows, mut code) = (Vec::new(), ExitCode::SUCCESS);
    for &check in Check::value_variants().iter().filter(is_chosen) {
        let (name, started) = (format!("{check:?}").to_lowercase(), Instant::now());
        println!("\n== {name}");
        let result = outside.check(check);
        interrupt::check()?;
        if let Err(error) = &result {
            eprintln!("error: {error:#}");
            code = ExitCode::FAILURE;
        }
        let verdict = if result.is_ok() { "ok" } else { "FAILED" };
        rows.push([name, verdict.to_owned(), format!("{} s", started.elapsed().as_secs())]);
    }
    println!();
    table::print(&rows);
    Ok(code)
}

/// Commits the checkout's files, as they are now, to a new repository. Returns its URL.
fn snapshot(repository: &Path) -> Result<String> {
    process::read(Command::new("git").args(["init", "--quiet", "--bare"]).arg(repository))?;
    for step in [&["add", "--all"][..], &["commit", "--quiet", "--message", "Snapshot"]] {
        let mut git = Command::new("git");
        git.current_dir(folders::workspace()).env("GIT_CONFIG_GLOBAL", "/dev/null");
        git.args(["-c", "user.name=xtask", "-c", "user.email=xtask@localhost"]);
        git.args(["-c", "core.excludesFile=.git/info/exclude", "--work-tree=.", "--git-dir"]);
        process::read(git.arg(repository).args(step))?;
    }
    Ok(format!("file://{}", repository.display()))
}

impl Outside<'_> {
    fn check(&self, check: Check) -> Result<()> {
        match check {
            Check::Plan => {
                let source = "xtask/projects/plan.rs";
                process::run(&mut self.project("plan", source, &["ibcomm-collectives"], &[])?)
            }
            Check::Allreduce => self.allreduce(),
            Check::Pingpong => self.pingpong(),
            Check::Install => self.install(),
            Check::Package => self.package(),
            Check::Wheel => Python::find(&self.machine.env)?.check_wheel(self.folder),
            Check::Pip => Python::find(&self.machine.env)?.check_pip(self.folder, &self.url),
        }
    }

    fn allreduce(&self) -> Result<()> {
        let (source, crates) = ("xtask/projects/allreduce.rs", ["ibcomm", "ibcomm-mpi"]);
        let program = self.project("allreduce", source, &crates, &[Feature::Mpi])?;
        let mut mpirun = Mpirun::find(&self.machine)?.on_this_host(&program, 3)?;
        confine_mpi(&mut mpirun, self.folder, "lo");
        process::run(&mut mpirun)
    }

    fn pingpong(&self) -> Result<()> {
        let source = "crates/ibcomm-verbs/examples/pingpong.rs";
        let crates = ["ibcomm-verbs", "ibcomm-pool"];
        let mut program = self.project("pingpong", source, &crates, &[Feature::Verbs])?;
        if self.machine.has_verbs_device() {
            return process::run(&mut program);
        }
        let guest = Guests { hosts: 1, timeout: GUEST_TIMEOUT, shared: None };
        let status = guest.run(&program, |_, line| println!("{line}"))?;
        ensure!(status == 0, "it failed in a Soft-RoCE guest, with status {status}");
        Ok(())
    }

    fn install(&self) -> Result<()> {
        let mut cargo = self.cargo(self.folder, &[])?;
        cargo.args(["install", "--git", &self.url, "ibcomm-cli", "--root"]).arg(self.folder);
        process::run(cargo.args(self.quick.then_some("--debug")))?;
        let ibcomm = self.folder.join("bin/ibcomm");
        let mut job = Command::new(&ibcomm);
        job.args(["run", "-n", "3"]).arg(&ibcomm);
        process::run(job.args(["check", "ring", "1M", "i*np+p", "i*np*np+3"]))
    }

    fn package(&self) -> Result<()> {
        let features: &[_] = if self.quick { &[] } else { &Feature::ALL };
        let mut cargo = self.cargo(&folders::workspace(), features)?;
        cargo.args(["package", "--workspace"]);
        cargo.args(UNPUBLISHED.iter().flat_map(|package| ["--exclude", package]));
        process::run(cargo.arg("--allow-dirty").args(self.quick.then_some("--no-verify")))
    }

    /// Makes and builds a project whose `main.rs` is `source`. Returns its program.
    fn project(
        &self,
        name: &str,
        source: &str,
        crates: &[&str],
        features: &[Feature],
    ) -> Result<Command> {
        let mut new = self.cargo(self.folder, features)?;
        process::run(new.args(["new", "--quiet", "--vcs=none", name]))?;
        let project = self.folder.join(name);
        fs::copy(folders::workspace().join(source), project.join("src/main.rs"))
            .context(source.to_owned())?;
        let cargo = || self.cargo(&project, features);
        process::run(cargo()?.args(["add", "--quiet", "--git", &self.url]).args(crates))?;
        if features.contains(&Feature::Mpi) {
            process::run(cargo()?.args(["add", "--quiet", "mpi@0.8", "--no-default-features"]))?;
        }
        process::run(cargo()?.args(["build", "--quiet"]))?;
        Ok(Command::new(self.folder.join("target/debug").join(name)))
    }

    /// Cargo with a target folder that starts empty, so that nothing is left from the checkout.
    fn cargo(&self, folder: &Path, features: &[Feature]) -> Result<Command> {
        let mut cargo = Command::new("cargo");
        cargo.current_dir(folder).env("CARGO_TARGET_DIR", self.folder.join("target"));
        cargo.envs([("CARGO_PROFILE_DEV_DEBUG", "false"), ("CARGO_INCREMENTAL", "0")]);
        for &feature in features {
            self.machine.compiles(feature).map_err(|why| anyhow!("it needs {feature}: {why}"))?;
        }
        self.machine.hand_over(&mut cargo, features)?;
        Ok(cargo)
    }
}
