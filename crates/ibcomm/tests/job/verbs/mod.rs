//! Jobs over a verbs device, which may be Soft-RoCE.

mod counters;
mod driver;
mod faults;

use ibcomm::{Communicator, ErrorKind, LinkKind, Op, bf16};
use ibcomm_testing::skip;

use crate::failures::{Setup, test_setup};
use crate::harness::{Job, assert_fails, is_rank};
use crate::matrix::{self, each_algorithm, every_call, peers};
use crate::memory::Host;

/// More `u32` than a link's slots hold.
const LONG: usize = 120_000;

/// Whether there is a device. If not, the test is skipped.
fn exists() -> bool {
    let open = || Communicator::builder().transport([LinkKind::Verbs]).build();
    is_rank() || open().map_err(|why| skip("verbs", why)).is_ok()
}

fn over_verbs(ranks: usize) -> Job {
    Job::of(ranks).set("IBCOMM_TRANSPORT", "verbs").set("IBCOMM_WORK_GPU_MEMORY_SIZE", "8M")
}

/// A job whose ranks use only verbs, if there is a device.
pub fn job(ranks: usize) -> Option<Job> {
    exists().then(|| over_verbs(ranks))
}

pub fn setup<M>(memory: fn(usize) -> M) -> Option<Setup<M>> {
    exists().then_some(Setup { job: over_verbs, memory, long: LONG })
}

test_setup!(buffers, setup(|_| Host::Buffers));

#[test]
fn every_call_on_three_ranks() {
    let Some(job) = job(3) else { return };
    job.run_bare(|_| {
        every_call(&Host::Either, 200 << 10, |comm| {
            assert!(peers(comm).all(|peer| comm.link_to(peer) == Some(LinkKind::Verbs)));
        });
    });
}

#[test]
fn all_three_links_mix_in_one_job() {
    let Some(job) = job(4) else { return };
    let links = ["shm,verbs,tcp", "shm,tcp", "verbs,tcp", "shm,verbs,tcp"];
    let job = (0..4).fold(job, |job, rank| job.set_on(rank, "IBCOMM_TRANSPORT", links[rank]));
    job.run_bare(|rank| {
        each_algorithm(Communicator::builder, |comm| {
            matrix::allreduce::<bf16>(comm, &Host::Either, Op::Sum, 50_001);
            match rank {
                1 => assert_eq!(comm.link_to(0), Some(LinkKind::Shm)),
                2 => assert_eq!(
                    [0, 1].map(|peer| comm.link_to(peer).unwrap()),
                    [LinkKind::Verbs, LinkKind::Tcp]
                ),
                _ => {}
            }
        });
    });
}

#[test]
fn a_gid_that_does_not_exist_is_named() {
    let Some(job) = job(2) else { return };
    job.set("IBCOMM_GID_INDEX", 250).run_bare(|_| {
        assert_fails(Communicator::from_env(), ErrorKind::Transport, &["GID", "250"]);
    });
}
