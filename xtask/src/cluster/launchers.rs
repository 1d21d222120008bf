//! The command lines that start a case's ranks.

use std::collections::BTreeSet;
use std::env;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};

use super::bridge::{self, Bridge};
use super::cases::Case;
use super::hostfile::Host;
use crate::machine::Machine;

/// Within a namespace or a guest every port is free.
const PRIVATE_PORT: u16 = 29400;

const AS_ROOT: [(&str, &str); 2] =
    [("OMPI_ALLOW_RUN_AS_ROOT", "1"), ("OMPI_ALLOW_RUN_AS_ROOT_CONFIRM", "1")];

/// By these `mpirun` knows that it runs in a batch job, and then takes only that job's hosts.
const BATCH_JOB_VARIABLES: [&str; 9] = [
    "SLURM_JOBID",
    "SLURM_JOB_ID",
    "SLURM_NODELIST",
    "PBS_JOBID",
    "PBS_ENVIRONMENT",
    "PBS_NODEFILE",
    "LSB_JOBID",
    "LSB_MCPU_HOSTS",
    "PE_HOSTFILE",
];

/// As [`direct`], with each rank inside its host of `bridge`.
pub fn on_bridge(bridge: &Bridge, program: &Command, layout: &[usize]) -> Vec<Command> {
    let enter = |(host, rank): (usize, Command)| wrap(bridge.hosts[host].command("env"), &rank);
    direct(program, layout).into_iter().map(enter).collect()
}

/// One command for each rank, with its host's index, as a site's own script would start them.
pub fn direct(program: &Command, layout: &[usize]) -> Vec<(usize, Command)> {
    let ranks = layout.iter().sum::<usize>();
    let hosts = layout.iter().enumerate().flat_map(|(host, &count)| vec![host; count]);
    let start = |(rank, host): (usize, usize)| {
        let mut command = wrap(Command::new("env"), program);
        command.env("IBCOMM_RANK", rank.to_string()).env("IBCOMM_SIZE", ranks.to_string());
        command.env("IBCOMM_ROOT", format!("{}:{PRIVATE_PORT}", bridge::address(0)));
        (host, command)
    };
    hosts.enumerate().map(start).collect()
}

pub struct Mpirun {
    program: PathBuf,
    /// The others descend from MPICH, and take its flags.
    is_open_mpi: bool,
}

impl Mpirun {
    pub fn find(machine: &Machine) -> Result<Self> {
        let mpi = machine.mpi.as_ref().map_err(|error| anyhow::anyhow!(error.summary()))?;
        let program = mpi.launcher().filter(|launcher| !launcher.ends_with("srun"));
        let program = program.context("MPI has no mpirun or mpiexec")?.to_owned();
        Ok(Self { program, is_open_mpi: mpi.vendor() == Some("Open MPI") })
    }

    pub fn on_this_host(&self, program: &Command, ranks: usize) -> Result<Command> {
        self.command(program, &[ranks], &[Host { name: "localhost".into(), slots: ranks }])
    }

    /// Puts `layout`'s ranks on the first of `hosts`, or with none on a Slurm allocation's.
    pub fn command(&self, program: &Command, layout: &[usize], hosts: &[Host]) -> Result<Command> {
        let mut mpirun = Command::new(&self.program);
        mpirun.env("IBCOMM_ROOT", root(&hosts[..layout.len().min(hosts.len())])?);
        let all = layout.iter().sum::<usize>().to_string();
        let places = hosts.iter().zip(layout).map(|(host, n)| (format!("{}:{n}", host.name), n));
        if !self.is_open_mpi {
            let places: Vec<_> = places.map(|(place, _)| place).collect();
            mpirun.args(
                (!hosts.is_empty()).then(|| ["-hosts".into(), places.join(",")]).iter().flatten(),
            );
            mpirun.args(["-n", &all]);
            return Ok(wrap(mpirun, program));
        }

        mpirun.envs(AS_ROOT);
        mpirun.args(["--map-by", "node:oversubscribe", "--bind-to", "none"]);
        let exports = exports(&mpirun, program);
        if hosts.is_empty() {
            mpirun.args(["-n", &all]).args(exports);
            return Ok(wrap(mpirun, program));
        }
        // Given one list, Open MPI puts rank 0 on its own host, wherever that is listed.
        for (index, (place, ranks)) in places.enumerate() {
            mpirun.args((index > 0).then_some(":"));
            mpirun.args(["-n", &ranks.to_string(), "--host", &place]).args(&exports);
            mpirun = wrap(mpirun, program);
        }
        Ok(mpirun)
    }
}

/// The flags without which Open MPI would not pass the ranks' variables to other hosts.
fn exports(mpirun: &Command, program: &Command) -> Vec<String> {
    let given = mpirun.get_envs().chain(program.get_envs()).map(|(name, _)| name.to_owned());
    let names = given.chain(env::vars_os().map(|(name, _)| name));
    let names: BTreeSet<_> = names.filter_map(|name| name.into_string().ok()).collect();
    let is_needed = |name: &String| name.starts_with("IBCOMM_") || name == "LD_LIBRARY_PATH";
    names.into_iter().filter(is_needed).flat_map(|name| ["-x".to_owned(), name]).collect()
}

/// Keeps Open MPI's files in `scratch`, its traffic on `interface`, and any MPI off the hosts of
/// the batch job that this runs in.
pub fn confine_mpi(command: &mut Command, scratch: &Path, interface: &str) {
    for name in BATCH_JOB_VARIABLES {
        command.env_remove(name);
    }
    command.env("TMPDIR", scratch).env("OMPI_MCA_btl_vader_backing_directory", scratch);
    command.envs([("OMPI_MCA_pml", "ob1"), ("OMPI_MCA_btl", "^openib,ofi,uct")]);
    let names = ["OMPI_MCA_oob", "OMPI_MCA_btl", "PRTE_MCA_oob"];
    command.envs(names.map(|name| (format!("{name}_tcp_if_include"), interface)));
}

/// Makes any `mpirun` reach other hosts through `program` instead of ssh.
pub fn use_remote_shell(command: &mut Command, program: &Path) {
    let names = ["OMPI_MCA_plm_rsh_agent", "PRTE_MCA_plm_ssh_agent", "HYDRA_LAUNCHER_EXEC"];
    command.envs(names.map(|name| (name, program))).env("HYDRA_LAUNCHER", "rsh");
}

/// Runs the case in the allocation: on the first of `hosts`, or with none on any of its nodes.
pub fn srun(case: &Case, hosts: &[Host]) -> Command {
    let mut srun = Command::new("srun");
    srun.arg(format!("--nodes={}", case.layout.len())).arg(format!("--ntasks={}", case.ranks()));
    if !hosts.is_empty() {
        let names: Vec<_> = hosts.iter().take(case.layout.len()).map(without_user).collect();
        srun.arg(format!("--nodelist={}", names.join(",")));
    }
    srun.args(["--overlap", "--overcommit", "--cpu-bind=none", "--mpi=none"]);
    srun.args(["--kill-on-bad-exit=1", "--export=ALL"]).env_remove("SLURM_NTASKS_PER_NODE");
    wrap(srun, &case.command)
}

/// `outer`, made to run `inner` with its variables and in its folder.
pub fn wrap(mut outer: Command, inner: &Command) -> Command {
    outer.arg(inner.get_program()).args(inner.get_args());
    for (name, value) in inner.get_envs() {
        match value {
            Some(value) => outer.env(name, value),
            None => outer.env_remove(name),
        };
    }
    if let Some(folder) = inner.get_current_dir() {
        outer.current_dir(folder);
    }
    outer
}

/// `IBCOMM_ROOT` for a job on `hosts`. One host needs none, whatever the user has set.
fn root(hosts: &[Host]) -> Result<String> {
    let [first, _, ..] = hosts else { return Ok(String::new()) };
    let is_loopback = |host| {
        let name = without_user(host);
        name.eq_ignore_ascii_case("localhost") || name.starts_with("127.")
    };
    let system = rustix::system::uname();
    // To the other hosts, `localhost` would be themselves.
    let name = match is_loopback(first) && !hosts.iter().all(is_loopback) {
        true => system.nodename().to_str()?,
        false => without_user(first),
    };
    Ok(format!("{name}:{}", random_port()?))
}

fn without_user(host: &Host) -> &str {
    host.name.rsplit('@').next().unwrap_or_default()
}

/// From the range of the library's own default ports, which lies below the ephemeral ones.
fn random_port() -> Result<u16> {
    Ok(20_000 + u16::from_str_radix(&super::random_text()?[..4], 16)? % 9_000)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::process;

    /// A variable as the program of `command` would see it, if this process had it set too.
    fn seen(command: &Command, name: &str) -> String {
        let mut show = Command::new("sh");
        show.args(["-c", &format!("printf %s \"${name}\""), "sh"]).env(name, "inherited");
        process::read(&mut wrap(show, command)).unwrap()
    }

    #[test]
    fn the_root_is_one_that_all_hosts_reach() {
        let root_host = |names: &str, layout: &[usize]| {
            let hosts = names.split(' ').map(|name| Host { name: name.into(), slots: 2 });
            let mpirun = Mpirun { program: "mpirun".into(), is_open_mpi: true };
            let job = mpirun.command(&Command::new("job"), layout, &hosts.collect::<Vec<_>>());
            seen(&job.unwrap(), "IBCOMM_ROOT").split(':').next().unwrap().to_owned()
        };
        let own_name = process::read(Command::new("uname").arg("-n")).unwrap();
        assert_eq!(root_host("me@a b", &[1, 1]), "a");
        assert_eq!(root_host("localhost b", &[1, 1]), own_name.trim());
        assert_eq!(root_host("127.0.0.1 127.0.0.2 b", &[1, 1]), "127.0.0.1");
        assert_eq!(root_host("a b", &[2]), "");
    }

    #[test]
    fn a_confined_mpirun_sees_no_batch_job() {
        let mut mpirun = Command::new("mpirun");
        assert_eq!(seen(&mpirun, "SLURM_JOBID"), "inherited");
        confine_mpi(&mut mpirun, Path::new("scratch"), "lo");
        assert_eq!(seen(&mpirun, "SLURM_JOBID") + &seen(&mpirun, "PBS_NODEFILE"), "");
    }
}
