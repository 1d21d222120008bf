//! One combination of packages and features, and the executables that Cargo makes of it.
//!
//! `test`, `test-cluster`, `chaos`, `soak` and `bundle` select alike, since Cargo compiles most
//! dependencies again for each new combination.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use serde_json::Value;

use crate::machine::{Feature, Machine};
use crate::process;
use crate::python::site;

pub struct Selection {
    packages: Vec<&'static str>,
    pub features: Vec<Feature>,
}

pub struct Executable {
    pub package: String,
    /// The name of the library, the program, or the file under `tests/`.
    pub target: String,
    pub kind: Kind,
    /// The package's folder.
    pub folder: PathBuf,
    pub path: PathBuf,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    /// A program or an example.
    Program,
    UnitTests,
    IntegrationTests,
}

impl Selection {
    /// The library, the programs, the examples, the bindings, and the crates behind `features`.
    pub fn new(features: Vec<Feature>) -> Self {
        let mut packages = vec!["ibcomm", "ibcomm-chaos", "ibcomm-cli", "ibcomm-examples"];
        packages.extend(["ibcomm-capi", site::PACKAGE]);
        packages.extend(features.iter().flat_map(|feature| feature.own_packages()));
        Self { packages, features }
    }

    pub fn and(mut self, packages: &[&'static str]) -> Self {
        self.packages.extend(packages);
        self
    }

    pub fn cargo(&self, machine: &Machine, args: &[&str]) -> Result<Command> {
        let mut cargo = process::cargo(args);
        machine.select(&mut cargo, &self.packages, &self.features)?;
        Ok(cargo)
    }

    /// Compiles the programs and examples, and whatever else `flags` asks of `cargo build`.
    pub fn build(&self, machine: &Machine, flags: &[&str]) -> Result<Vec<Executable>> {
        let mut cargo = self.cargo(machine, &["build", "--bins", "--examples"])?;
        println!("$ {}", process::shell_line(cargo.args(flags)));
        cargo.arg("--message-format=json-render-diagnostics");
        let messages = process::read(&mut cargo).context("the build failed")?;
        let mut built: Vec<_> = messages.lines().filter_map(Executable::from_message).collect();
        built.sort_by(|a, b| (&a.package, &a.target).cmp(&(&b.package, &b.target)));
        Ok(built)
    }
}

impl Executable {
    fn from_message(line: &str) -> Option<Self> {
        let message: Value = serde_json::from_str(line).ok()?;
        let folder = Path::new(message["manifest_path"].as_str()?).parent()?;
        // An id ends in `#name@version`, or in `/name#version` if the folder has the same name.
        let (source, fragment) = message["package_id"].as_str()?.rsplit_once('#')?;
        let package =
            fragment.split_once('@').map(|(name, _)| name).or(source.rsplit('/').next())?;
        let kind = match message["profile"]["test"].as_bool()? {
            false => Kind::Program,
            true if message["target"]["kind"][0] == "test" => Kind::IntegrationTests,
            true => Kind::UnitTests,
        };
        Some(Self {
            package: package.to_owned(),
            target: message["target"]["name"].as_str()?.to_owned(),
            kind,
            folder: folder.to_owned(),
            path: message["executable"].as_str()?.into(),
        })
    }

    /// The harness's arguments that pick the tests of `feature`, if this can have any: all those
    /// of the feature's own crates, and elsewhere those whose name, or whose file's name, has it.
    pub fn filter_for(&self, feature: Feature) -> Option<Vec<&'static str>> {
        let package = self.package.as_str();
        let is_own = feature.own_packages().contains(&package);
        if self.kind == Kind::Program || !(is_own || feature.packages().contains(&package)) {
            return None;
        }
        let whole = is_own || self.target.contains(feature.name());
        let mut filter = if whole { vec![] } else { vec![feature.name()] };
        if !is_own && feature != Feature::Verbs {
            // A test of both a device and verbs runs where the adapter is.
            filter.extend(["--skip", Feature::Verbs.name()]);
        }
        Some(filter)
    }

    /// The harness's arguments that pick the tests that need no SDK, if this can have any.
    pub fn filter_for_cpu(&self) -> Option<Vec<&'static str>> {
        let package = self.package.as_str();
        let mut filter = Vec::new();
        for feature in Feature::ALL {
            if feature.packages().contains(&package) {
                (!self.target.contains(feature.name())).then_some(())?;
                filter.extend(["--skip", feature.name()]);
            } else if feature.own_packages().contains(&package) {
                return None;
            }
        }
        (self.kind != Kind::Program).then_some(filter)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn tests_of(id: &str, target: &str) -> Executable {
        let message = serde_json::json!({
            "package_id": format!("path+file:///a/{id}"), "manifest_path": "/a/Cargo.toml",
            "target": {"name": target, "kind": ["test"]}, "profile": {"test": true},
            "executable": "/a/test",
        });
        Executable::from_message(&message.to_string()).unwrap()
    }

    #[test]
    fn shared_packages_run_only_the_tests_that_name_the_feature() {
        let filter = |id, target| tests_of(id, target).filter_for(Feature::Mpi);
        assert_eq!(filter("ibcomm-mpi#0.1.0", "all"), Some(vec![]));
        assert_eq!(
            filter("examples#ibcomm-examples@0.1.0", "all"),
            Some(vec!["mpi", "--skip", "verbs"])
        );
        assert_eq!(filter("examples#ibcomm-examples@0.1.0", "mpi"), Some(vec!["--skip", "verbs"]));
        assert_eq!(filter("ibcomm-verbs#0.1.0", "all"), None);
    }

    #[test]
    fn the_cpu_runs_the_tests_that_name_no_feature() {
        let filter = |id, target| tests_of(id, target).filter_for_cpu();
        assert_eq!(filter("ibcomm-pool#0.1.0", "pool"), Some(vec![]));
        assert_eq!(filter("ibcomm-transport#0.1.0", "all"), Some(vec!["--skip", "verbs"]));
        assert_eq!(filter("ibcomm#0.1.0", "cuda"), None);
        assert_eq!(filter("ibcomm-cuda#0.1.0", "all"), None);
    }
}
