//! A block flows up a tree to be reduced, and down it to be broadcast. The engine's chunks make it
//! a pipeline, with as many rounds each way as the tree is deep.

use super::team::position_of;
use crate::layout::turned;
use crate::{Collective, Layout, Place, Plan, Source};

/// A tree over all ranks.
#[derive(Default)]
pub(super) struct Tree {
    /// Each child with its parent. A parent serves the child that was added last first.
    edges: Vec<(usize, usize)>,
    /// Whether children are ready one after the other, so that each is best folded as it comes.
    is_lopsided: bool,
}

impl Tree {
    /// Adds a tree on `ranks`, from the position of the parent of each position but 0.
    pub(super) fn with(mut self, ranks: &[usize], parent_of: impl Fn(usize) -> usize) -> Self {
        self.edges.extend((1..ranks.len()).map(|child| (ranks[child], ranks[parent_of(child)])));
        self
    }

    pub(super) fn lopsided(self) -> Self {
        Self { is_lopsided: true, ..self }
    }

    pub(super) fn attach(&mut self, child: usize, parent: usize) {
        self.edges.push((child, parent));
    }

    pub(super) fn chain(layout: &Layout, root: usize) -> Self {
        let ring = layout.ring_order();
        let order: Vec<usize> = turned(ring, position_of(root, ring)).copied().collect();
        Self::default().with(&order, |position| position - 1)
    }

    pub(super) fn star(ranks: usize, root: usize) -> Self {
        let order: Vec<usize> = (root..ranks).chain(0..root).collect();
        Self::default().with(&order, |_| 0)
    }

    fn parent(&self, rank: usize) -> Option<usize> {
        self.edges.iter().find(|&&(child, _)| child == rank).map(|&(_, parent)| parent)
    }

    fn children(&self, rank: usize) -> impl DoubleEndedIterator<Item = usize> {
        self.edges.iter().filter(move |&&(_, parent)| parent == rank).map(|&(child, _)| child)
    }

    /// Where `rank` has the reduction over its subtree.
    fn subtotal(&self, rank: usize) -> Place {
        if self.children(rank).next().is_some() { Place::Partial } else { Place::Input }
    }

    fn reduce(&self, plan: &mut Plan, rank: usize, block: usize) {
        let source = |child| Source::peer(child, self.subtotal(child));
        let children: Vec<Source> = self.children(rank).map(source).collect();
        let (early, late) =
            children.split_at(if self.is_lopsided { children.len().saturating_sub(1) } else { 0 });
        let mut own = Source::local(Place::Input);
        for &child in early {
            plan.reduce(block..block + 1, [own, child], Place::Partial);
            own = Source::local(Place::Partial);
        }
        let sources = [own].into_iter().chain(late.iter().copied());
        let Some(parent) = self.parent(rank) else {
            return plan.reduce(block..block + 1, sources, Place::Output);
        };
        let subtotal = self.subtotal(rank);
        if subtotal == Place::Partial {
            plan.reduce(block..block + 1, sources, subtotal);
        }
        plan.send(parent, block..block + 1, subtotal);
    }

    fn broadcast(&self, plan: &mut Plan, rank: usize, block: usize) {
        if let Some(parent) = self.parent(rank) {
            plan.receive(parent, block..block + 1, Place::Output);
        }
        for child in self.children(rank).rev() {
            plan.send(child, block..block + 1, Place::Output);
        }
    }
}

/// An allreduce, a reduce or a broadcast, with one block for each of `trees`.
pub(super) fn plan(collective: Collective, rank: usize, trees: &[Tree]) -> Plan {
    let mut plan = Plan::new(trees.len());
    if collective.reduces() {
        trees.iter().enumerate().for_each(|(block, tree)| tree.reduce(&mut plan, rank, block));
    }
    if !matches!(collective, Collective::Reduce(_)) {
        trees.iter().enumerate().for_each(|(block, tree)| tree.broadcast(&mut plan, rank, block));
    }
    plan
}
