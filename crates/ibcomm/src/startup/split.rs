//! Starting a communicator from some ranks of another. One gather is enough, since the ranks know
//! each other already.

use bytemuck::{Pod, Zeroable};
use ibcomm_transport::LinkKind;

use super::{Job, Listeners, Member, Roster};
use crate::Result;

/// What a rank tells the others in a split.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Card {
    color: u64,
    key: u64,
    tcp_port: u64,
    /// It is random, so it also makes the new communicator's secret its own.
    unix_name: [u8; 16],
}

impl Card {
    pub(crate) fn new(parent: &Job, color: usize, key: usize) -> Result<(Self, Listeners)> {
        let listeners = Listeners::like(parent)?;
        let card = Self {
            color: color as u64,
            key: key as u64,
            tcp_port: listeners.tcp_address.map_or(0, |address| address.port().into()),
            unix_name: listeners.unix_name.to_le_bytes(),
        };
        Ok((card, listeners))
    }
}

impl Member {
    /// `cards` are those of all the parent's ranks.
    pub(crate) fn of_split(parent: &Job, cards: &[Card], mut listeners: Listeners) -> Result<Self> {
        let color = cards[parent.rank].color;
        let mut members: Vec<_> =
            (0..cards.len()).filter(|&old| cards[old].color == color).collect();
        members.sort_by_key(|&old| cards[old].key);
        let identities = members.iter().map(|&old| parent.roster.identities[old].clone());
        let endpoints = members.iter().map(|&old| {
            let mut endpoints = parent.roster.endpoints(old).clone();
            endpoints.unix = u128::from_le_bytes(cards[old].unix_name);
            endpoints.tcp.iter_mut().for_each(|tcp| tcp.set_port(cards[old].tcp_port as u16));
            endpoints
        });
        let job = Job {
            rank: members.iter().take_while(|&&old| old != parent.rank).count(),
            roster: Roster::new(identities.collect(), endpoints.collect())?,
            settings: parent.settings.clone(),
            token: parent.token.derive(&cards[members[0]].unix_name),
            pool: parent.pool.clone(),
            adapter: parent.adapter.clone(),
            is_crowded: parent.is_crowded,
        };
        if (0..job.size()).all(|peer| job.link_to(peer).is_none_or(|link| link == LinkKind::Shm)) {
            listeners.tcp = None;
        }
        Ok(Self { job, listeners })
    }
}
