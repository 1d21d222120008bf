//! What a set of plans is meant to compute.

/// A collective operation, with its root if it has one.
///
/// The first three work on one array. The others work on one *part* per rank, packed in rank order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Collective {
    /// Every output holds every rank's input exactly once, associated the same way on all ranks.
    Allreduce,
    /// Every output holds what the output of this root held at the start. There is no input.
    Broadcast(usize),
    /// The output of this root holds every rank's input exactly once. The others have no output.
    Reduce(usize),
    /// Rank `r`'s output is only part `r`, and holds that part of every input exactly once.
    ReduceScatter,
    /// Rank `r`'s input is only part `r`, and every output holds all parts.
    Allgather,
    /// Part `s` of rank `r`'s output is part `r` of rank `s`'s input. All parts are equally long.
    Alltoall,
    /// On `p` ranks, the input is parts `0..p` and the output parts `p..2p`. Part `p + s` of rank
    /// `r` is part `r` of rank `s`. It runs in one window, and never in place.
    UnevenAlltoall,
    /// Rank `r`'s input is only part `r`. Only this root has an output, which holds all parts.
    Gather(usize),
    /// Only this root has an input, which holds all parts. Rank `r`'s output is only part `r`.
    Scatter(usize),
}

impl Collective {
    pub(crate) fn root(self) -> Option<usize> {
        match self {
            Self::Broadcast(root)
            | Self::Reduce(root)
            | Self::Gather(root)
            | Self::Scatter(root) => Some(root),
            _ => None,
        }
    }

    pub(crate) fn reduces(self) -> bool {
        matches!(self, Self::Allreduce | Self::Reduce(_) | Self::ReduceScatter)
    }

    pub(crate) fn has_parts(self) -> bool {
        !matches!(self, Self::Allreduce | Self::Broadcast(_) | Self::Reduce(_))
    }
}
