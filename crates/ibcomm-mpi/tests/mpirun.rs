//! Each test starts itself again under `mpirun`, or under the launcher in `MPIEXEC`.

use std::path::PathBuf;
use std::process::Command;
use std::sync::Mutex;
use std::time::{Duration, Instant};
use std::{env, fs, io, thread};

use ibcomm_bootstrap::{Bootstrap, BootstrapError, Launch, Rendezvous};
use ibcomm_mpi::MpiBootstrap;
use mpi::environment::Universe;
use mpi::topology::{Color, SimpleCommunicator};
use mpi::traits::*;
use mpi::{Threading, ffi};

/// Set in the ranks: a directory for signals that must not go through MPI.
const DIRECTORY: &str = "IBCOMM_TEST_DIRECTORY";

/// Runs `body` on each of `ranks` processes.
fn check(ranks: usize, level: Threading, body: impl FnOnce(Universe, SimpleCommunicator)) {
    if env::var_os(DIRECTORY).is_some() {
        // Unwinding would finalise MPI, which waits for the other ranks.
        std::panic::set_hook(Box::new(|panic| {
            eprintln!("{panic}");
            std::process::exit(1);
        }));
        let (universe, _) = mpi::initialize_with_threading(level).unwrap();
        let world = universe.world();
        let rank = world.rank();
        body(universe, world);
        return signal(&format!("passed-{rank}"));
    }

    // Launchers that start at once race to make their session directory.
    static ONE_JOB: Mutex<()> = Mutex::new(());
    let _turn = ONE_JOB.lock();
    let directory = tempfile::tempdir().unwrap();
    let launcher = env::var("MPIEXEC").unwrap_or_else(|_| "mpirun".to_owned());
    let output = Command::new(&launcher)
        .args(["-n", &ranks.to_string()])
        .arg(env::current_exe().unwrap())
        .args(["--exact", thread::current().name().unwrap(), "--nocapture"])
        .env(DIRECTORY, directory.path())
        .envs([
            ("MPIEXEC_TIMEOUT", "120"),
            ("OMPI_ALLOW_RUN_AS_ROOT", "1"),
            ("OMPI_ALLOW_RUN_AS_ROOT_CONFIRM", "1"),
            ("OMPI_MCA_rmaps_base_oversubscribe", "1"),
            ("PRTE_MCA_rmaps_default_mapping_policy", ":oversubscribe"),
            ("OMPI_MCA_btl", "^tcp,openib"),
            ("OMPI_MCA_oob_tcp_if_include", "lo"),
            // Otherwise a receiver reads a large message without the sender's help.
            ("OMPI_MCA_btl_vader_single_copy_mechanism", "none"),
            ("OMPI_MCA_smsc", "^cma,xpmem,knem"),
            ("MPIR_CVAR_CH4_CMA_ENABLE", "0"),
        ])
        .output();
    let output = match output {
        Err(error) if error.kind() == io::ErrorKind::NotFound => {
            return ibcomm_testing::skip("mpi", format_args!("{launcher} is not installed"));
        }
        output => output.unwrap(),
    };
    let log = String::from_utf8_lossy(&output.stdout) + String::from_utf8_lossy(&output.stderr);
    for rank in 0..ranks {
        assert!(directory.path().join(format!("passed-{rank}")).exists(), "rank {rank}:\n{log}");
    }
    assert!(output.status.success(), "{log}");
}

fn signal_path(name: &str) -> PathBuf {
    PathBuf::from(env::var_os(DIRECTORY).unwrap()).join(name)
}

fn signal(name: &str) {
    fs::write(signal_path(name), "").unwrap();
}

/// Whether the signal came within `patience`.
fn await_signal(name: &str, patience: Duration, waiting: &mut dyn FnMut()) -> bool {
    let start = Instant::now();
    while !signal_path(name).exists() && start.elapsed() < patience {
        waiting();
        thread::sleep(Duration::from_millis(1));
    }
    signal_path(name).exists()
}

const LONG: Duration = Duration::from_secs(60);

fn assert_gathers(bootstrap: &mut impl Bootstrap) {
    for scale in [0, 1, 70_000] {
        let record = |rank: usize| vec![rank as u8; rank * scale];
        let deadline = Some(Instant::now() + LONG);
        let all = bootstrap.allgather(&record(bootstrap.rank()), deadline, &mut || {}).unwrap();
        assert!(all.into_iter().eq((0..bootstrap.size()).map(record)));
    }
}

#[test]
fn gathers_records_of_any_length() {
    check(3, Threading::Single, |_universe, world| {
        let mut first = MpiBootstrap::new(&world).unwrap();
        let mut second = MpiBootstrap::new(&world).unwrap();
        assert_eq!((first.rank(), first.size()), (world.rank() as usize, 3));
        assert_gathers(&mut first);
        assert_gathers(&mut second);
        assert_gathers(&mut MpiBootstrap::new(&SimpleCommunicator::self_comm()).unwrap());
        drop(MpiBootstrap::new(&world).unwrap());
    });
}

#[test]
fn works_on_a_part_of_the_world_that_is_freed_at_once() {
    check(4, Threading::Serialized, |_universe, world| {
        let color = Color::with_value(world.rank() % 2);
        let half = world.split_by_color_with_key(color, -world.rank()).unwrap();
        let mut bootstrap = MpiBootstrap::new(&half).unwrap();
        drop(half);
        assert_eq!((bootstrap.rank(), bootstrap.size()), (1 - world.rank() as usize / 2, 2));
        assert_gathers(&mut bootstrap);
    });
}

#[test]
fn leaves_the_programs_messages_alone() {
    check(2, Threading::Funneled, |_universe, world| {
        let mut received = 0;
        mpi::request::scope(|scope| {
            let wildcard = world.any_process().immediate_receive_into(scope, &mut received);
            let mut bootstrap = MpiBootstrap::new(&world).unwrap();
            assert_gathers(&mut bootstrap);
            bootstrap.wait_hook().unwrap()();
            world.process_at_rank(1 - world.rank()).send(&(100 + world.rank()));
            wildcard.wait();
        });
        assert_eq!(received, 101 - world.rank());
    });
}

#[test]
fn refuses_what_it_cannot_use() {
    check(2, Threading::Funneled, |universe, world| {
        let refusal = |handle| {
            // SAFETY: every handle below is null or live.
            unsafe { MpiBootstrap::from_raw(handle) }.unwrap_err().to_string()
        };
        // SAFETY: each process is a group of its own, and leads it.
        unsafe {
            let mut inter = ffi::RSMPI_COMM_NULL;
            assert!(refusal(inter).contains("MPI_COMM_NULL"));
            let (own, peer) = (ffi::RSMPI_COMM_SELF, 1 - world.rank());
            ffi::MPI_Intercomm_create(own, 0, world.as_raw(), peer, 0, &mut inter);
            assert!(refusal(inter).contains("intercommunicator"));
            ffi::MPI_Comm_free(&mut inter);
        }
        let elsewhere = thread::spawn(move || refusal(SimpleCommunicator::world().as_raw()));
        assert!(elsewhere.join().unwrap().contains("only the thread that initialised MPI"));
        drop(universe);
        assert!(refusal(world.as_raw()).contains("already finalised"));
    });
}

#[test]
fn the_deadline_holds_and_a_late_rank_does_no_harm() {
    check(2, Threading::Single, |_universe, world| {
        let mut bootstrap = MpiBootstrap::new(&world).unwrap();
        assert_gathers(&mut bootstrap);
        if world.rank() == 1 {
            assert!(await_signal("gave-up", LONG, &mut || {}));
        }
        let mut calls = 0;
        let deadline = Some(Instant::now() + Duration::from_millis(500));
        let error = bootstrap.allgather(b"late", deadline, &mut || calls += 1).unwrap_err();
        assert!(matches!(error, BootstrapError::Timeout(_)), "{error}");
        assert!(calls > 0);
        signal("gave-up");
        assert!(bootstrap.allgather(b"again", None, &mut || {}).is_err());
        drop(bootstrap);
        world.barrier();
    });
}

#[test]
fn making_one_waits_for_nobody() {
    check(2, Threading::Single, |_universe, world| {
        if world.rank() == 1 {
            assert!(await_signal("made", LONG, &mut || {}));
        }
        let mut bootstrap = MpiBootstrap::new(&world).unwrap();
        signal("made");
        assert_gathers(&mut bootstrap);
    });
}

/// Rank 0 starts a large send and then makes no MPI call but the hook's.
fn check_progress(level: Threading) {
    check(2, level, |_universe, world| {
        let mut bootstrap = MpiBootstrap::new(&world).unwrap();
        assert_gathers(&mut bootstrap);
        let mut hook = bootstrap.wait_hook().unwrap();
        drop(bootstrap);
        let peer = world.process_at_rank(1 - world.rank());
        let large = vec![7_u8; 8 << 20];
        if world.rank() == 1 {
            peer.send(&1_u8);
            assert!(await_signal("started", LONG, &mut || {}));
            assert!(peer.receive_vec::<u8>().0 == large);
            return signal("received");
        }

        // Unreceived messages, which would satisfy a careless probe.
        peer.probe();
        let own = SimpleCommunicator::self_comm();
        mpi::request::scope(|scope| {
            let to_self = own.this_process().immediate_send_with_tag(scope, &2_u8, 32_760);
            let send = peer.immediate_send(scope, &large[..]);
            signal("started");
            let wait_elsewhere = |patience, hook: &mut ibcomm_bootstrap::WaitHook| {
                thread::scope(|s| {
                    s.spawn(|| await_signal("received", patience, hook)).join().unwrap()
                })
            };
            let short = Duration::from_millis(300);
            if level == Threading::Multiple {
                assert!(!await_signal("received", short, &mut || {}), "it moved by itself");
                assert!(wait_elsewhere(LONG, &mut hook));
            } else {
                assert!(!wait_elsewhere(short, &mut hook), "it moved, from the wrong thread");
                assert!(await_signal("received", LONG, &mut hook));
            }
            send.wait();
            assert_eq!(own.this_process().receive::<u8>().0, 2);
            to_self.wait();
        });
        assert_eq!(peer.receive::<u8>().0, 1);
    });
}

#[test]
fn the_hook_moves_a_pending_send_only_from_its_own_thread() {
    check_progress(Threading::Funneled);
}

#[test]
fn the_hook_moves_a_pending_send_from_any_thread_where_that_is_allowed() {
    check_progress(Threading::Multiple);
}

#[test]
fn the_bootstrap_and_its_hook_may_outlive_mpi() {
    check(2, Threading::Multiple, |universe, world| {
        let mut bootstrap = MpiBootstrap::new(&world).unwrap();
        assert_gathers(&mut bootstrap);
        let mut hook = bootstrap.wait_hook().unwrap();
        let finalised = format!("finalised-{}", world.rank());
        thread::scope(|scope| {
            scope.spawn(|| assert!(await_signal(&finalised, LONG, &mut hook)));
            drop(universe);
            signal(&finalised);
        });
        hook();
        let error = bootstrap.allgather(b"", None, &mut || {}).unwrap_err();
        assert!(error.to_string().contains("already finalised"), "{error}");
    });
}

#[test]
fn the_socket_rendezvous_understands_the_real_launcher() {
    check(3, Threading::Single, |_universe, world| {
        let launch = Launch::from_env().unwrap();
        let rank = world.rank() as usize;
        assert_eq!((launch.rank(), launch.size(), launch.local_rank()), (rank, 3, Some(rank)));
        assert_gathers(&mut Rendezvous::new(launch));
    });
}
