//! Block `b` sets out from rank `b + 1`, is complete at rank `b`, and goes round once more.

use crate::{Place, Plan, Source};

pub(super) fn allreduce(rank: usize, ranks: usize) -> Plan {
    let behind = |distance: usize| (rank + ranks - distance) % ranks;
    let block = |distance: usize| behind(distance)..behind(distance) + 1;
    let (previous, next) = (behind(1), (rank + 1) % ranks);
    let mut plan = Plan::new(ranks);
    for round in 1..ranks {
        let carried = if round == 1 { Place::Input } else { Place::Partial };
        let into = if round == ranks - 1 { Place::Output } else { Place::Partial };
        plan.send(next, block(round), carried);
        let sources = [Source::peer(previous, carried), Source::local(Place::Input)];
        plan.reduce(block(round + 1), sources, into);
    }
    for round in 1..ranks {
        plan.send(next, block(round - 1), Place::Output);
        plan.receive(previous, block(round), Place::Output);
    }
    plan
}
