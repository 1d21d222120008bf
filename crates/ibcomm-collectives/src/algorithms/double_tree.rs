//! Two binary trees, such that whoever has children in one is a leaf of the other.
//!
//! On one host their nodes are ranks. Otherwise they are hosts: one seat of each speaks for it, and
//! the host's other ranks hang from that one in a binary tree of their own. The two trees take
//! different seats, and so different rails, where there are any.

use super::tree::Tree;
use crate::Layout;
use crate::layout::turned;

/// The two trees. A `root` stands above both, with the rest of its host.
pub(super) fn trees(layout: &Layout, root: Option<usize>) -> [Tree; 2] {
    let groups: Vec<&[usize]> = match layout.seats() {
        [only] => only.chunks(1).collect(),
        hosts => hosts.iter().map(Vec::as_slice).collect(),
    };
    let root_seat = root.map_or(0, |root| layout.seat_of(root).1);
    [0, 1].map(|half| {
        let (mut tree, mut speakers) = (Tree::default(), Vec::new());
        for seats in &groups {
            let root_here = seats.iter().position(|&rank| Some(rank) == root);
            // The root sends both halves from its one rail, so there the trees keep to that.
            let seat = if root.is_some() { root_seat } else { half * seats.len() / 2 };
            let order: Vec<usize> = turned(seats, root_here.unwrap_or(seat)).copied().collect();
            tree = tree.with(&order, |position| (position - 1) / 2);
            speakers.extend(root_here.is_none().then_some(order[0]));
        }
        speakers.rotate_right(half);
        for (number, &speaker) in (1..).zip(&speakers) {
            let parent = parent(number, speakers.len()).map(|parent| speakers[parent - 1]);
            if let Some(parent) = parent.or(root) {
                tree.attach(speaker, parent);
            }
        }
        tree
    })
}

/// The parent of `node` in the search tree on `1..=nodes` whose leaves are the odd numbers.
fn parent(mut node: usize, nodes: usize) -> Option<usize> {
    while node != 1 << nodes.ilog2() {
        let level = node.trailing_zeros();
        node = (node ^ (1 << level)) | (2 << level);
        if node <= nodes {
            return Some(node);
        }
    }
    None
}
