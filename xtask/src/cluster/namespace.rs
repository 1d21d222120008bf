//! Network namespaces that have no name, so that runs can't collide and nothing outlives them.

use std::ffi::OsStr;
use std::fs;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Result, ensure};
use ibcomm_probe::Environment;
use rustix::process::{Pid, Signal, kill_process};

use crate::machine::{self, Obstacle};
use crate::process::{self, Job};

/// A network stack and a host name. Dropping it ends every process inside.
pub struct Namespace {
    holder: Job,
    /// What `/proc/PID/ns/net` reads for those processes.
    identity: PathBuf,
}

impl Namespace {
    pub fn available(env: &Environment) -> Result<(), Obstacle> {
        machine::need_programs(env, &["unshare", "nsenter", "hostname", "ip", "tc"])?;
        let refusal = |error| format!("can't make a network namespace: {error:#}");
        Self::new("trial", None).map(drop).map_err(|error| Obstacle::Other(refusal(error)))
    }

    /// Without root, it lies in a user namespace: that of `sibling`, or else a new one.
    pub fn new(host_name: &str, sibling: Option<&Self>) -> Result<Self> {
        let mut unshare = sibling.map_or(Command::new("unshare"), |it| it.command("unshare"));
        if sibling.is_none() && !process::is_root() {
            unshare.args(["--user", "--map-root-user"]);
        }
        let hold = r#"hostname "$0" && echo ready && exec sleep infinity"#;
        unshare.args(["--net", "--uts", "sh", "-c", hold, host_name]).process_group(0);
        let (holder, output) = Job::spawn(unshare)?;
        let answer = process::lines(output).next().unwrap_or_default();
        ensure!(answer == "ready", "{answer}");
        let identity = fs::read_link(format!("/proc/{}/ns/net", holder.id()))?;
        let namespace = Self { holder, identity };
        namespace.run("ip", "link set lo up")?;
        Ok(namespace)
    }

    /// The process by which `ip` and `nsenter` know it.
    pub fn id(&self) -> u32 {
        self.holder.id()
    }

    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let mut nsenter = Command::new("nsenter");
        nsenter.args(["--target", &self.id().to_string(), "--net", "--uts"]);
        if !process::is_root() {
            nsenter.args(["--user", "--preserve-credentials"]);
        }
        nsenter.arg(program);
        nsenter
    }

    /// Runs a system tool inside, with arguments that hold no spaces.
    pub fn run(&self, tool: &str, arguments: &str) -> Result<()> {
        let tool = machine::system_program(&Environment::current(), tool).unwrap_or(tool.into());
        process::read(self.command(tool).args(arguments.split(' '))).map(drop)
    }
}

impl Drop for Namespace {
    fn drop(&mut self) {
        // Launchers' daemons leave their parent and its process group, but not the namespace.
        let is_inside = |process: &Path| {
            fs::read_link(process.join("ns/net")).is_ok_and(|identity| identity == self.identity)
        };
        let processes = fs::read_dir("/proc").into_iter().flatten().flatten();
        let inside = processes.filter(|process| is_inside(&process.path()));
        for id in inside.filter_map(|process| process.file_name().to_str()?.parse().ok()) {
            let _ = Pid::from_raw(id).map(|id| kill_process(id, Signal::KILL));
        }
    }
}
