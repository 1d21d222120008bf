//! Applications that fork.

use std::panic::{self, AssertUnwindSafe};
use std::{fs, thread};

use ibcomm::{Communicator, ErrorKind, Op};
use rustix::process::{Pid, Signal, WaitOptions, waitpid};

use crate::harness::{Job, assert_fails, await_signal, raise, signal};
use crate::hosts::exercise;
use crate::startup::{Port, start};

/// Returns the child, which exits with 0 unless `work` panics.
fn fork(work: impl FnOnce()) -> Pid {
    // SAFETY: glibc keeps its allocator usable in the child, which takes no other lock of the parent.
    Pid::from_raw(unsafe { libc::fork() }).unwrap_or_else(|| {
        let code = i32::from(panic::catch_unwind(AssertUnwindSafe(work)).is_err());
        // SAFETY: it only ends the process.
        unsafe { libc::_exit(code) }
    })
}

fn assert_succeeds(child: Pid) {
    let (_, status) = waitpid(Some(child), WaitOptions::empty()).unwrap().unwrap();
    assert_eq!(status.exit_status(), Some(0));
}

fn sockets() -> usize {
    let files = fs::read_dir("/proc/self/fd").unwrap().flatten();
    let targets = files.flat_map(|file| fs::read_link(file.path()));
    targets.filter(|target| target.to_string_lossy().starts_with("socket:")).count()
}

#[test]
fn a_child_is_refused_and_leaves_the_job_alone() {
    for link in ["shm", "tcp"] {
        Job::of(2).set("IBCOMM_TRANSPORT", link).run_bare(|rank| {
            let mut comm = Communicator::from_env().unwrap();
            if rank == 1 {
                await_signal("forked");
            }
            let request = comm.start_allreduce_in_place(vec![1_u32; 300_000], Op::Sum).unwrap();
            let mut inherited = Some((comm, request));
            assert_succeeds(fork(|| {
                let (mut comm, request) = inherited.take().unwrap();
                let refused =
                    |outcome| assert_fails(outcome, ErrorKind::InvalidArgument, &["fork"]);
                comm.abort_handle().abort();
                refused(request.wait().map(drop).map_err(Into::into));
                refused(comm.barrier());
                refused(comm.start_barrier().map(drop));
                refused(comm.duplicate().map(drop));
                refused(if rank == 0 { comm.close() } else { comm.shrink().map(drop) });
            }));
            signal("forked");
            let (comm, request) = inherited.unwrap();
            assert!(request.wait().unwrap().iter().all(|&sum| sum == 2));
            comm.close().unwrap();
        });
    }
}

#[test]
fn a_child_keeps_no_socket_at_any_stage() {
    let port = Port::reserve();
    for (root, link) in port.roots().iter().zip(["shm", "tcp"]) {
        Job::of(2).set("IBCOMM_ROOT", root).set("IBCOMM_TRANSPORT", link).run_bare(|_| {
            let before = sockets();
            let check =
                move |stage| assert_succeeds(fork(|| assert_eq!(sockets(), before, "{stage:?}")));
            let mut comm = start(check).unwrap();
            exercise(&mut comm).unwrap();
            assert_succeeds(fork(|| assert_eq!(sockets(), before, "with links")));
            comm.close().unwrap();
        });
    }
}

#[test]
fn calls_are_right_while_another_thread_forks() {
    for link in ["shm", "tcp"] {
        let before = sockets();
        Job::of(3).set("IBCOMM_TRANSPORT", link).run(|comm| {
            let check = move |_| assert_succeeds(fork(|| assert_eq!(sockets(), before)));
            let forking = thread::spawn(move || (0..30).for_each(check));
            let mut is_busy = [1];
            while is_busy == [1] {
                let mut ones = vec![1_u32; 100_000];
                comm.duplicate().unwrap().allreduce_in_place(&mut ones, Op::Sum).unwrap();
                assert!(ones.iter().all(|&sum| sum == 3));
                comm.allreduce(&[u8::from(!forking.is_finished())], &mut is_busy, Op::Max).unwrap();
            }
            forking.join().unwrap();
        });
    }
}

#[test]
fn a_child_does_not_hide_the_death_of_its_parent() {
    for link in ["shm", "tcp"] {
        let job = Job::of(2).set("IBCOMM_TRANSPORT", link).set("IBCOMM_LIVENESS", "none");
        job.losing(0).run_bare(|rank| {
            let mut comm = Communicator::from_env().unwrap();
            comm.barrier().unwrap();
            if rank == 0 {
                fork(|| {
                    // SAFETY: it only sets a timer, which ends the child if the test does not.
                    unsafe { libc::alarm(600) };
                    await_signal("noticed");
                    signal("gone");
                });
                await_signal("ready");
                raise(Signal::KILL);
            }
            signal("ready");
            assert_fails(comm.barrier(), ErrorKind::PeerFailed, &["rank 0", "died"]);
            assert_eq!(comm.shrink().unwrap().1, [1]);
            signal("noticed");
            await_signal("gone");
        });
    }
}
