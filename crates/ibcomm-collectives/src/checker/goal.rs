//! What each collective starts from and must end with. One whole array counts as part 0.

use crate::Collective::{self, *};
use crate::Place;

/// The number of parts that a plan names.
pub(super) fn parts(collective: Collective, ranks: usize) -> usize {
    match collective {
        UnevenAlltoall => 2 * ranks,
        _ if collective.has_parts() => ranks,
        _ => 0,
    }
}

/// Whether the input or the output of `rank` holds `part`.
pub(super) fn has(
    collective: Collective,
    rank: usize,
    ranks: usize,
    place: Place,
    part: usize,
) -> bool {
    let (input, output) = match collective {
        Allreduce | Alltoall => (true, true),
        Broadcast(_) => (false, true),
        Reduce(root) => (true, rank == root),
        ReduceScatter => (true, part == rank),
        Allgather => (part == rank, true),
        UnevenAlltoall => (part < ranks, part >= ranks),
        Gather(root) => (part == rank, rank == root),
        Scatter(root) => (rank == root, part == rank),
    };
    if place == Place::Input { input } else { output }
}

/// Where `rank` has its own data for `part` at the start, if it has any.
pub(super) fn start(
    collective: Collective,
    rank: usize,
    ranks: usize,
    part: usize,
) -> Option<Place> {
    match collective {
        Broadcast(root) => (rank == root).then_some(Place::Output),
        _ => has(collective, rank, ranks, Place::Input, part).then_some(Place::Input),
    }
}

/// The rank, unless it is all of them, and the part that `part` of the output of `rank` comes from.
pub(super) fn origin(
    collective: Collective,
    rank: usize,
    ranks: usize,
    part: usize,
) -> (Option<usize>, usize) {
    match collective {
        Allreduce | Reduce(_) | ReduceScatter => (None, part),
        Broadcast(root) | Scatter(root) => (Some(root), part),
        Allgather | Gather(_) => (Some(part), part),
        Alltoall | UnevenAlltoall => (Some(part % ranks), rank),
    }
}
