//! Non-blocking calls that own their buffers, and scopes that end badly.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::task::{Context, Poll, Wake};
use std::thread::{self, Thread};

use ibcomm::{Communicator, ErrorKind, Op, OwnedBuffer};

use crate::harness::{Job, assert_fails, await_signal, signal};

/// Polls only when it has been woken, so that nothing but the progress thread can end the call.
fn block_on<F: Future>(future: F) -> F::Output {
    struct Unparker(Thread);
    impl Wake for Unparker {
        fn wake(self: Arc<Self>) {
            self.0.unpark();
        }
    }
    let waker = Arc::new(Unparker(thread::current())).into();
    let mut future = std::pin::pin!(future);
    loop {
        match future.as_mut().poll(&mut Context::from_waker(&waker)) {
            Poll::Ready(output) => return output,
            Poll::Pending => thread::park(),
        }
    }
}

/// Signals when it is dropped, with what it then holds.
struct Telltale(Vec<u32>);

// SAFETY: as for the vector.
unsafe impl OwnedBuffer for Telltale {
    type Element = u32;

    fn elements(&mut self) -> &mut [u32] {
        &mut self.0
    }
}

impl Drop for Telltale {
    fn drop(&mut self) {
        signal(&format!("dropped with {}", self.0.iter().min().unwrap()));
    }
}

#[test]
fn many_requests_end_in_any_order_on_any_thread() {
    for link in ["shm", "tcp"] {
        Job::of(3).set("IBCOMM_TRANSPORT", link).run(|comm| {
            let len = |number: usize| 1 + number % 7 * 9000;
            let start = |number| {
                (number, comm.start_allreduce_in_place(vec![number; len(number)], Op::Sum).unwrap())
            };
            let mut requests: Vec<_> = (0..400).map(start).collect();
            let waiters = [0, 1, 2].map(|way| {
                let share = requests.split_off(100 * (3 - way));
                thread::spawn(move || {
                    for (number, request) in share.into_iter().rev() {
                        while way == 0 && !request.test() {
                            thread::yield_now();
                        }
                        let sums = if way == 1 { block_on(request) } else { request.wait() };
                        assert!(sums.unwrap() == vec![3 * number; len(number)]);
                    }
                })
            });
            comm.barrier().unwrap();
            assert!(
                requests.iter().all(|(_, request)| request.test()),
                "they came before the barrier"
            );
            waiters.into_iter().for_each(|waiter| waiter.join().unwrap());
        });
    }
}

#[test]
fn a_call_goes_on_while_its_caller_does_something_else() {
    Job::of(2).run(|comm| {
        let mut data = comm.alloc::<u32>(1 << 20).unwrap();
        data.fill(1);
        if comm.rank() == 0 {
            let request = comm.start_allreduce(data, vec![0; 1 << 20], Op::Sum).unwrap();
            assert!(!request.test());
            signal("started");
            await_signal("done");
            let (input, output) = request.wait().unwrap();
            assert!(input.iter().all(|&one| one == 1) && output.iter().all(|&sum| sum == 2));
        } else {
            await_signal("started");
            comm.allreduce_in_place(&mut data, Op::Sum).unwrap();
            signal("done");
        }
    });
}

#[test]
fn a_request_may_be_dropped_or_forgotten() {
    Job::of(2).run(|comm| {
        if comm.rank() == 0 {
            drop(comm.start_allreduce_in_place(Telltale(vec![1; 100_000]), Op::Sum).unwrap());
            std::mem::forget(comm.start_broadcast(vec![7_u8; 100_000], 0).unwrap());
            signal("started");
            return await_signal("dropped with 2");
        }
        await_signal("started");
        let (mut sums, mut sevens) = (vec![1_u32; 100_000], vec![0_u8; 100_000]);
        comm.allreduce_in_place(&mut sums, Op::Sum).unwrap();
        comm.broadcast(&mut sevens, 0).unwrap();
        assert!(sums == [2; 100_000] && sevens == [7; 100_000]);
    });
}

#[test]
fn a_thread_that_waits_does_not_keep_another_from_starting_calls() {
    Job::of(2).run(|comm| {
        let peer = 1 - comm.rank();
        let request = comm.start_recv(vec![0_u8; 100_000], peer).unwrap();
        let waiter = thread::spawn(move || request.wait().unwrap());
        thread::sleep(std::time::Duration::from_millis(20));
        comm.barrier().unwrap();
        comm.send(&[5_u8; 100_000], peer).unwrap();
        assert!(waiter.join().unwrap() == [5; 100_000]);
    });
}

#[test]
fn every_error_gives_the_buffers_back() {
    Job::of(2).run_bare(|rank| {
        let mut comm = Communicator::from_env().unwrap();
        let refused = comm.start_allreduce(vec![1], vec![2, 3], Op::Sum).unwrap_err();
        assert_eq!(
            (refused.error.kind(), refused.buffers),
            (ErrorKind::InvalidArgument, (vec![1], vec![2, 3]))
        );

        let started = [vec![0_u8; 10 + rank], vec![0; 99]]
            .map(|data| comm.start_allreduce_in_place(data, Op::Or));
        for (started, len) in started.into_iter().zip([10 + rank, 99]) {
            let failed = started.and_then(block_on).unwrap_err();
            assert_eq!((failed.error.kind(), failed.buffers.len()), (ErrorKind::Mismatch, len));
        }
    });
}

#[test]
fn a_request_may_outlive_its_communicator() {
    Job::of(2).run_bare(|rank| {
        let mut comm = Communicator::from_env().unwrap();
        comm.barrier().unwrap();
        if rank == 1 {
            return await_signal("dropped");
        }
        let request = comm.start_recv(vec![0], 1).unwrap();
        drop(comm);
        signal("dropped");
        assert_fails(request.wait().map_err(Into::into), ErrorKind::InvalidArgument, &["dropped"]);
    });
}

#[test]
fn a_scope_that_fails_or_panics_leaves_nobody_waiting() {
    for panics in [false, true] {
        Job::of(2).run_bare(|rank| {
            let (mut comm, mut data) = (Communicator::from_env().unwrap(), [0]);
            if rank == 1 {
                return drop(assert_fails(
                    comm.recv(&mut data, 0),
                    ErrorKind::PeerFailed,
                    &["rank 0"],
                ));
            }
            let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| {
                comm.scope(|scope| {
                    scope.start_recv(&mut data, 1)?;
                    assert!(!panics, "this rank is meant to panic");
                    scope.start_send(&[1], 2).map(drop)
                })
            }));
            assert_eq!(outcome.map(|result| result.is_err()).ok(), (!panics).then_some(true));
            assert!(comm.barrier().is_err());
        });
    }
}

#[test]
fn closing_does_not_hold_up_a_thread_whose_request_has_ended() {
    Job::of(2).run(|world| {
        for _ in 0..20 {
            let mut group = world.duplicate().unwrap();
            let request = group.start_barrier().unwrap();
            thread::scope(|threads| {
                let is_first = world.rank() == 0;
                let worker = threads.spawn(|| (request.wait().unwrap(), world.barrier().unwrap()));
                if !is_first {
                    worker.join().unwrap();
                }
                group.close().unwrap();
            });
        }
    });
}

#[test]
fn a_thread_that_waits_beside_the_driver_calls_the_hook() {
    Job::of(2).run_bare(|rank| {
        let (home, hook_is_armed) = (thread::current().id(), Arc::new(AtomicBool::new(false)));
        let is_armed = hook_is_armed.clone();
        let hook = move || match is_armed.load(SeqCst) {
            true if thread::current().id() == home => signal("home"),
            true => signal("driving"),
            false => {}
        };
        let mut comm = Communicator::builder().wait_hook(hook).build().unwrap();
        if rank == 1 {
            await_signal("home");
        }
        let [first, second] = [(); 2].map(|()| comm.start_barrier().unwrap());
        hook_is_armed.store(rank == 0, SeqCst);
        let worker = thread::spawn(|| first.wait().unwrap());
        await_signal("driving");
        second.wait().unwrap();
        worker.join().unwrap();
        comm.close().unwrap();
    });
}
