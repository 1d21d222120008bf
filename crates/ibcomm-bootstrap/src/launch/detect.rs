//! What each launcher's variables mean.

use std::ops::Range;

use super::{Hosts, Launch, Launcher, RootAddress};
use crate::environment::Environment;
use crate::{BootstrapError, Token};

type Result<T> = std::result::Result<T, BootstrapError>;

/// Below torch's ports (29400, 29500), Kubernetes' node ports and Linux's ephemeral ones.
const DEFAULT_PORTS: Range<u16> = 20_000..29_000;

/// Slurm numbers its own steps (batch, interactive, extern) from the top of 32 bits.
const LAST_SRUN_STEP: usize = 0xffff_fff0;

/// A process inherits the variables of all launchers around it, so they are tried from the one
/// that is innermost in practice.
pub fn launch(env: Environment, hydra_proxy: &dyn Fn() -> Option<String>) -> Result<Launch> {
    let torch_variables = env.has("RANK") && env.has("WORLD_SIZE");
    let mut launch = if env.has("IBCOMM_RANK") || env.has("IBCOMM_SIZE") {
        ibcomm(env)?
    } else if torch_variables && env.has("TORCHELASTIC_RUN_ID") {
        torchrun(env)?
    } else if env.has("OMPI_COMM_WORLD_RANK") {
        open_mpi(env)?
    } else if env.has("PMI_RANK") && env.has("MPI_LOCALNRANKS") {
        // `srun --mpi=pmi2` sets PMI_RANK too, but not the other.
        hydra(env, hydra_proxy)?
    } else if let Some(step) = srun_step(env)? {
        match srun(env, step)? {
            // A lone task may start workers of its own.
            Launch { size: 1, .. } if torch_variables && env.has("MASTER_ADDR") => torchrun(env)?,
            launch => launch,
        }
    } else if torch_variables && env.has("MASTER_ADDR") {
        torchrun(env)?
    } else {
        Launch { local_rank: Some(0), ..Launch::new(0, 1)? }
    };
    launch.root = env.text("IBCOMM_ROOT")?;
    launch.token = env.text("IBCOMM_TOKEN")?.map(Token::new);
    Ok(launch)
}

fn ibcomm(env: Environment) -> Result<Launch> {
    let launch = place(env, Launcher::Ibcomm, "IBCOMM_RANK", "IBCOMM_SIZE")?;
    Ok(Launch { local_rank: (!env.has("IBCOMM_ROOT")).then_some(launch.rank), ..launch })
}

fn torchrun(env: Environment) -> Result<Launch> {
    let launch = place(env, Launcher::Torchrun, "RANK", "WORLD_SIZE")?;
    let hosts = hosts(env.number("LOCAL_WORLD_SIZE")?, launch.size);
    // The run id alone won't do: it is "none" unless the user gives one.
    let mut job = job_id(env, &["TORCHELASTIC_RUN_ID", "MASTER_PORT"])?;
    if hosts == Hosts::One {
        // Each host's agent counts only the restarts that its own workers caused, so hosts may
        // disagree. There, all agents have stopped the old workers before any starts new ones.
        job += &job_id(env, &["MASTER_ADDR", "TORCHELASTIC_RESTART_COUNT"])?;
    }
    let mut port = default_port(&job);
    if env.number("MASTER_PORT")? == Some(port.into()) {
        port += 1;
    }
    let default_root = env.text("MASTER_ADDR")?.map(|host| RootAddress::new(&host, port));
    Ok(Launch { local_rank: env.number("LOCAL_RANK")?, hosts, job, default_root, ..launch })
}

fn open_mpi(env: Environment) -> Result<Launch> {
    let launch = place(env, Launcher::OpenMpi, "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE")?;
    Ok(Launch {
        local_rank: env.number("OMPI_COMM_WORLD_LOCAL_RANK")?,
        hosts: hosts(env.number("OMPI_COMM_WORLD_LOCAL_SIZE")?, launch.size),
        // Version 4's namespace has only 16 bits that vary, but its transport key is random.
        job: job_id(env, &["PMIX_NAMESPACE", "OMPI_MCA_orte_precondition_transports"])?,
        ..launch
    })
}

fn hydra(env: Environment, proxy: &dyn Fn() -> Option<String>) -> Result<Launch> {
    let launch = place(env, Launcher::Hydra, "PMI_RANK", "PMI_SIZE")?;
    let hosts = hosts(env.number("MPI_LOCALNRANKS")?, launch.size);
    // Each host has a proxy of its own. Across hosts, the root that the user gives is the id.
    let job = if hosts == Hosts::One { proxy() } else { None }.unwrap_or_default();
    Ok(Launch { local_rank: env.number("MPI_LOCALRANKID")?, hosts, job, ..launch })
}

/// The step's number, if this process is a task of `srun`. The shells of `sbatch` and `salloc`
/// have many of a task's variables, but no ordinary step.
fn srun_step(env: Environment) -> Result<Option<usize>> {
    let step = env.text("SLURM_STEP_ID")?.and_then(|step| step.parse().ok());
    Ok(step.filter(|&step| step <= LAST_SRUN_STEP && env.has("SLURM_PROCID")))
}

fn srun(env: Environment, step: usize) -> Result<Launch> {
    let launch = place(env, Launcher::Srun, "SLURM_PROCID", "SLURM_STEP_NUM_TASKS")?;
    let hosts = match env.number("SLURM_STEP_NUM_NODES")? {
        Some(1) => Hosts::One,
        Some(_) => Hosts::Several,
        None => Hosts::Unknown,
    };
    let job = format!("{}step={step};", job_id(env, &["SLURM_JOB_ID", "SLURM_RESTART_COUNT"])?);
    let default_root = env
        .text("SLURM_STEP_NODELIST")?
        .and_then(|list| first_host(&list))
        .map(|host| RootAddress::new(&host, default_port(&job)));
    Ok(Launch { local_rank: env.number("SLURM_LOCALID")?, hosts, job, default_root, ..launch })
}

fn place(
    env: Environment,
    launcher: Launcher,
    rank: &'static str,
    size: &'static str,
) -> Result<Launch> {
    let read = |name, other| match env.number(name)? {
        Some(value) => Ok((name, value)),
        None => Err(BootstrapError::setting(name, format!("must be set, since {other} is"))),
    };
    let launch = Launch::checked(read(rank, size)?, read(size, rank)?)?;
    Ok(Launch { launcher: Some(launcher), ..launch })
}

fn hosts(local_size: Option<usize>, size: usize) -> Hosts {
    match local_size {
        Some(local_size) if local_size >= size => Hosts::One,
        Some(_) => Hosts::Several,
        None => Hosts::Unknown,
    }
}

fn job_id(env: Environment, names: &[&'static str]) -> Result<String> {
    names
        .iter()
        .map(|name| Ok(format!("{name}={};", env.text(name)?.unwrap_or_default())))
        .collect()
}

fn default_port(job: &str) -> u16 {
    let [low, high, ..] = *blake3::hash(job.as_bytes()).as_bytes();
    DEFAULT_PORTS.start
        + u16::from_le_bytes([low, high]) % (DEFAULT_PORTS.end - DEFAULT_PORTS.start)
}

/// The first host of a Slurm list such as `rack[1-2]n[007-010,012],login`.
fn first_host(mut list: &str) -> Option<String> {
    let mut host = String::new();
    loop {
        let (literal, rest) = list.split_at(list.find(['[', ',']).unwrap_or(list.len()));
        host += literal;
        let Some(rest) = rest.strip_prefix('[') else {
            return Some(host).filter(|host| !host.is_empty());
        };
        let (ranges, rest) = rest.split_once(']')?;
        host += ranges.split(['-', ',']).next()?;
        list = rest;
    }
}
