//! The protocol between the two ends of a link: every store and load whose order matters.
//!
//! This module and those that it uses reach the machine only through [`system`](super::system),
//! so that `tests/model` can check these very files with loom.

use std::array;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};

use super::device::{DeviceLoans, DeviceState};
use super::doorbell::Doorbell;
use super::layout::{Carrier, Cell, INLINE_BYTES};
use super::outbox::Outbox;
use super::system::{CELLS, Shared, Socket, fence};
use crate::{Incoming, LinkCounters, LinkError, Stamp, Ticket};

/// The message that is being received.
#[derive(Clone, Copy)]
pub(super) struct Current {
    pub(super) incoming: Incoming,
    pub(super) carrier: Carrier,
    /// Where its rest starts, in the carrier's terms.
    pub(super) place: u64,
}

/// One end of the rings of both directions.
pub(super) struct Ring {
    pub(super) shared: Shared,
    pub(super) doorbell: Doorbell,
    outbox: Outbox,
    pub(super) received: u64,
    pub(super) current: Option<Current>,
    pub(super) device: DeviceState,
    pub(super) counters: LinkCounters,
}

impl Ring {
    pub(super) fn new(shared: Shared, socket: Socket) -> Self {
        Self {
            shared,
            doorbell: Doorbell::new(socket),
            outbox: Outbox::new(),
            received: 0,
            current: None,
            device: DeviceState::default(),
            counters: LinkCounters::default(),
        }
    }

    /// Sends a copy of as many of the `len` bytes as a slot holds, and says how many that is.
    ///
    /// # Safety
    ///
    /// They must be readable.
    #[inline]
    pub(super) unsafe fn send_copy(
        &mut self,
        stamp: Stamp,
        start: *const u8,
        len: usize,
    ) -> Result<Option<usize>, LinkError> {
        let Some(cell) = self.outbox.cell(&self.shared) else { return self.doorbell.not_yet(None) };
        let len = len.min(self.shared.slot_bytes);
        let carrier = if len <= INLINE_BYTES {
            // The peer polls this line, so it is written in one burst, from registers.
            // SAFETY: the caller vouches for the source.
            let words: [u64; INLINE_BYTES / 8] =
                array::from_fn(|at| unsafe { word(start, len, at) });
            cell.words.iter().zip(words).for_each(|(word, value)| word.store(value, Relaxed));
            Carrier::Inline
        } else {
            let Some(offset) = self.outbox.claim_slot(&self.shared, len) else {
                return self.doorbell.not_yet(None);
            };
            // SAFETY: the caller vouches for the source, and the slot has just been claimed.
            unsafe { self.shared.fill_slot(offset, start, len) };
            cell.words[0].store(offset as u64, Relaxed);
            Carrier::Slot
        };
        self.outbox.publish(cell, stamp, carrier, len);
        self.sent(len);
        self.counters.copied_bytes += len as u64;
        Ok(Some(len))
    }

    /// Lends `len` bytes, which are not none and at most [`Carrier::LONGEST`].
    #[inline]
    pub(super) fn lend(
        &mut self,
        stamp: Stamp,
        carrier: Carrier,
        place: u64,
        len: usize,
    ) -> Result<Option<Ticket>, LinkError> {
        let Some(cell) = self.outbox.cell(&self.shared) else { return self.doorbell.not_yet(None) };
        cell.words[0].store(place, Relaxed);
        let ticket = self.outbox.publish(cell, stamp, carrier, len);
        self.sent(len);
        Ok(Some(ticket))
    }

    #[inline]
    fn sent(&mut self, len: usize) {
        self.shared.prepare_to_write(self.outbox.next_cell(&self.shared));
        self.doorbell.ring(&self.shared);
        self.counters.messages += 1;
        self.counters.sent_bytes += len as u64;
    }

    /// Whether the peer has finished with the message that got `ticket`.
    #[inline]
    pub(super) fn is_consumed(&mut self, ticket: Ticket) -> Result<bool, LinkError> {
        if self.outbox.is_consumed(&self.shared, ticket) {
            return Ok(true);
        }
        self.doorbell.not_yet(false)
    }

    /// The cell of the current message, or else of the next.
    #[inline]
    pub(super) fn incoming_cell(&self) -> &Cell {
        self.their_cell(self.received)
    }

    #[inline]
    fn their_cell(&self, message: u64) -> &Cell {
        &self.shared.theirs().cells[(message % CELLS) as usize].0
    }

    /// The current message, after looking for the next if there is none. Each word of its cell is
    /// read once, so the peer cannot change what was checked.
    #[inline(always)]
    pub(super) fn receive(&mut self) -> Result<Option<Current>, LinkError> {
        if self.current.is_some() {
            return Ok(self.current);
        }
        let cell = self.incoming_cell();
        if cell.number.load(Acquire) != (self.received + 1) as u32 {
            return self.doorbell.not_yet(None);
        }
        let (carrier, len) = Carrier::unpack(cell.shape.load(Relaxed))
            .ok_or(LinkError::Protocol("a message of an unknown kind"))?;
        let place = if carrier == Carrier::Inline { 0 } else { cell.words[0].load(Relaxed) };
        let room = match carrier {
            Carrier::Inline => INLINE_BYTES,
            _ if len == 0 => return Err(LinkError::Protocol("an empty slot or loan")),
            Carrier::Slot => self.shared.ring_bytes,
            Carrier::Device => self.device.accepted.as_ref().map_or(0, |&(_, len)| len),
            // These are checked as they are read.
            Carrier::Pool | Carrier::Process => isize::MAX as usize,
        };
        if place.checked_add(len as u64).is_none_or(|end| end > room as u64) {
            return Err(LinkError::Protocol("a message outside the memory that holds it"));
        }
        if carrier == Carrier::Slot {
            self.shared.prepare_to_read_slot(place as usize, len);
            // A full slot seldom comes alone.
            if len == self.shared.slot_bytes {
                self.shared.prepare_to_read(self.their_cell(self.received + 1));
            }
        }
        let stamp = Stamp(cell.stamp.each_ref().map(|word| word.load(Relaxed)));
        self.current = Some(Current { incoming: Incoming::new(stamp, len), carrier, place });
        Ok(self.current)
    }

    /// Takes `len` bytes of the current message, and confirms that they were the peer's.
    #[inline]
    pub(super) fn consume(&mut self, len: usize) -> Result<(), LinkError> {
        match self.current {
            Some(Current { incoming, carrier, .. }) if len <= incoming.len => match carrier {
                Carrier::Inline | Carrier::Slot => {}
                Carrier::Pool | Carrier::Process => self.confirm_loans()?,
                Carrier::Device => DeviceLoans(self).give_back(len)?,
            },
            _ => return Err(LinkError::Protocol("more was consumed than had been viewed")),
        }
        self.advance(len);
        Ok(())
    }

    /// Fails if something that was read from a loan before now may not have been the peer's data.
    #[inline]
    pub(super) fn confirm_loans(&self) -> Result<(), LinkError> {
        // As in a sequence lock: the reads of the data come before this read of the flag.
        fence(Acquire);
        match self.shared.theirs().status.revoked.load(Relaxed) {
            0 => Ok(()),
            _ => Err(LinkError::Disconnected),
        }
    }

    /// Moves past `len` bytes of the current message, and past the message if they were its last.
    #[inline]
    pub(super) fn advance(&mut self, len: usize) {
        let Some(current) = &mut self.current else { return };
        let len = len.min(current.incoming.len);
        current.incoming.len -= len;
        current.place += len as u64;
        if current.incoming.len == 0 {
            self.current = None;
            self.received += 1;
            self.shared.mine().consumed.0.store(self.received, Release);
            self.doorbell.ring(&self.shared);
        }
    }

    pub(super) fn revoke(&mut self) {
        self.shared.mine().status.revoked.store(1, Relaxed);
        // The flag comes before the caller's next stores to lent memory, and before its next look
        // at the peer's answer to an offer.
        fence(SeqCst);
        // The peer takes a hang-up to mean that its device memory is no longer open here. Closing
        // that may wait for the whole device, which a failing call must not.
        if self.device.accepted.is_none() {
            DeviceLoans(self).close();
            self.doorbell.socket.hang_up();
        }
    }
}

/// Word number `index` of the `len` bytes at `start`, which are padded with zeros. A `memcpy` and a
/// load of its result would stall, since a CPU cannot forward such stores.
///
/// # Safety
///
/// The bytes must be readable.
#[inline(always)]
unsafe fn word(start: *const u8, len: usize, index: usize) -> u64 {
    let (start, len) = (start.wrapping_add(8 * index), len.saturating_sub(8 * index));
    // SAFETY: `len` bytes are left at `start`.
    unsafe {
        match len {
            8.. => start.cast::<u64>().read_unaligned(),
            _ => (0..len).fold(0, |word, at| word | u64::from(*start.add(at)) << (8 * at)).to_le(),
        }
    }
}
