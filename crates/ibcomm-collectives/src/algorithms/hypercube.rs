//! Fits any number of ranks to a power of two.
//!
//! The first ranks in host order pair up. The odd one of each pair hands its input to the even one,
//! sits the algorithm out, and gets the result back.

use std::ops::Range;

use super::team::position_of;
use crate::{Layout, Place, Plan, Source};

/// One rank's seat in the cube.
pub(super) struct Corner<'a> {
    pub(super) index: usize,
    pub(super) dimensions: u32,
    pairs: usize,
    order: &'a [usize],
}

impl Corner<'_> {
    /// The rank that is across `dimension`.
    pub(super) fn partner(&self, dimension: u32) -> usize {
        let index = self.index ^ (1 << dimension);
        self.order[index + index.min(self.pairs)]
    }

    pub(super) fn is_upper(&self, dimension: u32) -> bool {
        self.index & (1 << dimension) != 0
    }

    /// Sends `sent` across `dimension`, and reduces what comes back into `kept`.
    pub(super) fn exchange(
        &self,
        plan: &mut Plan,
        dimension: u32,
        sent: Range<usize>,
        kept: Range<usize>,
    ) {
        let held_by = |index| match dimension == 0 && index >= self.pairs {
            true => Place::Input,
            false => Place::Partial,
        };
        let partner = self.partner(dimension);
        let (mine, theirs) = (held_by(self.index), held_by(self.index ^ (1 << dimension)));
        let mut sources = [Source::local(mine), Source::peer(partner, theirs)];
        if self.is_upper(dimension) {
            sources.reverse();
        }
        let into = if dimension + 1 == self.dimensions { Place::Output } else { Place::Partial };
        plan.send(partner, sent, mine);
        plan.reduce(kept, sources, into);
    }
}

/// Wraps the steps that `in_cube` adds for a corner. There must be at least two ranks.
pub(super) fn allreduce(
    rank: usize,
    layout: &Layout,
    blocks: usize,
    in_cube: impl FnOnce(&mut Plan, &Corner<'_>),
) -> Plan {
    let order = &layout.host_order()[..];
    let (position, dimensions) = (position_of(rank, order), order.len().ilog2());
    let pairs = order.len() - (1 << dimensions);
    let mut plan = Plan::new(blocks);
    if position >= 2 * pairs {
        in_cube(&mut plan, &Corner { index: position - pairs, dimensions, pairs, order });
    } else if position % 2 == 1 {
        plan.send(order[position - 1], 0..blocks, Place::Input);
        plan.receive(order[position - 1], 0..blocks, Place::Output);
    } else {
        let odd = order[position + 1];
        let sources = [Source::local(Place::Input), Source::peer(odd, Place::Input)];
        plan.reduce(0..blocks, sources, Place::Partial);
        in_cube(&mut plan, &Corner { index: position / 2, dimensions, pairs, order });
        plan.send(odd, 0..blocks, Place::Output);
    }
    plan
}
