//! The costs of the collectives with a root, and of trees.

use super::tally::{Flow, Hop};
use super::{Counts, Estimate, ceil_log2};
use crate::{Algorithm, Collective};

impl Estimate {
    pub(super) fn rooted(&mut self, algorithm: Algorithm) -> Counts {
        match algorithm {
            Algorithm::Ring => self.chain(),
            Algorithm::Doubling => self.binomial(),
            Algorithm::Tree => self.double_tree(),
            _ => self.star(),
        }
    }

    /// `bytes` to each of `children`, or from each if the collective `reduces`.
    fn edges(&self, bytes: f64, children: usize, reduces: bool) -> Hop {
        match reduces {
            true => Hop::of(bytes * self.wide).each(children).converging().folded().only(Flow::In),
            false => Hop::of(bytes).each(children).only(Flow::Out),
        }
    }

    fn chain(&mut self) -> Counts {
        let (hops, hop) = (self.ranks - 1, self.edges(self.bytes, 1, self.collective.reduces()));
        self.tally.path(self.hosts - 1, hop.among(1.0));
        self.tally.path(self.ranks - self.hosts, hop);
        self.tally.load(usize::from(self.seats > 1), hop);
        // The busiest rank folds what comes from its host, or else what comes from another.
        let reduced = if self.seats > 1 { 0.0 } else { hop.reduced };
        self.tally.load(usize::from(self.hosts > 1), Hop { reduced, ..hop.among(1.0) });
        let sent = if hops > 1 { hop.bytes } else { self.bytes };
        Counts { rounds: hops, sent, peers: hops.min(2), blocks: 1 }
    }

    fn binomial(&mut self) -> Counts {
        let (levels, has_parts) = (ceil_log2(self.ranks), self.collective.has_parts());
        let part = self.bytes / self.ranks as f64;
        let subtree = |distance: usize| part * distance.min(self.ranks - distance) as f64;
        let (mut total, mut largest) = (0.0, 0.0f64);
        for distance in (0..levels).map(|level| 1 << level) {
            let bytes = if has_parts { subtree(distance) } else { self.bytes };
            // Some of a subtree's parts may be on another host, though its head is not.
            let farthest = if has_parts { 2 * distance - 1 } else { distance };
            let crowd = if self.hosts > 1 && farthest >= self.seats { 1.0 } else { 0.0 };
            let hop = self.edges(bytes, 1, self.collective.reduces()).among(crowd);
            self.tally.rounds(1, hop.across_rails(self.changes_rail(distance)));
            (total, largest) = (total + bytes, largest.max(bytes));
        }
        let sent = match self.collective {
            Collective::Reduce(_) if self.ranks > 3 => self.bytes * self.wide,
            Collective::Reduce(_) | Collective::Gather(_) => largest,
            _ => total,
        };
        let blocks = if has_parts { self.ranks } else { 1 };
        Counts { rounds: self.ranks.ilog2() as usize, sent, peers: levels, blocks }
    }

    fn star(&mut self) -> Counts {
        let (peers, part) = (self.ranks - 1, self.bytes / self.ranks as f64);
        let (rounds, edge, sent, blocks) = match self.collective {
            Collective::Broadcast(_) => (1, self.bytes, peers as f64 * self.bytes, 1),
            Collective::Reduce(_) => (2, part, self.bytes, self.ranks),
            Collective::Gather(_) => (1, part, part, self.ranks),
            _ => (1, part, peers as f64 * part, self.ranks),
        };
        if self.collective.reduces() {
            self.all_to_all(true);
        }
        let converges = matches!(self.collective, Collective::Reduce(_) | Collective::Gather(_));
        let [near, far] = [self.seats - 1, self.ranks - self.seats].map(|peers| {
            let hop = Hop::of(edge).each(peers);
            if converges { hop.converging().only(Flow::In) } else { hop.only(Flow::Out) }
        });
        self.tally.mixed_round(near, far.among(1.0).across_rails(self.has_rails));
        Counts { rounds, sent, peers, blocks }
    }

    /// The counts are those of large trees. A rank of a small one may have less to do.
    pub(super) fn double_tree(&mut self) -> Counts {
        let (half, is_rooted) = (self.bytes / 2.0, self.collective.root().is_some());
        let (nodes, seats) =
            if self.hosts > 1 { (self.hosts, self.seats) } else { (self.ranks, 1) };
        let crowd = if self.hosts > 1 { 1.0 } else { 0.0 };
        let levels = (nodes - usize::from(is_rooted)).ilog2() as usize;
        let (local_levels, local_children) = (seats.ilog2() as usize, (seats - 1).min(2));
        // With a root, or on a host of one, the same rank speaks in both trees.
        let voices = if is_rooted || seats == 1 { 2 } else { 1 };
        let (reduces, moves) =
            (self.collective.reduces(), !matches!(self.collective, Collective::Reduce(_)));
        let peers = (4 + local_children).min(self.ranks - 1);
        let mut counts = Counts { rounds: 0, sent: 0.0, peers, blocks: 2 };
        for is_up in [reduces.then_some(true), moves.then_some(false)].into_iter().flatten() {
            let between = self.edges(half, nodes.min(3) - 1, is_up).among(crowd);
            self.tally.path(usize::from(is_rooted), self.edges(half, 2, is_up).among(crowd));
            self.tally.path(levels, between);
            let within = self.edges(half, local_children, is_up);
            self.tally.path(local_levels, within);
            // A speaker folds its host's children together with those on other hosts, and ranks
            // with the same place in both trees serve both.
            let folds = voices * levels + (voices - 1) * local_levels;
            self.tally.fetch(if is_up { folds } else { 0 }, within);
            // A rank has two children in one tree, and a parent in each.
            self.tally.load(1, self.edges(half, 2, is_up).only(Flow::Both).among(crowd));
            self.tally.load(if is_up { voices } else { 2 }, within);
            counts.rounds += usize::from(is_rooted) + levels + local_levels;
            counts.sent += match is_up {
                true if seats == 1 || !is_rooted => half * (1.0 + self.wide),
                true => self.bytes * self.wide,
                false => half * (2 + voices * local_children) as f64,
            };
        }
        counts
    }
}
