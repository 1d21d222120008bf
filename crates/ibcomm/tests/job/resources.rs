//! What calls take: allocations, pool memory and copies.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use ibcomm::{Communicator, Op, bf16};

use crate::harness::Job;
use crate::matrix::each_algorithm;

thread_local! {
    static ALLOCATIONS: Cell<usize> = const { Cell::new(0) };
}

static LIVE_BYTES: AtomicUsize = AtomicUsize::new(0);

struct Counting;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

// SAFETY: it passes every request on to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        LIVE_BYTES.fetch_add(layout.size(), Relaxed);
        // SAFETY: the caller's contract is the same.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, start: *mut u8, layout: Layout) {
        LIVE_BYTES.fetch_sub(layout.size(), Relaxed);
        // SAFETY: as above.
        unsafe { System.dealloc(start, layout) }
    }
}

pub fn live_bytes() -> usize {
    LIVE_BYTES.load(Relaxed)
}

/// The fewest allocations of several runs: one that has to sleep for a peer may allocate.
fn fewest_allocations(mut run: impl FnMut()) -> usize {
    let count = |_| {
        let before = ALLOCATIONS.get();
        run();
        ALLOCATIONS.get() - before
    };
    (0..30).map(count).min().unwrap()
}

#[test]
fn a_warm_call_allocates_nothing() {
    Job::of(3).run_bare(|_| {
        each_algorithm(Communicator::builder, |comm| {
            for len in [1, 3000, 100_000] {
                let (input, mut output) = (vec![bf16::ONE; len], comm.alloc(len).unwrap());
                let call = || comm.allreduce(&input, &mut output, Op::Sum).unwrap();
                assert_eq!(fewest_allocations(call), 0, "{len}");
            }
        });
    });
}

#[test]
fn warm_messages_and_uneven_calls_allocate_nothing() {
    Job::of(2).run(|comm| {
        let (rank, mut all) = (comm.rank(), vec![0_u8; 100_000]);
        let (mine, counts) = (vec![1; 40_000 + 20_000 * rank], [40_000, 60_000]);
        let calls = || {
            for len in [1, 10, 100, 1000, 40_000] {
                comm.sendrecv(&mine[..len], &mut all[..len], 1 - rank, 1 - rank).unwrap();
                comm.broadcast(&mut all[..len], 1).unwrap();
            }
            comm.allgather_uneven(&mine, &mut all, &counts).unwrap();
        };
        assert_eq!(fewest_allocations(calls), 0);
    });
}

#[test]
fn a_rank_opens_only_the_links_that_it_uses() {
    Job::of(8).set("IBCOMM_ALGORITHM", "ring").run(|comm| {
        assert_eq!(comm.stats().links, 0);
        comm.allreduce_in_place(&mut [1; 100], Op::Sum).unwrap();
        assert_eq!(comm.stats().links, 2);
    });
}

#[test]
fn scratch_memory_is_bounded() {
    Job::of(3).set("IBCOMM_CHUNKSIZE", "16k").run_bare(|_| {
        each_algorithm(Communicator::builder, |comm| {
            let mut held = |len| {
                comm.allreduce_in_place(&mut vec![bf16::ONE; len], Op::Sum).unwrap();
                comm.stats().pool_bytes
            };
            assert_eq!(held(1 << 20), held(8 << 20));
        });
    });
}

#[test]
fn buffers_cross_shared_memory_without_a_copy() {
    Job::of(2).run(|comm| {
        let (input, mut output) = (comm.alloc(1 << 20).unwrap(), comm.alloc(1 << 20).unwrap());
        comm.allreduce::<f32>(&input[3..], &mut output[3..], Op::Sum).unwrap();
        let stats = comm.stats();
        assert_eq!(stats.sent_bytes, size_of_val(&input[3..]) as u64);
        assert!(stats.copied_bytes < stats.sent_bytes / 100, "{stats:?}");
    });
}

#[test]
fn a_closed_communicator_leaves_no_file_or_thread() {
    Job::of(3).run_bare(|_| {
        let files = || std::fs::read_dir("/proc/self/fd").unwrap().count();
        let before = files();
        each_algorithm(Communicator::builder, |comm| {
            comm.allreduce_in_place(&mut comm.alloc::<u8>(100_000).unwrap(), Op::Or).unwrap();
        });
        assert_eq!(files(), before);
        let name = |task: std::fs::DirEntry| std::fs::read_to_string(task.path().join("comm")).ok();
        let tasks = || std::fs::read_dir("/proc/self/task").unwrap().flatten().filter_map(name);
        // A thread stays listed for a moment after it has been joined.
        while tasks().any(|name| name.starts_with("ibcomm-")) {
            std::thread::yield_now();
        }
    });
}
