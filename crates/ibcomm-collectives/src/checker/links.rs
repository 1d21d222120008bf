//! Links that hold one chunk.

use std::collections::HashMap;

use super::memory::Word;
use crate::Place;
use crate::pipeline::Offsets;
use crate::schedule::{Lane, Schedule};

/// The most elements in a chunk.
pub(super) const LARGEST_CHUNK: usize = 2;

/// The one message that a link holds. A loan is read only when it is received.
#[derive(Clone, Copy)]
pub(super) struct Message {
    pub(super) place: Place,
    pub(super) next: Offsets,
    pub(super) len: usize,
    /// What the sending step has left, with this message.
    pub(super) left: usize,
    /// The words still to come, last first, unless they are lent.
    pub(super) copied: [Option<Word>; LARGEST_CHUNK],
}

pub(super) struct Link {
    pub(super) from: usize,
    pub(super) to: usize,
    pub(super) message: Option<Message>,
    pub(super) sent: u64,
}

/// All links, of which those of one rank at a time are at hand.
pub(super) struct Links {
    links: Vec<Link>,
    /// By rank, the [`slot`] and the link of each of its lanes.
    ends: Vec<Vec<(usize, usize)>>,
    /// By slot, the link of the rank whose turn it is.
    at_hand: Vec<usize>,
}

fn slot(peer: usize, is_outgoing: bool) -> usize {
    2 * peer + usize::from(is_outgoing)
}

impl Links {
    pub(super) fn new(schedules: &[Schedule]) -> Self {
        let (mut links, mut indices) = (Vec::new(), HashMap::new());
        let mut end = |rank: usize, lane: Lane| {
            let (from, to, slot) = match lane {
                Lane::To(peer) => (rank, peer, slot(peer, true)),
                Lane::From(peer) => (peer, rank, slot(peer, false)),
                Lane::Local => return None,
            };
            let index = *indices.entry((from, to)).or_insert_with(|| {
                links.push(Link { from, to, message: None, sent: 0 });
                links.len() - 1
            });
            Some((slot, index))
        };
        let ends_of = |(rank, schedule): (usize, &Schedule)| {
            schedule.lanes.iter().filter_map(|&(lane, _)| end(rank, lane)).collect()
        };
        let ends = schedules.iter().enumerate().map(ends_of).collect();
        Self { links, ends, at_hand: vec![0; 2 * schedules.len()] }
    }

    pub(super) fn turn_to(&mut self, rank: usize) {
        self.ends[rank].iter().for_each(|&(slot, index)| self.at_hand[slot] = index);
    }

    pub(super) fn outgoing(&mut self, to: usize) -> &mut Link {
        &mut self.links[self.at_hand[slot(to, true)]]
    }

    pub(super) fn incoming(&mut self, from: usize) -> &mut Option<Message> {
        &mut self.links[self.at_hand[slot(from, false)]].message
    }

    /// A link that still holds a message.
    pub(super) fn unread(&self) -> Option<&Link> {
        self.links.iter().find(|link| link.message.is_some())
    }
}
