//! Runs a closure on each rank of a job. The ranks are copies of the test program, each of which
//! runs the same test up to its own job.

use std::cell::Cell;
use std::fs::{self, File};
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command};
use std::time::{Duration, Instant};
use std::{env, process, thread};

use ibcomm::{Communicator, Error, ErrorKind, Result};

const JOB: &str = "IBCOMM_TEST_JOB";
const DIRECTORY: &str = "IBCOMM_TEST_DIRECTORY";
/// Only a hang takes this long, even in an emulated guest.
const HANG: Duration = Duration::from_secs(600);

thread_local! {
    static JOBS_SO_FAR: Cell<usize> = const { Cell::new(0) };
}

pub struct Job {
    ranks: usize,
    /// For one rank, or for all.
    variables: Vec<(Option<usize>, String, String)>,
    victim: Option<usize>,
    /// By rank, a program and its first arguments.
    wrappers: Vec<Vec<String>>,
}

impl Job {
    pub fn of(ranks: usize) -> Self {
        Self { ranks, variables: Vec::new(), victim: None, wrappers: Vec::new() }
    }

    pub fn set(mut self, name: &str, value: impl ToString) -> Self {
        self.variables.push((None, name.to_owned(), value.to_string()));
        self
    }

    pub fn set_on(mut self, rank: usize, name: &str, value: impl ToString) -> Self {
        self.variables.push((Some(rank), name.to_owned(), value.to_string()));
        self
    }

    /// `rank` will kill or stop itself.
    pub fn losing(self, rank: usize) -> Self {
        Self { victim: Some(rank), ..self }
    }

    /// Starts each rank through the command that `wrapper` gives for it, such as `nsenter …`.
    pub fn wrapped(self, wrapper: impl Fn(usize) -> Vec<String>) -> Self {
        Self { wrappers: (0..self.ranks).map(wrapper).collect(), ..self }
    }

    /// Gives `body` a communicator, and closes that afterwards.
    pub fn run(self, body: impl FnOnce(&mut Communicator)) -> Vec<String> {
        self.run_bare(|_| {
            let mut comm = Communicator::from_env().unwrap();
            body(&mut comm);
            comm.close().unwrap();
        })
    }

    /// Gives `body` only its rank. Returns what each rank printed, or nothing to a rank of a later
    /// job that is passing by.
    pub fn run_bare(self, body: impl FnOnce(usize)) -> Vec<String> {
        let job = JOBS_SO_FAR.replace(JOBS_SO_FAR.get() + 1).to_string();
        match env::var(JOB) {
            Err(_) => self.launch(&job),
            Ok(own) if own != job => Vec::new(),
            Ok(_) => {
                tracing_subscriber::fmt().with_writer(std::io::stderr).with_ansi(false).init();
                let rank = env::var("IBCOMM_RANK").unwrap().parse().unwrap();
                body(rank);
                signal(&format!("passed-{rank}"));
                process::exit(0)
            }
        }
    }

    fn launch(&self, job: &str) -> Vec<String> {
        let directory = tempfile::tempdir().unwrap();
        let directory = directory.path();
        let mut ranks = Ranks((0..self.ranks).map(|r| self.spawn(job, r, directory)).collect());
        let started = Instant::now();
        let survivors = || (0..self.ranks).filter(|&rank| Some(rank) != self.victim);
        while survivors().any(|rank| ranks.0[rank].try_wait().unwrap().is_none())
            && started.elapsed() < HANG
        {
            thread::sleep(Duration::from_millis(5));
        }
        let log = |rank| fs::read_to_string(directory.join(format!("log-{rank}"))).unwrap();
        let logs: Vec<_> = (0..self.ranks).map(log).collect();
        for rank in survivors() {
            let status = ranks.0[rank].try_wait().unwrap();
            assert!(
                directory.join(format!("passed-{rank}")).exists()
                    && status.is_some_and(|status| status.success()),
                "rank {rank} of {} ended with {:?}, under {:?}\n{}",
                self.ranks,
                status.map(|status| (status.code(), status.signal())),
                self.variables,
                logs.join("\n-- next rank --\n"),
            );
        }
        logs
    }

    fn spawn(&self, job: &str, rank: usize, directory: &Path) -> Child {
        let log = File::create(directory.join(format!("log-{rank}"))).unwrap();
        let variables = self.variables.iter().filter(|(on, ..)| on.is_none_or(|on| on == rank));
        let wrapper = self.wrappers.get(rank).into_iter().flatten().map(PathBuf::from);
        let mut words = wrapper.chain([env::current_exe().unwrap()]);
        Command::new(words.next().unwrap())
            .args(words)
            .args(["--exact", thread::current().name().unwrap(), "--nocapture"])
            .env(JOB, job)
            .env(DIRECTORY, directory)
            .env("IBCOMM_RANK", rank.to_string())
            .env("IBCOMM_SIZE", self.ranks.to_string())
            .env("IBCOMM_TOKEN", directory)
            .env_remove("IBCOMM_ROOT")
            .envs(variables.map(|(_, name, value)| (name, value)))
            .stdout(log.try_clone().unwrap())
            .stderr(log)
            .spawn()
            .unwrap()
    }
}

struct Ranks(Vec<Child>);

impl Drop for Ranks {
    fn drop(&mut self) {
        for rank in &mut self.0 {
            let _ = rank.kill().and_then(|()| rank.wait());
        }
    }
}

#[allow(dead_code, reason = "for the tests of SDKs")]
pub fn is_rank() -> bool {
    env::var_os(JOB).is_some()
}

fn signal_path(name: &str) -> PathBuf {
    PathBuf::from(env::var_os(DIRECTORY).unwrap()).join(name)
}

/// Tells other ranks something without the library's help.
pub fn signal(name: &str) {
    fs::write(signal_path(name), "").unwrap();
}

pub fn is_signalled(name: &str) -> bool {
    signal_path(name).exists()
}

pub fn await_signal(name: &str) {
    while !is_signalled(name) {
        thread::sleep(Duration::from_millis(1));
    }
}

/// Sends this rank a signal such as `SIGKILL`, which takes effect before this thread goes on.
pub fn raise(signal: rustix::process::Signal) {
    // SAFETY: these signals run no handler.
    assert_eq!(unsafe { libc::raise(signal.as_raw()) }, 0);
}

#[track_caller]
pub fn assert_fails<T>(result: Result<T>, kind: ErrorKind, words: &[&str]) -> Error {
    let Err(error) = result else { panic!("expected {kind:?}, but the call succeeded") };
    assert_eq!(error.kind(), kind, "{error}");
    for word in words {
        assert!(error.to_string().contains(word), "{word:?} is not in: {error}");
    }
    error
}
