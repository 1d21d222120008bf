//! One direction of a simulated link.

use std::collections::VecDeque;
use std::{io, ptr};

use crate::{LinkError, Stamp, Ticket};

/// What is read from a loan that has been revoked.
const GARBAGE: u8 = 0xdb;

pub(super) enum Payload {
    /// Empty if only lengths travel.
    Slot(Vec<u8>),
    /// Read only when the receiver does, so that a sender that touches its loan spoils the result.
    Loan(*const u8),
    /// A loan that can still be read, as on a real link, but is garbage and is never confirmed.
    Revoked(Vec<u8>),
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
            Payload::Slot(bytes) | Payload::Revoked(bytes) => bytes.as_ptr(),
            Payload::Loan(start) => *start,
        };
        ptr::slice_from_raw_parts(start.wrapping_add(self.taken), self.len - self.taken)
    }
}

/// A read of a loan that an adapter does later, whatever the reader is doing by then.
pub(super) struct Read {
    pub(super) source: *const [u8],
    pub(super) target: *mut u8,
    /// How many messages came before the one that it reads.
    pub(super) follows: Ticket,
    pub(super) end: f64,
    pub(super) has_landed: bool,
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
    /// Whether nothing crosses it any more, in either direction.
    pub(super) is_cut: bool,
    /// When the receiver learns that nothing more will be sent.
    pub(super) end: Option<f64>,
}

// SAFETY: the pointers are to memory that the links' callers vouch for, not to a thread's own.
unsafe impl Send for Channel {}

impl Channel {
    /// Takes in the credits that have arrived by `now`.
    pub(super) fn collect_credits(&mut self, now: f64) {
        while !self.is_cut
            && let Some((bytes, _)) = self.debts.pop_front_if(|&mut (_, arrival)| arrival <= now)
        {
            self.owed_bytes -= bytes;
            self.credited += 1;
        }
    }

    /// The oldest message, if it has arrived by `now`.
    pub(super) fn next(&self, now: f64) -> Option<&Message> {
        self.messages.front().filter(|message| message.arrival <= now && !self.is_cut)
    }

    /// Fails if the receiver knows by `now` that the link has ended, unless what it waits for
    /// `is_under_way` and can still arrive.
    pub(super) fn check(&self, now: f64, is_under_way: bool) -> Result<(), LinkError> {
        match self.end.is_some_and(|end| end <= now) {
            true if self.is_cut => Err(LinkError::system("receive")(io::ErrorKind::BrokenPipe)),
            true if !is_under_way => Err(LinkError::Disconnected),
            _ => Ok(()),
        }
    }

    /// Does the reads that end by `now`.
    pub(super) fn land(&mut self, now: f64, carries_bytes: bool) {
        let is_due = |read: &&mut Read| read.end <= now && !read.has_landed && !self.is_cut;
        for Read { source, target, has_landed, .. } in self.reads.iter_mut().filter(is_due) {
            *has_landed = true;
            // SAFETY: the reader vouches for the target until it has seen the read done, or has
            // revoked its link and so removed the read. A loan that stands has had no credit.
            unsafe {
                match self.is_revoked {
                    _ if !carries_bytes => {}
                    true => target.write_bytes(GARBAGE, source.len()),
                    false => ptr::copy_nonoverlapping(source.cast(), *target, source.len()),
                }
            }
        }
    }

    /// Takes back the sender's loans. Its slots can still be taken.
    pub(super) fn revoke(&mut self, carries_bytes: bool) {
        self.is_revoked = true;
        for Message { payload, len, .. } in &mut self.messages {
            if let Payload::Loan(_) = payload {
                *payload = Payload::Revoked(vec![GARBAGE; if carries_bytes { *len } else { 0 }]);
            }
        }
    }
}
