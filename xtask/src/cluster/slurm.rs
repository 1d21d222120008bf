//! A one-node Slurm of the run's own, in a network namespace that has only loopback.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use ibcomm_probe::Environment;
use tempfile::TempDir;

use super::namespace::Namespace;
use crate::machine::{self, Obstacle, need};
use crate::process::{self, Job};
use crate::{cluster, interrupt};

const PATIENCE: Duration = Duration::from_secs(60);

/// The fields are dropped in this order.
pub struct OneNodeSlurm {
    namespace: Namespace,
    daemons: Vec<Job>,
    folder: TempDir,
}

impl OneNodeSlurm {
    pub fn available(env: &Environment) -> Result<(), Obstacle> {
        machine::need_programs(env, &["munged", "slurmctld", "slurmd", "salloc", "sinfo", "srun"])?;
        need(process::is_root(), "this is no Slurm allocation, and starting a Slurm needs root")?;
        Namespace::available(env)
    }

    pub fn start() -> Result<Self> {
        let folder = tempfile::Builder::new().prefix("ibcomm-slurm-").tempdir()?;
        let namespace = Namespace::new("localhost", None)?;
        // Slurm resolves no name on a host whose only address is 127.0.0.1.
        namespace.run("ip", "address add 127.0.0.2/8 dev lo")?;
        let mut slurm = Self { namespace, daemons: Vec::new(), folder };

        let folder = slurm.folder.path().to_owned();
        let config = include_str!("slurm.conf").replace("FOLDER", &folder.to_string_lossy());
        fs::write(folder.join("slurm.conf"), config)?;
        fs::write(folder.join("key"), cluster::random_text()? + &cluster::random_text()?)?;
        fs::set_permissions(folder.join("key"), fs::Permissions::from_mode(0o600))?;
        // munged insists that all users can reach its socket.
        fs::set_permissions(&folder, fs::Permissions::from_mode(0o711))?;

        let files = ["socket", "key-file", "pid-file", "seed-file"].into_iter();
        let files = files.zip(["munge", "key", "munged.pid", "seed"]);
        let flags = files.map(|(flag, file)| format!("--{flag}={}", folder.join(file).display()));
        slurm.start_daemon("munged", flags.chain(["--foreground".to_owned()]))?;
        slurm.wait_until(|| Ok(folder.join("munge").exists()))?;
        slurm.start_daemon("slurmctld", ["-D".to_owned()])?;
        slurm.start_daemon("slurmd", ["-D".to_owned()])?;
        slurm.wait_until(|| {
            let mut sinfo = slurm.command("sinfo");
            let states = sinfo.args(["--noheader", "--format=%T"]).stdin(Stdio::null()).output()?;
            Ok(states.stdout.trim_ascii() == b"idle")
        })?;
        Ok(slurm)
    }

    /// Runs the arguments that follow in an allocation of the node.
    pub fn salloc(&self) -> Command {
        let mut salloc = self.command("salloc");
        salloc.args(["--quiet", "--nodes=1"]).env_remove("IBCOMM_ROOT");
        salloc
    }

    fn command(&self, program: impl AsRef<std::ffi::OsStr>) -> Command {
        let mut command = self.namespace.command(program);
        command.env("SLURM_CONF", self.folder.path().join("slurm.conf"));
        command
    }

    fn start_daemon(&mut self, name: &str, flags: impl IntoIterator<Item = String>) -> Result<()> {
        let program = machine::system_program(&Environment::current(), name);
        let mut daemon = self.command(program.with_context(|| format!("{name} has gone"))?);
        daemon.args(flags).current_dir(self.folder.path()).process_group(0);
        let log = fs::File::options().create(true).append(true).open(self.log())?;
        self.daemons.push(Job::spawn_into(daemon, log.into())?);
        Ok(())
    }

    fn wait_until(&self, mut is_ready: impl FnMut() -> Result<bool>) -> Result<()> {
        let started = Instant::now();
        while !is_ready()? {
            interrupt::check()?;
            if started.elapsed() > PATIENCE {
                bail!("Slurm did not start\n{}", fs::read_to_string(self.log())?);
            }
            std::thread::sleep(Duration::from_millis(100));
        }
        Ok(())
    }

    fn log(&self) -> std::path::PathBuf {
        self.folder.path().join("daemons.log")
    }
}
