//! Reuse, zeroing, the bound and lifetimes.

use std::thread;

use bytemuck::{Pod, Zeroable};
use ibcomm_pool::{Pool, PoolError};

use crate::support::{MIB, SEGMENT, is_all, page, pool, resident};

#[test]
fn a_buffer_is_zeroed_and_starts_on_a_page() {
    let pool = pool(16 * MIB);
    let (_first, second) = (pool.alloc::<u8>(1).unwrap(), pool.alloc::<f64>(1001).unwrap());
    assert_eq!(*second, [0.0; 1001]);
    assert_eq!(second.as_ptr().addr() % page(), 0);
    assert_eq!(second.keys(), None);
    assert_eq!(pool.stats().in_use, page() + 8008_usize.next_multiple_of(page()));
}

#[test]
fn buffers_of_no_bytes_work() {
    let pool = pool(MIB);
    assert!(pool.alloc::<f32>(0).unwrap().is_empty());
    assert_eq!(pool.alloc::<()>(usize::MAX).unwrap().len(), usize::MAX);
    assert_eq!(pool.stats().in_use, 0);
}

#[test]
fn dropped_memory_is_reused_and_zero_again() {
    let pool = pool(16 * MIB);
    let mut first = pool.alloc::<u8>(3 * page()).unwrap();
    first.fill(0xFF);
    let (start, held) = (first.as_ptr(), pool.stats().held);
    drop(first);

    // The first ends inside the used pages, and the second reaches past them.
    let (inside, across) = (pool.alloc::<u8>(5).unwrap(), pool.alloc::<u8>(4 * page()).unwrap());
    assert_eq!((inside.as_ptr(), pool.stats().held), (start, held));
    assert!(is_all(&inside, 0) && is_all(&across, 0));
    drop(inside);
    assert!(is_all(&pool.alloc(page()).unwrap(), 0));
}

#[test]
fn a_segment_that_replaces_a_used_one_is_zero() {
    let pool = pool(16 * MIB);
    pool.alloc::<u8>(SEGMENT).unwrap().fill(0xFF);
    assert!(is_all(&pool.alloc(2 * SEGMENT).unwrap(), 0));
}

#[test]
fn neighbours_merge_in_whatever_order_they_return() {
    for order in [[0, 1, 2], [0, 2, 1], [1, 0, 2], [1, 2, 0], [2, 0, 1], [2, 1, 0]] {
        let pool = pool(4 * page());
        let mut pages = [(); 4].map(|()| Some(pool.alloc::<u8>(page()).unwrap()));
        order.into_iter().for_each(|index| pages[index] = None);
        assert!(pool.alloc::<u8>(3 * page()).is_ok(), "{order:?}");
    }
}

#[test]
fn the_limit_can_be_reached_and_not_passed() {
    let pool = pool(3 * MIB);
    let (first, _second) = (pool.alloc::<u8>(SEGMENT).unwrap(), pool.alloc::<u8>(MIB).unwrap());
    let error = pool.alloc::<u8>(1).unwrap_err();
    assert!(matches!(error, PoolError::Limit { held, limit, .. } if held == limit), "{error:?}");
    assert!(error.to_string().contains("limit of 3145728"), "{error}");
    assert_eq!((pool.stats().held, resident(&pool)), (3 * MIB, 3 * MIB));
    drop(first);
    assert!(pool.alloc::<u8>(1).is_ok());
}

#[test]
fn a_limit_counts_only_its_whole_pages() {
    assert!(matches!(pool(0).alloc::<u8>(0), Err(PoolError::Limit { .. })));
    let pool = pool(2 * page() - 1);
    assert!(matches!(pool.alloc::<u8>(page() + 1), Err(PoolError::Limit { .. })));
    assert!(pool.alloc::<u8>(page()).is_ok());
    assert_eq!(pool.stats().held, page());
}

#[test]
fn idle_segments_make_way_for_a_larger_one() {
    let pool = pool(8 * MIB);
    drop([(); 4].map(|()| pool.alloc::<u8>(SEGMENT).unwrap()));
    assert_eq!(pool.stats().held, 8 * MIB);
    let _large = pool.alloc::<u8>(5 * MIB).unwrap();
    assert_eq!((pool.stats().held, resident(&pool)), (5 * MIB, 5 * MIB));
}

#[test]
fn lengths_that_overflow_are_refused() {
    let unbounded = Pool::builder().limit(usize::MAX).build().unwrap();
    for pool in [pool(MIB), Pool::builder().build().unwrap(), unbounded] {
        for len in [usize::MAX, usize::MAX / 8 + 1, usize::MAX / 8 + 2, usize::MAX / 16 + 1] {
            let error = pool.alloc::<u64>(len).unwrap_err();
            assert!(
                matches!(error, PoolError::Limit { requested, .. } if requested == len as u128 * 8),
                "{error:?}"
            );
        }
        assert!(matches!(pool.alloc::<u8>(usize::MAX), Err(PoolError::Limit { .. })));
        assert!(matches!(pool.reserve(usize::MAX), Err(PoolError::Limit { .. })));
        assert_eq!(pool.stats().held, 0);
    }
}

#[test]
fn an_alignment_above_a_page_is_refused() {
    #[derive(Clone, Copy, Debug, Pod, Zeroable)]
    #[repr(C, align(131072))]
    struct Huge([u8; 131072]);

    assert!(matches!(pool(MIB).alloc::<Huge>(1), Err(PoolError::Alignment(131072))));
}

#[test]
fn reserved_memory_serves_later_buffers() {
    let pool = pool(64 * MIB);
    pool.reserve(0).unwrap();
    assert_eq!(pool.stats().held, 0);
    pool.reserve(6 * MIB).unwrap();
    let _buffers = [MIB, 3 * MIB, 2 * MIB].map(|len| pool.alloc::<u8>(len).unwrap());
    assert_eq!((pool.stats().held, pool.stats().in_use), (6 * MIB, 6 * MIB));
}

#[test]
fn a_buffer_outlives_its_pool_on_another_thread() {
    let mut buffer = pool(MIB).alloc::<u32>(3).unwrap();
    buffer[1] = 7;
    assert_eq!(thread::spawn(move || format!("{buffer:?}")).join().unwrap(), "[0, 7, 0]");
}
