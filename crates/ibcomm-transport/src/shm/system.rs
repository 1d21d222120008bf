//! All that the [ring](super::ring) needs from the CPU and the kernel. The model checker compiles
//! the ring against its own version of this module.

use std::os::fd::{AsFd, OwnedFd};
pub(super) use std::sync::atomic::{AtomicU32, AtomicU64, fence};
use std::sync::atomic::{Ordering, compiler_fence};
use std::{io, ptr};

use ibcomm_pool::internal::{Mapping, create_file, sealed_len};
use ibcomm_reduce::internal::{
    CACHE_LINE, PREFETCH_BYTES, core_cache_bytes, prefetch, prefetch_for_writing,
};
use rustix::io::Errno;
use rustix::net::{self, RecvFlags, SendFlags, Shutdown};

use super::filler::Filler;
use super::layout::{Cell, Half};
use super::relay::Hatch;
use crate::link::LinkSocket;

/// How many messages may be under way in one direction.
pub(super) const CELLS: u64 = 64;

const HALF_BYTES: usize = (size_of::<Half>() + size_of::<Hatch>()).next_multiple_of(4096);
const RING_BYTES: std::ops::RangeInclusive<usize> = 64 << 10..=1 << 20;
/// What a rank's rings may add up to, if it talks to every rank on its host.
const RING_BUDGET: usize = 8 << 20;
/// The largest slot: the receiver works on one while the sender fills the next.
const SLOT_BYTES: usize = 32 << 10;

/// Which end of a link this is. The two ends must differ.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[expect(missing_docs, reason = "the names are arbitrary")]
pub enum Side {
    First,
    Second,
}

/// One end's view of the shared memory.
pub(super) struct Shared {
    mapping: Mapping,
    mine: usize,
    theirs: usize,
    pub(super) ring_bytes: usize,
    /// The most that a slot holds, which is at most half the ring.
    pub(super) slot_bytes: usize,
    filler: Filler,
}

impl Shared {
    pub(super) fn create(local_ranks: usize) -> io::Result<OwnedFd> {
        let share = RING_BUDGET / local_ranks.clamp(1, RING_BUDGET).next_power_of_two();
        // A ring is reused over and over, so it should take only a part of a core's own cache. But
        // with fewer than four whole slots the two ends would wait for each other.
        let cached = (core_cache_bytes().unwrap_or(1 << 20) / 4).max(4 * SLOT_BYTES);
        let ring_bytes =
            share.min(1 << cached.ilog2()).clamp(*RING_BYTES.start(), *RING_BYTES.end());
        let file = create_file("ibcomm-link")?;
        rustix::fs::ftruncate(&file, 2 * (HALF_BYTES + ring_bytes) as u64)?;
        Ok(file)
    }

    pub(super) fn map(file: &OwnedFd, side: Side) -> io::Result<Self> {
        let part = sealed_len(file.as_fd())? as usize / 2;
        let ring_bytes = part.saturating_sub(HALF_BYTES);
        if !RING_BYTES.contains(&ring_bytes) || !ring_bytes.is_power_of_two() {
            return Err(io::Error::other("the shared memory has the wrong size"));
        }
        let mapping = Mapping::writable(file.as_fd(), 0, 2 * part)?;
        let (mine, theirs) = if side == Side::First { (0, part) } else { (part, 0) };
        let slot_bytes = SLOT_BYTES.min(ring_bytes / 4);
        Ok(Self { mapping, mine, theirs, ring_bytes, slot_bytes, filler: Filler::default() })
    }

    #[inline]
    fn at(&self, offset: usize) -> *mut u8 {
        self.mapping.start().as_ptr().wrapping_add(offset)
    }

    #[inline]
    fn half(&self, offset: usize) -> &Half {
        // SAFETY: `map` checked that a page-aligned half lies at both offsets. A half is all
        // atomics, so any contents are valid and the peer's stores are no data race.
        unsafe { &*self.at(offset).cast() }
    }

    #[inline]
    pub(super) fn mine(&self) -> &Half {
        self.half(self.mine)
    }

    #[inline]
    pub(super) fn theirs(&self) -> &Half {
        self.half(self.theirs)
    }

    /// # Safety
    ///
    /// `from` must be readable for `len` bytes, and the slot must lie in the ring.
    #[inline]
    pub(super) unsafe fn fill_slot(&self, offset: usize, from: *const u8, len: usize) {
        // SAFETY: the caller vouches for both ranges.
        unsafe { self.filler.fill(from, self.at(self.mine + HALF_BYTES + offset), len) };
    }

    /// Starts to take a cell's cache line back from the peer, so that its next use need not wait.
    #[inline]
    pub(super) fn prepare_to_write(&self, cell: &Cell) {
        prefetch_for_writing(ptr::from_ref(cell).cast());
    }

    #[inline]
    pub(super) fn prepare_to_read(&self, cell: &Cell) {
        prefetch(ptr::from_ref(cell).cast());
    }

    /// Asks for the start of a slot, up to where a fold's own prefetching begins.
    #[inline]
    pub(super) fn prepare_to_read_slot(&self, offset: usize, len: usize) {
        let lines = (offset..offset + len.min(PREFETCH_BYTES)).step_by(CACHE_LINE);
        lines.for_each(|line| prefetch(self.their_slot(line)));
    }

    /// This end's, and the other's.
    #[inline]
    pub(super) fn hatches(&self) -> [&Hatch; 2] {
        // SAFETY: as for `half`. A hatch follows each half, and needs no more alignment.
        [self.mine, self.theirs].map(|half| unsafe { &*self.at(half + size_of::<Half>()).cast() })
    }

    #[inline]
    pub(super) fn their_slot(&self, offset: usize) -> *const u8 {
        self.at(self.theirs + HALF_BYTES + offset)
    }

    /// The free half of a fence, whose other half is the peer's [first sleep](crate::link::FIRST_SLEEP):
    /// either this end's later loads see what the peer stored before that sleep, or the peer's
    /// loads after it see this end's earlier stores.
    ///
    /// A CPU lets a load overtake a store only while that store is in flight, for microseconds at
    /// most. A compiler could part them for as long as the thread is preempted.
    #[inline]
    pub(super) fn light_fence(&self) {
        compiler_fence(Ordering::SeqCst);
    }
}

/// A stream to the peer, on which each byte is a ring of its doorbell.
pub(super) struct Socket(pub(super) LinkSocket);

impl Socket {
    #[cold]
    pub(super) fn ring(&self) {
        let _ = net::send(&self.0, &[0], SendFlags::DONTWAIT | SendFlags::NOSIGNAL);
    }

    /// Takes the rings that have come, and says whether the peer has hung up.
    pub(super) fn listen(&self) -> bool {
        // A peer rings once for each sleep. One that floods the socket must not hold this end here.
        for _ in 0..4 {
            match net::recv(&self.0, &mut [0; 64], RecvFlags::DONTWAIT) {
                Ok((1.., _)) | Err(Errno::INTR) => {}
                Err(Errno::AGAIN) => break,
                _ => return true,
            }
        }
        false
    }

    /// Tells the peer that this end has gone. The peer's own exit can still be heard.
    pub(super) fn hang_up(&self) {
        let _ = net::shutdown(&self.0, Shutdown::Write);
    }
}
