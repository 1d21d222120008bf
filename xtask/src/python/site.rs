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

/// Builds the extension with `cargo`'s further `flags`, and makes `site` a folder for `PYTHONPATH`.
/// The selection must have [`PACKAGE`].
pub fn make(site: &Path, selection: &Selection, machine: &Machine, flags: &[&str]) -> Result<()> {
    let mut cargo = selection.cargo(machine, &["build", "--lib"])?;
    println!("$ {}", process::shell_line(cargo.args(flags)));
    let messages = process::read(cargo.arg("--message-format=json-render-diagnostics"))?;
    let library = messages.lines().find_map(extension).context("Cargo built no extension")?;

    if site.exists() {
        fs::remove_dir_all(site)?;
    }
    let (checkout, version) = (folders::workspace(), env!("CARGO_PKG_VERSION"));
    let source = checkout.join("crates").join(PACKAGE).join("python");
    process::read(Command::new("cp").arg("-RT").arg(source).arg(site))?;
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
    fn the_entry_point_is_the_projects_own() {
        let found = entry_points(include_str!("../../../pyproject.toml"));
        assert_eq!(found, "[torch.backends]\nibcomm = _ibcomm_autoload:register\n");
    }
}
