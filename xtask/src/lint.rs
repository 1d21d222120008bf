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

fn python(env: &Environment) -> Result<()> {
    let files = python_files()?;
    if files.is_empty() {
        return Ok(());
    }
    let ruff = ruff(env).context("ruff is not installed (see `cargo xtask setup`)")?;
    let mut ruff = Command::new(ruff);
    process::run(
        ruff.current_dir(folders::workspace()).args(["check", "--no-cache", "--"]).args(files),
    )
}

/// The tracked Python files. A copy of the source without git's records has none.
pub fn python_files() -> Result<Vec<String>> {
    if !folders::workspace().join(".git").exists() {
        return Ok(Vec::new());
    }
    let mut git = Command::new("git");
    let listed =
        process::read(git.current_dir(folders::workspace()).args(["ls-files", "-z", "*.py"]))?;
    Ok(listed.split_terminator('\0').map(str::to_owned).collect())
}

pub fn ruff(env: &Environment) -> Option<PathBuf> {
    env.program("ruff").or_else(|| env.program(folders::tool("ruff").ok()?.join("bin/ruff")))
}
