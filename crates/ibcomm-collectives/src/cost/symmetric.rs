//! The costs of the collectives without a root.

use super::tally::Hop;
use super::{Counts, Estimate, ceil_log2};
use crate::algorithms::{MOST_HOSTS_IN_A_RING, bruck_blocks, bruck_rounds, skips};
use crate::{Algorithm, Collective};

/// A reduce-scatter, an allgather or both, on ranks in a circle.
#[derive(Clone, Copy)]
struct Circle {
    members: usize,
    /// The bytes of a block.
    block: f64,
    /// How many times wider than an element the first round's data is.
    first_width: f64,
    /// The ranks behind one adapter, if each member is on a host of its own.
    crowd: Option<f64>,
}

impl Estimate {
    pub(super) fn symmetric(&mut self, algorithm: Algorithm) -> Counts {
        let block = self.bytes / self.ranks as f64;
        let everybody = Circle { members: self.ranks, block, first_width: 1.0, crowd: None };
        match algorithm {
            Algorithm::Ring => self.ring(everybody),
            Algorithm::Rabenseifner => self.hypercube(true),
            Algorithm::Doubling => self.hypercube(false),
            Algorithm::Direct => self.direct(),
            Algorithm::Circulant if self.collective == Collective::Alltoall => self.bruck(),
            Algorithm::Circulant => self.circulant(everybody),
            Algorithm::Tree => self.double_tree(),
            Algorithm::Hierarchical => self.hierarchical(),
        }
    }

    /// Whether the collective has a phase that reduces, and one that only moves.
    fn phases(&self) -> (bool, bool) {
        (self.collective.reduces(), self.collective != Collective::ReduceScatter)
    }

    fn ring(&mut self, circle: Circle) -> Counts {
        let ((reduces, moves), hops) = (self.phases(), circle.members - 1);
        let mut counts =
            Counts { rounds: 0, sent: 0.0, peers: hops.min(2), blocks: circle.members };
        let reducing = circle.block * (circle.first_width + (hops - 1) as f64 * self.wide);
        let (up, own) = (Hop::of(reducing / hops as f64), circle.block * circle.first_width);
        let phases = [
            (reduces, Hop { reduced: 2.0 * up.bytes + own, ..up }),
            (moves, Hop::of(circle.block)),
        ];
        for (_, hop) in phases.into_iter().filter(|&(is_run, _)| is_run) {
            let far = Hop { is_staggered: true, ..hop.among(circle.crowd.unwrap_or(1.0)) };
            let crossings = if self.hosts > 1 { self.hosts.min(hops) } else { 0 };
            self.tally.path(crossings, far);
            self.tally.path(hops - crossings, hop);
            // A rank at a host's edge is as slow as the slower of its two links.
            if crossings < hops {
                self.tally.load(hops, hop);
            }
            if crossings > 0 {
                self.tally
                    .load(hops, if crossings < hops { Hop { reduced: 0.0, ..far } } else { far });
            }
            counts.rounds += hops;
            counts.sent += hops as f64 * hop.bytes;
        }
        counts
    }

    fn circulant(&mut self, circle: Circle) -> Counts {
        let ((reduces, moves), members) = (self.phases(), circle.members);
        let peers =
            (2 * ceil_log2(members) - usize::from(members.is_multiple_of(2))).min(members - 1);
        let mut counts = Counts { rounds: 0, sent: 0.0, peers, blocks: members };
        // Where three blocks are left, the last two rounds don't wait for each other.
        let ends_abreast = skips(members).any(|blocks| blocks.end == 3);
        for blocks in skips(members) {
            let crowd = circle.crowd.unwrap_or_else(|| self.crowd_at(blocks.start));
            // An allreduce's blocks wrap round on some ranks, which takes a second message.
            let wraps = self.collective == Collective::Allreduce && blocks.len() > 1;
            let changes_rail = circle.crowd.is_none() && self.changes_rail(blocks.start);
            // The skips below a host's size add up to less than that, so any one chain of them
            // leaves the host only once. The longest counts as the one that does.
            let stays_home = circle.crowd.is_none() && 2 * blocks.start < self.seats;
            let bytes = blocks.len() as f64 * circle.block;
            let hop = |width: f64| Hop::of(bytes * width).among(crowd).across_rails(changes_rail);
            let width = if blocks.end == members { circle.first_width } else { self.wide };
            for hop in [reduces.then(|| hop(width).folded()), moves.then(|| hop(1.0))]
                .into_iter()
                .flatten()
            {
                let hop =
                    Hop { messages: 1 + usize::from(wraps), ..hop }.one_of(ceil_log2(members));
                let chained = if stays_home { hop.among(0.0) } else { hop };
                match blocks.end {
                    3 => self.tally.path(1, chained.each(2)),
                    2 if ends_abreast => {}
                    _ => self.tally.path(1, chained),
                }
                self.tally.load(1, hop);
                counts.rounds += 1;
                counts.sent += hop.bytes;
            }
        }
        counts
    }

    /// Rabenseifner's allreduce if it `halves`, and otherwise recursive doubling.
    fn hypercube(&mut self, halves: bool) -> Counts {
        let dimensions = self.ranks.ilog2() as usize;
        let (corners, is_paired) = (1 << dimensions, !self.ranks.is_power_of_two());
        let peers = dimensions + usize::from(is_paired);
        let mut counts =
            Counts { rounds: 0, sent: 0.0, peers, blocks: if halves { corners } else { 1 } };
        if is_paired {
            let whole = Hop::of(self.bytes).among(self.crowd_across(1));
            self.tally.rounds(1, whole.folded());
            self.tally.rounds(1, whole);
            // Doubling's longest chain ends in the opposite corner, which may not be a pair.
            let ends_at_a_pair = halves || self.ranks - corners > corners / 2;
            (counts.rounds, counts.sent) = (1 + usize::from(ends_at_a_pair), self.bytes);
        }
        // Wide partial results take short windows, in which few chunks overlap.
        let idle = if self.wide > 1.0 { 1.0 } else { 0.5 };
        let mut crossings = 0;
        for dimension in 0..dimensions {
            let share = if halves { self.bytes / (2 << dimension) as f64 } else { self.bytes };
            // Past a power of two, even the first exchange carries partial results, and pairs
            // stretch the cube, and may shift it against the hosts.
            let width = if dimension == 0 && !is_paired { 1.0 } else { self.wide };
            let distance = 1 << dimension;
            let is_aligned = (self.ranks - corners).is_multiple_of(2 * distance);
            let crowd = match is_paired {
                false => self.crowd_across(distance),
                true if is_aligned && self.crowd_across(2 * distance) == 0.0 => 0.0,
                true => self.crowd_at(distance),
            };
            let changes_rail = self.changes_rail(if is_paired { 1 } else { distance });
            let is_overwritten = !halves && (dimension > 0 || is_paired);
            let hops = [Hop { is_overwritten, ..Hop::of(share * width).folded() }, Hop::of(share)];
            for hop in &hops[..1 + usize::from(halves)] {
                match hop.among(crowd).across_rails(changes_rail).one_of(dimensions) {
                    within if crowd == 0.0 => self.tally.outer_round(within, idle),
                    between => self.tally.rounds(1, between),
                }
                counts.rounds += 1;
                counts.sent += hop.bytes;
            }
            if halves && crowd > 0.0 {
                // On the way back, the dimensions before this one come after it.
                self.tally.early_pieces(crossings, Hop::of(share).among(crowd));
                crossings += 1;
            }
        }
        counts
    }

    /// A round in which each rank sends a block to every other, and `reduces` what it gets.
    pub(super) fn all_to_all(&mut self, reduces: bool) {
        let block = Hop::of(self.bytes / self.ranks as f64);
        let fold = |hop: Hop, own: f64| Hop {
            reduced: if reduces { hop.bytes + own } else { 0.0 },
            ..hop
        };
        let near = fold(block.each(self.seats - 1).converging(), 2.0 * block.bytes);
        let far = fold(block.each(self.ranks - self.seats).converging(), 0.0);
        self.tally.mixed_round(near, far.among(self.crowd).across_rails(self.has_rails));
    }

    fn direct(&mut self) -> Counts {
        let rounds = if self.collective == Collective::Allreduce { 2 } else { 1 };
        (0..rounds).for_each(|round| self.all_to_all(round == 0 && self.collective.reduces()));
        let peers = self.ranks - 1;
        let sent = (rounds * peers) as f64 * self.bytes / self.ranks as f64;
        Counts { rounds, sent, peers, blocks: self.ranks }
    }

    fn bruck(&mut self) -> Counts {
        let (rounds, part) = (ceil_log2(self.ranks), self.bytes / self.ranks as f64);
        let mut moved = 0;
        for (skip, parts) in bruck_rounds(self.ranks) {
            let hop = Hop::of(parts as f64 * part).among(self.crowd_at(skip));
            self.tally.rounds(1, hop.across_rails(self.changes_rail(skip)));
            moved += parts;
        }
        self.tally.copies(moved + self.ranks - 1, part);
        // One skip ahead is another behind, if the two add up to the number of ranks.
        let shared = Some(self.ranks.count_ones() as usize).filter(|&ones| ones <= 2).unwrap_or(0);
        let peers = 2 * rounds - shared;
        Counts { rounds, sent: moved as f64 * part, peers, blocks: bruck_blocks(self.ranks) }
    }

    fn hierarchical(&mut self) -> Counts {
        let (share, neighbours) = (self.bytes / self.seats as f64, self.seats - 1);
        // A smaller host's ranks carry more than one share each.
        let burden = (self.seats * self.hosts) as f64 / self.ranks as f64;
        let owners = Circle {
            members: self.hosts,
            block: share / self.hosts as f64,
            first_width: if neighbours > 0 { self.wide } else { 1.0 },
            crowd: Some(self.crowd * burden),
        };
        let is_ring = self.hosts <= MOST_HOSTS_IN_A_RING;
        let across = if is_ring { self.ring(owners) } else { self.circulant(owners) };
        let within = Hop::of(share).each(neighbours).converging();
        for hop in [within.folded(), within].into_iter().filter(|_| neighbours > 0) {
            match is_ring {
                true => {
                    // The ring waits only for the first block, and is followed only by the last.
                    let part = 1.0 / self.hosts as f64;
                    let block = Hop { bytes: hop.bytes * part, reduced: hop.reduced * part, ..hop };
                    self.tally.path(1, block);
                    self.tally.load(self.hosts, block);
                }
                false => self.tally.outer_round(hop, 1.0),
            }
        }
        Counts {
            rounds: across.rounds + 2 * neighbours.min(1),
            sent: across.sent + 2.0 * within.bytes,
            peers: across.peers + neighbours,
            blocks: self.seats * self.hosts,
        }
    }
}
