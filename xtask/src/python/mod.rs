//! The Python package: its build, its tests, its benchmark, and its installation by `pip`.

pub mod bench;
mod release;
pub mod site;

use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result};
use ibcomm_probe::Environment;

use crate::{folders, process};

/// Names an interpreter to use in place of the one that `setup` installs.
pub const VARIABLE: &str = "IBCOMM_TEST_PYTHON";

/// From conda-forge, whose PyTorch comes without gigabytes of CUDA.
pub const PACKAGES: &str = "pytorch-cpu=2.14 numpy scikit-learn pytest maturin pip";

/// Where `setup` installs them.
pub fn prefix() -> Result<PathBuf> {
    folders::tool("pytorch")
}

/// An interpreter that has [`PACKAGES`].
pub struct Python(PathBuf);

impl Python {
    pub fn find(env: &Environment) -> Result<Self> {
        let found = match env.variable(VARIABLE) {
            Some(name) => env
                .program(name)
                .with_context(|| format!("{VARIABLE}={} is not a program", name.display())),
            None => env
                .program(prefix()?.join("bin/python"))
                .with_context(|| format!("no PyTorch: run `cargo xtask setup`, or set {VARIABLE}")),
        };
        Ok(Self(std::path::absolute(found?)?))
    }

    /// Runs a module in the checkout, and leaves nothing there.
    pub fn module(&self, name: &str) -> Result<Command> {
        let mut python = Command::new(&self.0);
        python.current_dir(folders::workspace()).args(["-m", name]);
        python.env("PYTHONDONTWRITEBYTECODE", "1");
        // Some tools look for their own program there.
        python.env("PATH", process::prepended("PATH", &[self.0.parent().context("no folder")?])?);
        Ok(python)
    }

    /// Two ranks under torchrun, on loopback. The script comes next.
    fn torchrun(&self) -> Result<Command> {
        let mut torchrun = self.module("torch.distributed.run")?;
        torchrun.args(["--nproc-per-node=2", "--local-addr=127.0.0.1", "--rdzv-backend=c10d"]);
        torchrun.args(["--rdzv-endpoint=127.0.0.1:0", "--rdzv-conf=is_host=1"]);
        torchrun.envs([("GLOO_SOCKET_IFNAME", "lo"), ("OMP_NUM_THREADS", "1")]);
        Ok(torchrun)
    }
}
