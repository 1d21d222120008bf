//! Communicators that are made from others.

use std::thread;

use ibcomm::{Communicator, ErrorKind, Op};

use crate::harness::{Job, assert_fails};
use crate::memory::Host;
use crate::model::Dice;
use crate::programs::program;

#[test]
fn communicators_work_from_different_threads_at_once() {
    for link in ["shm", "tcp"] {
        Job::of(4).set("IBCOMM_TRANSPORT", link).run(|world| {
            let rank = world.rank();
            let groups =
                [world.split(rank / 2, rank), world.split(rank % 2, 9 - rank), world.duplicate()];
            thread::scope(|threads| {
                for (seed, group) in (0..).zip(groups) {
                    threads.spawn(move || {
                        let mut group = group.unwrap();
                        program(&mut group, &Host::Either, Dice(seed), 30, 100_000);
                        group.close().unwrap();
                    });
                }
                program(world, &Host::Either, Dice(9), 30, 100_000);
            });
        });
    }
}

#[test]
fn a_group_shares_the_pool_and_may_outlive_its_parent() {
    Job::of(2).run_bare(|_| {
        let mut parent = Communicator::from_env().unwrap();
        let (mut data, mut child) =
            (parent.alloc::<u64>(1 << 18).unwrap(), parent.duplicate().unwrap());
        parent.close().unwrap();
        data.fill(4);
        child.allreduce_in_place(&mut data, Op::Sum).unwrap();
        let stats = child.stats();
        assert!(data.iter().all(|&sum| sum == 8) && stats.copied_bytes < stats.sent_bytes / 100);
    });
}

#[test]
fn a_mismatch_in_one_group_leaves_the_others_alone() {
    Job::of(4).run(|world| {
        let (rank, mut pair) = (world.rank(), world.split(world.rank() / 2, 0).unwrap());
        let outcome = pair.allreduce_in_place(&mut vec![1; 1 + rank / 3], Op::Sum);
        match rank {
            0 | 1 => outcome.unwrap(),
            _ => drop(assert_fails(outcome, ErrorKind::Mismatch, &["1 i32", "2 i32"])),
        }
        world.barrier().unwrap();
    });
}

#[test]
fn a_thousand_groups_leak_nothing() {
    fn holdings() -> [usize; 3] {
        let entries = |folder| std::fs::read_dir(folder).unwrap().count();
        let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
        [entries("/proc/self/fd"), entries("/proc/self/task"), maps.matches("ibcomm-").count()]
    }
    Job::of(2).run(|world| {
        let mut cycle = |groups| {
            for _ in 0..groups {
                let mut group = world.duplicate().unwrap();
                assert_eq!(
                    group.start_allreduce_in_place(vec![1], Op::Sum).unwrap().wait().unwrap(),
                    [2]
                );
            }
            world.barrier().unwrap();
            (holdings(), crate::resources::live_bytes())
        };
        let ((before, bytes_before), (after, bytes_after)) = (cycle(10), cycle(1000));
        // A peer's inquiry may hold one connection just now.
        assert!(after[0] <= before[0] + 2 && after[1..] == before[1..], "{before:?} {after:?}");
        assert!(bytes_after < bytes_before + 16_000, "{bytes_before} {bytes_after}");
    });
}
