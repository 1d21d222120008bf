//! Installs the package as its users do, and trains with it outside the checkout.

use std::ffi::OsStr;
use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};

use super::Python;
use crate::{folders, process};

/// Of the held-out digits, in percent.
const LEAST_ACCURACY: f64 = 85.0;

impl Python {
    /// Builds the wheel, and tries it. `folder` is outside the checkout.
    pub fn check_wheel(&self, folder: &Path) -> Result<()> {
        let wheels = folder.join("wheels");
        let mut maturin = self.module("maturin")?;
        maturin.env("CARGO_TARGET_DIR", folder.join("target"));
        process::run(maturin.args(["build", "--release", "--out"]).arg(&wheels))?;
        let wheel = fs::read_dir(wheels)?.next().context("maturin made no wheel")??.path();
        ensure!(wheel.to_string_lossy().contains("-abi3-"), "{} is not abi3", wheel.display());
        self.install_and_train(folder, "from-wheel", wheel.as_os_str())
    }

    /// Tries `pip install` from the git repository at `url`.
    pub fn check_pip(&self, folder: &Path, url: &str) -> Result<()> {
        self.install_and_train(folder, "from-git", format!("git+{url}").as_ref())
    }

    fn install_and_train(&self, folder: &Path, name: &str, package: &OsStr) -> Result<()> {
        // PyTorch is too large to install again. It comes from this interpreter's own folders.
        let home = folder.join(name);
        process::run(self.module("venv")?.arg("--without-pip").arg(&home))?;
        let fresh = Self(home.join("bin/python"));
        let folders_of = |python: &Self| {
            let print = "import site; print(*site.getsitepackages(), sep='\\n')";
            process::read(Command::new(&python.0).args(["-c", print]))
        };
        let own = folders_of(&fresh)?;
        let own = Path::new(own.lines().next().context("it has no site-packages")?);
        fs::write(own.join("borrowed.pth"), folders_of(self)?)?;

        let outside = |mut command: Command| {
            command.current_dir(&home).env_remove("PYTHONPATH");
            command.env("CARGO_TARGET_DIR", folder.join("target"));
            command
        };
        let install = ["install", "--quiet", "--no-cache-dir"];
        process::run(outside(fresh.module("pip")?).args(install).arg(package))?;
        for file in ["ibcomm/py.typed", "ibcomm/_native.pyi"] {
            ensure!(own.join(file).is_file(), "{file} was not installed");
        }

        fs::copy(folders::workspace().join("examples/ddp.py"), home.join("ddp.py"))?;
        let printed = process::read(outside(fresh.torchrun()?).arg("ddp.py"))?;
        print!("{printed}");
        let accuracy = printed.trim_end().strip_suffix('%').and_then(|it| it.rsplit(' ').next());
        let accuracy: f64 = accuracy.context("the example printed no accuracy")?.parse()?;
        ensure!(accuracy >= LEAST_ACCURACY, "the network has not learnt");
        Ok(())
    }
}
