//! Boots the guests, relays their output, and ends them.

use std::io::Write;
use std::os::unix::fs::{OpenOptionsExt, symlink};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::mpsc::{self, Receiver};
use std::time::{Duration, Instant};
use std::{env, fs, thread};

use anyhow::{Result, anyhow, bail, ensure};
use ibcomm_probe::Environment;

use super::Image;
use crate::interrupt;
use crate::machine::{Obstacle, need, need_programs};
use crate::process::{self, Job};

const QEMU: &str = "qemu-system-x86_64";

/// Precedes the command's status on the console, so that all its output has arrived before it.
const EXIT_MARK: &str = "\u{1}ibcomm-guest-exit ";

/// How long the others may go on once a host has failed. They are often waiting for it.
const GRACE: Duration = Duration::from_secs(15);

const POLL: Duration = Duration::from_millis(50);

/// A host's next line, or `None` once its QEMU has ended.
type Event = (usize, Option<String>);

/// Hosts under software emulation, each with the Soft-RoCE device `rxe0`.
pub struct Guests {
    pub hosts: usize,
    /// For the whole run, booting included.
    pub timeout: Duration,
    /// The folder that they see as [`SHARED`](super::SHARED), if not a temporary one.
    pub shared: Option<PathBuf>,
}

impl Guests {
    pub const MOST_HOSTS: u8 = 16;

    /// Whether this machine can boot them.
    pub fn available(env: &Environment) -> Result<(), Obstacle> {
        need(cfg!(target_arch = "x86_64"), "Soft-RoCE guests need an x86-64 machine")?;
        let mut programs = vec![QEMU, "rdma"];
        if !matches!(Image::cached(), Ok(Some(_))) {
            programs.extend(["apt-get", "cpio", "/bin/busybox", "/sbin/modprobe"]);
        }
        need_programs(env, &programs)
    }

    /// Runs `command`, with its variables and working folder, on every host once all are up.
    ///
    /// `on_line` gets each line with its host's index. Returns 0, or the first failing status.
    /// However it returns, no guest and no file is left.
    pub fn run(&self, command: &Command, on_line: impl FnMut(usize, &str)) -> Result<u8> {
        Self::available(&Environment::current()).map_err(|obstacle| anyhow!("{obstacle}"))?;
        let image = Image::get()?;
        let _deferred = interrupt::defer();
        let job = tempfile::Builder::new().prefix("ibcomm-softroce-").tempdir()?;
        match &self.shared {
            Some(folder) => symlink(folder, job.path().join("shared"))?,
            None => fs::create_dir(job.path().join("shared"))?,
        }
        write_script(&job.path().join("shared/.start"), command)?;

        let started = Instant::now();
        let (sender, events) = mpsc::channel();
        let mut machines = Vec::new();
        for host in 0..self.hosts {
            // Host 0 is the hub. If it can't start, what it printed says why.
            while host > 0 && !job.path().join(format!("port{host}")).exists() {
                interrupt::check()?;
                if started.elapsed() > self.timeout.min(Duration::from_secs(30)) {
                    let lines: Vec<_> = events.try_iter().filter_map(|(_, line)| line).collect();
                    bail!("the guests' network did not come up\n{}", lines.join("\n"));
                }
                thread::sleep(POLL);
            }
            let (machine, console) = Job::spawn(self.qemu(host, &image, job.path()))?;
            machines.push(machine);
            let sender = sender.clone();
            thread::spawn(move || {
                let lines = process::lines(console).map(Some).chain([None]);
                lines.map(|line| (host, line)).try_for_each(|event| sender.send(event))
            });
        }
        self.watch(&events, started, on_line)
    }

    fn watch(
        &self,
        events: &Receiver<Event>,
        started: Instant,
        mut on_line: impl FnMut(usize, &str),
    ) -> Result<u8> {
        let mut running: Vec<usize> = (0..self.hosts).collect();
        let mut failure: Option<(u8, Instant)> = None;
        while !running.is_empty() && failure.is_none_or(|(_, at)| at.elapsed() < GRACE) {
            let event = events.recv_timeout(POLL);
            interrupt::check()?;
            let limit = humantime::format_duration(self.timeout);
            ensure!(
                started.elapsed() < self.timeout,
                "hosts {running:?} did not finish in {limit}"
            );
            let Ok((host, line)) = event else { continue };
            let Some(line) = line else { bail!("host {host} stopped before the run was over") };
            if let Some((unfinished_line, status)) = line.split_once(EXIT_MARK) {
                if !unfinished_line.is_empty() {
                    on_line(host, unfinished_line);
                }
                running.retain(|&other| other != host);
                let status = status.trim().parse().unwrap_or(1);
                failure = failure.or((status != 0).then(|| (status, Instant::now())));
            } else if !line.contains("is not connected to host network") {
                // QEMU warns of that, but it is the point of the hub.
                on_line(host, &line);
            }
        }
        Ok(failure.map_or(0, |(status, _)| status))
    }

    /// It works in the job's folder, so that no path in its options is long or holds a comma.
    fn qemu(&self, host: usize, image: &Image, job: &Path) -> Command {
        let hosts = self.hosts;
        let mut qemu = Command::new(QEMU);
        qemu.current_dir(job);
        qemu.args(["-accel", "tcg,thread=multi", "-cpu", "max", "-m", "3G"]);
        qemu.args(["-smp", if hosts == 1 { "2" } else { "1" }]);
        qemu.args(["-nodefaults", "-display", "none", "-no-reboot", "-serial", "stdio"]);
        qemu.arg("-kernel").arg(image.kernel()).arg("-initrd").arg(image.initrd());
        qemu.arg("-append").arg(format!(
            "console=ttyS0 quiet loglevel=0 panic=-1 mitigations=off \
             HOST_INDEX={host} HOST_COUNT={hosts}"
        ));

        let socket = |port| format!("addr.type=unix,addr.path=port{port}");
        let mut network = Vec::new();
        if host == 0 {
            network.push("hubport,id=net,hubid=0".to_owned());
            for port in 1..hosts {
                network.push(format!("stream,id=s{port},server=on,{}", socket(port)));
                network.push(format!("hubport,id=p{port},hubid=0,netdev=s{port}"));
            }
        } else {
            network.push(format!("stream,id=net,server=off,{}", socket(host)));
        }
        qemu.args(network.iter().flat_map(|backend| ["-netdev", backend]));
        qemu.arg("-device");
        qemu.arg(format!("virtio-net-pci,netdev=net,romfile=,mac=52:54:00:00:00:{:02x}", host + 1));

        qemu.arg("-virtfs");
        qemu.arg("local,path=/,mount_tag=machine,security_model=none,readonly=on,multidevs=remap");
        qemu.args(["-virtfs", "local,path=shared,mount_tag=job,security_model=none"]);
        qemu
    }
}

/// Only its owner may read it, since it holds `IBCOMM_TOKEN`.
fn write_script(path: &Path, command: &Command) -> Result<()> {
    let mut script = String::from("export TERM=dumb\n");
    for (name, value) in env::vars_os() {
        if name.to_str().is_some_and(is_passed_on) {
            script += &format!("export {}\n", process::assignment(&name, &value));
        }
    }
    script += include_str!("network.sh");
    script += &format!("{}\necho \"{EXIT_MARK}$?\"\n", process::subshell(command)?);
    let mut file =
        fs::File::options().write(true).create(true).truncate(true).mode(0o600).open(path)?;
    Ok(file.write_all(script.as_bytes())?)
}

fn is_passed_on(name: &str) -> bool {
    let is_ours = ["RUST_", "IBCOMM_", "OMPI_"].iter().any(|prefix| name.starts_with(prefix));
    let is_identifier = name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_');
    is_identifier && (is_ours || ["PATH", "HOME", "LD_LIBRARY_PATH"].contains(&name))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn watch(
        hosts: usize,
        timeout: Duration,
        events: &[(usize, Option<&str>)],
    ) -> (String, String) {
        let (sender, receiver) = mpsc::channel();
        for (host, line) in events {
            sender.send((*host, line.map(|line| line.replace("EXIT ", EXIT_MARK)))).unwrap();
        }
        let mut output = String::new();
        let on_line = |host, line: &str| output += &format!("{host}:{line} ");
        let result =
            Guests { hosts, timeout, shared: None }.watch(&receiver, Instant::now(), on_line);
        (result.map_or_else(|error| error.to_string(), |status| status.to_string()), output)
    }

    #[test]
    fn the_first_failure_is_the_result() {
        let events =
            [(2, Some("EXIT 0")), (1, Some("tailEXIT 7")), (0, Some("a")), (0, Some("EXIT 3"))];
        assert_eq!(watch(3, Duration::MAX, &events), ("7".into(), "1:tail 0:a ".into()));
    }

    #[test]
    fn a_guest_that_dies_or_hangs_is_an_error() {
        let died = watch(2, Duration::MAX, &[(0, Some("EXIT 0")), (1, None)]);
        assert_eq!(died.0, "host 1 stopped before the run was over");
        assert_eq!(watch(1, POLL, &[]).0, "hosts [0] did not finish in 50ms");
    }

    #[test]
    fn other_users_cannot_read_the_token() {
        use std::os::unix::fs::MetadataExt;
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("start");
        write_script(&path, Command::new("true").env("IBCOMM_TOKEN", "secret")).unwrap();
        assert!(fs::read_to_string(&path).unwrap().contains("secret"));
        assert_eq!(path.metadata().unwrap().mode() & 0o077, 0);
    }
}
