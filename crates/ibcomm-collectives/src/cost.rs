//! Chooses an algorithm from the call and the layout alone, so that all ranks choose alike.

use crate::Algorithm;

/// The slowest kind of link in the job.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[expect(missing_docs, reason = "the kinds of link")]
pub enum Network {
    SharedMemory,
    Verbs,
    Tcp,
}

/// What a kind of link costs, in nanoseconds. Only the ratios matter.
struct Prices {
    round: f64,
    message: f64,
    byte: f64,
    /// What a byte costs more, for each doubling of the peers that send to one rank at once.
    incast: f64,
}

/// The cost of one byte of a reduction's operands and result.
const REDUCED_BYTE: f64 = 0.02;

impl Network {
    fn prices(self) -> Prices {
        match self {
            Self::SharedMemory => Prices { round: 250.0, message: 60.0, byte: 0.1, incast: 0.0 },
            Self::Verbs => Prices { round: 2e3, message: 250.0, byte: 0.08, incast: 0.1 },
            Self::Tcp => Prices { round: 15e3, message: 5e3, byte: 0.4, incast: 0.2 },
        }
    }
}

/// What lies on the longest path through an algorithm. Volumes are multiples of the call's bytes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Traffic {
    /// Messages that must follow each other.
    pub rounds: usize,
    /// Messages sent or awaited.
    pub messages: usize,
    /// The volume that crosses links.
    pub transferred: f64,
    /// The volume of reductions' operands and results.
    pub reduced: f64,
    /// The most peers that send to one rank at once.
    pub fan_in: usize,
}

/// The traffic of an allreduce on at least two ranks. `widens` is for 16-bit floats.
pub fn allreduce_traffic(algorithm: Algorithm, ranks: usize, widens: bool) -> Traffic {
    let (p, wide) = (ranks as f64, if widens { 2.0 } else { 1.0 });
    let (dimensions, paired) = (ranks.ilog2() as usize, usize::from(!ranks.is_power_of_two()));
    let (cube, pairing) = ((1 << dimensions) as f64, paired as f64);
    // Past a power of two, even the first exchange carries partial results.
    let first = if paired == 1 { wide } else { 1.0 };
    let pairwise = |rounds, reducing: f64, sharing: f64| Traffic {
        rounds,
        messages: rounds,
        transferred: reducing + sharing,
        reduced: 3.0 * reducing,
        fan_in: 1,
    };
    match algorithm {
        Algorithm::Ring => pairwise(2 * (ranks - 1), (1.0 + (p - 2.0) * wide) / p, (p - 1.0) / p),
        Algorithm::Rabenseifner => pairwise(
            2 * (dimensions + paired),
            pairing + first / 2.0 + (0.5 - 1.0 / cube) * wide,
            pairing + 1.0 - 1.0 / cube,
        ),
        Algorithm::Doubling => pairwise(
            dimensions + 2 * paired,
            pairing + first + (dimensions - 1) as f64 * wide,
            pairing,
        ),
        Algorithm::Direct => Traffic {
            rounds: 2,
            messages: 2 * (ranks - 1),
            transferred: 2.0 * (p - 1.0) / p,
            reduced: (p + 1.0) / p,
            fan_in: ranks - 1,
        },
    }
}

/// Predicts times for one job.
#[derive(Clone, Copy, Debug)]
pub struct CostModel {
    /// The number of ranks.
    pub ranks: usize,
    /// Their slowest link.
    pub network: Network,
}

impl CostModel {
    fn time(&self, traffic: Traffic, bytes: usize) -> f64 {
        let prices = self.network.prices();
        let per_byte = prices.byte * (1.0 + prices.incast * f64::from(traffic.fan_in.ilog2()));
        traffic.rounds as f64 * prices.round
            + traffic.messages as f64 * prices.message
            + bytes as f64 * (traffic.transferred * per_byte + traffic.reduced * REDUCED_BYTE)
    }

    /// The fastest allreduce of those that `allowed` accepts. `Direct` is the last resort.
    pub fn allreduce(
        &self,
        bytes: usize,
        widens: bool,
        allowed: impl Fn(Algorithm) -> bool,
    ) -> Algorithm {
        let time =
            |algorithm| self.time(allreduce_traffic(algorithm, self.ranks.max(2), widens), bytes);
        let candidates = Algorithm::ALL.iter().copied().filter(|&algorithm| allowed(algorithm));
        let timed = candidates.map(|algorithm| (time(algorithm), algorithm));
        timed.min_by(|a, b| a.0.total_cmp(&b.0)).map_or(Algorithm::Direct, |(_, fastest)| fastest)
    }

    /// The faster broadcast: the tree's root sends everything once per level, the chain's once.
    pub fn broadcast(&self, bytes: usize, chunk: usize) -> Algorithm {
        let (levels, hops) = (self.ranks.next_power_of_two().ilog2() as usize, self.ranks - 1);
        let path = |rounds, transferred| Traffic {
            rounds,
            messages: rounds,
            transferred,
            reduced: 0.0,
            fan_in: 1,
        };
        let filling = hops.saturating_sub(1) as f64 * (chunk as f64 / bytes as f64).min(1.0);
        let (tree, chain) = (path(levels, levels as f64), path(hops, 1.0 + filling));
        if self.time(chain, bytes) < self.time(tree, bytes) {
            Algorithm::Ring
        } else {
            Algorithm::Doubling
        }
    }
}
