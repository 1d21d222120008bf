//! What the engine has and knows about each other rank.

use std::collections::HashMap;

use ibcomm_transport::Link;
use ibcomm_transport::internal::LoopLink;

use super::fault::Fault;
use crate::control::{Channel, Control, News, Shared, Status};

pub(super) type Slot = Option<Box<dyn Link>>;

pub(super) struct Peers {
    /// The open links, by channel and then by rank.
    links: [Vec<Slot>; 2],
    /// Why a link could not be opened.
    unreachable: HashMap<usize, String>,
    statuses: HashMap<usize, Status>,
}

impl Peers {
    pub(super) fn new(ranks: usize) -> Self {
        let links = std::array::from_fn(|_| (0..ranks).map(|_| None).collect());
        Self { links, unreachable: HashMap::new(), statuses: HashMap::new() }
    }

    #[inline]
    pub(super) fn links(&mut self, channel: Channel) -> &mut [Slot] {
        &mut self.links[channel as usize]
    }

    pub(super) fn link(&self, channel: Channel, peer: usize) -> Option<&dyn Link> {
        self.links[channel as usize][peer].as_deref()
    }

    /// Takes in what the control thread has found out.
    pub(super) fn collect(&mut self, shared: &Shared) {
        for news in shared.take_news() {
            match news {
                News::Link { peer, channel, link } => {
                    self.links(channel)[peer].get_or_insert(link);
                }
                News::Unreachable { peer, cause } => drop(self.unreachable.insert(peer, cause)),
                News::Status { peer, status } => {
                    // Answers may overtake each other, but a rank never goes back on closing.
                    let stage = |s: &Status| {
                        (s.final_sends.is_some(), s.has_stopped_receiving, s.has_closed)
                    };
                    let known = self.statuses.entry(peer).or_default();
                    if stage(&status) >= stage(known) {
                        *known = status;
                    }
                }
            }
        }
    }

    /// Whether the links to `peers` are open. Opening them takes only the peers' control threads.
    #[cold]
    pub(super) fn connect(
        &mut self,
        control: &Control,
        channel: Channel,
        peers: &[usize],
    ) -> Result<bool, Fault> {
        self.collect(&control.shared);
        let mut are_open = true;
        for &peer in peers {
            let slot = &mut self.links[channel as usize][peer];
            if peer == control.shared.job.rank {
                slot.get_or_insert_with(|| Box::new(LoopLink::default()));
            } else if slot.is_none() {
                if let Some(cause) = self.unreachable.get(&peer) {
                    return Err(Fault::Unreachable(peer, cause.clone()));
                }
                control.open_link(peer, channel);
                are_open = false;
            }
        }
        Ok(are_open)
    }

    pub(super) fn status(&self, peer: usize) -> Option<&Status> {
        self.statuses.get(&peer)
    }

    pub(super) fn all_links(&self) -> impl Iterator<Item = &dyn Link> {
        self.links.iter().flatten().filter_map(|link| link.as_deref())
    }

    /// Ends the links, once what they have sent has arrived.
    pub(super) fn revoke_all(&mut self) {
        self.end_links(true);
    }

    /// Ends the links without waiting for any peer.
    pub(super) fn sever_all(&mut self) {
        self.end_links(false);
    }

    fn end_links(&mut self, may_linger: bool) {
        self.links.iter_mut().flatten().flatten().for_each(|link| link.begin_revoke(may_linger));
        self.links.iter_mut().flatten().flatten().for_each(|link| link.revoke());
    }

    pub(super) fn into_links(self) -> Vec<Box<dyn Link>> {
        self.links.into_iter().flatten().flatten().collect()
    }
}
