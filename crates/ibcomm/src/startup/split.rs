//! Starting a communicator from some ranks of another. They know each other already, so a split
//! needs only one gather, and a shrink none.

use bytemuck::{Pod, Zeroable};
use ibcomm_transport::LinkKind;

use super::roster::Endpoints;
use super::{Job, Listeners, Member, Roster};
use crate::{Result, Token};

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

    /// The ranks that have `rank`'s colour, in their new order.
    pub(crate) fn members(cards: &[Self], rank: usize) -> Vec<usize> {
        let mut members: Vec<_> =
            (0..cards.len()).filter(|&old| cards[old].color == cards[rank].color).collect();
        members.sort_by_key(|&old| cards[old].key);
        members
    }
}

impl Job {
    /// They go on listening where they do.
    pub(crate) fn of_survivors(&self, survivors: &[usize]) -> Result<Self> {
        let endpoints = survivors.iter().map(|&old| self.roster.endpoints(old).clone());
        self.of_members(survivors, endpoints.collect(), self.token.clone())
    }

    fn of_members(
        &self,
        members: &[usize],
        endpoints: Vec<Endpoints>,
        token: Token,
    ) -> Result<Self> {
        let identities = members.iter().map(|&old| self.roster.identities[old].clone());
        Ok(Self {
            rank: members.iter().take_while(|&&old| old != self.rank).count(),
            roster: Roster::new(identities.collect(), endpoints)?,
            settings: self.settings.clone(),
            token,
            pool: self.pool.clone(),
            adapter: self.adapter.clone(),
            is_crowded: self.is_crowded,
        })
    }
}

impl Member {
    /// `cards` are those of all the parent's ranks.
    pub(crate) fn of_split(
        parent: &Job,
        cards: &[Card],
        members: &[usize],
        mut listeners: Listeners,
    ) -> Result<Self> {
        let endpoints = members.iter().map(|&old| {
            let mut endpoints = parent.roster.endpoints(old).clone();
            endpoints.unix = u128::from_le_bytes(cards[old].unix_name);
            endpoints.tcp.iter_mut().for_each(|tcp| tcp.set_port(cards[old].tcp_port as u16));
            endpoints
        });
        let token = parent.token.derive(&cards[members[0]].unix_name);
        let job = parent.of_members(members, endpoints.collect(), token)?;
        if (0..job.size()).all(|peer| job.link_to(peer).is_none_or(|link| link == LinkKind::Shm)) {
            listeners.tcp = None;
        }
        Ok(Self { job, listeners })
    }
}
