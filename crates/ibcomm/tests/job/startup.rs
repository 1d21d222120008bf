//! Ranks that fail, stay away or disagree while the job starts.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::time::Instant;
use std::{env, fs, thread};

use ibcomm::{
    Bootstrap, BootstrapError, Communicator, ErrorKind, Launch, Op, Rendezvous, Result, Token,
};
use ibcomm_bootstrap::internal::Preferences;
use rustix::process::Signal;
use socket2::{Domain, Socket, Type};

use crate::harness::{Job, assert_fails, await_signal, raise, signal};

/// A moment in one of start-up's two gathers.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Stage {
    Before(u8),
    Waiting(u8),
    After(u8),
}

struct Observed<F> {
    rendezvous: Rendezvous,
    gathers: u8,
    observer: F,
}

impl<F: FnMut(Stage)> Bootstrap for Observed<F> {
    fn rank(&self) -> usize {
        self.rendezvous.rank()
    }

    fn size(&self) -> usize {
        self.rendezvous.size()
    }

    fn allgather(
        &mut self,
        record: &[u8],
        deadline: Option<Instant>,
        _: &mut dyn FnMut(),
    ) -> Result<Vec<Vec<u8>>, BootstrapError> {
        self.gathers += 1;
        (self.observer)(Stage::Before(self.gathers));
        let mut waiting = || (self.observer)(Stage::Waiting(self.gathers));
        let records = self.rendezvous.allgather(record, deadline, &mut waiting)?;
        (self.observer)(Stage::After(self.gathers));
        Ok(records)
    }

    fn culprit(&self) -> Option<usize> {
        self.rendezvous.culprit()
    }

    fn prefer(&mut self, preferences: Preferences) {
        self.rendezvous.prefer(preferences);
    }

    fn token(&self) -> Option<Token> {
        self.rendezvous.token()
    }

    fn local_address(&self) -> Option<IpAddr> {
        self.rendezvous.local_address()
    }
}

/// `Communicator::from_env`, but it tells `observer` how far it has got.
pub fn start(observer: impl FnMut(Stage) + 'static) -> Result<Communicator> {
    let rendezvous = Rendezvous::new(Launch::from_env().unwrap());
    Communicator::builder().bootstrap(Observed { rendezvous, gathers: 0, observer }).build()
}

/// A port on loopback. It is bound but not listening, which keeps it from other tests.
pub struct Port(Socket);

impl Port {
    pub fn reserve() -> Self {
        let socket = Socket::new(Domain::IPV4, Type::STREAM, None).unwrap();
        socket.set_reuse_address(true).unwrap();
        socket.bind(&SocketAddr::from((Ipv4Addr::LOCALHOST, 0)).into()).unwrap();
        Self(socket)
    }

    pub fn address(&self) -> String {
        self.0.local_addr().unwrap().as_socket().unwrap().to_string()
    }

    /// For the rendezvous on a Unix socket, and on TCP.
    pub fn roots(&self) -> [String; 2] {
        [String::new(), self.address()]
    }
}

/// A barrier that does without the library.
pub fn line_up(name: &str, rank: usize, ranks: usize) {
    signal(&format!("{name}-{rank}"));
    (0..ranks).for_each(|rank| await_signal(&format!("{name}-{rank}")));
}

/// Whether this rank and another have met at the rendezvous, which starts their heartbeats.
pub fn has_met() -> bool {
    let name = |task: fs::DirEntry| fs::read_to_string(task.path().join("comm")).ok();
    let mut names = fs::read_dir("/proc/self/task").unwrap().flatten().filter_map(name);
    names.any(|name| name.trim() == "ibcomm-pulse")
}

fn stop() {
    raise(Signal::STOP);
    loop {
        thread::park();
    }
}

/// Ranks 0 and 2 in turn suffer `fate` at each of `stages`, and all who have come must name them.
fn check_loss(liveness: &str, stages: &[Stage], fate: fn()) {
    let port = Port::reserve();
    for (index, &fatal) in stages.iter().enumerate() {
        for victim in [0, 2] {
            let root = &port.roots()[(index + victim / 2) % 2];
            let job = Job::of(3).set("IBCOMM_ROOT", root).set("IBCOMM_LIVENESS", liveness);
            job.losing(victim).run_bare(|rank| {
                // Rank 1 keeps the others waiting: at first by staying away, then by being late.
                if rank == 1 && fatal == Stage::Waiting(1) {
                    return;
                }
                let started = start(move |stage| {
                    if rank == victim && stage == fatal && (stage != Stage::Waiting(1) || has_met())
                    {
                        signal("doomed");
                        fate();
                    } else if (rank, stage, fatal) == (1, Stage::Before(2), Stage::Waiting(2)) {
                        await_signal("doomed");
                    }
                });
                let error =
                    assert_fails(started, ErrorKind::PeerFailed, &[&format!("rank {victim}")]);
                assert_eq!(error.rank(), Some(victim), "{fatal:?}: {error}");
            });
        }
    }
}

const STAGES: [Stage; 4] = [Stage::Waiting(1), Stage::After(1), Stage::Waiting(2), Stage::After(2)];

#[test]
fn a_rank_that_is_killed_at_any_stage_is_named() {
    check_loss("10m", &STAGES, || raise(Signal::KILL));
}

#[test]
fn a_rank_that_panics_at_any_stage_is_named() {
    check_loss("10m", &STAGES[1..], || panic!("this rank is meant to panic"));
}

#[test]
fn a_rank_that_stops_in_the_first_gather_is_named_at_the_liveness_limit() {
    check_loss("2s", &STAGES[..2], stop);
}

#[test]
fn a_rank_that_stops_in_the_second_gather_is_named_at_the_liveness_limit() {
    check_loss("2s", &STAGES[2..], stop);
}

#[test]
fn a_root_that_stops_before_it_lets_anyone_in_is_named_at_the_liveness_limit() {
    let port = Port::reserve();
    Job::of(2).set("IBCOMM_ROOT", port.address()).set("IBCOMM_LIVENESS", "1s").losing(0).run_bare(
        |rank| {
            if rank == 1 {
                await_signal("listening");
            }
            let started = start(move |stage| {
                if (rank, stage) == (0, Stage::Waiting(1)) {
                    signal("listening");
                    stop();
                }
            });
            let error =
                assert_fails(started, ErrorKind::PeerFailed, &["rank 0", "IBCOMM_LIVENESS"]);
            assert_eq!(error.rank(), Some(0));
        },
    );
}

#[test]
fn a_rank_that_never_arrives_is_named() {
    for absent in [0, 2] {
        Job::of(3).set("IBCOMM_TIMEOUT", "2s").run_bare(|rank| {
            line_up("ready", rank, 3);
            if rank != absent {
                let words = format!("rank {absent} did not arrive");
                let error = assert_fails(Communicator::from_env(), ErrorKind::Timeout, &[&words]);
                assert_eq!((error.rank(), error.code()), (Some(absent), 6));
            }
        });
    }
}

#[test]
fn two_processes_that_claim_one_rank_fail_the_job() {
    let port = Port::reserve();
    for (claimed, root) in port.roots().into_iter().enumerate() {
        // The harness knows a process by its IBCOMM_RANK, so the impostor is told otherwise.
        Job::of(3).set("IBCOMM_ROOT", &root).run_bare(|rank| {
            line_up("ready", rank, 3);
            let started = start_as(if rank == 2 { claimed } else { rank }, 3);
            let words = format!("IBCOMM_RANK: two processes claim rank {claimed}");
            assert_fails(started, ErrorKind::InvalidArgument, &[&words]);
        });
    }
}

fn start_as(rank: usize, size: usize) -> Result<Communicator> {
    let token = Token::new(env::var("IBCOMM_TOKEN").unwrap());
    let mut launch = Launch::new(rank, size).unwrap().with_token(token);
    if let Some(root) = env::var("IBCOMM_ROOT").ok().filter(|root| !root.is_empty()) {
        launch = launch.with_root(root);
    }
    Communicator::builder().bootstrap(Rendezvous::new(launch)).build()
}

/// One of three ranks has `name` set to `value`. All must fail, and can then start a sound job.
fn check_odd_one(odd: usize, (name, value): (&str, &str), kind: ErrorKind, words: &[&str]) {
    Job::of(3).set_on(odd, name, value).run_bare(|rank| {
        line_up("ready", rank, 3);
        assert_fails(Communicator::from_env(), kind, words);
        line_up("failed", rank, 3);
        // SAFETY: the failed start has left no thread, and the test's main thread only waits.
        unsafe { env::remove_var(name) };
        let mut total = [rank];
        let mut comm = start_as(rank, 3).unwrap();
        comm.allreduce_in_place(&mut total, Op::Sum).and(comm.close()).unwrap();
        assert_eq!(total, [3]);
    });
}

#[test]
fn ranks_that_disagree_on_the_size() {
    let words = ["IBCOMM_SIZE: is 3 on rank 0, but 4 on rank 2"];
    check_odd_one(2, ("IBCOMM_SIZE", "4"), ErrorKind::InvalidArgument, &words);
}

#[test]
fn ranks_that_disagree_on_a_shared_setting() {
    for (odd, name, value) in [
        (0, "IBCOMM_ALGORITHM", "ring"),
        (1, "IBCOMM_CHUNKSIZE", "4096"),
        (2, "IBCOMM_REPRODUCIBLE", "1"),
        (2, "IBCOMM_LIVENESS", "none"),
    ] {
        let words = format!("rank {odd} has {name}={value}");
        check_odd_one(odd, (name, value), ErrorKind::Mismatch, &[&words]);
    }
}

#[test]
fn one_rank_with_a_bad_setting_fails_all_with_its_reason() {
    for odd in [0, 1] {
        check_odd_one(
            odd,
            ("IBCOMM_CHUNKSIZE", "many"),
            ErrorKind::InvalidArgument,
            &["IBCOMM_CHUNKSIZE"],
        );
    }
}
