//! The algorithms. In their descriptions `p` is the number of ranks and `n` the bytes of the call.

mod broadcast;
mod direct;
mod doubling;
mod hypercube;
mod rabenseifner;
mod ring;

use std::fmt;
use std::str::FromStr;

use crate::Plan;

/// A way to run a collective. Each works for any number of ranks and any length.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Algorithm {
    /// Reduce-scatter, then allgather, around a ring: 2(p−1) rounds, 2n(p−1)/p bytes, two peers.
    Ring,
    /// Recursive halving, then doubling: 2⌊log₂ p⌋ rounds and under 2n bytes. Past a power of two
    /// it takes two more rounds of n bytes.
    Rabenseifner,
    /// Recursive doubling, for small messages: ⌊log₂ p⌋ rounds of n bytes, and two more past a
    /// power of two.
    Doubling,
    /// Each rank reduces its share from all others in one pass, in rank order, then shares it:
    /// two rounds, 2n(p−1)/p bytes, p−1 peers.
    Direct,
}

impl Algorithm {
    /// Every algorithm.
    pub const ALL: &[Self] = &[Self::Ring, Self::Rabenseifner, Self::Doubling, Self::Direct];

    /// The allreduce plan of `rank`, which must be below `ranks`.
    pub fn allreduce(self, rank: usize, ranks: usize) -> Plan {
        match self {
            _ if ranks <= 1 => direct::allreduce(0, 1),
            Self::Ring => ring::allreduce(rank, ranks),
            Self::Rabenseifner => rabenseifner::allreduce(rank, ranks),
            Self::Doubling => doubling::allreduce(rank, ranks),
            Self::Direct => direct::allreduce(rank, ranks),
        }
    }

    /// The broadcast plan of `rank`, if the algorithm has one: a chain for `Ring`, a binomial tree
    /// for `Doubling`, a star for `Direct`. `rank` and `root` must be below `ranks`.
    pub fn broadcast(self, rank: usize, ranks: usize, root: usize) -> Option<Plan> {
        let parent_of = broadcast::tree(self)?;
        Some(broadcast::along(parent_of, rank, ranks, root))
    }

    /// Whether an allreduce on this many ranks gives each element the left fold in rank order.
    pub fn folds_in_rank_order(self, ranks: usize) -> bool {
        // On three ranks a hypercube pairs ranks 0 and 1 first. With two, order cannot matter.
        ranks <= 2 || self == Self::Direct || (ranks == 3 && self != Self::Ring)
    }

    fn name(self) -> &'static str {
        match self {
            Self::Ring => "ring",
            Self::Rabenseifner => "rabenseifner",
            Self::Doubling => "doubling",
            Self::Direct => "direct",
        }
    }
}

impl fmt::Display for Algorithm {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

/// A name that no [`Algorithm`] has.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("unknown algorithm {0:?}: expected one of {names}", names = all_names())]
pub struct UnknownAlgorithm(String);

fn all_names() -> String {
    Algorithm::ALL.iter().map(|algorithm| algorithm.name()).collect::<Vec<_>>().join(", ")
}

impl FromStr for Algorithm {
    type Err = UnknownAlgorithm;

    fn from_str(name: &str) -> Result<Self, Self::Err> {
        let found = Self::ALL.iter().find(|known| known.name().eq_ignore_ascii_case(name.trim()));
        found.copied().ok_or_else(|| UnknownAlgorithm(name.to_owned()))
    }
}
