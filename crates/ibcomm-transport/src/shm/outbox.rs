//! The sending side's account of its cells and its ring.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::layout::{Carrier, Cell};
use super::system::{CELLS, Shared};
use crate::{Stamp, Ticket};

const CACHE_LINE: usize = 64;

pub(super) struct Outbox {
    sent: u64,
    /// The peer's count of finished messages, read only when it matters: the read is a cache miss.
    consumed: u64,
    /// Ring bytes ever claimed, and ever freed.
    claimed: u64,
    freed: u64,
    /// For each cell, `claimed` as it was when the cell was sent.
    claimed_by: [u64; CELLS as usize],
}

impl Outbox {
    pub(super) fn new() -> Self {
        Self { sent: 0, consumed: 0, claimed: 0, freed: 0, claimed_by: [0; CELLS as usize] }
    }

    #[inline]
    fn refresh(&mut self, shared: &Shared) {
        let consumed = shared.theirs().consumed.0.load(Acquire).min(self.sent);
        if consumed > self.consumed {
            self.consumed = consumed;
            self.freed = self.claimed_by[((consumed - 1) % CELLS) as usize];
        }
    }

    /// Whether the peer has finished with the message that got `ticket`.
    #[inline]
    pub(super) fn is_consumed(&mut self, shared: &Shared, ticket: Ticket) -> bool {
        if self.consumed < ticket {
            self.refresh(shared);
        }
        self.consumed >= ticket
    }

    /// The next message's cell, if it is free.
    #[inline]
    pub(super) fn cell<'a>(&mut self, shared: &'a Shared) -> Option<&'a Cell> {
        let last_user = (self.sent + 1).saturating_sub(CELLS);
        self.is_consumed(shared, last_user).then_some(self.next_cell(shared))
    }

    #[inline]
    pub(super) fn next_cell<'a>(&self, shared: &'a Shared) -> &'a Cell {
        &shared.mine().cells[(self.sent % CELLS) as usize].0
    }

    /// Claims `len` bytes in one piece, at most half the ring, and returns their offset.
    #[inline]
    pub(super) fn claim_slot(&mut self, shared: &Shared, len: usize) -> Option<usize> {
        let (ring, len) = (shared.ring_bytes as u64, len.next_multiple_of(CACHE_LINE) as u64);
        let offset = self.claimed & (ring - 1);
        let start = if offset + len > ring { self.claimed + (ring - offset) } else { self.claimed };
        if start + len > self.freed + ring {
            self.refresh(shared);
            if start + len > self.freed + ring {
                return None;
            }
        }
        self.claimed = start + len;
        Some((start & (ring - 1)) as usize)
    }

    /// Publishes `cell`, whose words are already written.
    #[inline]
    pub(super) fn publish(
        &mut self,
        cell: &Cell,
        stamp: Stamp,
        carrier: Carrier,
        len: usize,
    ) -> Ticket {
        self.claimed_by[(self.sent % CELLS) as usize] = self.claimed;
        self.sent += 1;
        for (word, value) in cell.stamp.iter().zip(stamp.0) {
            word.store(value, Relaxed);
        }
        cell.shape.store(carrier.pack(len), Relaxed);
        cell.number.store(self.sent as u32, Release);
        self.sent
    }
}
