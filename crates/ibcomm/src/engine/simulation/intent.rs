//! A collective, as one rank believes that all ranks make it.

use std::fmt;

use fastrand::Rng;

use super::has_parts;
use crate::DataType;
use crate::call::Operation;

#[derive(Clone, PartialEq)]
pub(super) struct Intent {
    pub(super) operation: Operation,
    pub(super) data_type: DataType,
    /// The elements of each part of each rank's whole array. Only an alltoall's ranks differ.
    pub(super) counts: Vec<Vec<usize>>,
    pub(super) is_even: bool,
}

impl Intent {
    /// On `len` elements in the array or in each part, if the operation has any data.
    pub(super) fn even(
        operation: Operation,
        data_type: DataType,
        ranks: usize,
        len: usize,
    ) -> Self {
        let (data_type, len) =
            if has_data(operation) { (data_type, len) } else { (DataType::U8, 0) };
        let counts = vec![vec![len; if has_parts(operation) { ranks } else { 1 }]; ranks];
        Self { operation, data_type, counts, is_even: true }
    }

    /// With at most `longest` elements in the array or in each part.
    pub(super) fn random(
        operation: Operation,
        ranks: usize,
        longest: usize,
        random: &mut Rng,
    ) -> Self {
        let mut types = DataType::ALL.to_vec();
        types.retain(|&it| suits(operation, it));
        let data_type = types[random.usize(..types.len())];
        let mut intent = Self::even(operation, data_type, ranks, random.usize(..=longest));
        intent.is_even = !has_parts(operation) || random.bool();
        if !intent.is_even {
            let mut count = || random.usize(..=longest).saturating_sub(longest / 4);
            intent.counts.iter_mut().flatten().for_each(|it| *it = count());
            if !intent.is_pairwise() {
                intent.counts = vec![intent.counts[0].clone(); ranks];
            }
        }
        intent
    }

    pub(super) fn ranks(&self) -> usize {
        self.counts.len()
    }

    /// Whether each pair of ranks has a count of its own, which no other rank knows.
    pub(super) fn is_pairwise(&self) -> bool {
        !self.is_even && self.operation == Operation::Alltoall
    }

    /// Whether a rank that would like to work in place, or would not, does so.
    pub(super) fn is_in_place(&self, wish: bool) -> bool {
        matches!(self.operation, Operation::Broadcast(_)) || (wish && !self.is_pairwise())
    }

    /// Whether `peer`, which means `theirs`, makes the call that `rank` expects of it.
    pub(super) fn expects(&self, rank: usize, theirs: &Self, peer: usize) -> bool {
        match self.is_pairwise() && theirs.is_pairwise() {
            true => {
                self.data_type == theirs.data_type
                    && self.counts[peer][rank] == theirs.counts[peer][rank]
            }
            false => self == theirs,
        }
    }

    /// The ranks whose data is in the result of `rank`. If the whole call is empty, those whose
    /// data would be, since it still meets.
    pub(super) fn contributors(&self, rank: usize) -> impl Iterator<Item = usize> {
        use Operation::*;
        let is_empty = self.counts.iter().flatten().all(|&count| count == 0);
        let part_of = move |peer| match self.operation {
            Broadcast(root) | Scatter(root) if peer != root => None,
            Reduce(_, root) | Gather(root) if rank != root => None,
            Allgather | Gather(_) => Some(peer),
            ReduceScatter(_) | Scatter(_) | Alltoall => Some(rank),
            _ => Some(0),
        };
        (0..self.ranks()).filter(move |&peer| {
            part_of(peer).is_some_and(|part| is_empty || self.counts[peer][part] > 0)
        })
    }
}

pub(super) fn has_data(operation: Operation) -> bool {
    !matches!(operation, Operation::Barrier | Operation::Close | Operation::Refused)
}

/// Whether the call is allowed, and has the same result in any order.
pub(super) fn suits(operation: Operation, data_type: DataType) -> bool {
    let is_exact = |op| op != crate::Op::Prod || !data_type.is_float();
    operation.op().is_none_or(|op| op.supports(data_type) && is_exact(op))
}

impl fmt::Display for Intent {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { operation, data_type, counts, is_even } = self;
        write!(f, "{operation:?}")?;
        match is_even {
            _ if !has_data(*operation) => Ok(()),
            true => write!(f, " of {} {data_type}", counts[0][0]),
            false if self.is_pairwise() => write!(f, " of {counts:?} {data_type}"),
            false => write!(f, " of {:?} {data_type}", counts[0]),
        }
    }
}
