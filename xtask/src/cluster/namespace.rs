//! Network namespaces that have no name, so that runs can't collide and nothing outlives them.

use std::ffi::OsStr;
use std::os::unix::process::CommandExt;
use std::process::Command;

use anyhow::{Result, ensure};
use ibcomm_probe::Environment;

use crate::machine::{self, Obstacle};
use crate::process::{self, Job};

/// A network stack and a host name. Dropping it ends every process inside.
pub struct Namespace {
    holder: Job,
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
        let hold = include_str!("hold.sh");
        unshare.args(["--net", "--uts", "sh", "-c", hold, host_name]).process_group(0);
        let (holder, output) = Job::spawn(unshare)?;
        let answer = process::lines(output).next().unwrap_or_default();
        ensure!(answer == "ready", "{answer}");
        let namespace = Self { holder };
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
