//! The machines that are simulated.

use std::ops::RangeInclusive;
use std::sync::Arc;

use fastrand::Rng;
use ibcomm_collectives::internal::{CostModel, Network, RAIL_CHANGE, REDUCED_BYTE};
use ibcomm_collectives::{Algorithm, Layout};
use ibcomm_transport::internal::{Conditions, Medium};
use ibcomm_transport::{GRAIN, LinkKind};

use crate::engine::planner::{PlanOptions, Planner};

/// Hosts, their rails, and the kind of link between them.
pub struct Cluster {
    /// Each rank's host and rail.
    pub(super) places: Vec<(usize, usize)>,
    layout: Arc<Layout>,
    remote: Network,
}

impl Cluster {
    /// Like hosts, filled one after the other. Over TCP a host has one rail, whatever `rails` says.
    pub fn uniform(hosts: usize, seats: usize, rails: usize, is_tcp: bool) -> Self {
        let rails = if is_tcp { 1 } else { rails.min(seats) };
        let place = |rank: usize| (rank / seats, rank % seats * rails / seats);
        let remote = if is_tcp { Network::Tcp } else { Network::Verbs };
        Self::new((0..hosts * seats).map(place).collect(), remote)
    }

    pub(super) fn new(places: Vec<(usize, usize)>, remote: Network) -> Self {
        Self { layout: Arc::new(Layout::new(places.iter().copied())), places, remote }
    }

    /// Up to six hosts of unequal sizes, with their ranks in any order.
    pub(super) fn random(ranks: RangeInclusive<usize>, random: &mut Rng) -> Self {
        let (ranks, hosts, rails) = (random.usize(ranks), random.usize(1..=6), random.usize(1..=3));
        let places = (0..ranks).map(|_| (random.usize(..hosts), random.usize(..rails))).collect();
        Self::new(places, if random.bool() { Network::Verbs } else { Network::Tcp })
    }

    pub(super) fn ranks(&self) -> usize {
        self.places.len()
    }

    /// Every rank's planner.
    pub(super) fn planners(
        &self,
        forced: Option<Algorithm>,
        chunk_size: Option<usize>,
    ) -> Vec<Planner> {
        let model = CostModel::new(self.layout.clone(), Network::SharedMemory, self.remote);
        let options = PlanOptions { forced, chunk_size, ..PlanOptions::default() };
        let planner = |rank| Planner::new(rank, self.layout.clone(), model.clone(), options);
        (0..self.ranks()).map(planner).collect()
    }

    /// The network on a quiet day, carrying only lengths.
    pub(super) fn conditions(&self) -> Conditions {
        Conditions {
            local: medium(Network::SharedMemory),
            remote: medium(self.remote),
            rail_change: RAIL_CHANGE,
            copied_byte: 2.0 * REDUCED_BYTE,
            is_erratic: false,
            carries_bytes: false,
        }
    }

    /// Real bytes, with few slots and short messages, so that flow control is always at work.
    pub(super) fn erratic_conditions(&self, random: &mut Rng) -> Conditions {
        let mut conditions = self.conditions();
        for medium in [&mut conditions.local, &mut conditions.remote] {
            (medium.slots, medium.room) = (random.usize(1..=4), random.usize(1..2000));
            medium.longest = [(); 2].map(|()| GRAIN << random.u8(1..8));
            medium.lends_from = [1, 64, usize::MAX][random.usize(..3)];
        }
        Conditions { is_erratic: true, carries_bytes: true, ..conditions }
    }
}

/// It shares its prices with the cost model, but none of its formulas.
fn medium(network: Network) -> Medium {
    let (kind, room, longest_copy) = match network {
        Network::SharedMemory => (LinkKind::Shm, 1 << 20, 32 << 10),
        Network::Verbs => (LinkKind::Verbs, 1 << 20, 64 << 10),
        Network::Tcp => (LinkKind::Tcp, 4 << 20, 512 << 10),
    };
    let prices = network.prices();
    Medium {
        kind,
        latency: prices.round,
        overhead: prices.message / 2.0,
        byte: prices.byte,
        slots: if network == Network::Tcp { usize::MAX } else { 64 },
        room,
        longest: [longest_copy, 512 << 10],
        lends_from: network.shortest_loan(),
    }
}
