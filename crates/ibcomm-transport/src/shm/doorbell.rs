//! Waking a sleeping peer, and noticing a dead one, through the link's socket.

use std::os::fd::OwnedFd;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::fence;

use rustix::event::{PollFd, PollFlags};
use rustix::io::Errno;
use rustix::net::{self, RecvFlags, SendFlags, Shutdown};

use super::layout::Shared;
use crate::LinkError;

pub(super) struct Doorbell {
    socket: OwnedFd,
    /// The peer's sleep that was last rung for.
    rung_for: u32,
    peer_gone: bool,
}

impl Doorbell {
    pub(super) fn new(socket: OwnedFd) -> Self {
        Self { socket, rung_for: 0, peer_gone: false }
    }

    /// Call after every store that the peer may be waiting for.
    ///
    /// No fence orders that store before this load, since a fence would stall every message for a
    /// cache miss. A peer that falls asleep within those few nanoseconds is not rung, and wakes at
    /// the timeout that every sleep has.
    #[inline]
    pub(super) fn ring(&mut self, shared: &Shared) {
        let sleeps = shared.theirs().status.sleeps.load(Relaxed);
        if sleeps % 2 == 1 && sleeps != self.rung_for {
            self.rung_for = sleeps;
            let _ = net::send(&self.socket, &[0], SendFlags::DONTWAIT | SendFlags::NOSIGNAL);
        }
    }

    /// `waiting`, unless there is nobody left to wait for.
    #[inline]
    pub(super) fn not_yet<T>(&self, waiting: T) -> Result<T, LinkError> {
        if self.peer_gone { Err(LinkError::Disconnected) } else { Ok(waiting) }
    }

    pub(super) fn arm(&self, shared: &Shared) {
        shared.mine().status.sleeps.fetch_or(1, SeqCst);
        fence(SeqCst);
    }

    pub(super) fn interest(&self) -> Option<PollFd<'_>> {
        (!self.peer_gone).then(|| PollFd::new(&self.socket, PollFlags::IN))
    }

    pub(super) fn disarm(&mut self, shared: &Shared) {
        let sleeps = &shared.mine().status.sleeps;
        sleeps.store((sleeps.load(Relaxed) | 1).wrapping_add(1), Relaxed);
        self.listen();
    }

    /// Takes the rings that have come, and says whether the peer is gone.
    pub(super) fn listen(&mut self) -> bool {
        while !self.peer_gone {
            match net::recv(&self.socket, &mut [0; 64], RecvFlags::DONTWAIT) {
                Ok((1.., _)) | Err(Errno::INTR) => {}
                Err(Errno::AGAIN) => break,
                _ => self.peer_gone = true,
            }
        }
        self.peer_gone
    }

    /// Tells the peer that this end has gone. The peer's own exit can still be heard.
    pub(super) fn hang_up(&self) {
        let _ = net::shutdown(&self.socket, Shutdown::Write);
    }
}
