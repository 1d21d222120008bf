//! The MPI libraries that are installed, and how to compile for and start each on this host.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use clap::ValueEnum;
use ibcomm_probe::{Environment, Mpi};

use crate::cluster::confine_mpi;
use crate::{folders, process};

/// The longest that one job may take, in seconds.
const HANG_LIMIT: &str = "900";

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, ValueEnum)]
pub enum Name {
    Openmpi4,
    Openmpi5,
    /// UCC's collectives, inside Open MPI
    Ucc,
    Mpich,
    Intel,
}

pub struct Peer {
    pub name: Name,
    pub mpi: Mpi,
    /// The vendor and version.
    pub label: String,
    /// What its compiler wrapper, its launcher and its ranks need.
    pub variables: Vec<(&'static str, OsString)>,
}

/// Where `cargo xtask setup --peers` puts one.
pub fn prefix(folder: &str) -> Result<PathBuf> {
    Ok(folders::cache()?.join("peers").join(folder))
}

/// The variables with which the probe finds the MPI of `mpicc`. The blank ones would outrank it.
pub fn choosing_wrapper(mpicc: &Path) -> Vec<(&'static str, OsString)> {
    vec![("MPICC", mpicc.into()), ("MPI_PKG_CONFIG", "".into()), ("CRAY_MPICH_DIR", "".into())]
}

/// The machine's own MPI, and those that `setup` has installed.
pub fn installed() -> Result<Vec<Peer>> {
    let mut peers = Vec::from_iter(Peer::probe(Vec::new()));
    for folder in ["openmpi5", "mpich", "intel"] {
        let prefix = prefix(folder)?;
        let mut variables = choosing_wrapper(&prefix.join("bin/mpicc"));
        // conda-forge's wrappers name compilers that are not installed.
        variables.extend(["OMPI_CC", "MPICH_CC"].map(|name| (name, "cc".into())));
        variables.extend(["OMPI_FC", "MPICH_FC"].map(|name| (name, "gfortran".into())));
        if folder == "intel" {
            variables.push(("PATH", process::prepended("PATH", &[prefix.join("bin")])?));
            let lib = prefix.join("lib");
            variables.push(("LD_LIBRARY_PATH", process::prepended("LD_LIBRARY_PATH", &[&lib])?));
            variables.push(("FI_PROVIDER_PATH", lib.into()));
            variables.push(("I_MPI_ROOT", prefix.into()));
        }
        peers.extend(Peer::probe(variables));
    }
    let ucc = peers.iter().find_map(Peer::with_ucc);
    peers.extend(ucc);
    peers.sort_by_key(|peer| peer.name);
    peers.dedup_by_key(|peer| peer.name);
    Ok(peers)
}

/// Those of `names`, all of which must be installed. With no name, all that are.
pub fn choose(names: &[Name]) -> Result<Vec<Peer>> {
    const ADVICE: &str = "is installed (see `cargo xtask setup --peers`)";
    let mut peers = installed()?;
    peers.first().with_context(|| format!("no MPI {ADVICE}"))?;
    for name in names {
        let found = peers.iter().find(|peer| peer.name == *name);
        found.with_context(|| format!("no {} {ADVICE}", name.as_str()))?;
    }
    peers.retain(|peer| names.is_empty() || names.contains(&peer.name));
    Ok(peers)
}

impl Name {
    pub fn as_str(self) -> String {
        format!("{self:?}").to_lowercase()
    }
}

impl Peer {
    fn probe(variables: Vec<(&'static str, OsString)>) -> Option<Self> {
        let set = |env: Environment, (name, value): &(&str, OsString)| env.with(name, value);
        let mpi = ibcomm_probe::mpi(&variables.iter().fold(Environment::current(), set)).ok()?;
        let (vendor, version) = (mpi.vendor()?, mpi.version()?);
        let name = match vendor {
            "Open MPI" if version.starts_with("4.") => Name::Openmpi4,
            "Open MPI" if version.starts_with("5.") => Name::Openmpi5,
            "MPICH" => Name::Mpich,
            "Intel MPI" => Name::Intel,
            _ => return None,
        };
        mpi.wrapper().and(mpi.launcher())?;
        Some(Self { name, label: format!("{vendor} {version}"), mpi, variables })
    }

    fn with_ucc(&self) -> Option<Self> {
        let info = self.mpi.wrapper()?.with_file_name("ompi_info");
        let info =
            Command::new(info).args("--parsable --level 9 --param coll ucc".split(' ')).output();
        let info = String::from_utf8(info.ok()?.stdout).ok()?;
        let (_, rest) = info.split_once("coll_ucc_print_compiletime_version:value:")?;
        let (mpi, variables) = (self.mpi.clone(), self.variables.clone());
        Some(Self {
            name: Name::Ucc,
            label: format!("UCC {}", rest.lines().next()?),
            mpi,
            variables,
        })
    }

    /// One of its compiler wrappers, such as `mpicc`.
    pub fn compiler(&self, name: &str) -> Command {
        let mpicc = self.mpi.wrapper().unwrap_or(Path::new("mpicc"));
        let suffix = mpicc.extension().unwrap_or_default();
        let mut wrapper = Command::new(mpicc.with_file_name(name).with_extension(suffix));
        wrapper.envs(self.variables.clone());
        wrapper.arg(format!("-Wl,-rpath,{}", self.mpi.library().display()));
        wrapper
    }

    /// A launcher for `ranks` ranks that have nothing but shared memory between them. Two are bound
    /// to a core each. More are unbound, and Open MPI's yield when they wait.
    pub fn launcher(&self, ranks: usize, scratch: &Path) -> Command {
        let mut mpirun = Command::new(self.mpi.launcher().unwrap_or(Path::new("mpirun")));
        confine_mpi(&mut mpirun, scratch, "lo");
        // Open MPI 5's launcher refuses to start with only loopback. On one host it calls nobody.
        mpirun.env_remove("PRTE_MCA_oob_tcp_if_include");
        // The figures are for the default settings.
        for (name, _) in std::env::vars_os() {
            if name.as_encoded_bytes().starts_with(b"IBCOMM_") {
                mpirun.env_remove(name);
            }
        }
        mpirun.envs(self.variables.clone()).args(["-n", &ranks.to_string()]);
        mpirun.envs([("MPIEXEC_TIMEOUT", HANG_LIMIT), ("UCX_TLS", "self,sm")]);
        let binding = if ranks <= 2 { "core" } else { "none" };
        match self.name {
            Name::Mpich => mpirun.args(["-iface", "lo", "-bind-to", binding]),
            Name::Intel => mpirun.envs([
                ("I_MPI_FABRICS", "shm"),
                ("I_MPI_HYDRA_IFACE", "lo"),
                ("I_MPI_JOB_TIMEOUT", HANG_LIMIT),
                if ranks <= 2 {
                    ("I_MPI_PIN_PROCESSOR_LIST", "allcores")
                } else {
                    ("I_MPI_PIN", "0")
                },
            ]),
            Name::Openmpi4 | Name::Openmpi5 | Name::Ucc => {
                mpirun.args(["--allow-run-as-root", "--bind-to", binding]);
                mpirun.args((ranks > 2).then_some("--oversubscribe"));
                mpirun.env("OMPI_MCA_mpi_yield_when_idle", if ranks > 2 { "1" } else { "0" });
                let is_new = self.mpi.version().is_some_and(|version| version.starts_with("5."));
                mpirun.env("OMPI_MCA_btl", if is_new { "self,sm" } else { "self,vader" });
                mpirun.env(
                    "OMPI_MCA_coll_ucc_enable",
                    if self.name == Name::Ucc { "1" } else { "0" },
                );
                mpirun.env("OMPI_MCA_coll_ucc_priority", "100")
            }
        };
        mpirun
    }
}
