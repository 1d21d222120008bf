//! The ranks' parent: it waits for them, and leaves none of them or their children behind.

use std::collections::{HashMap, HashSet};
use std::process::{Command, ExitStatus};
use std::time::{Duration, Instant};
use std::{fs, io};

use rustix::io::Errno;
use rustix::process::{self, Pid, Signal, WaitOptions};

use super::exit_status;
use super::signals::Signals;
use crate::failure::PEER_FAILED;
use crate::output;

/// After a failure, the time that other ranks get to notice it and say so.
const TIME_TO_REPORT: Duration = Duration::from_secs(2);
/// The time from `SIGTERM` to `SIGKILL`.
const TIME_TO_EXIT: Duration = Duration::from_secs(1);

/// Dropping it kills every process below it.
pub struct Supervisor {
    signals: Signals,
    launcher: Pid,
    /// The ranks that have not been reaped, so that their ids still name them.
    running: HashMap<Pid, usize>,
    stopped: HashSet<Pid>,
    /// The ranks that have been reaped, in that order.
    ended: Vec<(usize, ExitStatus)>,
    first_failure: Option<(usize, ExitStatus)>,
}

impl Supervisor {
    pub fn new(signals: Signals, launcher: Pid) -> io::Result<Self> {
        // The launcher's death only has to end a wait.
        process::set_parent_process_death_signal(Some(Signal::CHILD))?;
        // What a rank leaves behind becomes this process's child. An emulator may refuse that.
        _ = process::set_child_subreaper(Some(process::getpid()));
        let (running, stopped, ended) = Default::default();
        Ok(Self { signals, launcher, running, stopped, ended, first_failure: None })
    }

    /// Starts the next rank.
    pub fn start(&mut self, command: &mut Command) -> io::Result<()> {
        let pid = Pid::from_child(&command.spawn()?);
        self.running.insert(pid, self.running.len());
        Ok(())
    }

    /// Waits for as long as a rank runs, and reports each that fails. Returns whether any succeeded.
    pub fn outlast_failures(&mut self) -> io::Result<bool> {
        loop {
            let reported = self.ended.len();
            self.watch(None, |job| job.ended.len() > reported || job.is_over())?;
            for (rank, status) in self.ended[reported..].iter().filter(|it| !it.1.success()) {
                output::complain(format_args!("rank {rank} failed, with {status}"));
            }
            if self.ended.len() == reported {
                self.signal_ranks(Signal::KILL);
                // Their deaths are this process's doing, and no cause of the job's failure.
                self.running.clear();
                return Ok(self.has_succeeded());
            }
        }
    }

    fn has_succeeded(&self) -> bool {
        self.ended.iter().any(|(_, status)| status.success())
    }

    /// A rank that is still stopped when the others have finished, or given up on it, is left behind.
    fn is_over(&self) -> bool {
        let has_given_up =
            self.ended.last().is_some_and(|it| it.1.code() == Some(PEER_FAILED.into()));
        let are_stopped = self.running.keys().all(|rank| self.stopped.contains(rank));
        self.running.is_empty() || are_stopped && (self.has_succeeded() || has_given_up)
    }

    /// Waits for the job to end, and returns the rank that failed first, if one did.
    pub fn wait(mut self) -> io::Result<Option<(usize, ExitStatus)>> {
        self.watch(None, |job| job.running.is_empty() || job.first_failure.is_some())?;
        self.watch(Some(Instant::now() + TIME_TO_REPORT), |job| job.running.is_empty())?;
        // How a rank takes being ended says nothing about the cause.
        let first_failure = self.first_failure;
        self.signal_ranks(Signal::TERM);
        // A rank's own children get this time too, to finish what they write.
        self.watch(Some(Instant::now() + TIME_TO_EXIT), |_| false)?;
        Ok(first_failure)
    }

    /// Reaps children and passes on signals until `is_done` or the deadline, or until no child or
    /// no launcher is left.
    fn watch(
        &mut self,
        deadline: Option<Instant>,
        is_done: impl Fn(&Self) -> bool,
    ) -> io::Result<()> {
        while self.reap()?
            && !is_done(self)
            && process::getppid() == Some(self.launcher)
            && deadline.is_none_or(|deadline| Instant::now() < deadline)
        {
            if let Some(signal) = self.signals.wait(deadline) {
                self.signal_ranks(signal);
            }
        }
        Ok(())
    }

    /// Reaps the children that have ended, and returns whether others remain.
    fn reap(&mut self) -> io::Result<bool> {
        let earlier = self.ended.len();
        let has_children = loop {
            match process::wait(
                WaitOptions::NOHANG | WaitOptions::UNTRACED | WaitOptions::CONTINUED,
            ) {
                Ok(Some((pid, status))) if status.stopped() => _ = self.stopped.insert(pid),
                Ok(Some((pid, status))) if status.continued() => _ = self.stopped.remove(&pid),
                Ok(Some((pid, status))) => {
                    self.ended
                        .extend(self.running.remove(&pid).map(|it| (it, exit_status(status))));
                }
                Ok(None) => break true,
                Err(Errno::CHILD) => break false,
                Err(error) => return Err(error.into()),
            }
        };
        // A rank that blames a peer was not the first to fail, even if it was the first to exit.
        let failures = self.ended[earlier..].iter().copied().filter(|(_, it)| !it.success());
        let failures = self.first_failure.into_iter().chain(failures);
        self.first_failure =
            failures.min_by_key(|(_, status)| status.code() == Some(PEER_FAILED.into()));
        Ok(has_children)
    }

    fn signal_ranks(&self, signal: Signal) {
        for &rank in self.running.keys() {
            _ = process::kill_process(rank, signal);
        }
    }
}

impl Drop for Supervisor {
    fn drop(&mut self) {
        self.signal_ranks(Signal::KILL);
        // Each child that dies hands its own children to this process.
        while self.reap().unwrap_or(false) {
            let kill = |child: &Pid| process::kill_process(*child, Signal::KILL).is_ok();
            let killed: Vec<_> = children().into_iter().filter(kill).collect();
            if killed.is_empty() {
                break;
            }
            for child in killed {
                _ = process::waitpid(Some(child), WaitOptions::empty());
            }
        }
    }
}

fn children() -> Vec<Pid> {
    let me = process::getpid().as_raw_pid().to_string();
    let child = |entry: fs::DirEntry| {
        let pid = Pid::from_raw(entry.file_name().to_str()?.parse().ok()?)?;
        let stat = fs::read(entry.path().join("stat")).ok()?;
        // The line is "pid (name) state parent …", and the name may hold any bytes.
        let after_name = stat.rsplit(|&byte| byte == b')').next()?;
        (str::from_utf8(after_name).ok()?.split_whitespace().nth(1)? == me).then_some(pid)
    };
    fs::read_dir("/proc").into_iter().flatten().flatten().filter_map(child).collect()
}
