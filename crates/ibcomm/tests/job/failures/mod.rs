//! Ranks that disagree, leave, die or are late.

mod lateness;
mod loans;
mod mismatches;
mod setup;
mod shrinking;
mod trap;

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Instant;

use ibcomm::{Bootstrap, BootstrapError, Communicator, ErrorKind, Launch, Op, Rendezvous, Result};
use rustix::process::Signal;

#[allow(unused_imports, reason = "for the tests of SDKs")]
pub(crate) use self::{
    lateness::rest_in_call,
    setup::{Array, Arrays, Flow, POISON, Setup, make_flow},
    shrinking::{call_until_fault, shrink_to},
    trap::Trap,
};
use crate::harness::{Job, assert_fails, await_signal, raise, signal};
use crate::memory::{Call, Host, Memory};

/// Makes a module with a test of each check, on the [`Setup`] that `$setup` gives if it can.
macro_rules! test_setup {
    ($(#[$condition:meta])* $name:ident, $setup:expr $(, $more:ident)*) => {
        $crate::failures::test_setup!($(#[$condition])* only $name, $setup, check_mismatches,
            check_failing_lender, check_failing_reader, check_lateness, check_shrinking $(, $more)*);
    };
    ($(#[$condition:meta])* only $name:ident, $setup:expr $(, $check:ident)*) => {
        $(#[$condition])*
        mod $name {
            use super::*;

            $(#[test]
            fn $check() {
                $setup.inspect(|setup| setup.$check());
            })*
        }
    };
}
#[allow(unused_imports, reason = "for the tests of SDKs")]
pub(crate) use test_setup;

fn over_shm(ranks: usize) -> Job {
    Job::of(ranks).set("IBCOMM_TRANSPORT", "shm")
}

fn over_tcp(ranks: usize) -> Job {
    Job::of(ranks).set("IBCOMM_TRANSPORT", "tcp")
}

fn on_host(job: fn(usize) -> Job, memory: fn(usize) -> Host) -> Option<Setup<Host>> {
    Some(Setup { job, memory, long: 1 << 20 })
}

test_setup!(mapped, on_host(over_shm, |_| Host::Buffers), check_reader_that_outsleeps_its_lender);
test_setup!(slots, on_host(over_shm, |_| Host::Slices));
test_setup!(
    only cross_memory,
    on_host(|_| crate::hosts::fanning_out(), |_| Host::Slices),
    check_failing_lender,
    check_failing_reader
);
test_setup!(tcp, on_host(over_tcp, |_| Host::Either));

type Step = fn(&mut Communicator) -> Result<()>;

fn sum<const LEN: usize>(comm: &mut Communicator) -> Result<()> {
    comm.allreduce_in_place(&mut vec![1_i32; LEN], Op::Sum)
}

/// The last rank makes the call `odd` where the others make `usual`.
fn check_mismatch(usual: Step, odd: Step, words: [&str; 2]) {
    for (ranks, link) in [(2, "shm"), (5, "shm"), (3, "tcp")] {
        Job::of(ranks).set("IBCOMM_TRANSPORT", link).run_bare(|rank| {
            let mut comm = Communicator::from_env().unwrap();
            let outcome = if rank + 1 == ranks { odd(&mut comm) } else { usual(&mut comm) };
            assert!(outcome.is_err() || words[0].starts_with("broadcast"));
            let culprit = format!("rank {}", ranks - 1);
            let words = [words[0], words[1], &culprit];
            let error = assert_fails(outcome.and(comm.barrier()), ErrorKind::Mismatch, &words);
            assert_eq!(sum::<1>(&mut comm), Err(error.clone()));
            assert_eq!(comm.close(), Err(error));
        });
    }
}

#[test]
fn ranks_that_disagree_on_a_count() {
    check_mismatch(sum::<100>, sum::<101>, ["100 i32", "101 i32"]);
    check_mismatch(sum::<0>, sum::<1_000_000>, ["(0 i32", "1000000 i32"]);
}

#[test]
fn ranks_that_disagree_on_a_type_or_an_op() {
    check_mismatch(sum::<4>, |c| c.allreduce_in_place(&mut [1_f32; 4], Op::Sum), ["i32", "f32"]);
    check_mismatch(sum::<4>, |c| c.allreduce_in_place(&mut [1_i32; 4], Op::Max), ["sum", "max"]);
}

#[test]
fn ranks_that_disagree_on_a_root_or_a_collective() {
    let own: Step = |comm| comm.broadcast(&mut [1], comm.rank());
    check_mismatch(|comm| comm.broadcast(&mut [1], 0), own, ["broadcast(1 i32, root 0)", "root"]);
    check_mismatch(sum::<0>, Communicator::barrier, ["allreduce", "barrier"]);
}

#[test]
fn ranks_that_disagree_on_uneven_counts() {
    fn gather(comm: &mut Communicator, first: usize) -> Result<()> {
        let mut counts = vec![2; comm.size()];
        (counts[0], counts[1]) = (first, 4 - first);
        comm.allgather_uneven_in_place(&mut vec![0; 2 * comm.size()], &counts)
    }
    check_mismatch(
        |comm| gather(comm, 2),
        |comm| gather(comm, 3),
        ["allgather(uneven", "fingerprint"],
    );

    Job::of(2).set("IBCOMM_CHUNKSIZE", 8).run_bare(|rank| {
        let mut comm = Communicator::from_env().unwrap();
        let expected = [[2, 2], [4, 2]][rank];
        let outcome =
            comm.alltoall_uneven(&[1; 4], &mut vec![0; 2 + expected[0]], &[2, 2], &expected);
        let words = ["rank 0", "sent 2 i32", "expected 4 i32"];
        assert_fails(outcome.and(comm.barrier()), ErrorKind::Mismatch, &words);
    });
}

#[test]
fn a_mismatch_in_which_no_message_is_read_comes_out_later() {
    for (calls_between, closes) in [(0, false), (3, true), (300, false)] {
        Job::of(5).set("IBCOMM_ALGORITHM", "doubling").run_bare(|rank| {
            let mut comm = Communicator::from_env().unwrap();
            // Ranks 0 and 4 only send to each other, on a link that no later call uses.
            let outcome = match rank {
                4 => comm.reduce(&[1], &mut [], Op::Sum, 0),
                _ => comm.broadcast(&mut [1], 0),
            };
            for _ in 0..calls_between {
                assert!(comm.allreduce(&[1], &mut [], Op::Sum).is_err());
            }
            let outcome = outcome.and(if closes { comm.close() } else { comm.barrier() });
            let words = match calls_between {
                300 => &["made different calls", "rank 4"][..],
                _ => &["call 1:", "reduce(1 i32", "broadcast(1 i32", "rank 4"],
            };
            assert_fails(outcome, ErrorKind::Mismatch, words);
        });
    }
}

#[test]
fn a_rank_that_dies_before_it_has_dialled_is_named() {
    /// Rank 0 dies as soon as all have its address.
    struct Doomed(Rendezvous, usize);
    impl Bootstrap for Doomed {
        fn rank(&self) -> usize {
            self.0.rank()
        }

        fn size(&self) -> usize {
            self.0.size()
        }

        fn allgather(
            &mut self,
            record: &[u8],
            deadline: Option<Instant>,
            waiting: &mut dyn FnMut(),
        ) -> Result<Vec<Vec<u8>>, BootstrapError> {
            let records = self.0.allgather(record, deadline, waiting);
            self.1 += 1;
            if self.1 == 2 && self.rank() == 0 {
                raise(Signal::KILL);
            }
            records
        }
    }
    Job::of(3).set("IBCOMM_LIVENESS", "none").losing(0).run_bare(|_| {
        let bootstrap = Doomed(Rendezvous::new(Launch::from_env().unwrap()), 0);
        let built = Communicator::builder().bootstrap(bootstrap).build();
        assert_fails(built, ErrorKind::PeerFailed, &["rank 0"]);
    });
}

#[test]
fn a_refused_call_uses_up_its_number() {
    Job::of(2).run_bare(|rank| {
        let mut comm = Communicator::from_env().unwrap();
        if rank == 1 {
            assert!(comm.allreduce(&[1], &mut [], Op::Sum).is_err());
        }
        assert_fails(sum::<1>(&mut comm), ErrorKind::Mismatch, &["refused"]);
    });
}

/// Rank `victim` is killed in the middle of a loop of calls, and the others must name it.
pub fn check_death<M: Memory>(job: Job, victim: usize, len: usize, memory: impl FnOnce() -> M) {
    job.losing(victim).run_bare(|rank| {
        let (mut comm, memory) = (Communicator::from_env().unwrap(), memory());
        let (ones, size) = (vec![1_u32; len], comm.size() as u32);
        let mut call = || {
            let total = memory.apart(&mut comm, Call::Allreduce(Op::Sum), &ones)?;
            assert!(total == vec![size; len]);
            Ok(())
        };
        let mut outcome = call();
        if rank == victim {
            std::thread::spawn(|| raise(Signal::KILL));
        }
        while outcome.is_ok() {
            outcome = call();
        }
        let error = assert_fails(outcome, ErrorKind::PeerFailed, &[&format!("rank {victim}")]);
        assert_eq!((error.rank(), error.code()), (Some(victim), 6));
    });
}

#[test]
fn a_rank_that_is_killed_is_named() {
    for link in ["shm", "tcp"] {
        for (ranks, victim, len) in [(2, 0, 1), (2, 1, 1 << 20), (5, 0, 100_000), (5, 3, 1)] {
            check_death(Job::of(ranks).set("IBCOMM_TRANSPORT", link), victim, len, || Host::Either);
        }
    }
}

#[test]
fn a_rank_that_panics_is_named() {
    Job::of(3).losing(1).run_bare(|rank| {
        let mut comm = Communicator::from_env().unwrap();
        assert_ne!(rank, 1, "this rank is meant to panic");
        assert_fails(comm.barrier(), ErrorKind::PeerFailed, &["rank 1", "panicked"]);
    });
}

#[test]
fn a_rank_that_leaves_early_is_named() {
    for is_warm in [false, true] {
        Job::of(3).run_bare(|rank| {
            let mut comm = Communicator::from_env().unwrap();
            if is_warm {
                sum::<10>(&mut comm).unwrap();
            }
            if rank != 2 {
                assert_fails(sum::<10>(&mut comm), ErrorKind::PeerClosed, &["rank 2", "closed"]);
            }
        });
    }
}

#[test]
fn a_stopped_rank_fails_the_others_at_the_liveness_limit() {
    Job::of(2).set("IBCOMM_LIVENESS", "3s").losing(1).run_bare(|rank| {
        let mut comm = Communicator::from_env().unwrap();
        comm.barrier().unwrap();
        if rank == 1 {
            raise(Signal::STOP);
            loop {
                std::thread::park();
            }
        }
        assert_fails(comm.barrier(), ErrorKind::PeerFailed, &["rank 1", "IBCOMM_LIVENESS"]);
    });
}

#[test]
fn a_stopped_rank_is_noticed_after_all_its_neighbours_have_left() {
    // Of six ranks, 0 and 3 are no neighbours.
    Job::of(6).set("IBCOMM_LIVENESS", "3s").losing(3).run_bare(|rank| {
        let mut comm = Communicator::from_env().unwrap();
        if rank % 3 != 0 {
            drop(comm);
            return signal(&format!("left {rank}"));
        }
        [1, 2, 4, 5].iter().for_each(|rank| await_signal(&format!("left {rank}")));
        comm.sendrecv(&[0], &mut [0], 3 - rank, 3 - rank).unwrap();
        if rank == 3 {
            await_signal("received");
            raise(Signal::STOP);
        }
        signal("received");
        assert_fails(comm.recv(&mut [0], 3), ErrorKind::PeerFailed, &["rank 3", "IBCOMM_LIVENESS"]);
    });
}

#[test]
fn messages_that_keep_moving_do_not_hide_a_mismatch() {
    Job::of(2).run_bare(|rank| {
        let (mut comm, peer) = (Communicator::from_env().unwrap(), 1 - rank);
        // Both only receive, so no data shows that they differ.
        let request = comm.start_broadcast(vec![0], peer).unwrap();
        while comm.sendrecv(&[0], &mut [0], peer, peer).is_ok() {}
        assert_fails(
            request.wait().map_err(Into::into),
            ErrorKind::Mismatch,
            &["root 0", "root 1"],
        );
    });
}

#[test]
fn a_late_rank_fails_the_others_at_the_timeout() {
    Job::of(2).set_on(0, "IBCOMM_TIMEOUT", "3s").run_bare(|rank| {
        if rank == 0 {
            await_signal("starting");
        }
        signal("starting");
        let mut comm = Communicator::from_env().unwrap();
        sum::<3>(&mut comm).unwrap();
        if rank == 1 {
            await_signal("gave up");
        }
        let words = ["IBCOMM_TIMEOUT", "barrier", "for rank 1", "allreduce(3 i32, sum)"];
        // The late rank finds the other's message, and may finish before the news comes.
        let outcome = comm.barrier().and_then(|()| comm.barrier());
        assert_eq!(assert_fails(outcome, ErrorKind::Timeout, &words).rank(), Some(1));
        signal("gave up");
    });
}

#[test]
fn waits_call_the_hook_on_the_callers_thread() {
    Job::of(2).run_bare(|rank| {
        let (calls, caller) = (Arc::new(AtomicUsize::new(0)), std::thread::current().id());
        let counted = calls.clone();
        let hook = move || {
            assert_eq!(std::thread::current().id(), caller);
            if counted.fetch_add(1, Relaxed) == usize::MAX / 2 + 50 && rank == 0 {
                signal("hooked");
            }
        };
        let mut comm = Communicator::builder().wait_hook(hook).build().unwrap();
        calls.store(usize::MAX / 2, Relaxed);
        if rank == 1 {
            await_signal("hooked");
        }
        comm.barrier().unwrap();
    });
}
