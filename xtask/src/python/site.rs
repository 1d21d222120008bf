//! The package as `pip` would lay it out, made from a Cargo build that the other tests share.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use serde_json::Value;

use crate::machine::Machine;
use crate::selection::Selection;
use crate::{folders, process};

pub const PACKAGE: &str = "ibcomm-python";

/// Makes `site` a folder for `PYTHONPATH`, from the build that `selection` has with `flags`.
pub fn make(site: &Path, selection: &Selection, machine: &Machine, flags: &[&str]) -> Result<()> {
    // With the examples, dependencies get the features that they have for tests.
    let mut cargo = selection.cargo(machine, &["build", "--lib", "--examples"])?;
    cargo.args(flags);
    make_with(site, cargo)
}

/// The same, from a `cargo build` that includes [`PACKAGE`].
pub fn make_with(site: &Path, mut cargo: Command) -> Result<()> {
    println!("$ {}", process::shell_line(&cargo));
    let messages = process::read(cargo.arg("--message-format=json-render-diagnostics"))?;
    let library = messages.lines().find_map(extension).context("Cargo built no extension")?;

    if site.exists() {
        fs::remove_dir_all(site)?;
    }
    let (checkout, version) = (folders::workspace(), env!("CARGO_PKG_VERSION"));
    let source = checkout.join("crates").join(PACKAGE).join("python");
    process::read(Command::new("cp").arg("-RT").arg(source).arg(site))?;
    // The tests and the benchmark train the example's network.
    fs::copy(checkout.join("examples/ddp.py"), site.join("ddp.py"))?;
    let module = site.join("ibcomm/_native.abi3.so");
    process::read(Command::new("strip").arg("-o").arg(module).arg(library))?;

    let record = site.join(format!("ibcomm-{version}.dist-info"));
    fs::create_dir(&record)?;
    let metadata = format!("Metadata-Version: 2.1\nName: ibcomm\nVersion: {version}\n");
    fs::write(record.join("METADATA"), metadata)?;
    let project = fs::read_to_string(checkout.join("pyproject.toml"))?;
    Ok(fs::write(record.join("entry_points.txt"), entry_points(&project))?)
}

fn extension(message: &str) -> Option<PathBuf> {
    let message: Value = serde_json::from_str(message).ok()?;
    let is_ours = message["target"]["name"] == "ibcomm_python";
    message["filenames"][0].as_str().filter(|_| is_ours).map(PathBuf::from)
}

/// The tables of entry points in a `pyproject.toml`, as installers record them.
fn entry_points(project: &str) -> String {
    let tables = project.split("\n\n").filter_map(|it| it.split_once("[project.entry-points."));
    tables.map(|(_, table)| format!("[{}\n", table.replace('"', ""))).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_entry_points_are_the_projects_own() {
        let found = entry_points(include_str!("../../../pyproject.toml"));
        let table = |group| format!("[{group}]\nibcomm = _ibcomm_autoload:register\n");
        assert_eq!(found, table("torch.backends") + &table("torch.distributed.backends"));
    }
}
