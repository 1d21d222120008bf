//! The link from a rank to itself.

use std::collections::VecDeque;
use std::ptr;

use rustix::event::PollFd;

use crate::link::sealed::Sealed;
use crate::{
    DONE, Incoming, Link, LinkCounters, LinkError, LinkKind, Moved, Outgoing, Stamp, Target, Ticket,
};

/// A send waits while this much is unread, and takes no more than this.
const ROOM: usize = 256 << 10;

/// A link that receives what it sends.
#[derive(Default)]
pub struct LoopLink {
    messages: VecDeque<Incoming>,
    bytes: Vec<u8>,
    /// How many of the bytes have been read.
    taken: usize,
}

impl LoopLink {
    /// A link on which one message has arrived.
    pub fn holding(stamp: Stamp, bytes: Vec<u8>) -> Self {
        Self { messages: [Incoming { stamp, len: bytes.len() }].into(), bytes, taken: 0 }
    }
}

impl Sealed for LoopLink {}

impl Link for LoopLink {
    fn kind(&self) -> LinkKind {
        LinkKind::Shm
    }

    unsafe fn send(&mut self, message: &Outgoing) -> Result<Option<Moved>, LinkError> {
        let unread = self.bytes.len() - self.taken;
        if unread >= ROOM {
            return Ok(None);
        }
        if self.taken >= unread {
            self.bytes.drain(..std::mem::take(&mut self.taken));
        }
        let len = message.len.min(ROOM);
        if len > 0 {
            // SAFETY: the caller vouches for the message's bytes.
            self.bytes.extend_from_slice(unsafe { std::slice::from_raw_parts(message.start, len) });
        }
        self.messages.push_back(Incoming { stamp: message.stamp, len });
        Ok(Some(Moved { len, ticket: DONE }))
    }

    fn peek(&mut self) -> Result<Option<Incoming>, LinkError> {
        Ok(self.messages.front().copied())
    }

    fn view(&mut self) -> Result<Option<*const [u8]>, LinkError> {
        Ok(self.messages.front().map(|next| ptr::from_ref(&self.bytes[self.taken..][..next.len])))
    }

    fn consume(&mut self, len: usize) -> Result<(), LinkError> {
        let next = self.messages.front_mut().filter(|next| len <= next.len);
        next.ok_or(LinkError::Protocol("more was consumed than had been viewed"))?.len -= len;
        self.taken += len;
        self.messages.pop_front_if(|next| next.len == 0);
        Ok(())
    }

    unsafe fn read(&mut self, target: &Target) -> Result<Option<Moved>, LinkError> {
        let Some(bytes) = self.view()? else { return Ok(None) };
        let len = target.len.min(bytes.len());
        // SAFETY: the view and the target are each good for `len` bytes, and the former is private.
        unsafe { ptr::copy_nonoverlapping(bytes.cast(), target.start, len) };
        self.consume(len).map(|()| Some(Moved { len, ticket: DONE }))
    }

    fn send_is_done(&mut self, _: Ticket) -> Result<bool, LinkError> {
        Ok(true)
    }

    fn read_is_done(&mut self, _: Ticket) -> Result<bool, LinkError> {
        Ok(true)
    }

    fn flush(&mut self) -> Result<bool, LinkError> {
        Ok(true)
    }

    fn arm(&mut self) -> Result<(), LinkError> {
        Ok(())
    }

    fn interest<'a>(&'a self, _: &mut Vec<PollFd<'a>>) {}

    fn disarm(&mut self) -> Result<(), LinkError> {
        Ok(())
    }

    fn revoke(&mut self) {}

    fn counters(&self) -> LinkCounters {
        LinkCounters::default()
    }
}
