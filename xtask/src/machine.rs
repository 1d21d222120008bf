//! Which Cargo features this machine can compile and run.

use std::ffi::OsString;
use std::fmt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;
use clap::ValueEnum;
use ibcomm_probe::internal::nvcc;
use ibcomm_probe::{Cuda, Environment, Error, Mpi, Ofed, OpenCl};

use crate::{folders, process};

/// A Cargo feature that needs an SDK.
#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Feature {
    #[value(aliases = ["ofed", "ibverbs"])]
    Verbs,
    Mpi,
    Cuda,
    Opencl,
    Nvtx,
}

impl Feature {
    pub const ALL: [Self; 5] = [Self::Verbs, Self::Mpi, Self::Cuda, Self::Opencl, Self::Nvtx];

    pub fn name(self) -> &'static str {
        match self {
            Self::Verbs => "verbs",
            Self::Mpi => "mpi",
            Self::Cuda => "cuda",
            Self::Opencl => "opencl",
            Self::Nvtx => "nvtx",
        }
    }

    /// The packages that are there for this feature.
    pub fn own_packages(self) -> &'static [&'static str] {
        match self {
            Self::Verbs => &["ibcomm-verbs", "ibcomm-transport"],
            Self::Mpi => &["ibcomm-mpi", "ibcomm-pmpi"],
            Self::Cuda => &["ibcomm-cuda"],
            Self::Opencl => &["ibcomm-opencl"],
            Self::Nvtx => &[],
        }
    }

    /// The packages that have this feature.
    pub fn packages(self) -> &'static [&'static str] {
        match self {
            Self::Verbs => &["ibcomm", "ibcomm-cli", "ibcomm-examples", "ibcomm-transport"],
            Self::Mpi => &["ibcomm-examples"],
            Self::Cuda => &["ibcomm", "ibcomm-capi", "ibcomm-cli", "ibcomm-examples"],
            Self::Opencl | Self::Nvtx => &["ibcomm", "ibcomm-cli"],
        }
    }
}

impl fmt::Display for Feature {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

/// Why something can't be done here.
#[derive(Clone, Debug)]
pub enum Obstacle {
    Sdk(Error),
    Other(String),
}

impl Obstacle {
    /// The user pointed at an SDK that isn't there, which is an error rather than a lack.
    pub fn is_bad_override(&self) -> bool {
        matches!(self, Self::Sdk(error) if error.bad_override.is_some())
    }

    pub fn summary(&self) -> String {
        match self {
            Self::Sdk(error) => error.summary(),
            Self::Other(reason) => reason.clone(),
        }
    }
}

impl fmt::Display for Obstacle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Sdk(error) => error.fmt(f),
            Self::Other(reason) => reason.fmt(f),
        }
    }
}

/// What the probes found.
pub struct Machine {
    pub env: Environment,
    pub ofed: Result<Ofed, Error>,
    pub mpi: Result<Mpi, Error>,
    pub cuda: Result<Cuda, Error>,
    pub opencl: Result<OpenCl, Error>,
}

impl Machine {
    pub fn probe(env: Environment) -> Self {
        Self {
            ofed: ibcomm_probe::ofed(&env),
            mpi: ibcomm_probe::mpi(&env),
            cuda: ibcomm_probe::cuda(&env),
            opencl: ibcomm_probe::opencl(&env),
            env,
        }
    }

    pub fn compiles(&self, feature: Feature) -> Result<(), Obstacle> {
        let libclang = || {
            let found = ibcomm_probe::internal::has_libclang(&self.env);
            need(found, "its bindings need libclang: install libclang-dev, or set LIBCLANG_PATH")
        };
        match feature {
            Feature::Verbs => {
                let missing = sdk(&self.ofed)?.missing_tools();
                need(missing.is_empty(), &format!("ibverbs-sys needs {}", missing.join(", ")))
            }
            Feature::Mpi => sdk(&self.mpi).and_then(|_| libclang()),
            Feature::Cuda => sdk(&self.cuda).and_then(|_| libclang()),
            // OpenCL is loaded at run time.
            Feature::Opencl => Ok(()),
            // The nvtx crate carries its own headers.
            Feature::Nvtx => libclang(),
        }
    }

    /// Whether a program with this feature starts here. It may still find no device.
    pub fn runs(&self, feature: Feature) -> Result<(), Obstacle> {
        self.compiles(feature)?;
        match feature {
            Feature::Cuda => need(
                sdk(&self.cuda)?.driver().is_some(),
                "no CUDA driver (libcuda.so.1), without which the program would not start",
            ),
            Feature::Opencl => {
                need(!sdk(&self.opencl)?.platforms().is_empty(), "no OpenCL platform is installed")
            }
            Feature::Verbs | Feature::Mpi | Feature::Nvtx => Ok(()),
        }
    }

    pub fn has_verbs_device(&self) -> bool {
        self.ofed.as_ref().is_ok_and(|ofed| !ofed.devices().is_empty())
    }

    pub fn has_gpu(&self) -> bool {
        // The second is how WSL reaches a GPU.
        let device = ["/dev/nvidiactl", "/dev/dxg"].iter().any(|path| Path::new(path).exists());
        device && self.cuda.as_ref().is_ok_and(|cuda| cuda.driver().is_some())
    }

    /// The toolkit's stub of the driver. A program starts with it, and finds no GPU.
    pub fn cuda_stub(&self) -> Option<PathBuf> {
        let folder = self.cuda.as_ref().ok()?.link_folder();
        folder.ends_with("stubs").then(|| folder.join("libcuda.so"))
    }

    /// The `LD_LIBRARY_PATH` with which a build of `features` starts here, if it needs one.
    pub fn loader_path(&self, features: &[Feature]) -> Result<Option<OsString>> {
        let lacks_driver = features.contains(&Feature::Cuda) && self.runs(Feature::Cuda).is_err();
        let Some(stub) = self.cuda_stub().filter(|_| lacks_driver) else { return Ok(None) };
        let folder = folders::output("cuda-stub")?;
        point(&folder.join("libcuda.so.1"), &stub)?;
        process::prepended("LD_LIBRARY_PATH", &[folder]).map(Some)
    }

    /// Selects `packages` and those that have `features`, turns the features on, and hands what
    /// was found to the build scripts.
    pub fn select(
        &self,
        cargo: &mut Command,
        packages: &[&str],
        features: &[Feature],
    ) -> Result<()> {
        let owners = features.iter().flat_map(|feature| feature.packages());
        let packages: std::collections::BTreeSet<_> = packages.iter().chain(owners).collect();
        cargo.args(packages.into_iter().flat_map(|package| ["-p", package]));
        if !features.is_empty() {
            cargo.args(["--features", &names(features)]);
        }
        self.hand_over(cargo, features)
    }

    /// Sets the variables that lead dependencies' build scripts to the SDKs of `features`.
    pub fn hand_over(&self, cargo: &mut Command, features: &[Feature]) -> Result<()> {
        if let (true, Ok(ofed)) = (features.contains(&Feature::Verbs), &self.ofed) {
            let known_to_linker =
                ofed.library().starts_with("/usr/lib") || ofed.library().starts_with("/usr/lib64");
            if !known_to_linker {
                cargo.env("LIBRARY_PATH", process::prepended("LIBRARY_PATH", &[ofed.library()])?);
            }
        }
        if let (true, Ok(mpi)) = (features.contains(&Feature::Mpi), &self.mpi) {
            cargo.envs(mpi.wrapper().map(|wrapper| ("MPICC", wrapper)));
        }
        if let (true, Ok(cuda)) = (features.contains(&Feature::Cuda), &self.cuda) {
            cargo.env("CUDA_LIBRARY_PATH", root_for_cust(cuda)?);
            let set = |&name: &&'static str| Some((name, self.env.variable(name)?));
            cargo.envs(nvcc::VARIABLES.iter().filter_map(set));
            if nvcc::Options::from_env(&self.env)?.host_backtrace {
                // The host code is Rust's, so nvcc's flag alone would not reach it.
                cargo.env("CARGO_PROFILE_RELEASE_DEBUG", "line-tables-only");
            }
        }
        Ok(())
    }
}

/// Features as Cargo takes them.
pub fn names(features: &[Feature]) -> String {
    features.iter().map(|feature| feature.name()).collect::<Vec<_>>().join(",")
}

pub fn need(holds: bool, otherwise: &str) -> Result<(), Obstacle> {
    if holds { Ok(()) } else { Err(Obstacle::Other(otherwise.to_owned())) }
}

/// A program on `PATH`, or in the folder of system tools that a user's `PATH` often lacks.
pub fn system_program(env: &Environment, name: &str) -> Option<PathBuf> {
    env.program(name).or_else(|| env.program(Path::new("/usr/sbin").join(name)))
}

pub fn need_programs(env: &Environment, names: &[&str]) -> Result<(), Obstacle> {
    let missing: Vec<_> =
        names.iter().copied().filter(|name| system_program(env, name).is_none()).collect();
    let advice = format!("it needs {} (see `cargo xtask setup`)", missing.join(", "));
    need(missing.is_empty(), &advice)
}

fn sdk<T>(probed: &Result<T, Error>) -> Result<&T, Obstacle> {
    probed.as_ref().map_err(|error| Obstacle::Sdk(error.clone()))
}

/// `cust` knows only two layouts. For any other, it gets a folder that looks like one of them.
fn root_for_cust(cuda: &Cuda) -> Result<PathBuf> {
    let known = ["lib64/stubs", "targets/x86_64-linux/lib/stubs"];
    if known.iter().any(|stubs| cuda.root().join(stubs) == cuda.link_folder()) {
        return Ok(cuda.root().to_owned());
    }
    let root = folders::output("cuda")?;
    point(&root.join("lib64"), cuda.link_folder())?;
    Ok(root)
}

/// Makes `link` a symbolic link to `target`, in one step, since another run may be using it.
fn point(link: &Path, target: &Path) -> Result<()> {
    let new = link.with_added_extension(std::process::id().to_string());
    std::os::unix::fs::symlink(target, &new)?;
    Ok(std::fs::rename(new, link)?)
}
