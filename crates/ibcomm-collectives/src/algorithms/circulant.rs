//! Träff 2025, "Optimal, Non-pipelined Reduce-scatter and Allreduce Algorithms".
//!
//! A member starts with the blocks of all p members from itself on. In each round it keeps the
//! nearer half, rounded up, and sends the rest to the first member that owns one of those, for whom
//! they are the nearest. The allgather retraces this. Each phase takes ⌈log₂ p⌉ rounds, and sends
//! and receives p−1 blocks in all.

use std::iter::successors;
use std::ops::Range;

use super::team::{Phases, Team};
use crate::{Collective, Layout, Place, Plan, Source};

/// For each round, the distances of the blocks that are handed on. They go to the first of them.
pub(crate) fn skips(members: usize) -> impl Iterator<Item = Range<usize>> {
    let halve = |held: usize| (held > 1).then(|| held.div_ceil(2)..held);
    successors(halve(members), move |sent| halve(sent.start))
}

pub(super) fn plan(collective: Collective, rank: usize, layout: &Layout) -> Plan {
    let order = match collective {
        Collective::Allreduce => layout.host_order(),
        // In any other order a round's parts would lie apart, and take a message each.
        _ => (0..layout.ranks()).collect(),
    };
    Circulant::plan(collective, rank, &order)
}

pub(super) struct Circulant;

impl Phases for Circulant {
    fn reduce_scatter(plan: &mut Plan, team: &Team) {
        for sent in skips(team.len()) {
            let (to, from) = (team.ahead(sent.start), team.behind(sent.start));
            let carried = |holds| if sent.end == team.len() { holds } else { Place::Partial };
            let mine = carried(team.ahead(0).holds);
            let into = if sent.start == 1 { Place::Output } else { Place::Partial };
            team.blocks(sent.clone()).for_each(|blocks| plan.send(to.rank, blocks, mine));
            let sources = [Source::local(mine), Source::peer(from.rank, carried(from.holds))];
            team.blocks(0..sent.len()).for_each(|blocks| plan.reduce(blocks, sources, into));
            // The odd block out joins the partial results, so that the next round is one message.
            if mine == Place::Input && sent.len() < sent.start {
                plan.reduce(team.block(sent.len()), [Source::local(mine)], Place::Partial);
            }
        }
    }

    fn allgather(plan: &mut Plan, team: &Team, own: Place) {
        for taken in skips(team.len()).collect::<Vec<_>>().into_iter().rev() {
            let (to, from) = (team.behind(taken.start).rank, team.ahead(taken.start).rank);
            let place = if taken.len() == 1 { own } else { Place::Output };
            team.blocks(0..taken.len()).for_each(|blocks| plan.send(to, blocks, place));
            team.blocks(taken).for_each(|blocks| plan.receive(from, blocks, Place::Output));
        }
    }
}
