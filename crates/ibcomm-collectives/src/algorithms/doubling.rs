//! Partners swap all that they have, along each dimension of a hypercube.

use super::hypercube;
use crate::{Layout, Plan};

pub(super) fn allreduce(rank: usize, layout: &Layout) -> Plan {
    hypercube::allreduce(rank, layout, 1, |plan, corner| {
        (0..corner.dimensions).for_each(|dimension| corner.exchange(plan, dimension, 0..1, 0..1));
    })
}
