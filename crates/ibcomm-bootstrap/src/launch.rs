//! A process's place in its job, and where the job meets.

mod detect;
mod hydra;
#[cfg(test)]
mod tests;

use std::fmt;

use crate::environment::Environment;
use crate::{BootstrapError, Token};

/// Far more ranks than any job has, and few enough that a table with a row for each is small.
const MAX_SIZE: usize = 1 << 20;

/// What started this process.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Launcher {
    /// `ibcomm run`, or whatever else set `IBCOMM_RANK` and `IBCOMM_SIZE`.
    Ibcomm,
    /// PyTorch's `torchrun`, or whatever else set its variables.
    Torchrun,
    /// Open MPI's `mpirun`.
    OpenMpi,
    /// The `mpiexec` of MPICH and Intel MPI.
    Hydra,
    /// Slurm's `srun`.
    Srun,
}

impl fmt::Display for Launcher {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Launcher::Ibcomm => "ibcomm run",
            Launcher::Torchrun => "torchrun",
            Launcher::OpenMpi => "mpirun (Open MPI)",
            Launcher::Hydra => "mpiexec (Hydra)",
            Launcher::Srun => "srun",
        })
    }
}

/// A process's place in its job, and what it needs in order to meet the other ranks.
#[derive(Clone, Debug)]
pub struct Launch {
    rank: usize,
    size: usize,
    local_rank: Option<usize>,
    launcher: Option<Launcher>,
    hosts: Hosts,
    /// The root that the user gave, as typed.
    root: Option<String>,
    /// The root that follows from the launcher's variables.
    default_root: Option<RootAddress>,
    /// The same on all ranks, and different in other jobs.
    job: String,
    token: Option<Token>,
}

/// What the launcher says about the number of hosts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Hosts {
    One,
    Several,
    Unknown,
}

/// Where rank 0 listens.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Meeting {
    /// On an abstract Unix socket.
    Local,
    /// On TCP.
    Network(RootAddress),
}

impl Launch {
    /// Reads the launcher's variables, `IBCOMM_ROOT` and `IBCOMM_TOKEN`. With no launcher, the
    /// process is a world of one.
    pub fn from_env() -> Result<Launch, BootstrapError> {
        detect::launch(Environment(&|name| std::env::var_os(name)), &hydra::proxy_id)
    }

    /// Rank `rank` of `size`, whatever the environment says. Unless it is given a root, the job
    /// is on one host, where only its token tells it from this user's other jobs.
    pub fn new(rank: usize, size: usize) -> Result<Launch, BootstrapError> {
        Launch::checked(("IBCOMM_RANK", rank), ("IBCOMM_SIZE", size))
    }

    fn checked(
        (rank_variable, rank): (&'static str, usize),
        (size_variable, size): (&'static str, usize),
    ) -> Result<Launch, BootstrapError> {
        if !(1..=MAX_SIZE).contains(&size) {
            let reason = format!("a job has 1 to {MAX_SIZE} ranks, not {size}");
            return Err(BootstrapError::setting(size_variable, reason));
        }
        if rank >= size {
            let reason = format!("a job of {size} has ranks 0 to {}, and no {rank}", size - 1);
            return Err(BootstrapError::setting(rank_variable, reason));
        }
        Ok(Launch {
            rank,
            size,
            local_rank: None,
            launcher: None,
            hosts: Hosts::Unknown,
            root: None,
            default_root: None,
            job: String::new(),
            token: None,
        })
    }

    /// Sets the `host:port` where rank 0 listens, like `IBCOMM_ROOT`. It goes unused if the
    /// launcher says that the job is on one host.
    #[must_use]
    pub fn with_root(mut self, root: impl Into<String>) -> Launch {
        self.root = Some(root.into());
        self
    }

    /// Sets the job's secret, like `IBCOMM_TOKEN`.
    #[must_use]
    pub fn with_token(mut self, token: Token) -> Launch {
        self.token = Some(token);
        self
    }

    /// This process's place in the job.
    pub fn rank(&self) -> usize {
        self.rank
    }

    /// The number of ranks.
    pub fn size(&self) -> usize {
        self.size
    }

    /// This process's place among the ranks of its host, where the launcher tells.
    pub fn local_rank(&self) -> Option<usize> {
        self.local_rank
    }

    /// The launcher whose variables were read, if any.
    pub fn launcher(&self) -> Option<Launcher> {
        self.launcher
    }

    /// The user's token bound to the job's id, so that jobs which share a token stay apart.
    pub(crate) fn job_token(&self) -> Token {
        self.token.clone().unwrap_or_else(|| Token::new("")).derive(self.job.as_bytes())
    }

    pub(crate) fn meeting(&self) -> Result<Meeting, BootstrapError> {
        let root = self.root.as_deref().map(RootAddress::parse).transpose()?;
        match (root.or_else(|| self.default_root.clone()), self.hosts) {
            // A job script may set a root whatever the number of hosts. One host needs no network.
            (_, Hosts::One) | (None, Hosts::Unknown) => Ok(Meeting::Local),
            (Some(root), _) => Ok(Meeting::Network(root)),
            (None, Hosts::Several) => Err(BootstrapError::setting(
                "IBCOMM_ROOT",
                "is not set, and this job spans several hosts: set it on every rank to rank 0's \
                 host and a free port, such as node1:29400, or use the MPI bootstrap",
            )),
        }
    }
}

/// A host's name or address, and a port.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct RootAddress {
    pub host: String,
    pub port: u16,
}

impl RootAddress {
    fn new(host: &str, port: u16) -> RootAddress {
        RootAddress { host: host.trim().trim_matches(['[', ']']).to_owned(), port }
    }

    fn parse(text: &str) -> Result<RootAddress, BootstrapError> {
        let parse = || {
            let (host, port) = text.trim().rsplit_once(':')?;
            let root = RootAddress::new(host, port.trim().parse().ok().filter(|&port| port > 0)?);
            let ambiguous = host.contains(':') && !host.starts_with('[');
            (!root.host.is_empty() && !ambiguous).then_some(root)
        };
        parse().ok_or_else(|| {
            let reason = format!(
                "{text:?} is not a host and a port from 1 to 65535, such as node1:29400, \
                 10.0.0.1:29400 or [fd00::1]:29400"
            );
            BootstrapError::setting("IBCOMM_ROOT", reason)
        })
    }
}

impl fmt::Display for RootAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let RootAddress { host, port } = self;
        if host.contains(':') { write!(f, "[{host}]:{port}") } else { write!(f, "{host}:{port}") }
    }
}
