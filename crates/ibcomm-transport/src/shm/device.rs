//! Lending device memory to a rank on the same host.
//!
//! A rank offers one allocation, once. After the peer has accepted it, messages may name ranges
//! of it. The peer's kernels read those later, so it gives them back apart from the messages.

use std::error::Error;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};

use super::layout::Carrier;
use super::ring::Ring;
use super::system::fence;
use crate::{LinkError, Stamp, Ticket};

/// Device memory that a peer may open.
#[derive(Clone, Copy, Debug)]
pub struct Offer {
    /// The driver's handle.
    pub handle: [u8; 96],
    /// The length in bytes, from one to `isize::MAX`.
    pub len: usize,
}

/// What has become of an [`Offer`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u32)]
pub enum Answer {
    /// The peer has not looked at it.
    None,
    /// The peer is opening it.
    Opening,
    /// The peer has it open.
    Open,
    /// The peer could not open it, or has closed it.
    Closed,
}

/// Fetches lent device memory for a receiver that wants the bytes on the host.
pub trait DeviceReader: Send + Sync {
    /// Copies from `offset` in the accepted offer, and returns when the copy is complete.
    ///
    /// # Safety
    ///
    /// `to` must be writable for `len` bytes, and the range must lie in the offer.
    unsafe fn read(
        &self,
        offset: usize,
        to: *mut u8,
        len: usize,
    ) -> Result<(), Box<dyn Error + Send + Sync>>;
}

#[derive(Default)]
pub(super) struct DeviceState {
    /// The reader of the peer's offer, and the offer's length.
    pub(super) accepted: Option<(Arc<dyn DeviceReader>, usize)>,
    has_answered: bool,
    /// Bytes that this end has ever lent, and ever given back.
    lent: u64,
    returned: u64,
}

/// The device side of a shared-memory link.
pub struct DeviceLoans<'a>(pub(super) &'a mut Ring);

impl DeviceLoans<'_> {
    /// Offers memory to the peer. Call it at most once.
    pub fn offer(&mut self, offer: &Offer) {
        let device = &self.0.shared.mine().device;
        for (word, bytes) in device.handle.iter().zip(offer.handle.as_chunks().0) {
            word.store(u64::from_ne_bytes(*bytes), Relaxed);
        }
        device.offered_len.store(offer.len as u64, Release);
    }

    /// The peer's answer to this end's offer.
    pub fn answer(&self) -> Answer {
        let answer = self.0.shared.theirs().device.answer.load(Acquire);
        let live = [Answer::None, Answer::Opening, Answer::Open];
        live.get(answer as usize).copied().unwrap_or(Answer::Closed)
    }

    /// Once this link is revoked: whether the peer cannot have this end's offer open.
    pub fn offer_is_released(&mut self) -> bool {
        matches!(self.answer(), Answer::None | Answer::Closed) || self.0.doorbell.listen()
    }

    /// The peer's offer, once. The caller must then [`accept`](Self::accept) or
    /// [`close`](Self::close) it.
    pub fn claim_offer(&mut self) -> Option<Offer> {
        let len = self.0.shared.theirs().device.offered_len.load(Relaxed) as usize;
        if len == 0 || self.0.device.has_answered {
            return None;
        }
        // Either the peer sees this answer and keeps its memory, or this end sees it revoke.
        // The fence also acquires the handle.
        self.reply(Answer::Opening);
        fence(SeqCst);
        if self.0.confirm_loans().is_err() || len > isize::MAX as usize {
            self.reply(Answer::Closed);
            return None;
        }
        let words = &self.0.shared.theirs().device.handle;
        Some(Offer { handle: bytemuck::cast(words.each_ref().map(|word| word.load(Relaxed))), len })
    }

    /// Lets the peer lend from the `len` bytes that `reader` has open.
    pub fn accept(&mut self, reader: Arc<dyn DeviceReader>, len: usize) {
        self.0.device.accepted = Some((reader, len));
        self.reply(Answer::Open);
    }

    /// Drops the reader, and says that the peer's offer is not open. No other handle may be left.
    pub fn close(&mut self) {
        self.0.device.accepted = None;
        self.reply(Answer::Closed);
    }

    fn reply(&mut self, answer: Answer) {
        self.0.device.has_answered = true;
        self.0.shared.mine().device.answer.store(answer as u32, Release);
    }

    /// Lends a range of this end's open offer, which is not empty and at most 256 MiB.
    pub fn lend(
        &mut self,
        stamp: Stamp,
        offset: usize,
        len: usize,
    ) -> Result<Option<Ticket>, LinkError> {
        Ok(self.0.lend(stamp, Carrier::Device, offset as u64, len)?.map(|_| {
            self.0.device.lent += len as u64;
            self.0.device.lent
        }))
    }

    /// Whether the loan with this ticket has been given back.
    pub fn is_returned(&mut self, ticket: Ticket) -> Result<bool, LinkError> {
        if self.0.shared.theirs().device.returned.load(Acquire) >= ticket {
            return Ok(true);
        }
        self.0.doorbell.not_yet(false)
    }

    /// If the message that `peek` showed is a device loan, where its rest starts in the offer.
    pub fn incoming_offset(&self) -> Option<usize> {
        let current = self.0.current.filter(|current| current.carrier == Carrier::Device)?;
        Some(current.place as usize)
    }

    /// Takes the next `len` bytes of that message, without giving them back.
    pub fn borrow(&mut self, len: usize) {
        self.0.advance(len);
    }

    /// Gives back the oldest `len` borrowed bytes, and confirms that they were the peer's.
    pub fn give_back(&mut self, len: usize) -> Result<(), LinkError> {
        self.0.confirm_loans()?;
        self.0.device.returned += len as u64;
        self.0.shared.mine().device.returned.store(self.0.device.returned, Release);
        self.0.doorbell.ring(&self.0.shared);
        Ok(())
    }
}
