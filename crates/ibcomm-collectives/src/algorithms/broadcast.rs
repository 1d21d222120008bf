//! A broadcast is one block flowing down a tree. The engine's chunks make it a pipeline.

use crate::{Algorithm, Place, Plan};

/// The parent of each position but 0, which is the root's.
type Tree = fn(usize) -> usize;

pub(super) fn tree(algorithm: Algorithm) -> Option<Tree> {
    match algorithm {
        Algorithm::Ring => Some(|position| position - 1),
        Algorithm::Doubling => Some(|position| position & (position - 1)),
        Algorithm::Direct => Some(|_| 0),
        Algorithm::Rabenseifner => None,
    }
}

pub(super) fn along(parent_of: Tree, rank: usize, ranks: usize, root: usize) -> Plan {
    let position = (rank + ranks - root) % ranks;
    let rank_at = |position| (position + root) % ranks;
    let mut plan = Plan::new(1);
    if position > 0 {
        plan.receive(rank_at(parent_of(position)), 0..1, Place::Output);
    }
    // The farthest child heads the largest subtree, so it goes first.
    for child in (position + 1..ranks).rev().filter(|&child| parent_of(child) == position) {
        plan.send(rank_at(child), 0..1, Place::Output);
    }
    plan
}
