//! Proves plans right by running them on symbols.

mod symbols;
mod world;

use std::collections::HashSet;

use self::world::{Conditions, World};
use crate::plan::{Action, Step};
use crate::schedule::{Aliasing, Schedule};
use crate::{Place, Plan};

/// What a set of plans is meant to compute.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Collective {
    /// Every output holds every rank's input exactly once, associated the same way on all ranks.
    Allreduce,
    /// Every output holds what the output of this root held at the start.
    Broadcast(usize),
}

/// What is wrong with a set of plans.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
#[expect(missing_docs, reason = "each message says what its fields are")]
pub enum CheckError {
    #[error("rank {rank}'s plan is malformed: {reason}")]
    Malformed { rank: usize, reason: String },
    #[error("ranks {ranks:?} wait for ever")]
    Deadlock { ranks: Vec<usize> },
    #[error("rank {rank} reads {place:?} before it is written, or after it is overwritten")]
    StaleRead { rank: usize, place: Place },
    #[error("rank {to} expects other blocks, or another place, than rank {from} sends")]
    WrongMessage { from: usize, to: usize },
    #[error("rank {rank}'s result holds the contribution of rank {contributor} {times} times")]
    Contribution { rank: usize, contributor: usize, times: usize },
    #[error("rank {rank} associates its result differently from rank 0, so their bits may differ")]
    Association { rank: usize },
}

/// Checks one plan per rank, in rank order.
///
/// The plans run over links that hold one chunk, with and without lending, in place and not, with
/// wide and narrow partial results, on lengths from zero to several windows.
pub fn check(collective: Collective, plans: &[Plan]) -> Result<(), CheckError> {
    let blocks = plans.first().map_or(1, |plan| plan.blocks);
    for (rank, plan) in plans.iter().enumerate() {
        let flaw = match collective {
            _ if plan.blocks == 0 => Some("it has no blocks"),
            _ if plan.blocks != blocks => Some("it has another number of blocks than rank 0's"),
            Collective::Broadcast(root) if root >= plans.len() => Some("the root is not a rank"),
            _ => plan.steps.iter().find_map(|step| flaw_in(step, rank, plans.len(), blocks)),
        };
        if let Some(reason) = flaw {
            return Err(CheckError::Malformed { rank, reason: reason.to_owned() });
        }
    }
    for (in_place, partials_in_output) in
        [(false, false), (false, true), (true, false), (true, true)]
    {
        let aliasing = Aliasing { in_place, partials_in_output };
        let schedules: Vec<_> = plans.iter().map(|plan| Schedule::new(plan, aliasing)).collect();
        // One full window of three-element blocks and a ragged one; then windows that reuse slots.
        let (ragged, reusing) =
            ((3 * blocks + blocks / 2 + 1, 3 * blocks), (2 * blocks + 1, blocks));
        for ((count, window), lend) in
            [(ragged, false), (ragged, true), (reusing, true), ((0, 1), true)]
        {
            World::new(collective, &schedules, Conditions { count, window, lend }).run()?;
        }
    }
    Ok(())
}

fn flaw_in(step: &Step, rank: usize, ranks: usize, blocks: usize) -> Option<&'static str> {
    let peers = match &step.action {
        Action::Send { to: peer, .. } | Action::Receive { from: peer, .. } => vec![*peer],
        Action::Reduce { sources, .. } if sources.is_empty() => {
            return Some("a reduction has no source");
        }
        Action::Reduce { sources, .. } if sources.iter().any(|s| s.place == Place::Output) => {
            return Some("a reduction takes a final result, which is already rounded");
        }
        Action::Reduce { sources, .. } => sources.iter().filter_map(|source| source.peer).collect(),
    };
    if step.blocks.is_empty() || step.blocks.end > blocks {
        Some("a step names no block, or one that does not exist")
    } else if step.writes() == Some(Place::Input) {
        Some("a step writes to the input")
    } else if peers.iter().any(|&peer| peer == rank || peer >= ranks) {
        Some("a step's peer is not another rank")
    } else if peers.iter().collect::<HashSet<_>>().len() < peers.len() {
        Some("a reduction takes two sources from one peer")
    } else {
        None
    }
}
