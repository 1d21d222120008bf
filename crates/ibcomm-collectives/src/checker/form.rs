//! What is wrong with a plan that can be seen without running it.

use std::collections::HashSet;

use super::goal::{has, parts};
use crate::plan::{Action, Step};
use crate::{Collective, Place, Plan};

/// The first flaw in the plan of `rank`.
pub(super) fn flaw(collective: Collective, rank: usize, plans: &[Plan]) -> Option<&'static str> {
    let (plan, ranks) = (&plans[rank], plans.len());
    let named: HashSet<usize> = plan.parts.iter().copied().collect();
    if plan.blocks == 0 {
        return Some("it has no blocks");
    } else if plan.blocks != plans[0].blocks {
        return Some("it has another number of blocks than rank 0's");
    } else if collective.root().is_some_and(|root| root >= ranks) {
        return Some("the root is not a rank");
    } else if named != (0..parts(collective, ranks)).collect() {
        return Some("its parts are not those of the collective");
    }
    let mut seen = HashSet::new();
    let parts: Vec<Option<usize>> = match collective.has_parts() {
        true => plan.parts.iter().map(|&part| seen.insert(part).then_some(part)).collect(),
        false => vec![Some(0); plan.blocks],
    };
    let exists = |place, block: usize| match (place, parts.get(block)) {
        (_, None) => false,
        (Place::Partial, _) => collective.reduces(),
        (Place::Transit, _) => true,
        (_, Some(part)) => part.is_some_and(|part| has(collective, rank, ranks, place, part)),
    };
    plan.steps.iter().find_map(|step| {
        let written = step.writes().map(|place| (place, step.blocks.clone()));
        let mut touched = step.reads().into_iter().chain(written);
        let is_there = touched.all(|(place, mut blocks)| blocks.all(|block| exists(place, block)));
        if step.blocks.is_empty() || !is_there {
            return Some("a step names no block, or one that this rank does not have");
        }
        flaw_in_action(collective, step).or_else(|| flaw_in_peers(step, rank, ranks))
    })
}

fn flaw_in_action(collective: Collective, step: &Step) -> Option<&'static str> {
    let is_final = |place| matches!(place, Place::Output | Place::Transit);
    match &step.action {
        _ if step.writes() == Some(Place::Input) => Some("a step writes to the input"),
        Action::Reduce { .. } if !collective.reduces() => Some("the collective has no reduction"),
        Action::Reduce { sources, .. } if sources.is_empty() => Some("a reduction has no source"),
        Action::Reduce { sources, .. } if sources.iter().any(|source| is_final(source.place)) => {
            Some("a reduction takes a final result, which is already rounded")
        }
        Action::Copy { from: Place::Partial, .. } | Action::Copy { into: Place::Partial, .. } => {
            Some("a copy touches a partial result")
        }
        _ => None,
    }
}

fn flaw_in_peers(step: &Step, rank: usize, ranks: usize) -> Option<&'static str> {
    let peers = match &step.action {
        Action::Send { to: peer, .. } | Action::Receive { from: peer, .. } => vec![*peer],
        Action::Reduce { sources, .. } => sources.iter().filter_map(|source| source.peer).collect(),
        Action::Copy { .. } => Vec::new(),
    };
    if peers.iter().any(|&peer| peer == rank || peer >= ranks) {
        Some("a step's peer is not another rank")
    } else if peers.len() > 1 && peers.iter().collect::<HashSet<_>>().len() < peers.len() {
        Some("a reduction takes two sources from one peer")
    } else {
        None
    }
}
