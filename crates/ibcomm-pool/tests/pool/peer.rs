//! Reading a pool through its file, as another process does.

use ibcomm_pool::Pool;
use ibcomm_pool::internal::{Locator, PeerPool};
use rustix::fs::{MemfdFlags, ftruncate, memfd_create};

use crate::support::{MIB, SEGMENT, pool};

fn peer_of(pool: &Pool) -> PeerPool {
    PeerPool::new(pool.file().try_clone_to_owned().unwrap())
}

fn read(peer: &mut PeerPool, offset: u64) -> [u8; 4] {
    // SAFETY: the four bytes are mapped until the next call.
    unsafe { peer.resolve(offset, 4).unwrap().cast::<[u8; 4]>().read_volatile() }
}

#[test]
fn a_peer_follows_the_pool_as_it_grows() {
    let pool = pool(64 * MIB);
    let (mut peer, mut locator) = (peer_of(&pool), Locator::new(pool.clone()));
    let mut tails = Vec::new();
    // The third fits the peer's mapping, which is rounded up; the others need a new one.
    for (mark, len) in (1..).zip([SEGMENT, 3 * MIB, SEGMENT, 10 * MIB]) {
        let mut buffer = pool.alloc::<u8>(len).unwrap();
        buffer[len - 4..].fill(mark);
        tails.push((mark, locator.locate(buffer[len - 4..].as_ptr(), 4).unwrap().offset, buffer));
        for (mark, offset, _) in &tails {
            assert_eq!(read(&mut peer, *offset), [*mark; 4]);
        }
    }
}

#[test]
fn ranges_outside_the_pool_are_refused() {
    let pool = pool(64 * MIB);
    let mut peer = peer_of(&pool);
    assert!(peer.resolve(0, 1).is_err());
    let _buffer = pool.alloc::<u8>(3 * MIB).unwrap();
    let end = 3 * MIB as u64;
    for (offset, len) in
        [(end, 1), (end - 1, 2), (end + 1, 0), (0, usize::MAX), (u64::MAX, 2), (1 << 63, 1 << 63)]
    {
        assert!(peer.resolve(0, 3 * MIB).is_ok());
        let error = peer.resolve(offset, len).unwrap_err();
        assert!(error.to_string().contains("outside"), "{offset}+{len}: {error}");
    }
}

#[test]
fn a_late_reader_survives_the_end_of_the_pool() {
    let pool = pool(SEGMENT);
    let mut peer = peer_of(&pool);
    let mut buffer = pool.alloc::<u8>(4).unwrap();
    buffer.fill(9);
    assert_eq!(read(&mut peer, 0), [9; 4]);
    drop((buffer, pool));
    assert_eq!(read(&mut peer, 0), [0; 4]);
}

#[test]
fn the_file_cannot_shrink_under_a_reader() {
    let pool = pool(SEGMENT);
    pool.reserve(SEGMENT).unwrap();
    assert_eq!(ftruncate(pool.file(), 0), Err(rustix::io::Errno::PERM));
}

#[test]
fn a_file_that_could_shrink_is_refused() {
    let file = memfd_create("unsealed", MemfdFlags::CLOEXEC).unwrap();
    ftruncate(&file, MIB as u64).unwrap();
    let error = PeerPool::new(file).resolve(0, 1).unwrap_err();
    assert!(error.to_string().contains("not sealed"), "{error}");
}
