//! Rank `b` owns block `b`.

use crate::{Place, Plan, Source};

pub(super) fn allreduce(rank: usize, ranks: usize) -> Plan {
    // Each rank starts with its successor, so that they do not all call on the same one.
    let peers = || (1..ranks).map(move |distance| (rank + distance) % ranks);
    let source = |from| Source { peer: (from != rank).then_some(from), place: Place::Input };
    let mut plan = Plan::new(ranks);
    peers().for_each(|peer| plan.send(peer, peer..peer + 1, Place::Input));
    plan.reduce(rank..rank + 1, (0..ranks).map(source), Place::Output);
    peers().for_each(|peer| plan.send(peer, rank..rank + 1, Place::Output));
    peers().rev().for_each(|peer| plan.receive(peer, peer..peer + 1, Place::Output));
    plan
}
