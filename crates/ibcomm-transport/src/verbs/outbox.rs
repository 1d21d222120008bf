//! The sending half: room in the peer's ring, and the three ways to send.

use std::collections::VecDeque;
use std::ptr;

use ibcomm_pool::Keys;
use ibcomm_verbs::Span;

use super::connection::{Connection, Mode};
use super::wire::{HEADER, Header, Kind, Loan, MAX_LOAN, MAX_PAYLOAD, Notice, RING, frame_size};
use crate::{DONE, GRAIN, LinkError, Moved, Outgoing, Ticket, Usage};

/// Below this, a copy costs less than waiting for the acknowledgement.
const DIRECT_FROM: usize = 8 << 10;
/// Below this, the receiver's copy costs less than the round trip of its read.
const LEND_FROM: usize = 32 << 10;

#[derive(Clone, Copy)]
enum Way {
    /// Copied into the request, or into the staging area.
    Copy,
    /// Written from the pool into the peer's slots.
    Direct(Keys),
    /// Read from the pool by the peer.
    Lend(Keys),
}

impl Way {
    /// The way to send the start of `message`, and how many bytes go that way.
    #[inline]
    fn of(message: &Outgoing) -> (Self, usize) {
        let len = message.len;
        match message.pooled.and_then(|location| location.keys).filter(|_| message.may_lend) {
            Some(keys) if len >= LEND_FROM && message.usage != Usage::Reduce => {
                (Self::Lend(keys), cut(len, MAX_LOAN))
            }
            Some(keys) if len >= DIRECT_FROM => (Self::Direct(keys), cut(len, MAX_PAYLOAD)),
            _ => (Self::Copy, len.min(MAX_PAYLOAD)),
        }
    }
}

/// At most `most` of `len` bytes, leaving no rest so short that it would be copied.
fn cut(len: usize, most: usize) -> usize {
    match len.saturating_sub(most) {
        0 => len,
        1..LEND_FROM => (len / 2).next_multiple_of(GRAIN),
        _ => most,
    }
}

/// The frames that occupy the peer's ring. Positions count on past its end.
struct Ring {
    window: usize,
    /// Where each frame without a credit ends.
    ends: VecDeque<u64>,
    head: u64,
    tail: u64,
}

impl Ring {
    fn new(window: usize) -> Self {
        Self { window, ends: VecDeque::with_capacity(window), head: 0, tail: 0 }
    }

    /// The offset of `size` bytes for a frame, which never wraps.
    #[inline]
    fn take(&mut self, size: usize) -> Option<usize> {
        let offset = (self.head % RING as u64) as usize;
        let (offset, skipped) =
            if offset + size <= RING { (offset, 0) } else { (0, RING - offset) };
        let end = self.head + (skipped + size) as u64;
        (self.ends.len() < self.window && end - self.tail <= RING as u64).then(|| {
            self.head = end;
            self.ends.push_back(end);
            offset
        })
    }

    #[inline]
    fn free(&mut self, frames: usize) -> Result<(), LinkError> {
        if frames > self.ends.len() {
            return Err(LinkError::Protocol("credits for frames that were never sent"));
        }
        self.tail = self.ends.drain(..frames).next_back().unwrap_or(self.tail);
        Ok(())
    }
}

/// A frame whose bytes are still in the caller's memory. Its ticket is its number.
struct Unfinished {
    frame: Ticket,
    /// The request that writes them, unless they are lent.
    request: Option<u64>,
}

pub(super) struct Outbox {
    ring: Ring,
    sent: u64,
    credited: u64,
    unfinished: VecDeque<Unfinished>,
}

impl Outbox {
    pub fn new(window: usize) -> Self {
        let unfinished = VecDeque::with_capacity(3 * window);
        Self { ring: Ring::new(window), sent: 0, credited: 0, unfinished }
    }

    /// Sends one frame, with `credits`, in one work request.
    ///
    /// # Safety
    ///
    /// As for [`Link::send`](crate::Link::send).
    #[inline]
    pub unsafe fn send(
        &mut self,
        connection: &mut Connection,
        message: &Outgoing,
        credits: usize,
    ) -> Option<Moved> {
        if !connection.has_room() {
            return None;
        }
        let (way, len) = Way::of(message);
        let header = Header { stamp: message.stamp, len: len as u64 };
        let loan;
        let (kind, body, body_len) = match way {
            Way::Lend(keys) => {
                loan = Loan { address: message.start.addr() as u64, key: keys.remote, unused: 0 };
                (Kind::Loan, (&raw const loan).cast(), size_of::<Loan>())
            }
            _ => (Kind::Payload, message.start, len),
        };
        let offset = self.ring.take(frame_size(body_len))?;
        let notice = Notice { kind, offset, credits };
        let key = if let Way::Direct(keys) = way { Some(keys.local) } else { None };
        // SAFETY: the frame's place was just taken. The caller vouches for the message's bytes
        // until the ticket is done, which for a direct write is once the request is.
        let request = unsafe { write_frame(connection, notice, header, body, body_len, key) }?;

        self.sent += 1;
        connection.counters.messages += 1;
        connection.counters.sent_bytes += len as u64;
        if let Way::Copy = way {
            connection.counters.copied_bytes += len as u64;
            return Some(Moved { len, ticket: DONE });
        }
        self.unfinished.push_back(Unfinished { frame: self.sent, request: key.and(Some(request)) });
        Some(Moved { len, ticket: self.sent })
    }

    #[inline]
    pub fn credit(&mut self, frames: usize) -> Result<(), LinkError> {
        self.ring.free(frames)?;
        self.credited += frames as u64;
        Ok(())
    }

    /// Forgets the sends that have finished.
    #[inline]
    pub fn retire(&mut self, connection: &Connection) {
        let finished = |send: &mut Unfinished| match send.request {
            Some(request) if connection.has_completed(request) => true,
            // Until it is acknowledged, a live adapter may read the bytes again to resend them.
            Some(_) if !connection.has_ended() => false,
            _ => send.frame <= self.credited,
        };
        while self.unfinished.pop_front_if(finished).is_some() {}
    }

    #[inline]
    pub fn is_done(&self, ticket: Ticket) -> bool {
        self.unfinished.front().is_none_or(|oldest| ticket < oldest.frame)
    }

    /// Whether the peer is known to have taken every frame.
    pub fn is_all_credited(&self) -> bool {
        self.credited == self.sent
    }
}

/// Writes a frame. Its body is copied, unless it is registered under `key`.
///
/// # Safety
///
/// The notice's place in the ring must be this frame's. The body must be readable, and with a key
/// must stay so until the request has completed.
#[inline]
unsafe fn write_frame(
    connection: &mut Connection,
    notice: Notice,
    header: Header,
    body: *const u8,
    len: usize,
    key: Option<u32>,
) -> Option<u64> {
    let body_span = Span::new(body, len as u32, key.unwrap_or(0));
    if key.is_none() && HEADER + len <= connection.inline_bytes() {
        let spans = [Span::new((&raw const header).cast(), HEADER as u32, 0), body_span];
        // SAFETY: both spans are readable during the call.
        return unsafe {
            connection.write(notice, &spans[..1 + usize::from(len > 0)], Mode::Inline)
        };
    }
    let staging = &connection.memory().staging;
    let place = staging.at(notice.offset);
    // SAFETY: the place is aligned, holds the frame, and is left alone until the frame's credit
    // shows that it has arrived. The caller vouches for the body.
    unsafe {
        place.cast::<Header>().write(header);
        if key.is_some() {
            let spans = [staging.span(notice.offset, HEADER), body_span];
            return connection.write(notice, &spans, Mode::Signalled);
        }
        ptr::copy_nonoverlapping(body, place.add(HEADER), len);
        let mode = if len >= DIRECT_FROM { Mode::Signalled } else { Mode::Quiet };
        connection.write(notice, &[staging.span(notice.offset, HEADER + len)], mode)
    }
}

#[cfg(test)]
mod tests {
    use super::super::inbox::CREDIT_BYTES;
    use super::super::wire::MAX_WINDOW;
    use super::*;

    #[test]
    fn a_cut_leaves_nothing_to_copy() {
        for len in MAX_PAYLOAD - 9..3 * MAX_PAYLOAD {
            let first = cut(len, MAX_PAYLOAD);
            assert!(first <= MAX_PAYLOAD);
            assert!(first == len || first.is_multiple_of(GRAIN) && len - first >= DIRECT_FROM);
        }
    }

    /// The receiver here is as lazy with credits as the real one may be.
    #[test]
    fn frames_never_overlap_and_withheld_credits_never_block() {
        let mut ring = Ring::new(MAX_WINDOW);
        let mut held = Vec::<(usize, usize)>::new();
        for step in 0..100_000_usize {
            let body = (step.wrapping_mul(2_654_435_761) % (MAX_PAYLOAD + 1)) >> (step % 3 * 4);
            let size = frame_size(body);
            let offset = ring.take(size).expect("room");
            assert!(offset + size <= RING);
            assert!(held.iter().all(|&(at, len)| at + len <= offset || offset + size <= at));
            held.push((offset, size));
            if held.iter().map(|&(_, size)| size).sum::<usize>() >= CREDIT_BYTES {
                ring.free(held.drain(..).count()).unwrap();
            }
        }
        assert!(ring.free(held.len() + 1).is_err());
    }
}
