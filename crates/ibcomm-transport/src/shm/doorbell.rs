//! Waking a sleeping peer, and noticing a dead one, through the link's socket.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use super::system::{Shared, Socket, fence};
use crate::LinkError;

pub(super) struct Doorbell {
    pub(super) socket: Socket,
    /// Odd while this end sleeps.
    sleeps: u32,
    /// The peer's sleep that was last rung for.
    rung_for: u32,
    pub(super) peer_gone: bool,
}

impl Doorbell {
    pub(super) fn new(socket: Socket) -> Self {
        Self { socket, sleeps: 0, rung_for: 0, peer_gone: false }
    }

    /// Call after every store that the peer may be waiting for.
    ///
    /// A full fence would stall every message for a cache miss. Without one, a peer that falls
    /// asleep while the store is in flight is not rung, but sees the store after its first sleep.
    #[inline]
    pub(super) fn ring(&mut self, shared: &Shared) {
        shared.light_fence();
        let sleeps = shared.theirs().status.sleeps.load(Relaxed);
        if sleeps % 2 == 1 && sleeps != self.rung_for {
            self.rung_for = sleeps;
            self.socket.ring();
        }
    }

    /// `waiting`, unless there is nobody left to wait for.
    #[inline]
    pub(super) fn not_yet<T>(&self, waiting: T) -> Result<T, LinkError> {
        if self.peer_gone { Err(LinkError::Disconnected) } else { Ok(waiting) }
    }

    pub(super) fn arm(&mut self, shared: &Shared) {
        self.sleeps |= 1;
        shared.mine().status.sleeps.store(self.sleeps, Relaxed);
        // This only makes it rare that a message has to wait for the end of the first sleep.
        fence(SeqCst);
    }

    pub(super) fn disarm(&mut self, shared: &Shared) {
        self.sleeps = (self.sleeps | 1).wrapping_add(1);
        shared.mine().status.sleeps.store(self.sleeps, Relaxed);
        self.listen();
    }

    /// Takes the rings that have come, and says whether the peer is gone.
    pub(super) fn listen(&mut self) -> bool {
        self.peer_gone = self.peer_gone || self.socket.listen();
        self.peer_gone
    }
}
