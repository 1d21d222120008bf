//! The algorithms.

mod binomial;
mod bruck;
mod circulant;
mod direct;
mod double_tree;
mod doubling;
mod hierarchical;
mod hypercube;
mod rabenseifner;
mod ring;
mod team;
mod tree;

use std::fmt;
use std::str::FromStr;

pub(crate) use self::bruck::{blocks as bruck_blocks, rounds as bruck_rounds};
pub(crate) use self::circulant::skips;
pub(crate) use self::hierarchical::MOST_HOSTS_IN_A_RING;
use self::team::Phases;
use self::tree::Tree;
use crate::{Collective, Layout, Plan};

/// A way to run a collective. Each works for any layout and any length.
///
/// Below, p is the number of ranks and n the bytes of the whole array. Bytes are those that the
/// busiest rank sends.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Algorithm {
    /// Around a ring that goes host by host, with two peers. A reduce-scatter or an allgather takes
    /// p−1 rounds and n(p−1)/p bytes, and an allreduce is one after the other. A broadcast or a
    /// reduce flows along it as a chain: p−1 rounds, n bytes.
    Ring,
    /// An allreduce by recursive halving, then doubling: 2⌊log₂ p⌋ rounds and under 2n bytes. Past
    /// a power of two it takes two more rounds of n bytes.
    Rabenseifner,
    /// For small messages. An allreduce by recursive doubling takes ⌊log₂ p⌋ rounds of n bytes, and
    /// up to two more past a power of two. The collectives with a root take ⌊log₂ p⌋ rounds on a
    /// binomial tree, whose root sends n⌈log₂ p⌉ bytes to broadcast and n(p−1)/p to scatter.
    Doubling,
    /// Everything goes straight to where it is needed, with p−1 peers, and is reduced in one pass
    /// in rank order. It takes one round and n(p−1)/p bytes, but for these: an allreduce takes
    /// twice both, a reduce two rounds and n bytes, and a broadcast n(p−1) bytes.
    Direct,
    /// Each rank sends to the one that is a shrinking distance ahead. A reduce-scatter or an
    /// allgather takes ⌈log₂ p⌉ rounds and n(p−1)/p bytes for any p (Träff 2025), and an allreduce
    /// is one after the other. An alltoall (Bruck's) takes ⌈log₂ p⌉ rounds of at most n/2 bytes.
    Circulant,
    /// Half of the data flows along each of two binary trees, in which no rank has children twice.
    /// A broadcast or a reduce takes about log₂ p rounds and n bytes, and an allreduce twice both.
    /// Across hosts, a rank that speaks for its host broadcasts up to 2n bytes more within it.
    Tree,
    /// An allreduce as a reduce-scatter within each host, an allreduce of each share across the h
    /// hosts, and an allgather within each host: 2 + 2⌈log₂ h⌉ rounds (2h up to four hosts), and
    /// 2n(h−1)/h bytes out of each host, spread over all its ranks and so over its rails.
    Hierarchical,
}

impl Algorithm {
    /// Every algorithm.
    pub const ALL: &[Self] = &[
        Self::Ring,
        Self::Rabenseifner,
        Self::Doubling,
        Self::Direct,
        Self::Circulant,
        Self::Tree,
        Self::Hierarchical,
    ];

    /// Whether it has a form for `collective`. `Direct` has one for each.
    pub fn serves(self, collective: Collective) -> bool {
        use Collective::*;
        match collective {
            _ if self == Self::Direct => true,
            Allreduce => true,
            Broadcast(_) | Reduce(_) => matches!(self, Self::Ring | Self::Doubling | Self::Tree),
            ReduceScatter | Allgather => matches!(self, Self::Ring | Self::Circulant),
            Alltoall => self == Self::Circulant,
            UnevenAlltoall => false,
            Gather(_) | Scatter(_) => self == Self::Doubling,
        }
    }

    /// Whether it has a form for `collective` that takes parts of different lengths. Except in
    /// [`Collective::UnevenAlltoall`], every rank must know all the lengths.
    #[doc(hidden)]
    pub fn serves_uneven(self, collective: Collective) -> bool {
        self.serves(collective) && collective.has_parts() && collective != Collective::Alltoall
    }

    /// The plan of `rank`, unless the algorithm does not serve `collective`, or `rank` or the root
    /// is not in `layout`.
    pub fn plan(self, collective: Collective, rank: usize, layout: &Layout) -> Option<Plan> {
        let ranks = layout.ranks();
        if !self.serves(collective) || rank.max(collective.root().unwrap_or(0)) >= ranks {
            return None;
        }
        Some(match (self, collective) {
            _ if self.is_direct_on(layout) => direct::plan(collective, rank, ranks),
            (Self::Ring, Collective::Broadcast(root) | Collective::Reduce(root)) => {
                tree::plan(collective, rank, &[Tree::chain(layout, root)])
            }
            (Self::Ring, _) => ring::Ring::plan(collective, rank, layout.ring_order()),
            (Self::Rabenseifner, _) => rabenseifner::allreduce(rank, layout),
            (Self::Doubling, Collective::Broadcast(root) | Collective::Reduce(root)) => {
                tree::plan(collective, rank, &[binomial::tree(layout, root)])
            }
            (Self::Doubling, Collective::Gather(root)) => binomial::gather(rank, layout, root),
            (Self::Doubling, Collective::Scatter(root)) => binomial::scatter(rank, layout, root),
            (Self::Doubling, _) => doubling::allreduce(rank, layout),
            (Self::Circulant, Collective::Alltoall) => bruck::alltoall(rank, layout),
            (Self::Circulant, _) => circulant::plan(collective, rank, layout),
            (Self::Tree, _) => {
                tree::plan(collective, rank, &double_tree::trees(layout, collective.root()))
            }
            _ => hierarchical::allreduce(rank, layout),
        })
    }

    /// Whether it serves `collective` and gives each element the left fold in rank order. That
    /// holds of every collective that only moves data.
    #[doc(hidden)]
    pub fn folds_in_rank_order(self, collective: Collective, layout: &Layout) -> bool {
        // On three ranks a hypercube pairs the first two first. Among two, order cannot matter.
        let pairs_lowest_first = || {
            matches!(self, Self::Rabenseifner | Self::Doubling)
                && (collective, layout.ranks()) == (Collective::Allreduce, 3)
                && layout.seats().last().and_then(|seats| seats.last()) == Some(&2)
        };
        self.serves(collective)
            && (!collective.reduces()
                || layout.ranks() <= 2
                || self.is_direct_on(layout)
                || pairs_lowest_first())
    }

    /// Whether no rank's plan has partial results or blocks in transit.
    pub(crate) fn is_scratch_free(self, collective: Collective) -> bool {
        self == Self::Direct && !matches!(collective, Collective::Reduce(_))
    }

    /// Whether it comes to the same as `Direct`.
    pub(crate) fn is_direct_on(self, layout: &Layout) -> bool {
        match self {
            Self::Direct => true,
            Self::Hierarchical => layout.hosts() <= 1,
            _ => layout.ranks() <= 1,
        }
    }

    fn name(self) -> &'static str {
        match self {
            Self::Ring => "ring",
            Self::Rabenseifner => "rabenseifner",
            Self::Doubling => "doubling",
            Self::Direct => "direct",
            Self::Circulant => "circulant",
            Self::Tree => "tree",
            Self::Hierarchical => "hierarchical",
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
