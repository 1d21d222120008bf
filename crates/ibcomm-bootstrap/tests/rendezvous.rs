//! Ranks as threads, over real sockets on this host.

use std::fs::File;
use std::io::{Read, Write};
use std::net::{IpAddr, Ipv4Addr, SocketAddr, TcpListener, TcpStream};
use std::process::Command;
use std::sync::Barrier;
use std::time::{Duration, Instant};
use std::{env, thread};

use ibcomm_bootstrap::internal::{HostId, Preferences, handshake};
use ibcomm_bootstrap::{Bootstrap, BootstrapError, Launch, Rendezvous, Token};
use rustix::process::{Pid, Signal, WaitOptions, kill_process, waitpid};
use socket2::{Domain, Socket, Type};

const LONG: Duration = Duration::from_secs(60);
/// For waits that are meant to run out: enough for the ranks that do come.
const SHORT: Duration = Duration::from_secs(2);

struct Job {
    token: Token,
    /// Bound but not listening, which keeps the port from other tests.
    root: Option<(SocketAddr, Socket)>,
}

impl Job {
    fn local() -> Job {
        Job { token: Token::random().unwrap(), root: None }
    }

    fn tcp() -> Job {
        let socket = Socket::new(Domain::IPV4, Type::STREAM, None).unwrap();
        socket.set_reuse_address(true).unwrap();
        socket.bind(&SocketAddr::from((Ipv4Addr::LOCALHOST, 0)).into()).unwrap();
        let address = socket.local_addr().unwrap().as_socket().unwrap();
        Job { root: Some((address, socket)), ..Job::local() }
    }

    fn launch(&self, rank: usize, size: usize) -> Launch {
        let launch = Launch::new(rank, size).unwrap().with_token(self.token.clone());
        match &self.root {
            Some((address, _)) => launch.with_root(address.to_string()),
            None => launch,
        }
    }

    fn rank(&self, rank: usize, size: usize) -> Rendezvous {
        Rendezvous::new(self.launch(rank, size))
    }
}

fn on_threads<T: Send>(count: usize, body: impl Fn(usize) -> T + Sync) -> Vec<T> {
    thread::scope(|scope| {
        let body = &body;
        let threads: Vec<_> = (0..count).map(|index| scope.spawn(move || body(index))).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

fn on_both_sockets(test: impl Fn(Job) + Sync) {
    on_threads(2, |index| test(if index == 0 { Job::local() } else { Job::tcp() }));
}

fn assert_gathers(rendezvous: &mut Rendezvous, record: impl Fn(usize) -> Vec<u8>) {
    let deadline = Some(Instant::now() + LONG);
    let all = rendezvous.allgather(&record(rendezvous.rank()), deadline, &mut || {}).unwrap();
    assert!(all.into_iter().eq((0..rendezvous.size()).map(record)));
}

fn small(rank: usize) -> Vec<u8> {
    vec![rank as u8; rank]
}

fn failure(rendezvous: &mut Rendezvous, patience: Duration) -> String {
    let error = rendezvous.allgather(b"", Some(Instant::now() + patience), &mut || {});
    error.unwrap_err().to_string()
}

#[track_caller]
fn assert_contains(text: &str, part: &str) {
    assert!(text.contains(part), "{text:?} lacks {part:?}");
}

#[test]
fn gathers_records_from_empty_to_the_limit() {
    on_both_sockets(|job| {
        on_threads(3, |rank| {
            let mut rendezvous = job.rank(rank, 3);
            assert_gathers(&mut rendezvous, |_| Vec::new());
            assert_gathers(&mut rendezvous, |rank| vec![rank as u8; rank << 19]);
            assert_gathers(&mut rendezvous, small);
            let expected = job.root.as_ref().map(|_| IpAddr::from(Ipv4Addr::LOCALHOST));
            assert_eq!(rendezvous.local_address(), expected);
            let error = rendezvous.allgather(&vec![0; (1 << 20) + 1], None, &mut || {});
            assert_contains(&error.unwrap_err().to_string(), "the limit is 1048576");
        });
    });
}

#[test]
fn many_ranks_meet() {
    on_both_sockets(|job| {
        drop(on_threads(64, |rank| assert_gathers(&mut job.rank(rank, 64), small)))
    });
}

#[test]
fn a_world_of_one_needs_no_socket() {
    let launch = Launch::new(0, 1).unwrap().with_root("never looked at");
    assert_gathers(&mut Rendezvous::new(launch), small);
}

#[test]
fn rendezvous_in_quick_succession_are_not_confused() {
    on_both_sockets(|job| {
        on_threads(4, |rank| {
            let mut kept = Vec::new();
            for round in 0..30 {
                let mut rendezvous = job.rank(rank, 4);
                assert_gathers(&mut rendezvous, |rank| vec![round, rank as u8]);
                kept.extend((round % 10 == 0).then_some(rendezvous));
            }
            kept.iter_mut().for_each(|rendezvous| assert_gathers(rendezvous, small));
        });
    });
}

#[test]
fn two_jobs_on_one_host_stay_apart() {
    let jobs = [Job::local(), Job::local()];
    on_threads(6, |i| assert_gathers(&mut jobs[i % 2].rank(i / 2, 3), |_| vec![i as u8 % 2]));
}

#[test]
fn missing_ranks_are_named_whoever_runs_out_of_time_first() {
    on_threads(2, |impatient| {
        on_both_sockets(|job| {
            on_threads(3, |index| {
                let patience = if index == impatient { SHORT } else { LONG };
                let mut rendezvous = job.rank([0, 1, 3][index], 7);
                let error = failure(&mut rendezvous, patience);
                assert_eq!(error, "start-up timed out: ranks 2, 4-6 did not arrive");
                assert_eq!(failure(&mut rendezvous, LONG), error);
            });
        });
    });
}

#[test]
fn a_missing_root_is_named_and_the_hook_runs_meanwhile() {
    on_both_sockets(|job| {
        let mut calls = 0;
        let error = job.rank(1, 2).allgather(b"", Some(Instant::now() + SHORT), &mut || calls += 1);
        assert!(matches!(error, Err(BootstrapError::Timeout(text)) if text.starts_with("rank 0 ")));
        assert!(calls > 1);
    });
}

#[test]
fn a_root_that_stops_answering_is_named() {
    let (job, done) = (Job::local(), Barrier::new(2));
    on_threads(2, |rank| {
        let mut rendezvous = job.rank(rank, 2);
        assert_gathers(&mut rendezvous, small);
        let error = (rank == 1).then(|| failure(&mut rendezvous, Duration::ZERO));
        done.wait();
        error.inspect(|error| assert_contains(error, "timed out: rank 0 did not answer"));
    });
}

#[test]
fn a_rank_that_leaves_is_named_and_the_job_can_meet_again() {
    on_both_sockets(|job| {
        for leaver in [0, 2] {
            on_threads(4, |rank| {
                let mut rendezvous = job.rank(rank, 4);
                assert_gathers(&mut rendezvous, small);
                if rank != leaver {
                    let expected = format!("start-up failed: rank {leaver} died");
                    assert_contains(&failure(&mut rendezvous, LONG), &expected);
                }
            });
        }
    });
}

/// A forked child that does nothing until it is dropped.
struct Child(Pid);

impl Child {
    fn fork() -> Child {
        // SAFETY: the child makes only system calls.
        unsafe {
            Child(Pid::from_raw(libc::fork().max(0)).unwrap_or_else(|| {
                libc::sleep(2 * LONG.as_secs() as u32);
                libc::_exit(0)
            }))
        }
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        kill_process(self.0, Signal::KILL).unwrap();
        waitpid(Some(self.0), WaitOptions::empty()).unwrap();
    }
}

#[test]
fn a_forked_child_hides_no_departure_and_keeps_no_address() {
    on_both_sockets(|job| {
        let mut children = Vec::new();
        let mut fork_once = || children.extend(children.is_empty().then(Child::fork));
        let deadline = Some(Instant::now() + SHORT);
        job.rank(0, 2).allgather(&[], deadline, &mut fork_once).unwrap_err();
        for leaver in [0, 1] {
            let mut ranks = on_threads(2, |rank| {
                let mut rendezvous = job.rank(rank, 2);
                assert_gathers(&mut rendezvous, small);
                rendezvous
            });
            children.push(Child::fork());
            ranks.remove(leaver);
            assert_contains(&failure(&mut ranks[0], LONG), &format!("rank {leaver} died"));
        }
    });
}

#[test]
fn a_forked_child_is_refused_and_closes_none_of_its_own_files() {
    on_both_sockets(|job| {
        on_threads(2, |rank| {
            let mut rendezvous = job.rank(rank, 2);
            assert_gathers(&mut rendezvous, small);
            // SAFETY: beside the rendezvous, the child uses only the allocator, which survives.
            let Some(child) = Pid::from_raw(unsafe { libc::fork() }) else {
                // They take the numbers that the sockets had.
                let files = Vec::from_iter((0..500).flat_map(|_| File::open("/dev/null")));
                let error = rendezvous.allgather(b"", None, &mut || {}).err();
                drop(rendezvous);
                let is_well = error.is_some_and(|error| error.to_string().contains("forked child"))
                    && files.iter().all(|file| file.metadata().is_ok());
                // SAFETY: it only ends the process.
                unsafe { libc::_exit(i32::from(!is_well)) }
            };
            let (_, status) = waitpid(Some(child), WaitOptions::empty()).unwrap().unwrap();
            assert_eq!(status.exit_status(), Some(0));
            assert_gathers(&mut rendezvous, small);
        });
    });
}

#[test]
fn disagreement_is_told_to_all() {
    let check = |ranks: [(usize, usize); 3], expected| {
        on_both_sockets(|job| {
            on_threads(3, |index| {
                let (rank, size) = ranks[index];
                assert_eq!(failure(&mut job.rank(rank, size), LONG), expected);
            });
        });
    };
    check([(0, 3), (1, 3), (2, 4)], "IBCOMM_SIZE: is 3 on rank 0, but 4 on rank 2");
    check([(0, 3), (1, 3), (1, 3)], "IBCOMM_RANK: two processes claim rank 1");
}

#[test]
fn a_second_rank_0_is_refused() {
    on_both_sockets(|job| {
        for error in on_threads(2, |_| failure(&mut job.rank(0, 2), LONG)) {
            assert_eq!(error, "IBCOMM_RANK: two processes claim rank 0");
        }
    });
}

#[test]
fn a_rank_that_is_busy_between_gathers_is_alive_whatever_its_own_limit() {
    on_threads(2, |busy| {
        on_both_sockets(|job| {
            on_threads(2, |rank| {
                let mut rendezvous = job.rank(rank, 2);
                let liveness = (rank != busy).then_some(SHORT);
                rendezvous.prefer(Preferences { liveness, ..Preferences::default() });
                assert_gathers(&mut rendezvous, small);
                if rank == busy {
                    thread::sleep(SHORT * 3 / 2);
                }
                assert_gathers(&mut rendezvous, |_| vec![7; 1 << 20]);
            });
        });
    });
}

#[test]
fn a_root_that_cannot_be_used_is_refused_at_once() {
    let taken = TcpListener::bind("127.0.0.1:0").unwrap();
    for (root, expected) in [
        (taken.local_addr().unwrap().to_string(), "is in use"),
        ("0.0.0.0:29400".to_owned(), "names no host"),
        ("127.0.0.1".to_owned(), "not a host and a port"),
    ] {
        let error = failure(&mut Rendezvous::new(Launch::new(0, 2).unwrap().with_root(root)), LONG);
        assert!(error.starts_with("IBCOMM_ROOT: ") && error.contains(expected), "{error}");
    }
}

#[test]
fn a_wrong_token_is_the_hint_on_both_sides() {
    let job = Job::tcp();
    on_threads(2, |rank| {
        let launch = job.launch(rank, 2).with_token(Token::new([rank as u8]));
        // Rank 1 goes on knocking after rank 0 has left.
        let error = failure(&mut Rendezvous::new(launch), SHORT + SHORT * rank as u32 / 4);
        assert_contains(&error, "different token");
    });
}

#[test]
fn strangers_are_dropped_and_delay_nobody() {
    let job = Job::tcp();
    let address = job.root.as_ref().unwrap().0;
    let challenged = || {
        let start = Instant::now();
        let mut stream = loop {
            match TcpStream::connect(address) {
                Ok(stream) => break stream,
                Err(error) => assert!(start.elapsed() < LONG, "{error}"),
            }
            thread::sleep(Duration::from_millis(1));
        };
        stream.set_read_timeout(Some(LONG)).unwrap();
        let mut challenge = [0; handshake::CHALLENGE_LEN];
        stream.read_exact(&mut challenge).unwrap();
        (stream, challenge)
    };
    on_threads(2, |rank| {
        let mut silent = Vec::new();
        if rank == 1 {
            silent.extend((0..100).map(|_| challenged().0));
            assert_eq!(silent[0].read(&mut [0]).unwrap(), 0, "the oldest made room");
            silent[99].write_all(b"ibc").unwrap();
            // A wrong magic, version and token.
            for (byte, change) in [(0, 1), (6, 1), (0, 0)] {
                let (mut stream, challenge) = challenged();
                let (_, mut response) =
                    handshake::Dialer::respond(&Token::new("guess"), &challenge).unwrap();
                response[byte] ^= change;
                stream.write_all(&response).unwrap();
                assert_eq!(stream.read(&mut [0]).unwrap(), 0);
            }
        }
        assert_gathers(&mut job.rank(rank, 2), small);
        silent.iter_mut().for_each(|stream| assert!(!matches!(stream.read(&mut [0]), Ok(1))));
    });
}

/// The limit belongs to the process, so rank 0 is this test again, in a process of its own.
#[test]
fn too_many_ranks_for_the_open_files_limit() {
    use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
    const EXPECTED: &str = "limit of 16 open files";
    const NAME: &str = "too_many_ranks_for_the_open_files_limit";

    if env::var_os("IBCOMM_TEST_CHILD").is_some() {
        let limit = Rlimit { current: Some(16), ..getrlimit(Resource::Nofile) };
        setrlimit(Resource::Nofile, limit).unwrap();
        let mut root = Rendezvous::new(Launch::from_env().unwrap());
        return assert_contains(&failure(&mut root, LONG), EXPECTED);
    }
    // The first is plainly too many. The second is only with the files that are already open.
    on_threads(2, |case| {
        let size = [20, 15][case];
        let secret = format!("{} {case}", std::process::id());
        let mut root = Command::new(env::current_exe().unwrap());
        root.args(["--exact", NAME]).env_remove("IBCOMM_ROOT").env("IBCOMM_TEST_CHILD", "1");
        root.env("IBCOMM_RANK", "0")
            .env("IBCOMM_SIZE", size.to_string())
            .env("IBCOMM_TOKEN", &secret);
        let job = Job { token: Token::new(secret), root: None };
        thread::scope(|scope| {
            scope.spawn(|| {
                on_threads(size - 1, |index| {
                    assert_contains(&failure(&mut job.rank(index + 1, size), LONG), EXPECTED);
                })
            });
            let output = root.output().unwrap();
            assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stdout));
        });
    });
}

#[test]
fn threads_share_a_host() {
    let ids = on_threads(2, |_| HostId::current().unwrap());
    assert_eq!(ids[0], ids[1]);
}
