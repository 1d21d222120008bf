//! `cargo xtask lint`.

use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result, bail, ensure};
use ibcomm_probe::Environment;

use crate::machine::{Feature, Machine};
use crate::{folders, process};

/// Runs every check, so that one run shows all that there is to fix.
pub fn run() -> Result<()> {
    let machine = Machine::probe(Environment::current());
    let clippy = |selection: &[&str]| {
        let mut clippy = process::cargo(&["clippy", "--all-targets", "--keep-going"]);
        clippy.args(selection).args(["--", "-D", "warnings"]);
        clippy
    };
    let everything = ["--workspace", "--all-features"];
    let mut doc = process::cargo(&["doc", "--no-deps", "--keep-going"]);
    doc.args(everything).env("RUSTDOCFLAGS", "-D warnings");

    let results = [
        process::run(&mut process::cargo(&["fmt", "--all", "--check"])),
        process::run(&mut clippy(&[])),
        with_every_sdk(&machine, clippy(&everything)),
        with_every_sdk(&machine, doc),
        python(&machine.env),
    ];
    let failures: Vec<_> = results.into_iter().filter_map(Result::err).collect();
    for failure in &failures {
        eprintln!("failed: {failure:#}");
    }
    ensure!(failures.is_empty(), "{} of the checks failed", failures.len());
    Ok(())
}

fn with_every_sdk(machine: &Machine, mut cargo: Command) -> Result<()> {
    for feature in Feature::ALL {
        if let Err(obstacle) = machine.compiles(feature) {
            bail!("can't check {feature}: {} (see `cargo xtask setup`)", obstacle.summary());
        }
    }
    machine.hand_over(&mut cargo, &Feature::ALL)?;
    process::run(&mut cargo)
}

/// `pyproject.toml` says which files each tool reads.
fn python(env: &Environment) -> Result<()> {
    let cache = folders::output("mypy")?;
    let tool = |name: &str, args: &[&str]| {
        let missing = || format!("{name} is not installed (see `cargo xtask setup`)");
        let mut tool = Command::new(python_tool(env, name).with_context(missing)?);
        process::run(
            tool.current_dir(folders::workspace()).env("MYPY_CACHE_DIR", &cache).args(args),
        )
    };
    let ruff = tool("ruff", &["check", "--no-cache"]);
    let ruff = ruff.and(tool("ruff", &["format", "--check", "--no-cache"]));
    ruff.and(tool("mypy", &[]))
}

/// The one that `setup` installed, whose version is known, or else the one on `PATH`.
fn python_tool(env: &Environment, name: &str) -> Option<PathBuf> {
    let own = folders::tool("python").ok().map(|folder| folder.join("bin").join(name));
    own.and_then(|own| env.program(own)).or_else(|| env.program(name))
}
