//! Proves plans right by running them on symbols.

mod form;
mod goal;
mod links;
mod memory;
mod symbols;
mod world;

use std::iter::once;

use self::links::{LARGEST_CHUNK, Links};
use self::world::World;
use crate::schedule::{Aliasing, Schedule};
use crate::shape::{Extent, OPEN_WINDOWS, Shape};
use crate::{Collective, Place, Plan};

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
    #[error("rank {to} expects more, less, or another place than rank {from} sends")]
    WrongMessage { from: usize, to: usize },
    #[error("rank {rank} reduces or ends with an element that belongs elsewhere")]
    WrongElement { rank: usize },
    #[error("rank {rank}'s result holds the contribution of rank {contributor} {times} times")]
    Contribution { rank: usize, contributor: usize, times: usize },
    #[error("rank {rank} associates its result differently from rank 0, so their bits may differ")]
    Association { rank: usize },
}

/// Checks one plan per rank, in rank order.
///
/// The plans run over links that hold one chunk, with and without lending, in place and not, with
/// wide and narrow partial results, on lengths from zero to several windows. Plans with one block
/// for each part also run on uneven parts, unless the collective has none.
pub fn check(collective: Collective, plans: &[Plan]) -> Result<(), CheckError> {
    for rank in 0..plans.len() {
        if let Some(reason) = form::flaw(collective, rank, plans) {
            return Err(CheckError::Malformed { rank, reason: reason.to_owned() });
        }
    }
    let Some(first) = plans.first() else { return Ok(()) };
    let trials = trials(collective, plans.len(), first.blocks);
    let has_partials = |plan: &Plan| plan.steps.iter().any(|s| s.writes() == Some(Place::Partial));
    let is_width_moot = !plans.iter().any(has_partials);
    let mut tried: Vec<Vec<Aliasing>> = Vec::new();
    let mut links = None;
    for (in_place, widens) in [(false, true), (false, false), (true, true), (true, false)] {
        let aliasing = |rank| Aliasing::of(collective, rank, in_place, widens || is_width_moot);
        let aliasings: Vec<Aliasing> = (0..plans.len()).map(aliasing).collect();
        if tried.contains(&aliasings) {
            continue;
        }
        let schedules: Vec<_> =
            plans.iter().zip(&aliasings).map(|(plan, &of)| Schedule::new(plan, of)).collect();
        let links = links.get_or_insert_with(|| Links::new(&schedules));
        for (shapes, lends) in &trials {
            World::new(collective, &schedules, shapes, links, *lends).run()?;
        }
        tried.push(aliasings);
    }
    Ok(())
}

/// The calls to try: each rank's shape, and whether links lend.
fn trials(collective: Collective, ranks: usize, blocks: usize) -> Vec<(Vec<Shape>, bool)> {
    let shapes = |extent: &dyn Fn(usize) -> Extent, window| -> Vec<Shape> {
        // Ranks differ in the size of their chunks, as they do on mixed links.
        let chunk = |rank: usize| if rank % 3 == 2 { LARGEST_CHUNK } else { 1 };
        let shape = |rank| Shape {
            extent: extent(rank),
            window,
            chunk: chunk(rank),
            open_windows: OPEN_WINDOWS,
        };
        (0..ranks).map(shape).collect()
    };
    let alike = |extent: Extent, window| shapes(&|_| extent.clone(), window);
    // A full window of three-element blocks and a ragged one; windows that reuse slots; nothing.
    let [ragged, reusing, empty] = match collective {
        // In its one window: no part empty, some, and all.
        Collective::UnevenAlltoall => [(1, 3), (0, 3), (0, 1)].map(|(least, kinds)| {
            let len = |from: usize, to: usize| least + (2 * from + to + from * to / 2) % kinds;
            let sent = |rank| (0..ranks).map(move |to| len(rank, to));
            shapes(&|rank| packed(sent(rank).chain((0..ranks).map(|from| len(from, rank)))), 3)
        }),
        _ if collective.has_parts() => {
            [(4, 3), (3, 1), (0, 1)].map(|(len, window)| alike(Extent::Even(len), window))
        }
        _ => [(3 * blocks + blocks / 2 + 1, 3 * blocks), (2 * blocks + 1, blocks), (0, 1)]
            .map(|(len, window)| alike(Extent::Whole(len), window)),
    };
    let mut trials = vec![(ragged, true), (reusing, false), (empty, true)];
    if collective.has_parts() && collective != Collective::Alltoall && blocks == ranks {
        let lens = [5, 0, 1, 3, 0, 0, 2].into_iter().cycle().take(ranks);
        trials.push((alike(packed(lens), 2), true));
    }
    trials
}

fn packed(lens: impl Iterator<Item = usize>) -> Extent {
    let ends = lens.scan(0, |end, len| {
        *end += len;
        Some(*end)
    });
    Extent::Uneven(once(0).chain(ends).collect())
}
