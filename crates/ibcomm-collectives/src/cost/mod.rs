//! Chooses an algorithm from the call and the layout alone, so that all ranks choose alike.
//!
//! Everything is in closed form, and uses only arithmetic that is the same on every machine. Hosts
//! count as if each had as many ranks as the largest.

mod prices;
mod rooted;
mod symmetric;
mod tally;

use std::sync::Arc;

pub use self::prices::{COPY, Network, Prices, RAIL_CHANGE, REDUCED_BYTE};
use self::tally::{Cuts, Tally};
use crate::shape::{Widths, window};
use crate::{Algorithm, Collective, Layout};

/// The bytes of accumulators up to which a pair's arrays stay in the caches.
const LONGEST_SWAP: usize = 1 << 20;

/// What is known of a call on every rank.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Demand {
    /// What it computes.
    pub collective: Collective,
    /// The size of the whole array, with all its parts.
    pub bytes: usize,
    /// Whether partial results are twice as wide as elements.
    pub widens: bool,
    /// Whether its parts, if it has any, are equally long.
    pub is_even: bool,
    /// The size of a chunk.
    pub chunk_bytes: usize,
}

/// What an algorithm is expected to take.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Prediction {
    /// Messages that must follow each other.
    pub rounds: usize,
    /// The most that any rank sends.
    pub bytes_per_rank: usize,
    /// The most ranks that any one talks to.
    pub peers: usize,
    /// The time.
    pub nanoseconds: f64,
}

/// Predicts times for one job.
#[derive(Clone, Debug)]
pub struct CostModel {
    layout: Arc<Layout>,
    local: Network,
    remote: Network,
    /// The most ranks on a host, and the most behind one adapter.
    seats: usize,
    crowd: usize,
}

/// One algorithm's work on one call, as it is added up.
struct Estimate {
    collective: Collective,
    ranks: usize,
    hosts: usize,
    seats: usize,
    crowd: f64,
    /// Whether a host's ranks use several adapters.
    has_rails: bool,
    bytes: f64,
    /// How many times wider a partial result is than an element.
    wide: f64,
    tally: Tally,
}

/// What an algorithm's plans add up to.
#[derive(Clone, Copy)]
struct Counts {
    rounds: usize,
    sent: f64,
    peers: usize,
    blocks: usize,
}

impl CostModel {
    /// For ranks with `local` links within a host, and `remote` ones between hosts.
    pub fn new(layout: Arc<Layout>, local: Network, remote: Network) -> Self {
        let seats = layout.most_on_a_host();
        let crowd = if remote == Network::Verbs { layout.most_on_a_rail() } else { seats };
        Self { layout, local, remote, seats, crowd }
    }

    /// The fastest algorithm of those that `allowed` accepts. `Direct` is the last resort.
    pub fn choose(&self, demand: Demand, allowed: impl Fn(Algorithm) -> bool) -> Algorithm {
        if self.is_swap(demand) && allowed(Algorithm::Doubling) {
            return Algorithm::Doubling;
        }
        let candidates = Algorithm::ALL.iter().copied().filter(|&algorithm| allowed(algorithm));
        let timed = candidates.filter_map(|it| Some((self.predict(demand, it)?.nanoseconds, it)));
        timed.min_by(|a, b| a.0.total_cmp(&b.0)).map_or(Algorithm::Direct, |(_, fastest)| fastest)
    }

    /// Two ranks move the same bytes by any allreduce. Between their caches the fold hides behind
    /// that move, which the prices don't show, and so a second round is a pure loss.
    fn is_swap(&self, demand: Demand) -> bool {
        let is_local_pair = self.layout.ranks() == 2 && self.layout.hosts() == 1;
        (is_local_pair && self.local == Network::SharedMemory)
            && demand.collective == Collective::Allreduce
            && demand.bytes <= LONGEST_SWAP >> usize::from(demand.widens)
    }

    /// What `algorithm` would take, unless it has no form for the call. Uneven parts count as even.
    pub fn predict(&self, demand: Demand, algorithm: Algorithm) -> Option<Prediction> {
        let Demand { collective, is_even, .. } = demand;
        let takes_parts = is_even || !collective.has_parts() || algorithm.serves_uneven(collective);
        if !algorithm.serves(collective) || !takes_parts {
            return None;
        } else if self.layout.ranks() <= 1 {
            return Some(Prediction { rounds: 0, bytes_per_rank: 0, peers: 0, nanoseconds: 0.0 });
        }
        let algorithm =
            if algorithm.is_direct_on(&self.layout) { Algorithm::Direct } else { algorithm };
        let partial = if demand.widens && collective.reduces() { 2 } else { 1 };
        let chunk = demand.chunk_bytes.max(1);
        let mut estimate = Estimate {
            collective,
            ranks: self.layout.ranks(),
            hosts: self.layout.hosts(),
            seats: self.seats,
            crowd: self.crowd as f64,
            has_rails: self.crowd < self.seats,
            bytes: demand.bytes as f64,
            wide: partial as f64,
            tally: Tally::new(self.local, self.remote, chunk),
        };
        let Counts { rounds, sent, peers, blocks } = match collective.root() {
            Some(_) => estimate.rooted(algorithm),
            None => estimate.symmetric(algorithm),
        };

        let parts = if collective.has_parts() { estimate.ranks } else { 1 };
        let is_scratch_free = algorithm.is_scratch_free(collective);
        let window =
            window(collective, blocks, is_scratch_free, Widths { element: 1, partial }, chunk);
        let windows = demand.bytes.div_ceil(parts).div_ceil(window).max(1) as f64;
        let block_bytes = estimate.bytes / if parts > 1 { parts } else { blocks } as f64;
        let chunks = windows.max(block_bytes / chunk as f64);
        let cuts = Cuts { windows, chunks, is_round_trip: collective.root().is_none() };
        let nanoseconds = estimate.tally.nanoseconds(cuts);
        Some(Prediction { rounds, bytes_per_rank: sent.round() as usize, peers, nanoseconds })
    }
}

impl Estimate {
    /// Whether ranks that are `distance` apart in host order may be on different rails.
    fn changes_rail(&self, distance: usize) -> bool {
        self.has_rails && !distance.is_multiple_of(self.seats)
    }

    /// How many ranks share an adapter when all send `distance` ahead in host order, or zero if
    /// there is one host.
    fn crowd_at(&self, distance: usize) -> f64 {
        let crossing = distance.min(self.ranks - distance).min(self.seats);
        if self.hosts > 1 { self.crowd.min(crossing as f64) } else { 0.0 }
    }

    /// The same for partners that are `distance` apart, a power of two, in a hypercube or a tree.
    fn crowd_across(&self, distance: usize) -> f64 {
        if self.seats.is_multiple_of(2 * distance) { 0.0 } else { self.crowd_at(distance) }
    }
}

fn ceil_log2(count: usize) -> usize {
    count.next_power_of_two().ilog2() as usize
}
