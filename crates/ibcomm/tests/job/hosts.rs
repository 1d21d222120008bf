//! Containers, odd hosts, low limits and signals.

mod network;
pub mod site;

use std::sync::LazyLock;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;
use std::{fs, io, thread};

use ibcomm::{Communicator, Op, Result};
use ibcomm_testing::skip;
use ibcomm_transport::internal::can_read_own_memory;
use rustix::process::{
    DumpableBehavior, PTracer, Resource, Rlimit, getrlimit, set_dumpable_behavior, set_ptracer,
    setrlimit,
};
use rustix::thread::{CapabilitySet, capabilities, set_capabilities};

use self::site::Site;
use crate::harness::{Job, is_signalled, signal};
use crate::startup::{Port, line_up};

/// Long enough to be lent.
const LEN: usize = 20_001;

fn numbers(rank: usize) -> Vec<u64> {
    static ALL: LazyLock<Vec<u64>> = LazyLock::new(|| (0..LEN as u64 + 8).collect());
    ALL[rank..][..LEN].to_vec()
}

/// Sends large private slices and buffers over the links of both kinds, and checks what comes.
pub fn exercise(comm: &mut Communicator) -> Result<()> {
    let (rank, size) = (comm.rank(), comm.size());
    let (mine, mut theirs) = (numbers(rank), vec![0; LEN]);
    for step in 1..size {
        let from = (rank + size - step) % size;
        comm.sendrecv(&mine, &mut theirs, (rank + step) % size, from)?;
        assert!(theirs == numbers(from));
    }
    let mut all = vec![0; size * LEN];
    comm.allgather(&mine, &mut all)?;
    assert!(all.chunks(LEN).enumerate().all(|(rank, part)| part == numbers(rank)));
    let mut data = mine.clone();
    comm.broadcast(&mut data, 0)?;
    assert!(data == numbers(0));
    let mut buffer = comm.alloc(LEN)?;
    buffer.copy_from_slice(&mine);
    let buffer = comm.start_allreduce_in_place(buffer, Op::Max)?.wait()?;
    assert!(buffer[..] == numbers(size - 1));
    comm.barrier()
}

/// Whether `root`'s private memory gets to the other ranks through a copy, rather than as a loan.
fn is_copied(comm: &mut Communicator, root: usize) -> bool {
    let (mut data, before) = (numbers(comm.rank()), comm.stats().copied_bytes);
    comm.broadcast(&mut data, root).unwrap();
    assert!(data == numbers(root));
    comm.stats().copied_bytes - before >= size_of_val(&data[..]) as u64
}

/// A job in which the root of a broadcast feeds enough ranks to lend them its private memory.
pub fn fanning_out() -> Job {
    Job::of(4).set("IBCOMM_TRANSPORT", "shm").set("IBCOMM_ALGORITHM", "direct")
}

#[test]
fn private_memory_is_always_lent_to_many_ranks_and_a_pair_tries_both_ways() {
    let yama = fs::read_to_string("/proc/sys/kernel/yama/ptrace_scope").unwrap_or_default();
    if !can_read_own_memory() || yama.starts_with(['2', '3']) {
        return skip("network", format_args!("this host forbids cross-memory reads"));
    }
    // Yama lets only a process's ancestors read it, unless the process says otherwise.
    let allow_reads = || _ = set_ptracer(PTracer::Any);
    fanning_out().run(|comm| {
        allow_reads();
        exercise(comm).unwrap();
        assert!(!is_copied(comm, 0));
    });
    Job::of(2).set("IBCOMM_TRANSPORT", "shm").run(|comm| {
        allow_reads();
        (0..2).for_each(|_| comm.barrier().unwrap());
        let mut data = vec![comm.rank() as u8 + 1; 8 << 20];
        comm.broadcast(&mut data, 0).unwrap();
        assert!(data == vec![1; data.len()]);
        let copied = comm.stats().copied_bytes as usize;
        assert!(0 < copied && copied < data.len(), "{copied}");
        // Odd lengths, through the next trials.
        data.truncate((3 << 20) + 1);
        for round in 0..45 {
            data.fill(round * (1 - comm.rank() as u8));
            comm.broadcast(&mut data, 0).unwrap();
            assert!(data == vec![round; data.len()]);
        }
    });
}

#[test]
fn a_tiny_dev_shm_plays_no_part() {
    let Some(site) = Site::new(1, "mount -t tmpfs -o size=4k,nr_inodes=1 none /dev/shm") else {
        return;
    };
    site.job(&[0; 3]).set("IBCOMM_TRANSPORT", "shm").run(|comm| exercise(comm).unwrap());
}

/// From now on, on this thread and those that it starts, `call` fails if its fourth argument is at
/// least `from`.
fn forbid(call: libc::c_long, from: u32, errno: i32) -> io::Result<()> {
    use libc::{BPF_ABS, BPF_JEQ, BPF_JGE, BPF_JMP, BPF_LD, BPF_RET};
    const FOURTH_ARGUMENT: u32 = 16 + 3 * 8;
    let step = |code: u32, k, jf| libc::sock_filter { code: code as u16, jt: 0, jf, k };
    let mut steps = [
        step(BPF_LD | BPF_ABS, 0, 0),
        step(BPF_JMP | BPF_JEQ, call as u32, 3),
        step(BPF_LD | BPF_ABS, FOURTH_ARGUMENT, 0),
        step(BPF_JMP | BPF_JGE, from, 1),
        step(BPF_RET, libc::SECCOMP_RET_ERRNO | errno as u32, 0),
        step(BPF_RET, libc::SECCOMP_RET_ALLOW, 0),
    ];
    let program = libc::sock_fprog { len: steps.len() as u16, filter: steps.as_mut_ptr() };
    rustix::thread::set_no_new_privs(true)?;
    let mode = libc::c_ulong::from(libc::SECCOMP_MODE_FILTER);
    // SAFETY: the kernel copies the program, which is as long as it says.
    match unsafe { libc::prctl(libc::PR_SET_SECCOMP, mode, &raw const program) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}

fn has_seccomp() -> bool {
    let trial = thread::spawn(|| forbid(libc::SYS_fallocate, 0, libc::EPERM)).join().unwrap();
    trial.map_err(|why| skip("network", format_args!("no seccomp: {why}"))).is_ok()
}

/// Takes from this thread, and those that it starts, what lets root ignore limits.
fn give_up_privileges() {
    let mut sets = capabilities(None).unwrap();
    sets.effective = CapabilitySet::empty();
    set_capabilities(None, sets).unwrap();
}

#[test]
fn cross_memory_reads_are_forbidden() {
    let ways: [fn(); 3] = [
        || set_dumpable_behavior(DumpableBehavior::NotDumpable).unwrap(),
        || forbid(libc::SYS_process_vm_readv, 0, libc::EPERM).unwrap(),
        || forbid(libc::SYS_process_vm_readv, 0, libc::ENOSYS).unwrap(),
    ];
    for (way, forbid) in ways.iter().take(if has_seccomp() { 3 } else { 1 }).enumerate() {
        for is_after_the_probe in [false, true] {
            // With these chunks, several loans are under way when the first is refused.
            let job = fanning_out().set("IBCOMM_CHUNKSIZE", if way == 1 { "64k" } else { "" });
            let logs = job.run_bare(|rank| {
                give_up_privileges();
                let mut comm = Communicator::from_env().unwrap();
                if is_after_the_probe {
                    exercise(&mut comm).unwrap();
                    println!("lends: {}", !is_copied(&mut comm, 0));
                }
                forbid();
                line_up("forbidden", rank, comm.size());
                exercise(&mut comm).unwrap();
                assert!(is_copied(&mut comm, 0));
                comm.close().unwrap();
            });
            let log = logs.concat();
            assert_eq!(
                log.contains("lends: true"),
                log.contains("falling back to copies"),
                "{log}"
            );
        }
    }
}

#[test]
fn a_pair_loses_cross_memory_reads_between_slots_and_loans() {
    if !has_seccomp() {
        return;
    }
    Job::of(2).set("IBCOMM_TRANSPORT", "shm").run(|comm| {
        (0..2).for_each(|_| comm.barrier().unwrap());
        forbid(libc::SYS_process_vm_readv, 0, libc::EPERM).unwrap();
        let numbers = |rank| (0..(4 << 20) + 1).map(|at| (at % 251 + rank) as u8).collect();
        let (mut data, expected): (Vec<_>, Vec<_>) = (numbers(comm.rank()), numbers(0));
        comm.broadcast(&mut data, 0).unwrap();
        assert!(data == expected);
    });
}

#[test]
fn ranks_in_different_pid_namespaces() {
    let Some(site) = Site::new(1, "") else { return };
    // Side by side, each rank has the other's process id.
    let apart = ["unshare", "--pid", "--kill-child"].map(String::from);
    for first_apart in [0, 1] {
        let wrapper = |rank| {
            [&site.enter(0)[..], if rank >= first_apart { &apart[..] } else { &[] }].concat()
        };
        fanning_out().wrapped(wrapper).run(|comm| {
            assert_eq!(std::process::id() == 1, comm.rank() >= first_apart);
            exercise(comm).unwrap();
            assert!(is_copied(comm, 0));
        });
    }
}

fn with_limit<T>(resource: Resource, limit: usize, work: impl FnOnce() -> T) -> T {
    let usual = getrlimit(resource);
    setrlimit(resource, Rlimit { current: Some(limit as u64), ..usual }).unwrap();
    let outcome = work();
    setrlimit(resource, usual).unwrap();
    outcome
}

/// Gives the `limited` ranks room for ever more files, from `least`, until all ranks succeed.
fn sweep_open_files(link: &str, limited: &[usize], least: usize, starts_first: bool) {
    const RANKS: usize = 3;
    Job::of(RANKS).set("IBCOMM_TRANSPORT", link).run_bare(|rank| {
        for room in least..100 {
            line_up(&format!("begin-{room}"), rank, RANKS);
            let started = starts_first.then(Communicator::from_env);
            line_up(&format!("started-{room}"), rank, RANKS);
            let open = fs::read_dir("/proc/self/fd").unwrap().count() - 1;
            let limit = open + if limited.contains(&rank) { room } else { 100 };
            let outcome = with_limit(Resource::Nofile, limit, || {
                let mut comm = started.unwrap_or_else(Communicator::from_env)?;
                exercise(&mut comm).and_then(|()| comm.close())
            });
            if let Err(error) = outcome {
                assert!(error.to_string().contains("ulimit -n"), "room for {room}: {error}");
                signal(&format!("failed-{room}"));
            }
            line_up(&format!("end-{room}"), rank, RANKS);
            if !is_signalled(&format!("failed-{room}")) {
                return assert!(room > least);
            }
        }
        panic!("no limit was enough");
    });
}

#[test]
fn any_limit_on_open_files_at_start_up_is_enough_or_is_named() {
    sweep_open_files("shm", &[0, 1, 2], 0, false);
    // With less, the rank could not talk to the others, who would only miss it at the timeout.
    sweep_open_files("tcp", &[0], 2, false);
    sweep_open_files("shm", &[2], 1, false);
}

#[test]
fn any_limit_on_open_files_for_links_is_enough_or_is_named() {
    sweep_open_files("shm", &[1], 0, true);
    sweep_open_files("tcp", &[0, 1, 2], 0, true);
}

#[test]
fn without_verbs_no_memory_is_locked() {
    for link in ["shm", "tcp"] {
        Job::of(2).set("IBCOMM_TRANSPORT", link).run_bare(|_| {
            give_up_privileges();
            with_limit(Resource::Memlock, 0, || {
                let mut comm = Communicator::from_env().unwrap();
                exercise(&mut comm).and(comm.close()).unwrap();
            });
        });
    }
}

#[test]
fn a_limit_on_file_sizes_is_an_error_and_no_signal() {
    Job::of(1).run(|comm| {
        let refusal = with_limit(Resource::Fsize, 1 << 20, || comm.alloc::<u8>(2 << 20).err());
        assert!(refusal.unwrap().to_string().contains("ulimit -f"));
    });
}

#[test]
fn memory_comes_even_if_a_signal_interrupts_every_large_request() {
    if has_seccomp() {
        Job::of(2).run_bare(|_| {
            forbid(libc::SYS_fallocate, 100_000, libc::EINTR).unwrap();
            let mut comm = Communicator::from_env().unwrap();
            exercise(&mut comm).and(comm.close()).unwrap();
        });
    }
}

#[test]
fn a_storm_of_signals_changes_nothing() {
    static SIGNALS: AtomicUsize = AtomicUsize::new(0);
    extern "C" fn count(_: libc::c_int) {
        SIGNALS.fetch_add(1, Relaxed);
    }
    fn storm() {
        for task in fs::read_dir("/proc/self/task").unwrap().flatten() {
            let task: libc::c_long = task.file_name().to_str().unwrap().parse().unwrap();
            let process = libc::c_long::from(std::process::id());
            // SAFETY: it reaches only a thread of this process, which has a handler.
            unsafe { libc::syscall(libc::SYS_tgkill, process, task, libc::SIGUSR1) };
        }
        thread::sleep(Duration::from_micros(100));
    }
    let port = Port::reserve();
    for (link, root) in ["shm", "tcp"].into_iter().zip(port.roots()) {
        Job::of(3).set("IBCOMM_TRANSPORT", link).set("IBCOMM_ROOT", root).run_bare(|rank| {
            // SAFETY: zeros are an action without `SA_RESTART`, and the handler only counts.
            unsafe {
                let mut action: libc::sigaction = std::mem::zeroed();
                action.sa_sigaction = count as extern "C" fn(_) as usize;
                assert_eq!(libc::sigaction(libc::SIGUSR1, &action, std::ptr::null_mut()), 0);
            }
            thread::spawn(|| {
                loop {
                    storm()
                }
            });
            for round in 0..3 {
                // The others wait, and so fall asleep, until this rank has had some more.
                let dawdle = || {
                    let enough = SIGNALS.load(Relaxed) + 100;
                    while rank == round && SIGNALS.load(Relaxed) < enough {
                        thread::park_timeout(Duration::from_millis(1));
                    }
                };
                dawdle();
                let mut comm = Communicator::from_env().unwrap();
                exercise(&mut comm).unwrap();
                dawdle();
                exercise(&mut comm).and(comm.close()).unwrap();
            }
        });
    }
}
