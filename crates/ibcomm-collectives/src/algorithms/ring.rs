//! A block sets out from the member after its owner, is complete at its owner, and goes round once
//! more. Each phase takes p−1 rounds of one block.

use super::team::{Phases, Team};
use crate::{Place, Plan, Source};

pub(super) struct Ring;

impl Phases for Ring {
    fn reduce_scatter(plan: &mut Plan, team: &Team) {
        let (previous, this, next) = (team.behind(1), team.ahead(0), team.ahead(1));
        for round in 1..team.len() {
            let carried = |holds| if round == 1 { holds } else { Place::Partial };
            let into = if round == team.len() - 1 { Place::Output } else { Place::Partial };
            plan.send(next.rank, team.block(team.len() - round), carried(this.holds));
            let theirs = Source::peer(previous.rank, carried(previous.holds));
            let sources = [theirs, Source::local(this.holds)];
            plan.reduce(team.block(team.len() - round - 1), sources, into);
        }
    }

    fn allgather(plan: &mut Plan, team: &Team, own: Place) {
        for round in 1..team.len() {
            let from = if round == 1 { own } else { Place::Output };
            plan.send(team.ahead(1).rank, team.block(team.len() - round + 1), from);
            plan.receive(team.behind(1).rank, team.block(team.len() - round), Place::Output);
        }
    }
}
