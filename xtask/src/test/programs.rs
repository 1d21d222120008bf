//! Builds the test programs of several suites at once, and picks each suite's from them.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use serde_json::Value;

use super::suites::SdkSuite;
use super::tally::TEST_FLAGS;
use crate::machine::{Feature, Machine};
use crate::process;

/// One combination of packages and features.
pub struct Selection {
    packages: Vec<&'static str>,
    pub features: Vec<Feature>,
}

pub struct TestProgram {
    /// The package's name.
    pub package: String,
    /// The name of the library, or of the file under `tests/`.
    pub target: String,
    pub folder: PathBuf,
    pub executable: PathBuf,
}

impl Selection {
    pub fn of<'a>(suites: impl Iterator<Item = &'a SdkSuite> + Clone) -> Self {
        let wanted = |feature: &Feature| suites.clone().any(|suite| suite.feature == *feature);
        let features = Feature::ALL.into_iter().filter(wanted).collect();
        Self { packages: suites.flat_map(|suite| suite.packages).copied().collect(), features }
    }

    pub fn cargo(&self, machine: &Machine, args: &[&str]) -> Result<Command> {
        let mut cargo = process::cargo(args);
        machine.select(&mut cargo, &self.packages, &self.features)?;
        Ok(cargo)
    }

    /// Compiles the tests, and the programs and examples that they start.
    pub fn build(&self, machine: &Machine) -> Result<Vec<TestProgram>> {
        let format = "--message-format=json-render-diagnostics";
        let mut cargo = self.cargo(machine, &["test", "--no-run", format])?;
        println!("$ {}", process::shell_line(&cargo));
        let messages = process::read(&mut cargo).context("the tests did not compile")?;
        let mut programs: Vec<_> = messages.lines().filter_map(TestProgram::from_message).collect();
        programs.sort_by(|a, b| a.executable.cmp(&b.executable));
        Ok(programs)
    }
}

impl TestProgram {
    fn from_message(line: &str) -> Option<Self> {
        let message: Value = serde_json::from_str(line).ok()?;
        message["profile"]["test"].as_bool().filter(|is_test| *is_test)?;
        let folder = Path::new(message["manifest_path"].as_str()?).parent()?;
        // An id ends in `#name@version`, or in `/name#version` if the folder has the same name.
        let (source, fragment) = message["package_id"].as_str()?.rsplit_once('#')?;
        let package =
            fragment.split_once('@').map(|(name, _)| name).or(source.rsplit('/').next())?;
        Some(Self {
            package: package.to_owned(),
            target: message["target"]["name"].as_str()?.to_owned(),
            folder: folder.to_owned(),
            executable: message["executable"].as_str()?.into(),
        })
    }

    /// The command that runs this program's share of `suite`, if it has one.
    pub fn command(&self, suite: &SdkSuite) -> Option<Command> {
        let (word, package) = (suite.feature.name(), self.package.as_str());
        let is_own = suite.packages.contains(&package);
        if !is_own && !suite.feature.packages().contains(&package) {
            return None;
        }
        let mut command = Command::new(&self.executable);
        command.current_dir(&self.folder).env("CARGO_MANIFEST_DIR", &self.folder).args(TEST_FLAGS);
        command.args((!is_own && !self.target.contains(word)).then_some(word));
        Some(command)
    }
}

#[cfg(test)]
mod tests {
    use super::super::suites::Place;
    use super::*;

    #[test]
    fn shared_packages_run_only_the_tests_that_name_the_feature() {
        let suite =
            SdkSuite { feature: Feature::Mpi, packages: &["ibcomm-mpi"], place: Place::Here };
        let filter = |id: &str, target: &str| {
            let message = serde_json::json!({
                "package_id": id, "manifest_path": "/a/Cargo.toml", "executable": "/a/test",
                "target": {"name": target}, "profile": {"test": true},
            });
            let command =
                TestProgram::from_message(&message.to_string()).unwrap().command(&suite)?;
            Some(command.get_args().skip(TEST_FLAGS.len()).map(process::quote).collect::<String>())
        };
        assert_eq!(filter("path+file:///a/ibcomm-mpi#0.1.0", "all"), Some("".into()));
        assert_eq!(
            filter("path+file:///examples#ibcomm-examples@0.1.0", "all"),
            Some("mpi".into())
        );
        assert_eq!(filter("path+file:///examples#ibcomm-examples@0.1.0", "mpi"), Some("".into()));
        assert_eq!(filter("path+file:///a/ibcomm-verbs#0.1.0", "all"), None);
    }
}
