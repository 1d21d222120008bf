//! The bytes that ranks pass to a call, and what a plain model says that it must leave.

use std::cell::OnceCell;

use fastrand::Rng;
use ibcomm_reduce::internal::reference;

use super::intent::{Intent, has_data};
use crate::call::Operation;
use crate::{DataType, Op, bf16, f16};

/// A long array repeats after this many elements, which no chunk is a multiple of.
const PERIOD: usize = 1021;

/// A rank's input and output. A call in place has only the first.
pub(super) type Buffers = [Vec<u8>; 2];

pub(super) struct Model {
    pub(super) intent: Intent,
    /// Models with the same seed give a rank the same part, if its type and length are the same.
    seed: u64,
    /// By rank, the bytes of each part of the whole array that it starts with.
    parts: Vec<OnceCell<Vec<Vec<u8>>>>,
    /// By part.
    totals: Vec<OnceCell<Vec<u8>>>,
}

/// Floats are small whole numbers, whose sum is the same in any order.
fn elements(data_type: DataType, len: usize, mut random: Rng) -> Vec<u8> {
    let mut bytes = Vec::with_capacity(len * data_type.size());
    for _ in 0..len.min(PERIOD) {
        let value = f32::from(random.i8(..));
        match data_type {
            DataType::F16 => bytes.extend(f16::from_f32(value).to_ne_bytes()),
            DataType::Bf16 => bytes.extend(bf16::from_f32(value).to_ne_bytes()),
            DataType::F32 => bytes.extend(value.to_ne_bytes()),
            DataType::F64 => bytes.extend(f64::from(value).to_ne_bytes()),
            integer => bytes.extend(&random.u64(..).to_ne_bytes()[..integer.size()]),
        }
    }
    while let missing @ 1.. = len * data_type.size() - bytes.len() {
        bytes.extend_from_within(..missing.min(bytes.len()));
    }
    bytes
}

impl Model {
    pub(super) fn new(intent: Intent, seed: u64) -> Self {
        let parts = vec![OnceCell::new(); intent.ranks()];
        Self { parts, totals: vec![OnceCell::new(); intent.counts[0].len()], intent, seed }
    }

    fn parts(&self, rank: usize) -> &[Vec<u8>] {
        let part = |(part, &len): (usize, &usize)| {
            let seed = self.seed ^ ((rank as u64) << 32 | part as u64);
            elements(self.intent.data_type, len, Rng::with_seed(seed))
        };
        let all = || self.intent.counts[rank].iter().enumerate().map(part).collect();
        self.parts[rank].get_or_init(all)
    }

    /// The part that `part_of` names of each rank.
    fn across(&self, part_of: impl Fn(usize) -> usize) -> Vec<&[u8]> {
        (0..self.intent.ranks()).map(|rank| &self.parts(rank)[part_of(rank)][..]).collect()
    }

    fn total(&self, op: Op, part: usize) -> Vec<u8> {
        let reduce = || reference::reduce(self.intent.data_type, op, &self.across(|_| part));
        self.totals[part].get_or_init(reduce).clone()
    }

    fn input(&self, rank: usize, in_place: bool) -> Vec<u8> {
        let is_own_part = match self.intent.operation {
            Operation::Gather(root) | Operation::Scatter(root) if in_place => rank != root,
            Operation::Gather(_) | Operation::Allgather => !in_place,
            _ => false,
        };
        if is_own_part { self.parts(rank)[rank].clone() } else { self.parts(rank).concat() }
    }

    /// The elements of the result, if `rank` gets one.
    fn result_len(&self, rank: usize) -> Option<usize> {
        let counts = &self.intent.counts;
        match self.intent.operation {
            Operation::Reduce(_, root) | Operation::Gather(root) if rank != root => None,
            Operation::ReduceScatter(_) | Operation::Scatter(_) => Some(counts[rank][rank]),
            Operation::Alltoall => Some(counts.iter().map(|sent| sent[rank]).sum()),
            operation => has_data(operation).then(|| counts[rank].iter().sum()),
        }
    }

    fn result(&self, rank: usize) -> Vec<u8> {
        match self.intent.operation {
            Operation::Allreduce(op) | Operation::Reduce(op, _) => self.total(op, 0),
            Operation::ReduceScatter(op) => self.total(op, rank),
            Operation::Broadcast(root) => self.parts(root).concat(),
            Operation::Scatter(root) => self.parts(root)[rank].clone(),
            Operation::Alltoall => self.across(|_| rank).concat(),
            _ => self.across(|owner| owner).concat(),
        }
    }

    /// What `rank` passes to the call.
    pub(super) fn buffers(&self, rank: usize, in_place: bool) -> Buffers {
        let len = self.result_len(rank).filter(|_| !in_place).unwrap_or(0);
        [self.input(rank, in_place), vec![0xa5; len * self.intent.data_type.size()]]
    }

    /// Only a call in place may change its input, and only on a rank that receives a result.
    pub(super) fn is_input_intact(&self, rank: usize, in_place: bool, buffers: &Buffers) -> bool {
        let is_source = matches!(self.intent.operation,
            Operation::Broadcast(root) | Operation::Scatter(root) if root == rank);
        let may_change = in_place && !is_source && self.result_len(rank).is_some();
        may_change || buffers[0] == self.input(rank, in_place)
    }

    pub(super) fn is_result_right(&self, rank: usize, in_place: bool, buffers: &Buffers) -> bool {
        let Some(len) = self.result_len(rank) else { return true };
        let (found, size) = (&buffers[usize::from(!in_place)], self.intent.data_type.size());
        // In place, a rank's own part stays where it was in the whole array.
        let is_part = found.len() > len * size;
        let before = if is_part { self.intent.counts[rank][..rank].iter().sum() } else { 0 };
        found[before * size..][..len * size] == self.result(rank)
    }
}
