//! The memory that the two ends of a link share.
//!
//! Each end writes only its own half, and trusts no length or offset in the other.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::{AtomicU32, AtomicU64};

use ibcomm_pool::internal::{Mapping, create_file, sealed_len};

/// How many messages may be under way in one direction.
pub(super) const CELLS: u64 = 64;
/// A payload up to this size shares the cache line of its flag.
pub(super) const INLINE_BYTES: usize = 32;

const HALF_BYTES: usize = size_of::<Half>().next_multiple_of(4096);
const RING_BYTES: std::ops::RangeInclusive<usize> = 64 << 10..=1 << 20;
/// What a rank's rings may add up to, if it talks to every rank on its host.
const RING_BUDGET: usize = 8 << 20;

/// Where a message's payload is. The cell's first word says where exactly.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u32)]
pub(super) enum Carrier {
    /// In the cell.
    Inline,
    /// At an offset in the sender's ring.
    Slot,
    /// Lent, at an offset in the sender's pool.
    Pool,
    /// Lent, at an address in the sender's process.
    Process,
    /// Lent, at an offset in the device memory that the sender offered.
    Device,
}

impl Carrier {
    const BITS: u32 = 3;
    /// The longest payload that a cell can describe.
    pub(super) const LONGEST: usize = 1 << (31 - Self::BITS);

    #[inline]
    pub(super) fn pack(self, len: usize) -> u32 {
        (len as u32) << Self::BITS | self as u32
    }

    #[inline]
    pub(super) fn unpack(shape: u32) -> Option<(Self, usize)> {
        let all = [Self::Inline, Self::Slot, Self::Pool, Self::Process, Self::Device];
        let carrier = *all.get(shape as usize % (1 << Self::BITS))?;
        Some((carrier, (shape >> Self::BITS) as usize))
    }
}

/// One message. Storing `number` publishes the rest.
#[repr(C, align(64))]
pub(super) struct Cell {
    /// The low bits of how many messages have been sent, this one included.
    pub(super) number: AtomicU32,
    /// The carrier and the length.
    pub(super) shape: AtomicU32,
    pub(super) stamp: [AtomicU64; 3],
    pub(super) words: [AtomicU64; INLINE_BYTES / 8],
}

/// Keeps a value off its neighbours' cache lines, which CPUs fetch in pairs.
#[repr(C, align(128))]
pub(super) struct Padded<T>(pub(super) T);

/// What changes rarely, so that the peer can check it on every message without a cache miss.
#[repr(C, align(128))]
pub(super) struct Status {
    /// Odd while this end sleeps.
    pub(super) sleeps: AtomicU32,
    /// Non-zero once this end's loans no longer stand.
    pub(super) revoked: AtomicU32,
    /// Non-zero if this end can read the other's process.
    pub(super) reads_process: AtomicU32,
    /// A random word in this end's private memory, by which the peer knows its process.
    pub(super) cookie: AtomicU64,
    pub(super) cookie_address: AtomicU64,
}

/// How the two ends agree on lending device memory.
#[repr(C, align(128))]
pub(super) struct DeviceStatus {
    /// The length of this end's exported memory. Storing it publishes the handle.
    pub(super) offered_len: AtomicU64,
    pub(super) handle: [AtomicU64; 12],
    /// This end's answer to the other's offer.
    pub(super) answer: AtomicU32,
    /// How many of the other's lent bytes this end has given back.
    pub(super) returned: AtomicU64,
}

/// What one end writes, apart from its ring.
#[repr(C)]
pub(super) struct Half {
    pub(super) status: Status,
    pub(super) device: DeviceStatus,
    /// How many of the other's messages this end has finished with.
    pub(super) consumed: Padded<AtomicU64>,
    pub(super) cells: [Padded<Cell>; CELLS as usize],
}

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
}

impl Shared {
    pub(super) fn create(local_ranks: usize) -> io::Result<OwnedFd> {
        let share = RING_BUDGET / local_ranks.clamp(1, RING_BUDGET).next_power_of_two();
        let ring_bytes = share.clamp(*RING_BYTES.start(), *RING_BYTES.end());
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
        Ok(Self { mapping, mine, theirs, ring_bytes })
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

    #[inline]
    pub(super) fn my_ring(&self, offset: usize) -> *mut u8 {
        self.at(self.mine + HALF_BYTES + offset)
    }

    #[inline]
    pub(super) fn their_ring(&self, offset: usize) -> *const u8 {
        self.at(self.theirs + HALF_BYTES + offset)
    }
}
