//! Finishing loans of private memory once the reader may no longer read the lender's process, as
//! when that has made itself non-dumpable. The reader asks for the rest piece by piece, and the
//! lender copies each. It is slow, but only for loans under way: later messages go in slots.

use std::ops::Range;
use std::ptr;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::ring::{Current, Ring};
use super::system::CELLS;
use crate::{DONE, LinkError, Ticket};

/// What fits in the page that the cells leave unused.
const WORDS: usize = 384;

/// What one end writes.
#[repr(C, align(128))]
pub(super) struct Hatch {
    /// How many pieces this end has asked for. Storing it publishes the ticket and the address.
    pub(super) asked: AtomicU64,
    pub(super) ticket: AtomicU64,
    pub(super) address: AtomicU64,
    /// The last of the other's requests that this end has answered. Storing it publishes the piece.
    pub(super) served: AtomicU64,
    piece: [AtomicU64; WORDS],
}

pub(super) struct Relay {
    /// Whether this end must ask for what it is lent.
    pub(super) is_needed: bool,
    /// What this end has lent, by cell. The peer gets nothing else.
    loans: [(Ticket, Range<u64>); CELLS as usize],
    request: (Ticket, u64),
    asked: u64,
    served: u64,
}

impl Relay {
    pub(super) fn new() -> Self {
        let loans = [const { (DONE, 0..0) }; _];
        Self { is_needed: false, loans, request: (DONE, 0), asked: 0, served: 0 }
    }

    pub(super) fn note_loan(&mut self, ticket: Ticket, address: u64, len: usize) {
        self.loans[(ticket % CELLS) as usize] = (ticket, address..address + len as u64);
    }

    pub(super) fn revoke(&mut self) {
        self.loans.fill((DONE, 0..0));
    }

    /// Asks for the next piece of `current`, and returns it if it has come.
    #[cold]
    pub(super) fn ask(
        &mut self,
        ring: &mut Ring,
        current: Current,
    ) -> Result<Option<Vec<u8>>, LinkError> {
        let ([mine, theirs], request) = (ring.shared.hatches(), (ring.received + 1, current.place));
        if self.request != request {
            (self.request, self.asked) = (request, self.asked + 1);
            mine.ticket.store(request.0, Relaxed);
            mine.address.store(request.1, Relaxed);
            mine.asked.store(self.asked, Release);
            ring.doorbell.ring(&ring.shared);
        }
        if theirs.served.load(Acquire) != self.asked {
            return ring.doorbell.not_yet(None);
        }
        let bytes = theirs.piece.iter().flat_map(|word| word.load(Relaxed).to_ne_bytes());
        Ok(Some(bytes.take(current.incoming.len).collect()))
    }

    /// Answers the peer's request, if it has a new one.
    #[inline]
    pub(super) fn serve(&mut self, ring: &mut Ring) -> Result<(), LinkError> {
        let asked = ring.shared.hatches()[1].asked.load(Acquire);
        if asked == self.served { Ok(()) } else { self.answer(ring, asked) }
    }

    #[cold]
    fn answer(&mut self, ring: &mut Ring, asked: u64) -> Result<(), LinkError> {
        let theirs = ring.shared.hatches()[1];
        let (ticket, address) = (theirs.ticket.load(Relaxed), theirs.address.load(Relaxed));
        let (lent_with, loan) = &self.loans[(ticket % CELLS) as usize];
        if *lent_with != ticket || !loan.contains(&address) || ring.is_consumed(ticket)? {
            return Err(LinkError::Protocol("a request for memory that is not lent"));
        }
        let mut words = [0_u64; WORDS];
        let len = size_of_val(&words).min((loan.end - address) as usize);
        let from = ptr::with_exposed_provenance::<u8>(address as usize);
        // SAFETY: the range lies in a loan that is neither given back nor revoked.
        unsafe { ptr::copy_nonoverlapping(from, words.as_mut_ptr().cast(), len) };
        let mine = ring.shared.hatches()[0];
        mine.piece.iter().zip(words).for_each(|(word, value)| word.store(value, Relaxed));
        self.served = asked;
        mine.served.store(asked, Release);
        ring.doorbell.ring(&ring.shared);
        ring.counters.copied_bytes += len as u64;
        Ok(())
    }
}
