//! The receiving half: frames in the slots, reads of loans, and the credits owed for both.

use std::collections::VecDeque;
use std::{mem, ptr};

use ibcomm_verbs::{Remote, Span};

use super::connection::{Connection, MAX_READS};
use super::memory::{BOUNCE_SLOT, BOUNCE_SLOTS};
use super::wire::{Frame, HEADER, Notice, RING};
use crate::{DONE, GRAIN, Incoming, LinkError, Moved, Stamp, Target};

/// Credits for this much of the ring don't wait for a frame to ride on. Two thirds of it always
/// hold a full frame, wherever the ring wraps.
pub(super) const CREDIT_BYTES: usize = RING / 3;
/// Long reads are cut up, so that this end's own frames don't queue behind all of one.
const READ_BYTES: usize = 256 << 10;

#[derive(Clone, Copy)]
enum Source {
    /// At this offset in the slots.
    Slot(usize),
    Loan(Remote),
}

/// What is left of a message.
struct Message {
    stamp: Stamp,
    source: Source,
    len: usize,
    frame_size: usize,
}

/// A frame that has been wholly taken, perhaps by reads that are still in flight.
struct Taken {
    last_read: u64,
    frame_size: usize,
    lent: bool,
}

/// Bytes of the first message that are in a bounce slot, or on their way there.
struct Piece {
    offset: usize,
    len: usize,
    read: u64,
}

#[derive(Default)]
struct Owed {
    frames: usize,
    bytes: usize,
    /// The sender is waiting for its memory.
    loan: bool,
}

pub(super) struct Inbox {
    window: usize,
    read_bytes: usize,
    messages: VecDeque<Message>,
    taken: VecDeque<Taken>,
    owed: Owed,
    pieces: VecDeque<Piece>,
    next_bounce_slot: usize,
    reads: VecDeque<u64>,
}

impl Inbox {
    pub fn new(window: usize, max_message: usize) -> Self {
        Self {
            window,
            read_bytes: READ_BYTES.min(max_message / GRAIN * GRAIN),
            messages: VecDeque::with_capacity(window),
            taken: VecDeque::with_capacity(window),
            owed: Owed::default(),
            pieces: VecDeque::with_capacity(BOUNCE_SLOTS),
            next_bounce_slot: 0,
            reads: VecDeque::with_capacity(MAX_READS),
        }
    }

    /// Takes note of a frame. Its header is read once, so the peer can't change what was checked.
    #[inline]
    pub fn arrive(&mut self, connection: &Connection, notice: Notice) -> Result<(), LinkError> {
        if self.messages.len() + self.taken.len() + self.owed.frames >= self.window {
            return Err(LinkError::Protocol("more frames than it had credits for"));
        }
        // SAFETY: the notice was decoded, and these are the slots.
        let frame = unsafe { notice.frame(connection.memory().slots.at(0)) };
        let Frame { stamp, len, loan, size } = frame?;
        let source = loan.map_or(Source::Slot(notice.offset + HEADER), |loan| {
            Source::Loan(Remote { address: loan.address, key: loan.key })
        });
        self.messages.push_back(Message { stamp, source, len, frame_size: size });
        Ok(())
    }

    #[inline]
    pub fn peek(&self) -> Option<Incoming> {
        self.messages.front().map(|&Message { stamp, len, .. }| Incoming { stamp, len })
    }

    #[inline]
    pub fn view(&mut self, connection: &mut Connection) -> Option<*const [u8]> {
        if let Source::Loan(loan) = self.messages.front()?.source {
            self.drop_crumb(connection);
            self.prefetch(connection, loan);
        }
        self.at_hand(connection)
    }

    /// The next bytes of the first message that are in this end's memory.
    #[inline]
    fn at_hand(&self, connection: &Connection) -> Option<*const [u8]> {
        let (message, memory) = (self.messages.front()?, connection.memory());
        let (start, len) = match message.source {
            Source::Slot(offset) => (memory.slots.at(offset), message.len),
            Source::Loan(_) => {
                let piece = self.pieces.front().filter(|it| connection.has_completed(it.read))?;
                let whole = piece.len == message.len;
                let len = if whole { piece.len } else { piece.len / GRAIN * GRAIN };
                (memory.bounce.at(piece.offset), Some(len).filter(|&len| len > 0)?)
            }
        };
        Some(ptr::slice_from_raw_parts(start.cast_const(), len))
    }

    /// Taking an odd length can leave less than a grain in a bounce slot, which is too little to
    /// show. The pieces are then forgotten, and read again from there.
    fn drop_crumb(&mut self, connection: &Connection) {
        let settled = self.pieces.back().is_some_and(|last| connection.has_completed(last.read));
        if settled && self.at_hand(connection).is_none() {
            self.pieces.clear();
        }
    }

    fn prefetch(&mut self, connection: &mut Connection, loan: Remote) {
        let left = self.messages.front().map_or(0, |message| message.len);
        let mut fetched: usize = self.pieces.iter().map(|piece| piece.len).sum();
        while fetched < left && self.pieces.len() < BOUNCE_SLOTS {
            let offset = self.next_bounce_slot * BOUNCE_SLOT;
            let len = BOUNCE_SLOT.min(left - fetched);
            let into = connection.memory().bounce.span(offset, len);
            // SAFETY: slots are used in turn, so no piece is in this one, and it is shown only
            // once the read has completed.
            let read = unsafe { self.post_read(connection, advanced(loan, fetched), into) };
            let Some(read) = read else { break };
            self.pieces.push_back(Piece { offset, len, read });
            self.next_bounce_slot = (self.next_bounce_slot + 1) % BOUNCE_SLOTS;
            fetched += len;
        }
    }

    #[inline]
    pub fn consume(&mut self, connection: &Connection, len: usize) -> Result<(), LinkError> {
        if self.at_hand(connection).is_none_or(|view| len > view.len()) {
            connection.check()?;
            let misuse = std::io::Error::other("they were not in view");
            return Err(LinkError::system("consume a message's bytes")(misuse));
        }
        self.take_at_hand(len);
        Ok(())
    }

    #[inline]
    fn take_at_hand(&mut self, len: usize) {
        if let Some(piece) = self.pieces.front_mut() {
            piece.offset += len;
            piece.len -= len;
            self.pieces.pop_front_if(|piece| piece.len == 0);
        }
        self.advance(len);
    }

    /// # Safety
    ///
    /// As for [`Link::read`](crate::Link::read).
    #[inline]
    pub unsafe fn read(&mut self, connection: &mut Connection, target: &Target) -> Option<Moved> {
        let message = self.messages.front()?;
        let keys = target.pooled.and_then(|location| location.keys);
        let view = match (message.source, keys) {
            (Source::Loan(loan), Some(keys)) => {
                let len = message.len.min(target.len);
                self.drop_crumb(connection);
                if self.pieces.is_empty() {
                    // SAFETY: the caller vouches for the target and its key.
                    return unsafe { self.pull(connection, loan, target.start, len, keys.local) };
                }
                self.at_hand(connection)?
            }
            _ => self.view(connection)?,
        };
        let len = view.len().min(target.len);
        // SAFETY: the view is link memory, and the caller vouches for the target.
        unsafe { ptr::copy_nonoverlapping(view.cast(), target.start, len) };
        connection.counters.copied_bytes += len as u64;
        self.take_at_hand(len);
        Some(Moved { len, ticket: DONE })
    }

    /// Reads as much of a loan straight into pool memory as there is room for requests.
    ///
    /// # Safety
    ///
    /// The `len` bytes at `start` must be registered under `key`, and belong to the link until the
    /// ticket is done.
    unsafe fn pull(
        &mut self,
        connection: &mut Connection,
        loan: Remote,
        start: *mut u8,
        len: usize,
        key: u32,
    ) -> Option<Moved> {
        let mut moved = Moved { len: 0, ticket: DONE };
        while moved.len < len {
            let piece = self.read_bytes.min(len - moved.len);
            let into = Span::new(start.wrapping_add(moved.len), piece as u32, key);
            // SAFETY: the caller vouches for the bytes.
            let read = unsafe { self.post_read(connection, advanced(loan, moved.len), into) };
            let Some(ticket) = read else { break };
            moved = Moved { len: moved.len + piece, ticket };
        }
        self.advance(moved.len);
        (moved.len > 0).then_some(moved)
    }

    /// # Safety
    ///
    /// As for [`Connection::read`].
    unsafe fn post_read(
        &mut self,
        connection: &mut Connection,
        from: Remote,
        into: Span,
    ) -> Option<u64> {
        if self.reads.len() == MAX_READS || !connection.has_room() {
            return None;
        }
        // SAFETY: the caller vouches for the span.
        let read = unsafe { connection.read(from, into) }?;
        self.reads.push_back(read);
        Some(read)
    }

    /// Moves past `len` bytes of the first message, and past the message if no more are left.
    #[inline]
    fn advance(&mut self, len: usize) {
        let Some(message) = self.messages.front_mut() else { return };
        message.len -= len;
        message.source = match message.source {
            Source::Slot(offset) => Source::Slot(offset + len),
            Source::Loan(loan) => Source::Loan(advanced(loan, len)),
        };
        if let Some(message) = self.messages.pop_front_if(|message| message.len == 0) {
            self.taken.push_back(Taken {
                last_read: self.reads.back().copied().unwrap_or(0),
                frame_size: message.frame_size,
                lent: matches!(message.source, Source::Loan(_)),
            });
        }
    }

    /// Turns the frames whose reads have finished into credits.
    #[inline]
    pub fn retire(&mut self, connection: &Connection) {
        while self.reads.pop_front_if(|read| connection.has_completed(*read)).is_some() {}
        let finished = |frame: &mut Taken| connection.has_completed(frame.last_read);
        while let Some(frame) = self.taken.pop_front_if(finished) {
            self.owed.frames += 1;
            self.owed.bytes += frame.frame_size;
            self.owed.loan |= frame.lent;
        }
    }

    #[inline]
    pub fn credits(&self) -> usize {
        self.owed.frames
    }

    /// Whether the peer may have to wait for the credits, so that they need a request of their own.
    #[inline]
    pub fn credits_are_due(&self) -> bool {
        self.owed.loan || self.owed.frames >= self.window / 2 || self.owed.bytes >= CREDIT_BYTES
    }

    #[inline]
    pub fn take_credits(&mut self) -> usize {
        mem::take(&mut self.owed).frames
    }

    pub fn discard(&mut self) {
        self.messages.clear();
        self.pieces.clear();
    }
}

/// A peer's address is only ever checked by its own adapter.
fn advanced(place: Remote, bytes: usize) -> Remote {
    Remote { address: place.address.wrapping_add(bytes as u64), ..place }
}
