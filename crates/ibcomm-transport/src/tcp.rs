//! The link over TCP.
//!
//! A message is a header and its payload. The payload goes from the sender's memory to the socket
//! in as many sends as the socket needs, so the link never holds on to that memory.

#[cfg(any(test, feature = "_fuzz"))]
pub(crate) mod fuzz;

use std::io::IoSlice;
use std::os::fd::AsFd;
use std::{ptr, slice};

use bytemuck::{Pod, Zeroable};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::net::{self, RecvFlags, SendAncillaryBuffer, SendFlags, Shutdown};

use crate::link::LinkSocket;
use crate::link::sealed::Sealed;
use crate::{
    DONE, GRAIN, Incoming, Link, LinkCounters, LinkError, LinkKind, Moved, Outgoing, Stamp, Target,
    Ticket,
};

/// Small enough to stay in a core's cache between the socket and the reduction.
const INBOX_BYTES: usize = 256 << 10;
/// Up to here a copy is cheaper than one more system call, or than a vectored one.
const SMALL_BYTES: usize = 4 << 10;
/// How much is read along with a header, before it is known where the payload should go.
const READ_AHEAD_BYTES: usize = 32 << 10;

const HEADER_BYTES: usize = size_of::<Header>();
const SEND_FLAGS: SendFlags = SendFlags::NOSIGNAL.union(SendFlags::DONTWAIT);

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Header {
    stamp: Stamp,
    len: u64,
}

/// One end of a link over a TCP connection.
pub struct TcpLink {
    socket: LinkSocket,
    /// Payload that a header has announced and no send has brought yet.
    owed: usize,
    /// Bytes that count as sent but that the socket has not taken yet.
    unsent: Vec<u8>,
    inbox: Box<[u8]>,
    /// The part of the inbox that is unread.
    start: usize,
    end: usize,
    current: Option<Incoming>,
    /// What has had to wait since the link was armed.
    awaited: PollFlags,
    /// The peer has revoked its end, so a full socket will never drain.
    hung_up: bool,
    counters: LinkCounters,
}

impl TcpLink {
    /// Takes over a connected socket.
    pub fn new(socket: impl AsFd + Send + 'static) -> Result<Self, LinkError> {
        net::sockopt::set_tcp_nodelay(&socket, true)
            .map_err(LinkError::system("turn off Nagle's algorithm"))?;
        Ok(Self::over(Box::new(socket)))
    }

    fn over(socket: LinkSocket) -> Self {
        Self {
            socket,
            owed: 0,
            unsent: Vec::with_capacity(HEADER_BYTES + SMALL_BYTES),
            inbox: vec![0; INBOX_BYTES].into(),
            start: 0,
            end: 0,
            current: None,
            awaited: PollFlags::empty(),
            hung_up: false,
            counters: LinkCounters::default(),
        }
    }

    /// How many bytes a call on the socket moved: none if it would have had to wait for `event`.
    fn moved(
        &mut self,
        result: Result<usize, Errno>,
        event: PollFlags,
    ) -> Result<usize, LinkError> {
        match result {
            Ok(0) | Err(Errno::CONNRESET | Errno::PIPE) => Err(LinkError::Disconnected),
            Ok(len) => Ok(len),
            Err(Errno::AGAIN) if self.hung_up && event == PollFlags::OUT => {
                Err(LinkError::Disconnected)
            }
            Err(Errno::AGAIN | Errno::INTR) => {
                self.awaited |= event;
                Ok(0)
            }
            Err(errno) => Err(LinkError::system("use the TCP connection")(errno)),
        }
    }

    fn buffered(&self) -> usize {
        self.end - self.start
    }

    /// Whether `least` bytes are buffered, after reading up to about `most` if they were not.
    fn fill(&mut self, least: usize, most: usize) -> Result<bool, LinkError> {
        if self.buffered() < least {
            self.inbox.copy_within(self.start..self.end, 0);
            (self.start, self.end) = (0, self.buffered());
            let room = &mut self.inbox[self.end..most.min(INBOX_BYTES)];
            let result = net::recv(&self.socket, room, RecvFlags::DONTWAIT).map(|(len, _)| len);
            self.end += self.moved(result, PollFlags::IN)?;
            if self.buffered() < least {
                self.awaited |= PollFlags::IN;
            }
        }
        Ok(self.buffered() >= least)
    }

    fn advance(&mut self, len: usize) {
        if let Some(current) = &mut self.current {
            current.len -= len;
            if current.len == 0 {
                self.current = None;
            }
        }
    }

    /// Receives straight into `target`, which is no longer than the rest of the message.
    fn read_unbuffered(&mut self, target: &mut [u8]) -> Result<Option<Moved>, LinkError> {
        let (head, rest) = target.split_at_mut(self.buffered());
        head.copy_from_slice(&self.inbox[self.start..self.end]);
        let result = net::recv(&self.socket, rest, RecvFlags::DONTWAIT).map(|(len, _)| len);
        let filled = self.buffered() + self.moved(result, PollFlags::IN)?;
        let len = if filled == target.len() { filled } else { filled - filled % GRAIN };
        (self.start, self.end) = (0, filled - len);
        self.inbox[..self.end].copy_from_slice(&target[len..filled]);
        if len == 0 {
            self.awaited |= PollFlags::IN;
            return Ok(None);
        }
        self.advance(len);
        Ok(Some(Moved { len, ticket: DONE }))
    }
}

impl Sealed for TcpLink {}

impl Link for TcpLink {
    fn kind(&self) -> LinkKind {
        LinkKind::Tcp
    }

    unsafe fn send(&mut self, message: &Outgoing) -> Result<Option<Moved>, LinkError> {
        if !self.flush()? {
            return Ok(None);
        }
        let header = Header { stamp: message.stamp, len: message.len as u64 };
        let (header, frame) = match self.owed {
            0 => (bytemuck::bytes_of(&header), message.len),
            owed => (&[][..], owed),
        };
        let payload = match frame.min(message.len) {
            0 => &[][..],
            // SAFETY: the caller vouches for `message.len` bytes.
            len => unsafe { slice::from_raw_parts(message.start, len) },
        };
        let mut len = payload.len();
        if len <= SMALL_BYTES {
            self.unsent.extend_from_slice(header);
            self.unsent.extend_from_slice(payload);
            self.counters.copied_bytes += len as u64;
            self.flush()?;
        } else {
            let parts = [IoSlice::new(header), IoSlice::new(payload)];
            let result =
                net::sendmsg(&self.socket, &parts, &mut SendAncillaryBuffer::default(), SEND_FLAGS);
            let written = self.moved(result, PollFlags::OUT)?;
            if written == 0 {
                return Ok(None);
            }
            // The socket stops at any byte, and the link only between grains.
            let of_payload = written.saturating_sub(header.len());
            len = len.min(of_payload.max(1).next_multiple_of(GRAIN));
            self.unsent.extend_from_slice(&header[written.min(header.len())..]);
            self.unsent.extend_from_slice(&payload[of_payload..len]);
        }
        self.owed = frame - len;
        self.counters.messages += u64::from(!header.is_empty());
        self.counters.sent_bytes += len as u64;
        Ok(Some(Moved { len, ticket: DONE }))
    }

    fn send_is_done(&mut self, _: Ticket) -> Result<bool, LinkError> {
        Ok(true)
    }

    fn flush(&mut self) -> Result<bool, LinkError> {
        while !self.unsent.is_empty() {
            let result = net::send(&self.socket, &self.unsent, SEND_FLAGS);
            match self.moved(result, PollFlags::OUT)? {
                0 => return Ok(false),
                written => drop(self.unsent.drain(..written)),
            }
        }
        Ok(true)
    }

    fn peek(&mut self) -> Result<Option<Incoming>, LinkError> {
        if self.current.is_none() && self.fill(HEADER_BYTES, READ_AHEAD_BYTES)? {
            let header: Header =
                bytemuck::pod_read_unaligned(&self.inbox[self.start..][..HEADER_BYTES]);
            if header.len > isize::MAX as u64 {
                return Err(LinkError::Protocol("a message of an impossible length"));
            }
            self.start += HEADER_BYTES;
            self.current = Some(Incoming { stamp: header.stamp, len: header.len as usize });
        }
        Ok(self.current)
    }

    fn view(&mut self) -> Result<Option<*const [u8]>, LinkError> {
        let Some(Incoming { len: left, .. }) = self.peek()? else { return Ok(None) };
        if !self.fill(left.min(GRAIN), left.saturating_add(HEADER_BYTES))? {
            return Ok(None);
        }
        let buffered = self.buffered();
        let len = if buffered >= left { left } else { buffered - buffered % GRAIN };
        Ok(Some(ptr::from_ref(&self.inbox[self.start..][..len])))
    }

    fn consume(&mut self, len: usize) -> Result<(), LinkError> {
        if self.current.is_none_or(|current| len > current.len.min(self.buffered())) {
            return Err(LinkError::Protocol("more was consumed than had been viewed"));
        }
        self.start += len;
        self.advance(len);
        Ok(())
    }

    unsafe fn read(&mut self, target: &Target) -> Result<Option<Moved>, LinkError> {
        let Some(incoming) = self.peek()? else { return Ok(None) };
        let wanted = target.len.min(incoming.len);
        if wanted > SMALL_BYTES && self.buffered() < GRAIN {
            // SAFETY: the caller vouches for the target, and `wanted` is within it.
            return self
                .read_unbuffered(unsafe { slice::from_raw_parts_mut(target.start, wanted) });
        }
        let Some(bytes) = self.view()? else { return Ok(None) };
        let len = wanted.min(bytes.len());
        // SAFETY: the view and the target are each good for `len` bytes, and the inbox is private.
        unsafe { ptr::copy_nonoverlapping(bytes.cast(), target.start, len) };
        self.counters.copied_bytes += len as u64;
        self.consume(len)?;
        Ok(Some(Moved { len, ticket: DONE }))
    }

    fn read_is_done(&mut self, _: Ticket) -> Result<bool, LinkError> {
        Ok(true)
    }

    fn arm(&mut self) -> Result<(), LinkError> {
        self.awaited = PollFlags::empty();
        Ok(())
    }

    fn interest<'a>(&'a self, fds: &mut Vec<PollFd<'a>>) {
        // Data that nobody wants yet would end every sleep at once.
        if !self.awaited.is_empty() {
            fds.push(PollFd::new(&self.socket, self.awaited | PollFlags::RDHUP));
        }
    }

    fn disarm(&mut self) -> Result<(), LinkError> {
        if self.awaited.contains(PollFlags::OUT) {
            let mut hang_up = [PollFd::new(&self.socket, PollFlags::RDHUP)];
            self.hung_up = poll(&mut hang_up, Some(&Timespec::default())) == Ok(1);
        }
        Ok(())
    }

    fn revoke(&mut self) {
        let _ = net::shutdown(&self.socket, Shutdown::Both);
    }

    fn counters(&self) -> LinkCounters {
        self.counters
    }
}
