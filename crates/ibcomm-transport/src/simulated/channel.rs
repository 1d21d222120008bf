//! One direction of a simulated link.

use std::collections::VecDeque;

use crate::{Stamp, Ticket};

pub(super) enum Payload {
    /// Empty if only lengths travel.
    Slot(Vec<u8>),
    /// Read as late as can be, so that a sender that touches its loan spoils the result.
    Loan(*const u8),
}

pub(super) struct Message {
    pub(super) stamp: Stamp,
    pub(super) payload: Payload,
    pub(super) len: usize,
    pub(super) taken: usize,
    /// Infinite until it has reached the receiver's rail.
    pub(super) arrival: f64,
}

impl Message {
    /// The bytes that have not been taken.
    pub(super) fn rest(&self) -> *const [u8] {
        let start = match &self.payload {
            Payload::Slot(bytes) => bytes.as_ptr(),
            Payload::Loan(start) => *start,
        };
        std::ptr::slice_from_raw_parts(start.wrapping_add(self.taken), self.len - self.taken)
    }
}

/// A read of a loan that finishes later.
pub(super) struct Read {
    pub(super) source: *const [u8],
    pub(super) target: *mut u8,
    /// How many messages came before the one that it reads.
    pub(super) follows: Ticket,
    pub(super) end: f64,
}

/// Most channels of a large job only ever hold one message.
pub(super) fn push_sparingly<T>(queue: &mut VecDeque<T>, item: T) {
    queue.reserve_exact(usize::from(queue.capacity() == 0));
    queue.push_back(item);
}

#[derive(Default)]
pub(super) struct Channel {
    pub(super) from: usize,
    pub(super) to: usize,
    /// Those not wholly taken, oldest first.
    pub(super) messages: VecDeque<Message>,
    /// How many messages have been sent, have reached the receiver's rail, have been taken, have
    /// had their credit sent, and have had it seen.
    pub(super) sent: Ticket,
    pub(super) reached: Ticket,
    pub(super) taken: Ticket,
    pub(super) released: Ticket,
    pub(super) credited: Ticket,
    /// For each message without a credit, the room that it takes and when the credit arrives.
    pub(super) debts: VecDeque<(usize, f64)>,
    pub(super) owed_bytes: usize,
    pub(super) reads: VecDeque<Read>,
    pub(super) finished_reads: Ticket,
    /// Whether the sender has taken back its loans.
    pub(super) is_revoked: bool,
}

// SAFETY: the pointers are to memory that the links' callers vouch for, not to a thread's own.
unsafe impl Send for Channel {}

impl Channel {
    /// Takes in the credits that have arrived by `now`.
    pub(super) fn collect_credits(&mut self, now: f64) {
        while let Some((bytes, _)) = self.debts.pop_front_if(|&mut (_, arrival)| arrival <= now) {
            self.owed_bytes -= bytes;
            self.credited += 1;
        }
    }

    /// The oldest message, if it has arrived by `now`.
    pub(super) fn next(&self, now: f64) -> Option<&Message> {
        self.messages.front().filter(|message| message.arrival <= now && !self.is_revoked)
    }
}
