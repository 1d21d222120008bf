//! Partners swap all that they have, along each dimension of a hypercube.

use super::hypercube;
use crate::Plan;

pub(super) fn allreduce(rank: usize, ranks: usize) -> Plan {
    hypercube::allreduce(rank, ranks, 1, |plan, corner| {
        (0..corner.dimensions).for_each(|dimension| corner.exchange(plan, dimension, 0..1, 0..1));
    })
}
