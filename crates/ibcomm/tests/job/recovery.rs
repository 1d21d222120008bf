//! Aborting, and going on without the ranks that are lost.

use std::sync::{Arc, Mutex};
use std::{fs, process, thread};

use ibcomm::{AbortHandle, Communicator, ErrorKind, Op};
use rustix::process::{Pid, Signal, kill_process};

use crate::harness::{Job, assert_fails, await_signal, is_signalled, raise, signal};

const LINKS: [&str; 2] = ["shm", "tcp"];

fn on(link: &str, ranks: usize) -> Job {
    Job::of(ranks).set("IBCOMM_TRANSPORT", link)
}

fn started() -> Communicator {
    let mut comm = Communicator::from_env().unwrap();
    comm.allreduce_in_place(&mut vec![0_u32; 100_000], Op::Sum).unwrap();
    comm
}

/// Keeps calling until that fails.
fn failed(mut comm: Communicator) -> Communicator {
    while comm.barrier().is_ok() {}
    comm
}

/// Shrinks, and checks that exactly `expected` go on, in their order, with calls that work.
#[track_caller]
fn go_on(comm: Communicator, expected: &[usize]) -> Communicator {
    let old_rank = comm.rank();
    let (mut comm, survivors) = comm.shrink().unwrap();
    assert_eq!(survivors, expected);
    let mut old_ranks = vec![0; comm.size()];
    comm.allgather(&[old_rank], &mut old_ranks).unwrap();
    assert_eq!(old_ranks, expected);
    let mut ones = comm.alloc::<u32>(100_000).unwrap();
    ones.fill(1);
    comm.allreduce_in_place(&mut ones, Op::Sum).unwrap();
    assert!(ones.iter().all(|&sum| sum as usize == expected.len()));
    comm
}

/// A barrier that no failure of the communicator can cut short.
fn meet(name: &str, comm: &Communicator) {
    signal(&format!("{name} {}", comm.rank()));
    (0..comm.size()).for_each(|rank| await_signal(&format!("{name} {rank}")));
}

/// Ends a rank as a death would, but without failing the test.
fn exit_abruptly(rank: usize) -> ! {
    signal(&format!("passed-{rank}"));
    process::exit(0)
}

#[test]
fn an_abort_from_another_thread_ends_every_wait() {
    for link in LINKS {
        on(link, 3).run_bare(|rank| {
            let mut comm = started();
            meet("started", &comm);
            let handle = comm.abort_handle();
            let outcome = match rank {
                0 => comm
                    .start_recv(vec![0], 1)
                    .map_err(Into::into)
                    .and_then(|request| request.wait().map(drop).map_err(Into::into)),
                1 => comm.barrier(),
                _ => {
                    thread::spawn(move || handle.clone().abort_because("the loss is NaN"));
                    comm.recv(&mut [0], 0)
                }
            };
            let error = assert_fails(outcome, ErrorKind::Aborted, &["rank 2", "the loss is NaN"]);
            assert_eq!((error.rank(), error.code()), (Some(2), 6));
            assert_eq!(comm.barrier(), Err(error));
        });
    }
}

#[test]
fn an_abort_reaches_only_its_own_communicator() {
    Job::of(2).run(|comm| {
        let mut copy = comm.duplicate().unwrap();
        let handle = copy.abort_handle();
        handle.abort();
        assert_fails(copy.barrier(), ErrorKind::Aborted, &["aborted"]);
        let mut successor = go_on(copy, &[0, 1]);
        handle.abort();
        successor.barrier().unwrap();
        successor.close().unwrap();
    });
}

#[test]
fn an_abort_ends_a_shrink() {
    Job::of(2).run_bare(|rank| {
        let handle = Arc::new(Mutex::new(None::<AbortHandle>));
        let hooked = handle.clone();
        let hook = move || hooked.lock().unwrap().iter().for_each(AbortHandle::abort);
        let comm = Communicator::builder().wait_hook(hook).build().unwrap();
        meet("started", &comm);
        if rank == 0 {
            *handle.lock().unwrap() = Some(comm.abort_handle());
            assert_fails(comm.shrink(), ErrorKind::Aborted, &["rank 0", "aborted"]);
            signal("left");
        } else {
            await_signal("left");
            go_on(comm, &[1]);
        }
    });
}

#[test]
fn an_abort_ends_a_split_that_a_stopped_rank_has_half_made() {
    Job::of(2).set("IBCOMM_LIVENESS", "none").losing(1).run_bare(|rank| {
        let handle = Arc::new(Mutex::new(None::<AbortHandle>));
        let (hooked, mut waits) = (handle.clone(), 0);
        let hook = move || {
            let Some(handle) = &*hooked.lock().unwrap() else { return };
            waits += 1;
            match rank {
                // By now the other rank has this one's part of the gather.
                _ if waits < 20 => {}
                0 => handle.abort_because("enough"),
                _ => fall_asleep(rank),
            }
        };
        let mut comm = Communicator::builder().wait_hook(hook).build().unwrap();
        comm.barrier().unwrap();
        if rank == 0 {
            await_signal("drowsy 1");
        }
        *handle.lock().unwrap() = Some(comm.abort_handle());
        assert_fails(comm.duplicate(), ErrorKind::Aborted, &["rank 0", "enough"]);
    });
}

#[test]
fn survivors_go_on_without_the_dead() {
    let cases: [(usize, &[usize]); 5] =
        [(2, &[1]), (3, &[0, 2]), (5, &[1, 2, 3, 4]), (5, &[2, 4]), (8, &[3])];
    for (link, (ranks, survivors)) in LINKS.into_iter().flat_map(|link| cases.map(|it| (link, it)))
    {
        on(link, ranks).run_bare(|rank| {
            let comm = started();
            meet("started", &comm);
            if !survivors.contains(&rank) {
                exit_abruptly(rank);
            }
            go_on(failed(comm), survivors).close().unwrap();
        });
    }
}

#[test]
fn a_job_shrinks_again_and_again() {
    Job::of(5).run_bare(|rank| {
        let mut comm = started();
        for round in 0..4 {
            meet(&format!("round {round}"), &comm);
            if comm.rank() == 0 {
                exit_abruptly(rank);
            }
            let survivors = Vec::from_iter(1..comm.size());
            comm = go_on(failed(comm), &survivors);
        }
        assert_eq!((rank, comm.size()), (4, 1));
    });
}

#[test]
fn a_mismatch_loses_nobody_but_those_who_leave() {
    Job::of(4).run_bare(|rank| {
        let mut comm = Communicator::from_env().unwrap();
        let outcome = comm.allreduce_in_place(&mut vec![1; rank], Op::Sum);
        assert_fails(outcome, ErrorKind::Mismatch, &["allreduce"]);
        if rank > 1 {
            go_on(comm, &[2, 3]).close().unwrap();
        }
    });
}

#[test]
fn a_rank_that_is_leaving_does_not_take_its_neighbours_for_dead() {
    // A neighbour that is stopped keeps rank 1 in its goodbye, where it still answers.
    Job::of(4).run_bare(|rank| {
        let comm = started();
        meet("started", &comm);
        match rank {
            0 => fall_asleep(rank),
            1 => {
                comm.abort_handle().abort();
                await_signal("drowsy 0");
                drop(comm);
                return wake(0);
            }
            _ => {}
        }
        go_on(failed(comm), &[0, 2, 3]).close().unwrap();
    });
}

#[test]
fn the_leader_may_die_while_they_agree() {
    Job::of(5).losing(0).run_bare(|rank| {
        let hook = move || {
            if rank == 0 && is_signalled("shrinking 0") && is_signalled("shrinking 3") {
                raise(Signal::KILL);
            }
        };
        let comm = Communicator::builder().wait_hook(hook).build().unwrap();
        meet("started", &comm);
        if rank == 4 {
            exit_abruptly(rank);
        }
        let mut comm = failed(comm);
        signal(&format!("shrinking {rank}"));
        // It may have been counted in before it died, or have been too quick for its hook.
        let mut old_ranks = vec![0; 3];
        while comm.size() > 3 || comm.allgather(&[rank], &mut old_ranks).is_err() {
            comm = comm.shrink().unwrap().0;
        }
        assert_eq!(old_ranks, [1, 2, 3]);
    });
}

/// Stops this rank, after telling the others how to wake it.
fn fall_asleep(rank: usize) {
    let pids = std::env::var("IBCOMM_TOKEN").unwrap();
    fs::write(format!("{pids}/pid-{rank}"), process::id().to_string()).unwrap();
    signal(&format!("drowsy {rank}"));
    raise(Signal::STOP);
}

fn wake(rank: usize) {
    send_to_sleeper(rank, Signal::CONT);
}

fn send_to_sleeper(rank: usize, signal: Signal) {
    let pid = fs::read_to_string(format!("{}/pid-{rank}", std::env::var("IBCOMM_TOKEN").unwrap()));
    let pid = pid.unwrap();
    while !fs::read_to_string(format!("/proc/{pid}/status")).unwrap().contains("(stopped)") {
        thread::yield_now();
    }
    kill_process(Pid::from_raw(pid.parse().unwrap()).unwrap(), signal).unwrap();
}

#[test]
fn a_rank_that_was_voted_out_wakes_to_an_error_and_disturbs_nobody() {
    for (link, wakes_after_the_job) in [("shm", true), ("tcp", false)] {
        on(link, 3).set("IBCOMM_LIVENESS", "3s").run_bare(|rank| {
            let comm = started();
            meet("started", &comm);
            if rank == 0 {
                fall_asleep(rank);
                let error = assert_fails(failed(comm).shrink(), ErrorKind::VotedOut, &["1 and 2"]);
                assert_eq!((error.rank(), error.code()), (Some(0), 6));
                return signal("told");
            }
            let mut comm = go_on(failed(comm), &[1, 2]);
            if !wakes_after_the_job {
                if rank == 1 {
                    wake(0);
                }
                let mut is_told = [0];
                while is_told == [0] {
                    comm.allreduce(&[u8::from(is_signalled("told"))], &mut is_told, Op::Max)
                        .unwrap();
                }
            }
            comm.close().unwrap();
            signal(&format!("closed {rank}"));
            if wakes_after_the_job && rank == 1 {
                await_signal("closed 2");
                wake(0);
            }
        });
    }
}

#[test]
fn half_of_the_ranks_go_on_only_with_the_lowest() {
    for stopped in [0, 1] {
        Job::of(2).set("IBCOMM_LIVENESS", "2s").losing(stopped).run_bare(|rank| {
            let comm = started();
            meet("started", &comm);
            match rank {
                _ if rank == stopped => loop {
                    raise(Signal::STOP);
                },
                0 => drop(go_on(failed(comm), &[0])),
                _ => {
                    let words = ["only 1 of the 2 ranks", "without rank 0"];
                    assert_fails(failed(comm).shrink(), ErrorKind::NoMajority, &words);
                }
            }
        });
    }
}

#[test]
fn a_rank_that_is_killed_after_a_long_stop_counts_as_exited() {
    Job::of(2).set("IBCOMM_LIVENESS", "2s").losing(0).run_bare(|rank| {
        let comm = started();
        meet("started", &comm);
        if rank == 0 {
            fall_asleep(rank);
        }
        let comm = failed(comm);
        await_signal("drowsy 0");
        send_to_sleeper(0, Signal::KILL);
        go_on(comm, &[1]);
    });
}

#[test]
fn a_rank_that_is_alive_is_waited_for_until_the_timeout() {
    Job::of(3).set("IBCOMM_TIMEOUT", "4s").run_bare(|rank| {
        signal(&format!("running {rank}"));
        (0..3).for_each(|peer| await_signal(&format!("running {peer}")));
        let comm = started();
        meet("started", &comm);
        if rank == 0 {
            await_signal("closed 1");
            await_signal("closed 2");
            assert_fails(comm.shrink(), ErrorKind::VotedOut, &["rank 0"]);
        } else {
            go_on(comm, &[1, 2]).close().unwrap();
            signal(&format!("closed {rank}"));
        }
    });
}
