//! What a timeout says.

use ibcomm::{Communicator, ErrorKind, Op, Result};
use rustix::process::Signal;

use crate::harness::{Job, assert_fails, await_signal, raise, signal};

/// Only rank 0 has a timeout. It reaches that in its `call`, and every rank that comes back from its
/// own reports the same.
fn check(
    job: Job,
    ranks: usize,
    call: fn(&mut Communicator) -> Result<()>,
    behind: usize,
    words: &[&str],
) {
    job.set_on(0, "IBCOMM_TIMEOUT", "3s").run_bare(|rank| {
        signal(&format!("running {rank}"));
        (0..ranks).for_each(|peer| await_signal(&format!("running {peer}")));
        let mut comm = Communicator::from_env().unwrap();
        comm.allreduce_in_place(&mut [1_i32; 3], Op::Sum).unwrap();
        let outcome = call(&mut comm).and_then(|()| comm.barrier());
        assert_eq!(assert_fails(outcome, ErrorKind::Timeout, words).rank(), Some(behind));
        signal("gave up");
    });
}

#[test]
fn a_timeout_names_the_rank_at_the_far_end_of_a_ring() {
    let call = |comm: &mut Communicator| {
        if comm.rank() == 3 {
            comm.sendrecv_tagged(&[1_u8], &mut [0], 3, 3, 7)?;
            await_signal("gave up");
        }
        comm.allreduce_in_place(&mut vec![1_f32; 60_000], Op::Sum)
    };
    let words = [
        "rank 0 (on ",
        "waited 3s (IBCOMM_TIMEOUT) in call 2, allreduce(60000 f32, sum), for rank 3 (on ",
        "which has made no call since recv(1 u8, from rank 3, tag 7)",
        "the last calls of rank 3:",
        "s ago: call 1, allreduce(3 i32, sum)",
        "the last calls of rank 0:",
    ];
    check(Job::of(6).set("IBCOMM_ALGORITHM", "ring"), 6, call, 3, &words);
}

#[test]
fn a_timeout_follows_a_chain_of_messages() {
    let call = |comm: &mut Communicator| match comm.rank() {
        3 => {
            await_signal("gave up");
            Ok(())
        }
        rank => comm.recv(&mut [0_u64], rank + 1),
    };
    let words = ["a receive of 1 u64, for rank 3", "since call 1", "goes through rank 2"];
    check(Job::of(4).set("IBCOMM_TRANSPORT", "tcp"), 4, call, 3, &words);
}

#[test]
fn a_timeout_names_the_call_in_which_ranks_wait_for_each_other() {
    let call = |comm: &mut Communicator| match comm.rank() {
        2 => comm.recv(&mut [0_u64], 1),
        _ => comm.barrier(),
    };
    let words = ["barrier, for rank 2", "is in a receive of 1 u64, where it waits for rank 1"];
    check(Job::of(3), 3, call, 2, &words);
}

#[test]
fn a_timeout_names_a_rank_that_does_not_answer() {
    let call = |comm: &mut Communicator| match comm.rank() {
        2 => loop {
            raise(Signal::STOP);
        },
        rank => comm.recv(&mut [0_u64], rank + 1),
    };
    check(Job::of(3).losing(2), 3, call, 2, &["for rank 2", "does not answer"]);
}
