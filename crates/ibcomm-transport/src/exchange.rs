//! One call's view of a rank's links.

use crate::{Incoming, Link, LinkError, Stamp};

/// What went wrong with a peer.
#[derive(Debug)]
pub enum PeerFault {
    /// The link to this rank failed.
    Link(usize, LinkError),
    /// This rank's next message belongs to another call.
    Stamp(usize, Stamp),
}

/// Links by rank, and the stamp that every message of the call must bear.
pub struct Exchange<'a> {
    /// The links. Those that the call uses are open.
    pub links: &'a mut [Option<Box<dyn Link>>],
    /// The call's stamp.
    pub stamp: Stamp,
    /// Where each pair of ranks has a length of its own: the byte offsets of the parts to send, and
    /// then of those to receive. A message then bears its part's length as its stamp's last word.
    pub pair_offsets: Option<&'a [usize]>,
}

impl<'a> Exchange<'a> {
    /// An exchange whose messages all bear `stamp`.
    #[inline]
    pub fn new(links: &'a mut [Option<Box<dyn Link>>], stamp: Stamp) -> Self {
        Self { links, stamp, pair_offsets: None }
    }

    /// The stamp of a message to `peer`.
    #[inline]
    pub fn stamp_to(&self, peer: usize) -> Stamp {
        self.stamp_of_part(peer)
    }

    #[inline]
    fn stamp_of_part(&self, part: usize) -> Stamp {
        let Stamp([number, code, size]) = self.stamp;
        let len = self.pair_offsets.map(|offsets| (offsets[part + 1] - offsets[part]) as u64);
        Stamp([number, code, len.unwrap_or(size)])
    }

    /// Does something on the link to `peer`, and names the peer if that fails.
    #[inline]
    pub fn on<T>(
        &mut self,
        peer: usize,
        action: impl FnOnce(&mut dyn Link) -> Result<T, LinkError>,
    ) -> Result<T, PeerFault> {
        let outcome = match self.links[peer].as_deref_mut() {
            Some(link) => action(link),
            None => Err(LinkError::Disconnected),
        };
        outcome.map_err(|error| PeerFault::Link(peer, error))
    }

    /// The length of the next message from `peer`, if it has come. It must belong to this call,
    /// and be whole elements of a transfer that has `left` bytes to go.
    #[inline(always)]
    pub fn expect(
        &mut self,
        peer: usize,
        left: usize,
        element: usize,
    ) -> Result<Option<usize>, PeerFault> {
        let Some(Incoming { stamp, len }) = self.on(peer, |link| link.peek())? else {
            return Ok(None);
        };
        // A word at a time: wider loads would wait for the link's stores to reach the cache.
        let expected = self.stamp_of_part(self.links.len() + peer);
        if stamp.0.iter().zip(expected.0).fold(0, |all, (a, b)| all | (a ^ b)) != 0 {
            return Err(PeerFault::Stamp(peer, stamp));
        }
        if len > left || (len == 0 && left > 0) || len & (element - 1) != 0 {
            return Err(PeerFault::Link(
                peer,
                LinkError::Protocol("a message of the wrong length"),
            ));
        }
        Ok(Some(len))
    }
}
