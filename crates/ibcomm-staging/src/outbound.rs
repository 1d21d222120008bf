//! Chunks on their way from the device to a link.
//!
//! Each peer of a call gets slots of its own, so that a slow one cannot starve the others. A step
//! is done with a chunk once it is in a slot; the slot is free once the link is done with it.

use std::collections::VecDeque;

use ibcomm_transport::{DONE, Link, LinkError, Outgoing, Stamp, Ticket, Usage};

use crate::DeviceError;
use crate::device::{DevicePtr, Mark};
use crate::queues::Queues;
use crate::stage::{Pinned, SLOT_ALIGNMENT, SLOT_SLACK};

const SLOTS: usize = 8;
const FEWEST_SLOTS: usize = 2;
/// With many peers, slots become fewer before they become smaller than this.
const GOOD_SLOT_BYTES: usize = 512 << 10;
/// The most that one loan of device memory may cover.
const LARGEST_SLOT_BYTES: usize = 128 << 20;

/// Device memory to be sent.
pub(crate) struct Payload {
    pub(crate) start: DevicePtr,
    pub(crate) len: usize,
    /// The bytes of an element.
    pub(crate) element: usize,
    pub(crate) usage: Usage,
}

struct Chunk {
    /// Whether its slot is in exported device memory, or else in pinned host memory.
    is_exported: bool,
    offset: usize,
    len: usize,
    usage: Usage,
    filled_at: Mark,
    sent: usize,
    ticket: Ticket,
}

#[derive(Default)]
struct Lane {
    chunks: VecDeque<Chunk>,
    /// How many of them the link has taken whole.
    handed_over: usize,
    next_slot: usize,
}

pub(crate) struct Outbound {
    pinned: Pinned,
    exported_bytes: usize,
    /// One per peer of the call.
    lanes: Vec<Lane>,
    peers: usize,
    slots_per_peer: usize,
    unfinished: usize,
    pub(crate) lent_bytes: u64,
}

impl Outbound {
    pub(crate) fn new(pinned: Pinned, exported_bytes: usize) -> Self {
        Self {
            pinned,
            exported_bytes,
            lanes: Vec::new(),
            peers: 0,
            slots_per_peer: SLOTS,
            unfinished: 0,
            lent_bytes: 0,
        }
    }

    pub(crate) fn has_room_for(&self, peers: usize) -> bool {
        peers * FEWEST_SLOTS * SLOT_ALIGNMENT <= self.pinned.buffer.len()
    }

    /// Shares the slots out anew. No chunk of an earlier call is left in them.
    pub(crate) fn begin_call(&mut self, peers: usize) {
        if self.lanes.len() < peers {
            self.lanes.resize_with(peers, || Lane {
                chunks: VecDeque::with_capacity(SLOTS),
                ..Lane::default()
            });
        }
        self.peers = peers.max(1);
        self.slots_per_peer =
            (self.pinned.buffer.len() / self.peers / GOOD_SLOT_BYTES).clamp(FEWEST_SLOTS, SLOTS);
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.unfinished == 0
    }

    /// Starts copying the head of `payload` to a slot of `lane`, in `exported` memory if there is
    /// any. Returns the bytes taken, and the mark after which they may change.
    ///
    /// # Safety
    ///
    /// The payload must stay valid until that mark is reached or the queues are drained.
    pub(crate) unsafe fn push(
        &mut self,
        queues: &mut Queues,
        lane: usize,
        payload: &Payload,
        exported: Option<DevicePtr>,
    ) -> Result<Option<(usize, Mark)>, DeviceError> {
        let state = &mut self.lanes[lane];
        if state.chunks.len() == self.slots_per_peer {
            return Ok(None);
        }
        let exported = exported.filter(|_| payload.len > 0);
        let arena = if exported.is_some() { self.exported_bytes } else { self.pinned.buffer.len() };
        let stride = arena / (self.peers * self.slots_per_peer) / SLOT_ALIGNMENT * SLOT_ALIGNMENT;
        state.next_slot = (state.next_slot + 1) % self.slots_per_peer;
        let mut offset = (lane * self.slots_per_peer + state.next_slot) * stride;
        let mut len = payload.len.min(stride).min(LARGEST_SLOT_BYTES);
        if exported.is_some() {
            // The peer's kernel is fastest if this is aligned like its own memory, and so like ours.
            offset += payload.start.offset as usize / payload.element % 16 * payload.element;
            len = len.min(stride - SLOT_SLACK);
        }
        let host = self.pinned.start.as_ptr().wrapping_add(offset);
        // SAFETY: the caller vouches for the payload. The slot lies in its arena, and is free:
        // slots are taken and freed in turn, and this lane has fewer chunks than slots.
        let copy = |queue: &mut dyn crate::device::Queue| unsafe {
            match exported {
                Some(arena) => queue.copy(payload.start, arena.advanced(offset), len),
                None => queue.download(payload.start, host, len),
            }
        };
        let filled_at = if len > 0 { queues.submit(Queues::OUTBOUND, copy)?.mark } else { 0 };
        let is_exported = exported.is_some();
        state.chunks.push_back(Chunk {
            is_exported,
            offset,
            len,
            usage: payload.usage,
            filled_at,
            sent: 0,
            ticket: DONE,
        });
        self.unfinished += 1;
        Ok(Some((len, filled_at)))
    }

    /// Gives the link the chunks of `lane` that are ready, and frees the slots that it is done with.
    pub(crate) fn pump(
        &mut self,
        queues: &Queues,
        lane: usize,
        link: &mut dyn Link,
        stamp: Stamp,
        may_lend: bool,
    ) -> Result<bool, LinkError> {
        let (state, mut moved) = (&mut self.lanes[lane], false);
        while let Some(chunk) = state.chunks.get_mut(state.handed_over)
            && queues.has_copied_out(chunk.filled_at)
        {
            let (offset, rest) = (chunk.offset + chunk.sent, chunk.len - chunk.sent);
            let taken = if let Some(mut loans) = link.device_loans().filter(|_| chunk.is_exported) {
                loans.lend(stamp, offset, rest)?.map(|ticket| (rest, ticket))
            } else {
                let start = self.pinned.start.as_ptr().wrapping_add(offset);
                let mut message = Outgoing::new(stamp, start, rest);
                message.pooled = self.pinned.pooled(offset);
                (message.may_lend, message.usage) = (may_lend, chunk.usage);
                // SAFETY: the slot is filled, and is not reused before the ticket is done.
                unsafe { link.send(&message) }?.map(|moved| (moved.len, moved.ticket))
            };
            let Some((len, ticket)) = taken else { break };
            (chunk.sent, chunk.ticket) = (chunk.sent + len, chunk.ticket.max(ticket));
            self.lent_bytes += if chunk.is_exported { len as u64 } else { 0 };
            state.handed_over += usize::from(chunk.sent == chunk.len);
            moved = true;
        }
        while state.handed_over > 0 && state.chunks[0].is_finished(link)? {
            state.chunks.pop_front();
            state.handed_over -= 1;
            self.unfinished -= 1;
            moved = true;
        }
        Ok(moved)
    }
}

impl Chunk {
    fn is_finished(&self, link: &mut dyn Link) -> Result<bool, LinkError> {
        match link.device_loans().filter(|_| self.is_exported) {
            Some(mut loans) => loans.is_returned(self.ticket),
            None => Ok(self.ticket == DONE || link.send_is_done(self.ticket)?),
        }
    }
}
