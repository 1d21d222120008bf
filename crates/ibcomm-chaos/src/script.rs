//! The calls of a job, which every rank works out from the seed.

use std::hash::{DefaultHasher, Hash, Hasher};

use fastrand::Rng;
use ibcomm::{DataType, Op};

use crate::protocol::Slip;

/// The steps from a slip to the barrier or allreduce that must reveal it, both included.
pub const WINDOW: usize = 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Kind {
    Allreduce,
    Reduce,
    ReduceScatter,
    Allgather,
    Alltoall,
    Gather,
    Scatter,
    Broadcast,
    /// A sendrecv, to the rank at distance `root`.
    Shift,
    /// A message from `root` to the rank at this distance, which is not zero.
    Message(usize),
}
use Kind::*;

const COLLECTIVES: [Kind; 8] =
    [Allreduce, Reduce, ReduceScatter, Allgather, Alltoall, Gather, Scatter, Broadcast];
pub const TYPES: [DataType; 5] =
    [DataType::U8, DataType::Bf16, DataType::I32, DataType::F32, DataType::U64];

#[derive(Clone, Debug, Hash)]
pub struct Call {
    pub kind: Kind,
    /// Elements: of each part where the call has parts, and at most if they are uneven.
    pub count: usize,
    pub is_uneven: bool,
    pub op: Op,
    pub root: usize,
    pub tag: u32,
}

/// Calls that may be outstanding together. With none, it is a barrier.
#[derive(Clone, Debug, Hash)]
pub struct Step {
    pub seed: u64,
    pub data_type: DataType,
    pub calls: Vec<Call>,
}

pub struct Script {
    pub seed: u64,
    pub size: usize,
    pub most_bytes: usize,
    /// One step in this many may be long. The others have at most 2 KiB.
    pub long_one_in: u32,
}

pub fn hash(value: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}

pub fn dice(seed: impl Hash) -> Rng {
    Rng::with_seed(hash(seed))
}

pub fn pick<T: Copy>(dice: &mut Rng, choices: &[T]) -> T {
    choices[dice.usize(..choices.len())]
}

impl Step {
    /// Whether no rank can finish it before all have begun it.
    pub fn is_meeting(&self) -> bool {
        self.calls.first().is_none_or(|call| call.kind == Allreduce)
    }
}

impl Script {
    pub fn step(&self, index: usize) -> Step {
        let dice = &mut dice((self.seed, index));
        let data_type = pick(dice, &TYPES);
        let calls = (0..pick(dice, &[0, 1, 1, 1, 1, 1, 1, 2, 2, 3])).map(|_| {
            let kind = match dice.usize(..12) {
                8 => Shift,
                9 if self.size > 1 => Message(dice.usize(1..self.size)),
                other => COLLECTIVES.get(other).copied().unwrap_or(Allreduce),
            };
            self.call(kind, data_type, dice)
        });
        let calls = calls.collect();
        Step { seed: dice.u64(..), data_type, calls }
    }

    fn call(&self, kind: Kind, data_type: DataType, dice: &mut Rng) -> Call {
        let has_parts = matches!(kind, ReduceScatter | Allgather | Alltoall | Gather | Scatter);
        let most = if dice.u32(..self.long_one_in) == 0 { self.most_bytes } else { 2048 };
        let most = most >> dice.u32(..8);
        let bytes = if dice.u8(..16) == 0 { 0 } else { dice.usize(most / 2..=most) };
        let ops: &[_] = match data_type {
            DataType::Bf16 | DataType::F32 => &[Op::Sum, Op::Prod, Op::Min, Op::Max, Op::Avg],
            _ => &[Op::Sum, Op::Prod, Op::Min, Op::Max, Op::And, Op::Or, Op::Xor],
        };
        Call {
            kind,
            count: bytes.div_ceil(data_type.size() * if has_parts { self.size } else { 1 }),
            is_uneven: has_parts && dice.u8(..3) == 0,
            op: pick(dice, ops),
            root: dice.usize(..self.size),
            tag: dice.u32(..3),
        }
    }

    /// Step `offset` of the window of `slip`, or none if this rank skips it.
    ///
    /// No two steps in it are alike, or the ranks would agree in spite of a skip. After the first
    /// there is no message, for which a rank that skipped could wait until the timeout.
    pub fn window(&self, slip: Slip, offset: usize, is_victim: bool) -> Option<Step> {
        let dice = &mut dice((self.seed, "window"));
        let first = match slip {
            Slip::Type | Slip::Op => pick(dice, &[Allreduce, Reduce, ReduceScatter]),
            Slip::Root | Slip::Refused => pick(dice, &[Reduce, Gather, Scatter, Broadcast]),
            Slip::Message => Shift,
            _ => pick(dice, &COLLECTIVES),
        };
        let mut others: Vec<_> = COLLECTIVES[1..].iter().copied().filter(|&k| k != first).collect();
        dice.shuffle(&mut others);
        let kinds =
            [Some(first), Some(others[0]), Some(others[1]), dice.bool().then_some(Allreduce)];
        let mut steps = kinds.map(|kind| {
            let data_type = pick(dice, &[DataType::I32, DataType::F32]);
            let calls = Vec::from_iter(kind.map(|kind| self.call(kind, data_type, dice)));
            Step { seed: self.seed, data_type, calls }
        });

        let Step { data_type, calls, .. } = &mut steps[0];
        let call = &mut calls[0];
        call.is_uneven = false;
        call.op = pick(dice, &[Op::Sum, Op::Min]);
        let is_larger = dice.bool() == is_victim;
        match slip {
            Slip::Count => call.count += usize::from(is_larger),
            Slip::Scale => call.count = if is_larger { self.most_bytes / 4 / self.size } else { 2 },
            Slip::Message => {
                (call.count, call.root) = (call.count + usize::from(is_larger), call.root.max(1));
            }
            Slip::Type => *data_type = if is_larger { DataType::I32 } else { DataType::F32 },
            _ if !is_victim => {}
            Slip::Op => call.op = Op::Max,
            Slip::Root => call.root = (call.root + dice.usize(1..self.size)) % self.size,
            Slip::Refused => call.root = self.size,
            Slip::Collective => call.kind = others[2],
            Slip::Skip if offset == 0 => return None,
            Slip::Skip | Slip::Settings => {}
        }
        steps.into_iter().nth(offset)
    }
}
