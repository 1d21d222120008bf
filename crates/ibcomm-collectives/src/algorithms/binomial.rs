//! A binomial tree over host order, from the root. It is ⌊log₂ p⌋ deep, and each subtree is a range
//! of positions, so a gather or a scatter takes one step for each edge.

use std::ops::Range;

use super::team::position_of;
use super::tree::Tree;
use crate::{Layout, Place, Plan};

fn parent_of(position: usize) -> usize {
    position & (position - 1)
}

/// The farthest child heads the largest subtree, and is served first.
pub(super) fn tree(layout: &Layout, root: usize) -> Tree {
    Tree::default().with(&layout.host_order_from(root), parent_of).lopsided()
}

/// One rank's place in the tree. The part of the rank at a position is the block of that number.
struct Branch {
    subtree: Range<usize>,
    parent: Option<usize>,
    /// Their ranks and subtrees, the smallest first.
    children: Vec<(usize, Range<usize>)>,
}

impl Branch {
    fn new(rank: usize, layout: &Layout, root: usize) -> (Self, Plan) {
        let order = layout.host_order_from(root);
        let subtree = |position: usize| match position {
            0 => 0..order.len(),
            _ => position..order.len().min(position + (1 << position.trailing_zeros())),
        };
        let position = position_of(rank, &order);
        let children = subtree(position).skip(1).filter(|&child| parent_of(child) == position);
        let branch = Self {
            subtree: subtree(position),
            parent: (position > 0).then(|| order[parent_of(position)]),
            children: children.map(|child| (order[child], subtree(child))).collect(),
        };
        (branch, Plan::over_parts(order))
    }

    /// Where it keeps its subtree's parts, given where the root has all and a rank has its own.
    fn store(&self, of_all: Place, of_own: Place) -> Place {
        match self.parent {
            None => of_all,
            Some(_) if self.children.is_empty() => of_own,
            Some(_) => Place::Transit,
        }
    }
}

pub(super) fn gather(rank: usize, layout: &Layout, root: usize) -> Plan {
    let (branch, mut plan) = Branch::new(rank, layout, root);
    let (own, store) = (branch.subtree.start, branch.store(Place::Output, Place::Input));
    if store != Place::Input {
        plan.copy(own, Place::Input, own, store);
    }
    branch.children.into_iter().for_each(|(child, blocks)| plan.receive(child, blocks, store));
    if let Some(parent) = branch.parent {
        plan.send(parent, branch.subtree, store);
    }
    plan
}

pub(super) fn scatter(rank: usize, layout: &Layout, root: usize) -> Plan {
    let (branch, mut plan) = Branch::new(rank, layout, root);
    let (own, store) = (branch.subtree.start, branch.store(Place::Input, Place::Output));
    if let Some(parent) = branch.parent {
        plan.receive(parent, branch.subtree, store);
    }
    branch.children.into_iter().rev().for_each(|(child, blocks)| plan.send(child, blocks, store));
    if store != Place::Output {
        plan.copy(own, store, own, Place::Output);
    }
    plan
}
