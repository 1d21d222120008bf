//! The promises about results, on host memory.

use ibcomm::{Communicator, Element, LinkKind, Op, bf16, f16};

use crate::data::{assert_same_bits, reduced, wild};
use crate::harness::{Job, is_signalled, signal};
use crate::matrix::{self, each_algorithm, every_call, peers};
use crate::memory::{Call, Host, Memory};

#[test]
fn every_type_and_op_with_every_algorithm() {
    for ranks in [1, 2, 5] {
        Job::of(ranks).run_bare(|_| {
            each_algorithm(Communicator::builder, |comm| {
                matrix::every_type_and_op(comm, &Host::Slices, 531);
            });
        });
    }
}

fn check_link(link: LinkKind, ranks: usize, memory: Host) {
    Job::of(ranks).set("IBCOMM_TRANSPORT", link).run_bare(|_| {
        every_call(&memory, 1200 << 10, |comm| {
            assert!(peers(comm).all(|peer| comm.link_to(peer) == Some(link)));
        });
    });
}

#[test]
fn every_call_over_shared_memory() {
    check_link(LinkKind::Shm, 2, Host::Slices);
    check_link(LinkKind::Shm, 2, Host::Buffers);
    check_link(LinkKind::Shm, 3, Host::Either);
    check_link(LinkKind::Shm, 4, Host::Either);
}

#[test]
fn every_call_over_tcp() {
    check_link(LinkKind::Tcp, 2, Host::Slices);
    check_link(LinkKind::Tcp, 3, Host::Either);
}

#[test]
fn links_mix_in_one_job() {
    Job::of(6).set_on(2, "IBCOMM_TRANSPORT", "tcp").run_bare(|rank| {
        every_call(&Host::Either, 300 << 10, |comm| {
            for peer in peers(comm) {
                let link = if rank == 2 || peer == 2 { LinkKind::Tcp } else { LinkKind::Shm };
                assert_eq!(comm.link_to(peer), Some(link));
            }
        });
    });
}

#[test]
fn eleven_ranks() {
    Job::of(11).run_bare(|_| every_call(&Host::Either, 50 << 10, |_| {}));
}

#[test]
fn tiny_chunks_make_many_windows() {
    for (ranks, chunk) in [(2, 8), (3, 24), (4, 1000)] {
        Job::of(ranks)
            .set("IBCOMM_CHUNKSIZE", chunk)
            .run_bare(|_| every_call(&Host::Either, 9000 + 100 * chunk, |_| {}));
    }
}

#[test]
fn calls_longer_than_the_open_windows() {
    Job::of(2).run(|comm| {
        for memory in [Host::Slices, Host::Buffers] {
            matrix::allreduce::<u64>(comm, &memory, Op::Xor, (5 << 20) + 3);
        }
    });
}

#[test]
fn every_rank_and_every_rerun_gets_the_same_bits() {
    fn check<T: Element>(comm: &mut Communicator, op: Op, len: usize) {
        let input = wild::<T>(comm.rank(), len);
        let first = Host::Slices.apart(comm, Call::Allreduce(op), &input).unwrap();
        let again = Host::Either.in_place(comm, Call::Allreduce(op), &input);
        assert_same_bits(&again, &first, (op, len));
        assert_same_bits(
            &Host::Slices.in_place(comm, Call::Broadcast(0), &first),
            &first,
            (op, len),
        );
    }
    Job::of(6).run_bare(|_| {
        each_algorithm(Communicator::builder, |comm| {
            for (op, len) in [(Op::Sum, 50_001), (Op::Prod, 997), (Op::Avg, 5)] {
                check::<f32>(comm, op, len);
                check::<f16>(comm, op, len);
            }
        });
    });
}

#[test]
fn reproducible_mode_folds_in_rank_order() {
    fn check<T: Element>(comm: &mut Communicator, len: usize) {
        let inputs: Vec<_> = (0..comm.size()).map(|rank| wild::<T>(rank, len)).collect();
        let got = Host::Either.apart(comm, Call::Allreduce(Op::Sum), &inputs[comm.rank()]).unwrap();
        let (expected, input) = (reduced(Op::Sum, &inputs), &inputs[comm.rank()]);
        assert_same_bits(&got, &expected, len);

        let got = Host::Either.in_place(comm, Call::Reduce(Op::Sum, 1), input);
        assert_same_bits(&got, if comm.rank() == 1 { &expected } else { input }, ("reduce", len));
        let part = len / comm.size();
        let own = part * comm.rank()..part * (comm.rank() + 1);
        let got = Host::Either.in_place(
            comm,
            Call::ReduceScatter(Op::Sum, None),
            &input[..part * comm.size()],
        );
        assert_same_bits(&got[own.clone()], &expected[own], ("reduce_scatter", len));
    }
    for (ranks, link) in [(2, "shm"), (4, "tcp"), (5, "shm")] {
        Job::of(ranks).set("IBCOMM_REPRODUCIBLE", 1).set("IBCOMM_TRANSPORT", link).run(|comm| {
            for len in [1, 3, 200, 100_003] {
                check::<f32>(comm, len);
                check::<bf16>(comm, len);
            }
        });
    }
}

#[test]
fn a_rank_that_traps_float_exceptions_gets_none() {
    #[link(name = "m")]
    unsafe extern "C" {
        safe fn feenableexcept(exceptions: libc::c_int) -> libc::c_int;
    }
    /// Invalid operation, division by zero and overflow, as Fortran programs often ask for.
    const TRAPS: libc::c_int = if cfg!(target_arch = "x86_64") { 0b1101 } else { 0b111 };
    Job::of(3).run_bare(|_| {
        feenableexcept(TRAPS);
        let mut comm = Communicator::from_env().unwrap();
        for len in [0, 1, 3000, 1 << 20] {
            let mut data = vec![f32::MAX; len];
            comm.allreduce_in_place(&mut data, Op::Sum).unwrap();
            assert!(data.iter().all(|sum| sum.to_bits() == f32::INFINITY.to_bits()));
        }
        crate::hosts::exercise(&mut comm).and(comm.close()).unwrap();
    });
}

#[test]
fn any_plain_data_is_moved() {
    Job::of(3).run(|comm| {
        let mut pixels = vec![[comm.rank() as u8; 3]; 70_001];
        comm.broadcast(&mut pixels, 2).unwrap();
        assert!(pixels.iter().all(|&pixel| pixel == [2; 3]));
    });
}

#[test]
fn nobody_leaves_a_barrier_before_all_have_come() {
    Job::of(5).run(|comm| {
        for round in 0..20 {
            if comm.rank() == round % 5 {
                std::thread::sleep(std::time::Duration::from_millis(3));
            }
            signal(&format!("{round}-{}", comm.rank()));
            comm.barrier().unwrap();
            assert!((0..5).all(|rank| is_signalled(&format!("{round}-{rank}"))));
        }
    });
}

#[test]
fn a_communicator_moves_between_threads_and_its_buffers_outlive_it() {
    Job::of(2).run_bare(|_| {
        let mut comm = Communicator::from_env().unwrap();
        let mut data = comm.alloc::<i64>(10_000).unwrap();
        assert!(data.iter().all(|&value| value == 0));
        data.fill(3);
        let worker = std::thread::spawn(move || {
            comm.allreduce_in_place(&mut data, Op::Prod).unwrap();
            data
        });
        assert!(worker.join().unwrap().iter().all(|&value| value == 9));
    });
}
