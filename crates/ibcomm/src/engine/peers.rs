//! What the engine has and knows about each other rank.

use std::collections::HashMap;

use ibcomm_transport::Link;

use crate::control::{Channel, News, Shared, Status};

/// News from the control thread that has been collected and may still matter.
#[derive(Default)]
pub(super) struct Tidings {
    arrivals: Vec<(usize, Channel, Box<dyn Link>)>,
    unreachable: HashMap<usize, String>,
    statuses: HashMap<usize, Status>,
}

impl Tidings {
    pub(super) fn collect(&mut self, shared: &Shared) {
        for news in shared.take_news() {
            match news {
                News::Link { peer, channel, link } => self.arrivals.push((peer, channel, link)),
                News::Unreachable { peer, cause } => drop(self.unreachable.insert(peer, cause)),
                News::Status { peer, status } => {
                    // Answers may overtake each other, but a rank never stops closing.
                    let known = self.statuses.entry(peer).or_default();
                    if status.final_sends.is_some() || known.final_sends.is_none() {
                        *known = status;
                    }
                }
            }
        }
    }

    pub(super) fn status(&self, peer: usize) -> Option<&Status> {
        self.statuses.get(&peer)
    }

    pub(super) fn why_unreachable(&self, peer: usize) -> Option<&str> {
        self.unreachable.get(&peer).map(String::as_str)
    }
}

/// The open links, by channel and then by rank.
pub(super) struct Links([Vec<Option<Box<dyn Link>>>; 2]);

impl Links {
    pub(super) fn new(ranks: usize) -> Self {
        Self(std::array::from_fn(|_| (0..ranks).map(|_| None).collect()))
    }

    #[inline]
    pub(super) fn of(&mut self, channel: Channel) -> &mut [Option<Box<dyn Link>>] {
        &mut self.0[channel as usize]
    }

    pub(super) fn adopt(&mut self, tidings: &mut Tidings) {
        for (peer, channel, link) in tidings.arrivals.drain(..) {
            self.of(channel)[peer].get_or_insert(link);
        }
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = &dyn Link> {
        self.0.iter().flatten().filter_map(|link| link.as_deref())
    }

    pub(super) fn revoke_all(&mut self) {
        self.0.iter_mut().flatten().flatten().for_each(|link| link.revoke());
    }

    pub(super) fn take_all(&mut self) -> Vec<Box<dyn Link>> {
        self.0.iter_mut().flatten().filter_map(Option::take).collect()
    }
}
