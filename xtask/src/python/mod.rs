//! The Python package: its tools, its build, and its tests.

pub mod bench;
pub mod release;
pub mod site;

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use ibcomm_probe::Environment;

use crate::cluster::bridge::{self, Bridge};
use crate::machine::Obstacle;
use crate::{folders, process};

/// Names an interpreter to use in place of the one that `setup` installs.
pub const VARIABLE: &str = "IBCOMM_PYTHON";

/// From conda-forge. The linters are held to one release, since each new one finds new faults.
pub const PACKAGES: &str =
    "pytorch-cpu=2.13 numpy scikit-learn pytest ruff=0.16 mypy=2.3 maturin pip";

/// Where `setup` installs them.
pub fn prefix() -> Result<PathBuf> {
    Ok(folders::cache()?.join("python"))
}

/// An interpreter that has [`PACKAGES`].
pub struct Python(PathBuf);

impl Python {
    pub fn find(env: &Environment) -> Result<Self, Obstacle> {
        let found = match env.variable(VARIABLE) {
            Some(name) => env
                .program(name)
                .ok_or_else(|| format!("{VARIABLE}={} is not a program", name.display())),
            None => (prefix().ok().and_then(|prefix| env.program(prefix.join("bin/python"))))
                .ok_or_else(|| format!("no Python: run `cargo xtask setup`, or set {VARIABLE}")),
        };
        let absolute = |path| std::path::absolute(path).map_err(|why| why.to_string());
        found.and_then(absolute).map(Self).map_err(Obstacle::Other)
    }

    pub fn require(env: &Environment) -> Result<Self> {
        Self::find(env).map_err(|why| anyhow::anyhow!("{why}"))
    }

    /// Runs a module in the checkout, and leaves nothing there.
    fn module(&self, name: &str) -> Result<Command> {
        let mut python = Command::new(&self.0);
        python.current_dir(folders::workspace()).args(["-m", name]);
        python.env("PYTHONDONTWRITEBYTECODE", "1").env("MYPY_CACHE_DIR", folders::output("mypy")?);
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

    /// Checks all Python in the repository with ruff, and all but the tests with mypy.
    pub fn lint(&self) -> Result<()> {
        let tool = |name, args: &[&str]| process::run(self.module(name)?.args(args));
        let check = tool("ruff", &["check", "--no-cache"]);
        let format = tool("ruff", &["format", "--check", "--no-cache"]);
        check.and(format).and(tool("mypy", &[]))
    }

    /// The tests of the package in `site`. Those across hosts need a bridge of two.
    pub fn pytest(&self, site: &Path, hosts: Option<&Bridge>) -> Result<Command> {
        let mut pytest = self.module("pytest")?;
        pytest.args(["--verbose", "--color=no"]).env("PYTHONPATH", site);
        if let Some(Bridge { hosts, .. }) = hosts {
            let enter = hosts.iter().map(|host| process::shell_line(&host.command("env")));
            pytest.env("IBCOMM_TEST_HOSTS", enter.collect::<Vec<_>>().join(";"));
            pytest.env("IBCOMM_TEST_FIRST_HOST", bridge::address(0));
        }
        Ok(pytest)
    }
}
