//! Partners halve their share along each dimension of a hypercube, then retrace their steps.
//!
//! Neighbours in host order, which are the likeliest to share a host, swap the largest halves.

use super::hypercube;
use crate::{Layout, Place, Plan};

pub(super) fn allreduce(rank: usize, layout: &Layout) -> Plan {
    let blocks = 1 << layout.ranks().ilog2();
    hypercube::allreduce(rank, layout, blocks, |plan, corner| {
        let mut share = 0..blocks;
        let mut splits = Vec::new();
        for dimension in 0..corner.dimensions {
            let middle = share.start.midpoint(share.end);
            let (lower, upper) = (share.start..middle, middle..share.end);
            let given;
            (share, given) =
                if corner.is_upper(dimension) { (upper, lower) } else { (lower, upper) };
            corner.exchange(plan, dimension, given.clone(), share.clone());
            splits.push((corner.partner(dimension), share.clone(), given));
        }
        for (partner, kept, given) in splits.into_iter().rev() {
            plan.send(partner, kept, Place::Output);
            plan.receive(partner, given, Place::Output);
        }
    })
}
