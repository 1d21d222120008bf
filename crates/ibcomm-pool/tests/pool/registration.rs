//! When memory is registered, and when that ends.

use ibcomm_pool::PoolError;

use crate::support::{Ledger, MIB, SEGMENT, addresses, is_all, resident};

#[test]
fn each_segment_is_registered_once() {
    let (ledger, pool) = Ledger::with_pool(64 * MIB);
    assert_eq!(ledger.books().calls, 0);
    let mut buffers: Vec<_> = (0..8).map(|_| pool.alloc::<u8>(SEGMENT / 8).unwrap()).collect();
    assert_eq!(ledger.books().calls, 1);
    buffers.push(pool.alloc(5 * MIB).unwrap());
    assert_eq!((ledger.books().calls, pool.stats().registrations), (2, 2));
    for buffer in &buffers {
        assert_eq!(buffer.keys(), Some(ledger.keys_of(addresses(buffer))));
    }
}

#[test]
fn a_warm_pool_registers_nothing() {
    let (ledger, pool) = Ledger::with_pool(64 * MIB);
    let step = || {
        drop([100, 3 * MIB, MIB, 5 * MIB].map(|len| pool.alloc::<u8>(len).unwrap()));
        drop(pool.alloc::<u8>(4 * MIB).unwrap());
    };
    step();
    let warm = ledger.books().calls;
    (0..5).for_each(|_| step());
    assert_eq!(ledger.books().calls, warm);
}

#[test]
fn phases_of_different_sizes_become_warm_too() {
    let (ledger, pool) = Ledger::with_pool(64 * MIB);
    let step = || {
        drop([3 * MIB; 3].map(|len| pool.alloc::<u8>(len).unwrap()));
        drop(pool.alloc::<u8>(4 * MIB).unwrap());
    };
    (0..2).for_each(|_| step());
    let warm = ledger.books().calls;
    (0..3).for_each(|_| step());
    assert_eq!(ledger.books().calls, warm);
}

#[test]
fn a_failed_registration_says_why_and_leaves_nothing() {
    let (ledger, pool) = Ledger::with_pool(SEGMENT);
    ledger.books().refuses = true;
    for _ in 0..3 {
        let error = pool.alloc::<u8>(SEGMENT).unwrap_err();
        assert!(matches!(error, PoolError::Registration(_)), "{error:?}");
        assert_eq!(error.to_string(), "raise the locked-memory limit");
    }
    assert_eq!((pool.stats(), resident(&pool)), (Default::default(), 0));

    ledger.books().refuses = false;
    assert!(is_all(&pool.alloc(SEGMENT).unwrap(), 0));
}

#[test]
fn a_refused_request_costs_no_warm_memory() {
    let (ledger, pool) = Ledger::with_pool(3 * SEGMENT);
    let _live = pool.alloc::<u8>(SEGMENT).unwrap();
    drop(pool.alloc::<u8>(SEGMENT).unwrap());
    assert!(matches!(pool.alloc::<u8>(3 * SEGMENT), Err(PoolError::Limit { .. })));
    drop(pool.alloc::<u8>(SEGMENT).unwrap());
    assert_eq!(ledger.books().calls, 2);
}

#[test]
fn a_released_segment_is_deregistered() {
    let (ledger, pool) = Ledger::with_pool(2 * SEGMENT);
    drop(pool.alloc::<u8>(1).unwrap());
    let large = pool.alloc::<u8>(2 * SEGMENT).unwrap();
    assert_eq!(ledger.books().live, [(large.keys().unwrap(), addresses(&large))]);
}

#[test]
fn a_registration_lasts_as_long_as_the_last_buffer() {
    let (ledger, pool) = Ledger::with_pool(SEGMENT);
    let buffer = pool.alloc::<u8>(1).unwrap();
    drop(pool);
    assert_eq!(ledger.books().live.len(), 1);
    drop(buffer);
    assert_eq!(ledger.books().live.len(), 0);
}
