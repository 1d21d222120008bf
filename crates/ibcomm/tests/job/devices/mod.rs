//! Calls on device memory. What is the same for every kind of device is written once, here.

#[cfg(feature = "cuda")]
mod cuda;
mod failures;
#[cfg(feature = "opencl")]
mod opencl;

use ibcomm::{Communicator, ErrorKind, Op, bf16};

use self::failures::{
    a_busy_stream_is_not_blamed_for_another_communicators_timeout,
    a_failure_is_reported_while_the_stream_is_busy,
};
use crate::data::{assert_same_bits, reduced, wild};
use crate::failures::{Arrays, Setup};
use crate::harness::{Job, assert_fails};
use crate::matrix::{self, each_algorithm, every_call};
use crate::memory::{Call, Host, Memory};
use crate::model::Dice;
use crate::programs::program;

const WORK_MEMORY: &str = "IBCOMM_WORK_GPU_MEMORY_SIZE";

trait Device: Arrays + Stall {
    /// The device of this rank.
    fn of(rank: usize) -> Self;

    /// Whether there is one. If not, the test is skipped.
    fn exists() -> bool;
}

/// What keeps a device, or a call, waiting.
trait Stall {
    /// Holds the stream's later work back until the result is called.
    fn hold(&self) -> Box<dyn FnOnce() + Send>;

    /// How often this process has closed a peer's memory, which may wait for the whole device.
    fn closed_imports() -> Option<u64> {
        None
    }
}

fn setup<D: Device>(job: fn(usize) -> Job) -> Option<Setup<D>> {
    D::exists().then_some(Setup { job, memory: D::of, long: 300_000 })
}

fn over_shm(ranks: usize) -> Job {
    Job::of(ranks).set(WORK_MEMORY, "4M")
}

fn over_tcp(ranks: usize) -> Job {
    over_shm(ranks).set("IBCOMM_TRANSPORT", "tcp")
}

/// Makes `$module`'s session a [`Device`], and a test of each of this module's checks.
macro_rules! test_device {
    ($module:ident) => {
        use ibcomm::$module::{Session, View, ViewMut};

        impl super::Device for Session {
            fn of(rank: usize) -> Self {
                Self::open(rank).unwrap()
            }

            fn exists() -> bool {
                let skip = |why| ibcomm_testing::skip(stringify!($module), why);
                crate::harness::is_rank() || Self::open(0).map_err(skip).is_ok()
            }
        }

        impl crate::memory::Memory for Session {
            fn make<T: ibcomm::Element>(
                &self,
                comm: &mut ibcomm::Communicator,
                order: &crate::memory::Order<'_>,
                [input, output]: [&mut [T]; 2],
            ) -> ibcomm::Result<()> {
                use crate::memory::dispatch;
                let (mut from, mut to) = (self.alloc(input.len())?, self.alloc(output.len())?);
                self.upload(&mut from, input)?;
                self.upload(&mut to, output)?;
                let source = &View::new(&from)?.slice(order.ranges[0].clone())?;
                let target = &mut ViewMut::new(&mut to)?.slice(order.ranges[1].clone())?;
                match order.is_scoped {
                    true => comm.scope(|scope| {
                        dispatch!(started scope.on(self.stream()), order, source, target).map(drop)
                    }),
                    false => dispatch!(blocking comm.on(self.stream()), order, source, target),
                }?;
                self.download(&from, input)?;
                Ok(self.download(&to, output)?)
            }
        }

        struct OnDevice<'a>(&'a Session, ibcomm::$module::Memory<u32>);

        impl crate::failures::Array for OnDevice<'_> {
            fn fill(&mut self, value: u32) {
                let values = vec![value; self.1.len()];
                self.0.upload(&mut self.1, &values).unwrap();
            }

            fn values(&self) -> Vec<u32> {
                let mut values = vec![0; self.1.len()];
                self.0.download(&self.1, &mut values).map(|()| values).unwrap()
            }

            fn make(
                &mut self,
                comm: &mut ibcomm::Communicator,
                flow: crate::failures::Flow,
                meanwhile: Option<&dyn Fn()>,
            ) -> ibcomm::Result<()> {
                crate::failures::make_flow!(comm.on(self.0.stream()), &mut self.1, flow, meanwhile)
            }
        }

        impl crate::failures::Arrays for Session {
            fn array(&self, _: &ibcomm::Communicator, len: usize) -> Box<dyn crate::failures::Array + '_> {
                Box::new(OnDevice(self, self.alloc(len).unwrap()))
            }
        }

        crate::failures::test_setup!(
            over_shared_memory,
            crate::devices::setup::<Session>(crate::devices::over_shm),
            check_reader_that_outsleeps_its_lender
        );
        crate::failures::test_setup!(over_tcp, crate::devices::setup::<Session>(crate::devices::over_tcp));

        #[test]
        fn a_warm_call_takes_no_more_memory() {
            use super::Device;
            if !Session::exists() {
                return;
            }
            crate::harness::Job::of(2).set(super::WORK_MEMORY, "4M").run(|comm| {
                let session = Session::of(comm.rank());
                let mut data = session.alloc::<f32>(2 << 20).unwrap();
                let mut held = |len| {
                    let mut data = ViewMut::new(&mut data).unwrap().slice(..len).unwrap();
                    comm.on(session.stream()).allreduce_in_place(&mut data, ibcomm::Op::Sum).unwrap();
                    comm.stats().pool_bytes
                };
                assert_eq!(held(10), held(2 << 20));
            });
        }

        #[test]
        fn messages_and_collectives_are_outstanding_together() {
            use super::Device;
            if !Session::exists() {
                return;
            }
            crate::harness::Job::of(2).set(super::WORK_MEMORY, "4M").run(|comm| {
                let (session, peer) = (Session::of(comm.rank()), 1 - comm.rank());
                let filled = |value: u32, len| {
                    let mut memory = session.alloc(len).unwrap();
                    session.upload(&mut memory, &vec![value; len]).map(|()| memory).unwrap()
                };
                let (mut on, lens) = (comm.on(session.stream()), [10, 300_000, 20, 5000]);
                let sends = [0, 1, 2, 3].map(|tag| on.start_send_tagged(filled(tag, lens[tag as usize]), peer, tag));
                let sum = on.start_allreduce_in_place(filled(21, 200_000), ibcomm::Op::Sum);
                let receives = [3, 2, 1, 0].map(|tag| (tag, on.start_recv_tagged(filled(9, lens[tag as usize]), peer, tag)));
                for (value, request) in receives.into_iter().chain([(42, sum)]) {
                    let memory = request.unwrap().wait().unwrap();
                    let mut values = vec![0; memory.len()];
                    session.download(&memory, &mut values).unwrap();
                    assert!(values.iter().all(|&got| got == value));
                }
                assert!(sends.into_iter().all(|send| send.unwrap().wait().is_ok()));
            });
        }

        super::test_device!(
            every_type_and_op,
            every_call_over_shared_memory,
            every_call_over_tcp,
            #[cfg(feature = "verbs")]
            every_call_over_verbs,
            calls_far_longer_than_the_work_memory,
            host_and_device_ranks_meet,
            random_programs,
            more_sources_than_one_kernel_takes,
            a_rank_that_is_killed_is_named,
            a_failure_is_reported_while_the_stream_is_busy,
            a_busy_stream_is_not_blamed_for_another_communicators_timeout,
            work_memory_that_cannot_be_had_is_an_error,
        );
    };
    ($($(#[$condition:meta])* $check:ident,)*) => {
        $($(#[$condition])* #[test]
        fn $check() {
            if <Session as super::Device>::exists() {
                super::$check::<Session>();
            }
        })*
    };
}
use test_device;

fn every_type_and_op<D: Device>() {
    Job::of(3).set("IBCOMM_ALGORITHM", "ring").run(|comm| {
        matrix::every_type_and_op(comm, &D::of(comm.rank()), 531);
    });
}

fn every_call_in<D: Device>(job: Job, longest: usize) {
    job.run_bare(|rank| every_call(&D::of(rank), longest, |_| {}));
}

fn every_call_over_shared_memory<D: Device>() {
    every_call_in::<D>(Job::of(1), 100 << 10);
    every_call_in::<D>(Job::of(2).set("IBCOMM_NUM_CUDA_STREAM", 1), 100 << 10);
    every_call_in::<D>(Job::of(3).set(WORK_MEMORY, "16M"), 1 << 20);
}

fn every_call_over_tcp<D: Device>() {
    every_call_in::<D>(Job::of(3).set("IBCOMM_TRANSPORT", "tcp").set(WORK_MEMORY, "16M"), 1 << 20);
}

#[cfg(feature = "verbs")]
fn every_call_over_verbs<D: Device>() {
    if let Some(job) = crate::verbs::job(2) {
        // An emulated guest is slow, and other tests take each algorithm to verbs and to devices.
        job.run_bare(|rank| {
            let (device, mut comm) = (D::of(rank), Communicator::from_env().unwrap());
            matrix::every_call_on(&mut comm, &device, 300 << 10);
            comm.close().unwrap();
        });
    }
}

fn calls_far_longer_than_the_work_memory<D: Device>() {
    Job::of(3).set(WORK_MEMORY, "1M").set("IBCOMM_CHUNKSIZE", "8k").run_bare(|rank| {
        let device = D::of(rank);
        each_algorithm(Communicator::builder, |comm| {
            matrix::allreduce::<bf16>(comm, &device, Op::Sum, (1 << 20) + 1);
        });
    });
}

/// Each rank changes between host and device memory from call to call, out of step with the others.
fn host_and_device_ranks_meet<D: Device>() {
    Job::of(3).set(WORK_MEMORY, "16M").run_bare(|rank| {
        let device = D::of(rank);
        each_algorithm(Communicator::builder, |comm| {
            for (turn, len) in [5, 70_001, 3000, 70_001, 0, 1].into_iter().enumerate() {
                let (input, call) = (wild::<bf16>(rank, len), Call::Allreduce(Op::Sum));
                let on_hosts = Host::Either.apart(comm, call, &input).unwrap();
                let mixed = match (rank + turn) % 3 {
                    0 => Host::Either.apart(comm, call, &input).unwrap(),
                    _ => device.apart(comm, call, &input).unwrap(),
                };
                assert_same_bits(&mixed, &on_hosts, (turn, len));
            }
        });
    });
}

fn more_sources_than_one_kernel_takes<D: Device>() {
    Job::of(10).set("IBCOMM_REPRODUCIBLE", 1).set(WORK_MEMORY, "8M").run(|comm| {
        let device = D::of(comm.rank());
        let inputs: Vec<_> = (0..10).map(|rank| wild::<bf16>(rank, 20_011)).collect();
        let (call, input) = (Call::Allreduce(Op::Avg), &inputs[comm.rank()]);
        for got in [device.apart(comm, call, input).unwrap(), device.in_place(comm, call, input)] {
            assert_same_bits(&got, &reduced(Op::Avg, &inputs), call);
        }
    });
}

fn random_programs<D: Device>() {
    for (seed, ranks) in [(1, 2), (2, 5)] {
        Job::of(ranks).set(WORK_MEMORY, "16M").run(|comm| match comm.rank() {
            3 => program(comm, &Host::Buffers, Dice(seed), 60, 200_000),
            rank => program(comm, &D::of(rank), Dice(seed), 60, 200_000),
        });
    }
}

fn a_rank_that_is_killed_is_named<D: Device>() {
    crate::failures::check_death(Job::of(3).set(WORK_MEMORY, "4M"), 1, 1 << 20, || D::of(0));
}

fn work_memory_that_cannot_be_had_is_an_error<D: Device>() {
    Job::of(2).set_on(1, WORK_MEMORY, "64T").run_bare(|rank| {
        let mut comm = Communicator::from_env().unwrap();
        let outcome = D::of(rank).apart(&mut comm, Call::Allreduce(Op::Sum), &[1_f32]);
        match rank {
            1 => assert_fails(outcome, ErrorKind::Device, &["memory", WORK_MEMORY]),
            _ => assert_fails(outcome, ErrorKind::PeerFailed, &["rank 1", WORK_MEMORY]),
        };
    });
}
