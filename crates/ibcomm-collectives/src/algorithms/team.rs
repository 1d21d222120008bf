//! Ranks in a circle that own one block each, and the collectives made of two phases on them.

use std::ops::Range;

use crate::layout::turned;
use crate::{Collective, Place, Plan};

pub(super) fn position_of(rank: usize, order: &[usize]) -> usize {
    order.iter().position(|&other| other == rank).expect("the order holds the rank")
}

#[derive(Clone, Copy)]
pub(super) struct Member {
    pub(super) rank: usize,
    /// Where it has its contribution at the start.
    pub(super) holds: Place,
}

/// The circle as one member sees it. Others are named by how far ahead of it they are.
pub(super) struct Team {
    /// This member first.
    members: Vec<Member>,
    /// The team's blocks, which follow the circle.
    blocks: Range<usize>,
    /// Which of them this member owns, counted from the first.
    own: usize,
}

impl Team {
    /// `members` own the blocks from `first_block` on, in order. This one is at `position`.
    pub(super) fn new(members: &[Member], position: usize, first_block: usize) -> Self {
        Self {
            members: turned(members, position).copied().collect(),
            blocks: first_block..first_block + members.len(),
            own: position,
        }
    }

    pub(super) fn len(&self) -> usize {
        self.members.len()
    }

    pub(super) fn ahead(&self, distance: usize) -> Member {
        self.members[distance % self.len()]
    }

    pub(super) fn behind(&self, distance: usize) -> Member {
        self.ahead(self.len() - distance)
    }

    /// The block of the member that is `distance` ahead.
    pub(super) fn block(&self, distance: usize) -> Range<usize> {
        let block = self.blocks.start + (self.own + distance) % self.len();
        block..block + 1
    }

    /// The blocks of the members at `distances`: one range, or two if they wrap round.
    pub(super) fn blocks(&self, distances: Range<usize>) -> impl Iterator<Item = Range<usize>> {
        let start = self.block(distances.start).start;
        let end = self.blocks.end.min(start + distances.len());
        let wrapped = self.blocks.start..self.blocks.start + distances.len() - (end - start);
        [start..end, wrapped].into_iter().filter(|blocks| !blocks.is_empty())
    }
}

/// A reduce-scatter and an allgather on a team of at least two.
pub(super) trait Phases {
    /// Leaves each member's block, reduced over the team, in its output.
    fn reduce_scatter(plan: &mut Plan, team: &Team);

    /// Gives everybody each member's block. It is in that member's output, but is sent from `own`
    /// where it travels alone.
    fn allgather(plan: &mut Plan, team: &Team, own: Place);

    fn allreduce(plan: &mut Plan, team: &Team) {
        Self::reduce_scatter(plan, team);
        Self::allgather(plan, team, Place::Output);
    }

    /// An allreduce, a reduce-scatter or an allgather on all ranks, which sit in `order`.
    fn plan(collective: Collective, rank: usize, order: &[usize]) -> Plan {
        let position = position_of(rank, order);
        let member = |&rank| Member { rank, holds: Place::Input };
        if collective == Collective::Allreduce {
            let members: Vec<Member> = order.iter().map(member).collect();
            let mut plan = Plan::new(order.len());
            Self::allreduce(&mut plan, &Team::new(&members, position, 0));
            return plan;
        }
        // With this rank's own part as its block 0, no range of blocks wraps round.
        let members: Vec<Member> = turned(order, position).map(member).collect();
        let team = Team::new(&members, 0, 0);
        let mut plan = Plan::over_parts(members.iter().map(|member| member.rank));
        if collective == Collective::ReduceScatter {
            Self::reduce_scatter(&mut plan, &team);
        } else {
            plan.copy(0, Place::Input, 0, Place::Output);
            Self::allgather(&mut plan, &team, Place::Input);
        }
        plan
    }
}
