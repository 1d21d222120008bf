//! Bruck's alltoall. The part that must travel a distance `d` in host order moves 2ᵏ ranks on in
//! round `k` if that bit of `d` is set: ⌈log₂ p⌉ rounds of at most half of the parts.
//!
//! Each round's parts are packed into the first blocks of transit memory, so that they are one
//! message. What arrives gets blocks of its own, and stays there until it is packed again.

use super::team::position_of;
use crate::{Layout, Place, Plan};

/// The number of blocks: room to pack the largest round, and to receive every round.
pub(crate) fn blocks(ranks: usize) -> usize {
    ranks.max(ranks / 2 + rounds(ranks).map(|(_, parts)| parts).sum::<usize>())
}

/// For each round, how many ranks it skips and how many parts move.
pub(crate) fn rounds(ranks: usize) -> impl Iterator<Item = (usize, usize)> {
    (0..ranks.next_power_of_two().ilog2()).map(move |bit| {
        let skip = 1 << bit;
        (skip, ranks / (2 * skip) * skip + (ranks % (2 * skip)).saturating_sub(skip))
    })
}

pub(super) fn alltoall(rank: usize, layout: &Layout) -> Plan {
    let (order, ranks) = (layout.host_order(), layout.ranks());
    let position = position_of(rank, &order);
    let ahead = |distance: usize| order[(position + distance) % ranks];
    let mut plan = Plan::over_parts((0..blocks(ranks)).map(|block| block % ranks));
    // By the distance that it travels in all, where the part is that this rank now has.
    let mut held: Vec<(usize, Place)> = (0..ranks).map(|d| (ahead(d), Place::Input)).collect();
    let mut free = ranks / 2;
    for (skip, count) in rounds(ranks) {
        let moving = held.iter_mut().enumerate().filter(|(distance, _)| distance & skip != 0);
        for (packed, (_, part)) in moving.enumerate() {
            plan.copy(part.0, part.1, packed, Place::Transit);
            *part = (free + packed, Place::Transit);
        }
        plan.send(ahead(skip), 0..count, Place::Transit);
        plan.receive(ahead(ranks - skip), free..free + count, Place::Transit);
        free += count;
    }
    for (distance, (block, place)) in held.into_iter().enumerate() {
        plan.copy(block, place, ahead(ranks - distance), Place::Output);
    }
    plan
}
