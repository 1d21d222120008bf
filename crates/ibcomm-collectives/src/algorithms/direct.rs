//! Every block goes straight to where it is needed. Rank `b` owns block `b`.

use std::ops::Range;

use super::tree::{self, Tree};
use crate::{Algorithm, Collective, Place, Plan, Source};

/// Ranks that all talk to each other, as the one at `position` sees them.
pub(super) struct Clique<'a> {
    pub(super) ranks: &'a [usize],
    pub(super) position: usize,
}

impl Clique<'_> {
    /// The others' positions and ranks. Each starts with its successor, so that they do not all
    /// call on the same one.
    fn peers(&self) -> impl DoubleEndedIterator<Item = (usize, usize)> {
        let ahead = |distance| (self.position + distance) % self.ranks.len();
        (1..self.ranks.len()).map(ahead).map(|position| (position, self.ranks[position]))
    }

    /// Sends each of the others the input's blocks that it is due, if any.
    fn deal(&self, plan: &mut Plan, due: impl Fn(usize) -> Range<usize>) {
        for (position, peer) in self.peers().filter(|&(position, _)| !due(position).is_empty()) {
            plan.send(peer, due(position), Place::Input);
        }
    }

    /// Stores in the output the blocks that each of the others sends, if any.
    fn collect(&self, plan: &mut Plan, due: impl Fn(usize) -> Range<usize>) {
        for (position, peer) in self.peers().rev().filter(|&(at, _)| !due(at).is_empty()) {
            plan.receive(peer, due(position), Place::Output);
        }
    }

    /// Each member folds its `share` of all inputs, in the clique's order. A share may be empty.
    pub(super) fn reduce_scatter(
        &self,
        plan: &mut Plan,
        share: impl Fn(usize) -> Range<usize>,
        into: Place,
    ) {
        self.deal(plan, &share);
        let (own, this) = (share(self.position), self.ranks[self.position]);
        let source = |&rank| Source { peer: (rank != this).then_some(rank), place: Place::Input };
        if !own.is_empty() {
            plan.reduce(own, self.ranks.iter().map(source), into);
        }
    }

    /// Each member sends its `share` to all others. A share may be empty.
    pub(super) fn allgather(
        &self,
        plan: &mut Plan,
        share: impl Fn(usize) -> Range<usize>,
        from: Place,
    ) {
        let own = share(self.position);
        if !own.is_empty() {
            self.peers().for_each(|(_, peer)| plan.send(peer, own.clone(), from));
        }
        self.collect(plan, share);
    }
}

pub(super) fn plan(collective: Collective, rank: usize, ranks: usize) -> Plan {
    let all: Vec<usize> = (0..ranks).collect();
    let clique = Clique { ranks: &all, position: rank };
    let block = |index: usize| index..index + 1;
    let mut plan = match collective {
        Collective::UnevenAlltoall => Plan::over_parts(0..2 * ranks),
        _ if collective.has_parts() => Plan::over_parts(0..ranks),
        _ => Plan::new(ranks),
    };
    plan.is_scratch_free = Algorithm::Direct.is_scratch_free(collective);
    let keep_own = |plan: &mut Plan, target| plan.copy(rank, Place::Input, target, Place::Output);
    match collective {
        Collective::Allreduce => {
            clique.reduce_scatter(&mut plan, block, Place::Output);
            clique.allgather(&mut plan, block, Place::Output);
        }
        Collective::Broadcast(root) => {
            return tree::plan(collective, rank, &[Tree::star(ranks, root)]);
        }
        Collective::Reduce(root) if rank == root => {
            clique.reduce_scatter(&mut plan, block, Place::Output);
            clique.collect(&mut plan, block);
        }
        Collective::Reduce(root) => {
            clique.reduce_scatter(&mut plan, block, Place::Transit);
            plan.send(root, block(rank), Place::Transit);
        }
        Collective::ReduceScatter => clique.reduce_scatter(&mut plan, block, Place::Output),
        Collective::Allgather => {
            clique.allgather(&mut plan, block, Place::Input);
            keep_own(&mut plan, rank);
        }
        Collective::Alltoall | Collective::UnevenAlltoall => {
            let first_received = plan.blocks - ranks;
            clique.deal(&mut plan, block);
            clique.collect(&mut plan, |peer| block(first_received + peer));
            keep_own(&mut plan, first_received + rank);
        }
        Collective::Gather(root) if rank == root => {
            clique.collect(&mut plan, block);
            keep_own(&mut plan, rank);
        }
        Collective::Gather(root) => plan.send(root, block(rank), Place::Input),
        Collective::Scatter(root) if rank == root => {
            clique.deal(&mut plan, block);
            keep_own(&mut plan, rank);
        }
        Collective::Scatter(root) => plan.receive(root, block(rank), Place::Output),
    }
    plan
}
