//! The rank program, `crates/ibcomm-chaos`: building it, and starting it as a rank.

use std::ffi::OsString;
use std::path::PathBuf;
use std::process::Command;
use std::{fs, path};

use anyhow::{Context, Result};
use ibcomm_probe::Environment;
use tempfile::TempDir;

use super::protocol::{Device, Orders};
use crate::feature_flags::{Destination, FeatureFlags};
use crate::machine::{self, Feature, Machine};
use crate::selection::Selection;
use crate::{folders, interrupt};

const NAME: &str = "ibcomm-chaos";

#[derive(clap::Args)]
pub struct BuildFlags {
    /// Test a release build
    #[arg(long)]
    release: bool,
    #[command(flatten)]
    features: FeatureFlags,
    /// Build nothing, and use this ibcomm-chaos. It gets verbs or a device only if a flag says so
    #[arg(long, value_name = "FILE")]
    pub program: Option<PathBuf>,
}

pub struct Program {
    pub path: PathBuf,
    /// What both the build and this machine have.
    pub devices: Vec<Device>,
    pub has_verbs_device: bool,
    pub loader_path: Option<OsString>,
    /// Holds a copy, which no other build replaces.
    _copy: Option<TempDir>,
    _deferred: interrupt::Deferred,
}

impl BuildFlags {
    /// Builds what `test` and `test-cluster` do, and so usually nothing.
    pub fn build(&self) -> Result<Program> {
        if let Some(path) = &self.program {
            return Ok(Program {
                path: path::absolute(path)?,
                devices: Vec::new(),
                has_verbs_device: false,
                loader_path: None,
                _copy: None,
                _deferred: interrupt::defer(),
            });
        }
        let machine = Machine::probe(Environment::current());
        let features = self.features.choose(&machine, Destination::Here)?;
        let flags: &[_] = if self.release { &["--release"] } else { &[] };
        let built = Selection::new(features.clone()).build(&machine, flags)?;
        let built = built.iter().find(|built| built.target == NAME).context("no rank program")?;

        let _deferred = interrupt::defer();
        let copy = tempfile::Builder::new().prefix("run-").tempdir_in(folders::output("chaos")?)?;
        let path = copy.path().join(NAME);
        fs::copy(&built.path, &path)?;
        let has = |feature| features.contains(&feature) && machine.runs(feature).is_ok();
        let devices = [
            has(Feature::Opencl).then_some(Device::Opencl),
            (has(Feature::Cuda) && machine.has_gpu()).then_some(Device::Cuda),
        ];
        Ok(Program {
            path,
            devices: devices.into_iter().flatten().collect(),
            has_verbs_device: has(Feature::Verbs) && machine.has_verbs_device(),
            loader_path: machine.loader_path(&features)?,
            _copy: Some(copy),
            _deferred,
        })
    }

    /// The flags that give the same build again, but for `--program`.
    pub fn words(&self) -> Vec<String> {
        let lists = [("with", &self.features.with), ("without", &self.features.without)];
        let lists = lists.into_iter().filter(|(_, features)| !features.is_empty());
        let lists = lists.map(|(flag, features)| format!("--{flag}={}", machine::names(features)));
        lists.chain(self.release.then(|| "--release".to_owned())).collect()
    }
}

impl Program {
    /// Makes `command`, which starts this program, a rank of a job that meets on one host.
    pub fn enlist(
        &self,
        command: &mut Command,
        orders: &Orders,
        (rank, size): (usize, usize),
        token: &str,
    ) -> Result<()> {
        command.arg(serde_json::to_string(orders)?).env("IBCOMM_TOKEN", token);
        command.env("IBCOMM_RANK", rank.to_string()).env("IBCOMM_SIZE", size.to_string());
        command.env_remove("IBCOMM_ROOT").env_remove("IBCOMM_INTERFACE");
        command.envs(self.loader_path.iter().map(|path| ("LD_LIBRARY_PATH", path)));
        Ok(())
    }
}
