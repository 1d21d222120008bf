//! Calls and settings that are refused.

use ibcomm::{Communicator, ErrorKind, Op};

use crate::harness::{Job, assert_fails};

#[test]
fn a_refused_call_leaves_the_communicator_usable() {
    Job::of(2).set("IBCOMM_CHUNKSIZE", 12).run(|comm| {
        let refused = |result, words: &[&str]| {
            assert_fails(result, ErrorKind::InvalidArgument, words);
        };
        refused(comm.allreduce(&[1, 2], &mut [0], Op::Sum), &["has 1 elements", "must have 2"]);
        refused(comm.allreduce_in_place(&mut [1_i32], Op::Avg), &["avg", "i32"]);
        refused(comm.allreduce_in_place(&mut [1_f32], Op::Xor), &["xor", "f32"]);
        refused(comm.allreduce_in_place(&mut [1_f64], Op::Sum), &["IBCOMM_CHUNKSIZE=12", "f64"]);
        refused(comm.broadcast(&mut [1], 2), &["no rank 2"]);
        refused(comm.send(&[1], usize::MAX), &["no rank"]);
        refused(comm.allgather(&[1, 2], &mut [0; 3]), &["output has 3", "must have 4", "2 ranks"]);
        refused(comm.alltoall_in_place(&mut [0; 3]), &["3 elements", "2 ranks cannot share"]);
        refused(comm.reduce_scatter(&[1; 3], &mut [0], Op::Sum), &["input has 3", "must have 2"]);
        refused(comm.gather_uneven(&[1], &mut [0], &[1], 0), &["1 counts for 2 ranks"]);
        refused(comm.allgather_uneven(&[1], &mut [0; 4], &[2, 2]), &["input has 1", "counts"]);
        refused(comm.allgather_uneven(&[1], &mut [0], &[usize::MAX; 2]), &["add up"]);
        refused(comm.alltoall_uneven(&[1; 2], &mut [0; 4], &[1; 2], &[2; 2]), &["itself 1"]);
        refused(comm.sendrecv(&[1], &mut [0], 0, 7), &["no rank 7"]);
        assert!(comm.alloc::<u64>(usize::MAX).is_err());

        let mut total = [1];
        comm.allreduce_in_place(&mut total, Op::Sum).unwrap();
        assert_eq!(total, [2]);
    });
}

fn assert_no_start(job: Job, kind: ErrorKind, words: &[&str]) {
    job.run_bare(|_| drop(assert_fails(Communicator::from_env(), kind, words)));
}

#[test]
fn one_ranks_bad_setting_is_named_on_every_rank() {
    let job = Job::of(3).set_on(1, "IBCOMM_CHUNKSIZE", "lots");
    assert_no_start(job, ErrorKind::InvalidArgument, &["IBCOMM_CHUNKSIZE", "lots"]);
}

#[test]
fn settings_that_must_agree_are_compared() {
    let job = Job::of(3).set_on(2, "IBCOMM_ALGORITHM", " Ring ");
    let words = ["IBCOMM_ALGORITHM=auto", "rank 2 has IBCOMM_ALGORITHM=ring"];
    assert_no_start(job, ErrorKind::Mismatch, &words);
    let job = Job::of(2).set("IBCOMM_CHUNKSIZE", "4 KiB").set_on(0, "IBCOMM_CHUNKSIZE", 4096);
    job.run(|comm| comm.barrier().unwrap());
}

#[test]
fn reproducible_mode_refuses_an_algorithm_that_reorders() {
    let job = Job::of(3).set("IBCOMM_REPRODUCIBLE", 1).set("IBCOMM_ALGORITHM", "ring");
    assert_no_start(job, ErrorKind::InvalidArgument, &["ring", "rank order"]);
}

#[test]
fn a_link_that_was_named_never_falls_back() {
    let job = Job::of(2).set_on(0, "IBCOMM_TRANSPORT", "shm").set_on(1, "IBCOMM_TRANSPORT", "tcp");
    assert_no_start(job, ErrorKind::Transport, &["no link in common", "IBCOMM_TRANSPORT"]);

    let job = Job::of(2).set("IBCOMM_TRANSPORT", "verbs,tcp").set("IBCOMM_HCA", "no_such_adapter");
    let kind = if cfg!(feature = "verbs") { ErrorKind::Transport } else { ErrorKind::Unsupported };
    assert_no_start(job, kind, &["verbs"]);
}

#[test]
fn the_pool_stops_at_its_limit() {
    Job::of(1).set("IBCOMM_MEMORY_POOL_LIMIT", "8M").run(|comm| {
        let first = comm.alloc::<u8>(6 << 20).unwrap();
        assert_fails(comm.alloc::<u8>(6 << 20), ErrorKind::InvalidArgument, &["limit"]);
        drop(first);
        assert_eq!(comm.alloc::<u8>(6 << 20).unwrap().len(), 6 << 20);
    });
}
