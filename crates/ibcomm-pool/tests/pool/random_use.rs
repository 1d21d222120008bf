//! Any sequence of allocations and drops keeps the pool's promises.

use std::ops::Range;
use std::thread;

use ibcomm_pool::internal::Locator;
use ibcomm_pool::{Buffer, PoolError};
use proptest::prelude::*;
use proptest::sample::Index;
use proptest::test_runner::RngSeed;

use crate::support::{Ledger, MIB, addresses, is_all, page, pool, resident};

const LIMIT: usize = 9 * MIB;

#[derive(Clone, Debug)]
enum Step {
    Alloc(usize),
    Drop(Index),
}

fn any_step() -> impl Strategy<Value = Step> {
    prop_oneof![
        2 => (0..40_000_usize).prop_map(Step::Alloc),
        1 => (0..4 * MIB).prop_map(Step::Alloc),
        3 => any::<Index>().prop_map(Step::Drop),
    ]
}

fn are_disjoint(mut ranges: Vec<Range<usize>>) -> bool {
    ranges.sort_by_key(|range| range.start);
    ranges.windows(2).all(|pair| pair[0].end <= pair[1].start)
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 40,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn live_buffers_never_overlap(steps in prop::collection::vec(any_step(), 1..80)) {
        let (ledger, pool) = Ledger::with_pool(LIMIT);
        let mut locator = Locator::new(pool.clone());
        let mut live: Vec<(u8, Buffer<u8>)> = Vec::new();
        for (mark, step) in (1..).zip(steps) {
            match step {
                Step::Alloc(len) => match pool.alloc(len) {
                    Ok(mut buffer) => {
                        prop_assert!(buffer.len() == len && is_all(&buffer, 0));
                        buffer.copy_from_slice(&vec![mark; len]);
                        live.push((mark, buffer));
                    }
                    Err(PoolError::Limit { held, .. }) => prop_assert!(held + len + page() > LIMIT),
                    Err(error) => prop_assert!(false, "{error}"),
                },
                Step::Drop(index) if !live.is_empty() => {
                    let (mark, buffer) = live.swap_remove(index.index(live.len()));
                    prop_assert!(is_all(&buffer, mark));
                }
                Step::Drop(_) => {}
            }

            let (mut in_memory, mut in_file, mut in_use) = (Vec::new(), Vec::new(), 0);
            for (_, buffer) in &live {
                let location = locator.locate(buffer.as_ptr(), buffer.len()).unwrap();
                prop_assert_eq!(location.keys, buffer.keys());
                let start = addresses(buffer).start;
                let size = buffer.len().max(1).next_multiple_of(page());
                prop_assert_eq!(location.keys, Some(ledger.keys_of(start..start + size)));
                in_memory.push(start..start + size);
                in_file.push(location.offset as usize..location.offset as usize + size);
                in_use += size;
            }
            prop_assert!(are_disjoint(in_memory) && are_disjoint(in_file));
            let stats = pool.stats();
            prop_assert!(stats.in_use == in_use && stats.held <= LIMIT && stats.held == resident(&pool));
        }
        prop_assert!(live.iter().all(|(mark, buffer)| is_all(buffer, *mark)));
    }
}

#[test]
fn threads_share_a_pool() {
    let pool = pool(64 * MIB);
    thread::scope(|scope| {
        for mark in 1..=4 {
            let pool = &pool;
            scope.spawn(move || {
                for round in 0..200 {
                    let mut buffer = pool.alloc::<u8>(round * 1009 * usize::from(mark)).unwrap();
                    assert!(is_all(&buffer, 0));
                    let marks = vec![mark; buffer.len()];
                    buffer.copy_from_slice(&marks);
                    thread::yield_now();
                    assert!(*buffer == marks);
                }
            });
        }
    });
    assert_eq!(pool.stats().in_use, 0);
}
