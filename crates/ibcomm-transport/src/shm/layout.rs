//! The memory that the two ends of a link share.
//!
//! Each end writes only its own half, and never reads it back. It trusts no length or offset in
//! the other.

use super::system::{AtomicU32, AtomicU64, CELLS};

/// A payload up to this size shares the cache line of its flag.
pub(super) const INLINE_BYTES: usize = 32;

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
#[derive(Default)]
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
#[derive(Default)]
#[repr(C, align(128))]
pub(super) struct Padded<T>(pub(super) T);

/// What changes rarely, so that the peer can check it on every message without a cache miss.
#[derive(Default)]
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
#[derive(Default)]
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
    /// How fast this end reads the other's slots, and its private memory. They are only hints.
    pub(super) read_paces: Padded<[AtomicU32; 2]>,
    pub(super) cells: [Padded<Cell>; CELLS as usize],
}
