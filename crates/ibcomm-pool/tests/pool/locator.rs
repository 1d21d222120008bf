//! Recognising pool memory by its address.

use std::ptr;

use ibcomm_pool::internal::Locator;

use crate::support::{Ledger, MIB, SEGMENT, pool};

#[test]
fn a_location_is_where_the_bytes_are_in_the_file() {
    let pool = pool(64 * MIB);
    let mut locator = Locator::new(pool.clone());
    let mut buffers = Vec::new();
    for (mark, len) in (1..).zip([100, 3 * MIB, 200, 4 * MIB]) {
        let mut buffer = pool.alloc::<u8>(len).unwrap();
        buffer[77] = mark;
        buffers.push((mark, buffer));
        for (mark, buffer) in &buffers {
            let location = locator.locate(buffer[77..].as_ptr(), buffer.len() - 77).unwrap();
            assert_eq!(
                locator.locate(buffer.as_ptr(), buffer.len()).unwrap().advanced(77),
                location
            );
            let mut byte = [0];
            rustix::io::pread(pool.file(), &mut byte, location.offset).unwrap();
            assert_eq!((byte, location.keys), ([*mark], None));
        }
    }
}

#[test]
fn other_memory_is_not_located() {
    let (pool, other) = (pool(SEGMENT), pool(SEGMENT));
    let mut locator = Locator::new(pool.clone());
    assert_eq!(locator.locate(ptr::null(), 0), None);
    let (_ours, theirs, heap) =
        (pool.alloc::<u8>(8).unwrap(), other.alloc::<u8>(8).unwrap(), Box::new([0_u8; 8]));
    for start in [
        theirs.as_ptr(),
        heap.as_ptr(),
        [0_u8; 8].as_ptr(),
        ptr::null(),
        ptr::without_provenance(usize::MAX),
    ] {
        assert_eq!(locator.locate(start, 8), None);
    }
}

#[test]
fn a_range_must_lie_wholly_in_one_segment() {
    let pool = pool(SEGMENT);
    let buffer = pool.alloc::<u8>(SEGMENT).unwrap();
    let mut locator = Locator::new(pool);
    let mut found =
        |offset: isize, len| locator.locate(buffer.as_ptr().wrapping_offset(offset), len).is_some();
    let end = SEGMENT as isize;
    assert!(found(0, SEGMENT) && found(end - 1, 1));
    assert!(!found(-1, 2) && !found(1, SEGMENT) && !found(end, 1) && !found(1, usize::MAX));
}

#[test]
fn a_replaced_segment_has_its_new_keys() {
    let (_ledger, pool) = Ledger::with_pool(2 * SEGMENT);
    let mut locator = Locator::new(pool.clone());
    let small = pool.alloc::<u8>(SEGMENT).unwrap();
    let old_keys = small.keys();
    assert_eq!(locator.locate(small.as_ptr(), SEGMENT).unwrap().keys, old_keys);
    drop(small);

    let large = pool.alloc::<u8>(2 * SEGMENT).unwrap();
    assert_ne!(large.keys(), old_keys);
    for half in large.chunks(SEGMENT) {
        assert_eq!(locator.locate(half.as_ptr(), SEGMENT).unwrap().keys, large.keys());
    }
}

#[test]
fn a_released_segment_is_forgotten_even_if_growth_then_fails() {
    let (ledger, pool) = Ledger::with_pool(2 * SEGMENT);
    let mut locator = Locator::new(pool.clone());
    let start = pool.alloc::<u8>(1).unwrap().as_ptr();
    assert!(locator.locate(start, 1).is_some());
    ledger.books().refuses = true;
    assert!(pool.alloc::<u8>(2 * SEGMENT).is_err());
    assert_eq!(locator.locate(start, 1), None);
}
