//! What one rank passes to a call, and what it must get.
//!
//! The data depends on all of the call's arguments, so data from another call is a wrong result.
//! It repeats with a prime period, so that an unoptimised build can make and check it by the block.

use std::ops::Range;

use ibcomm::{Element, Op, bf16};

use crate::script::{Call, Kind::*, Step, hash};

const PERIOD: usize = 127;

pub trait Value: Element + std::fmt::Debug {
    fn from_random(bits: u64, op: Op) -> Self;
    fn reduce(values: impl ExactSizeIterator<Item = Self>, op: Op) -> Self;
}

macro_rules! integers {
    ($($T:ty)*) => {$(
        impl Value for $T {
            fn from_random(bits: u64, op: Op) -> Self {
                bits as Self | Self::from(op == Op::Prod)
            }

            fn reduce(values: impl ExactSizeIterator<Item = Self>, op: Op) -> Self {
                let combine = |a: Self, b| match op {
                    Op::Sum => a.wrapping_add(b),
                    Op::Prod => a.wrapping_mul(b),
                    Op::Min => a.min(b),
                    Op::Max => a.max(b),
                    Op::And => a & b,
                    Op::Or => a | b,
                    _ => a ^ b,
                };
                values.reduce(combine).unwrap_or_default()
            }
        }
    )*};
}
integers!(u8 i32 u64);

impl Value for f32 {
    /// Whole numbers, so small that every order of reduction is exact.
    fn from_random(bits: u64, op: Op) -> Self {
        (1 + bits % if op == Op::Prod { 7 } else { 255 }) as f32
    }

    fn reduce(values: impl ExactSizeIterator<Item = Self>, op: Op) -> Self {
        let count = values.len() as f32;
        match op {
            Op::Sum => values.sum(),
            Op::Prod => values.product(),
            Op::Min => values.fold(f32::MAX, f32::min),
            Op::Max => values.fold(f32::MIN, f32::max),
            _ => values.sum::<f32>() / count,
        }
    }
}

impl Value for bf16 {
    fn from_random(bits: u64, op: Op) -> Self {
        Self::from_f32(f32::from_random(bits, op))
    }

    fn reduce(values: impl ExactSizeIterator<Item = Self>, op: Op) -> Self {
        Self::from_f32(f32::reduce(values.map(Self::to_f32), op))
    }
}

/// One rank's side of a call.
pub struct Side<T> {
    pub call: Call,
    pub rank: usize,
    pub size: usize,
    pub in_place: bool,
    /// Each part's length. In an alltoall, those that this rank sends.
    pub counts: Vec<usize>,
    pub recv_counts: Vec<usize>,
    pub input: Vec<T>,
    pub expected: Vec<T>,
    /// Where this rank's part begins.
    offset: usize,
}

impl<T: Value> Side<T> {
    pub fn new(step: &Step, index: usize, rank: usize, size: usize, in_place: bool) -> Self {
        let call = step.calls[index].clone();
        let Call { kind, count, is_uneven, op, root, .. } = call;
        let key = hash((step.seed, step.data_type, index, &call));
        let length = |from: usize, to: usize| match is_uneven {
            true => (mix(key, from * size + to) as usize % (count * 5 / 4 + 1))
                .saturating_sub(count / 4),
            false => count,
        };
        let sender = if kind == Alltoall { rank } else { 0 };
        let counts: Vec<_> = (0..size).map(|to| length(sender, to)).collect();
        let recv_counts: Vec<_> = (0..size).map(|from| length(from, rank)).collect();
        let offset = counts[..rank].iter().sum();
        let (all, part) = (0..counts.iter().sum(), offset..offset + counts[rank]);

        let value = |from: usize, at| T::from_random(mix(key, from * PERIOD + at), op);
        let of = |from, range| periodic(range, |at| value(from, at));
        let reduced = |range| periodic(range, |at| T::reduce((0..size).map(|r| value(r, at)), op));
        let joined = |part: &dyn Fn(usize) -> Vec<T>| Vec::from_iter((0..size).map(part)).concat();
        let gathered = || joined(&|from| of(from, 0..counts[from]));
        let is_root = rank == root;
        let (input, expected) = match kind {
            Allreduce => (of(rank, 0..count), reduced(0..count)),
            Reduce => (of(rank, 0..count), if is_root { reduced(0..count) } else { vec![] }),
            ReduceScatter => (of(rank, all), reduced(part)),
            Allgather => (of(rank, 0..part.len()), gathered()),
            Gather => (of(rank, 0..part.len()), if is_root { gathered() } else { vec![] }),
            Scatter => (if is_root { of(root, all) } else { vec![] }, of(root, part)),
            Alltoall => (
                joined(&|to| of(rank * size + to, 0..counts[to])),
                joined(&|from| of(from * size + rank, 0..recv_counts[from])),
            ),
            Shift => (of(rank, 0..count), of((rank + size - root) % size, 0..count)),
            Broadcast | Message(_) if is_root => (of(root, 0..count), vec![]),
            Message(distance) if (root + distance) % size != rank => (vec![], vec![]),
            Broadcast | Message(_) => (vec![], of(root, 0..count)),
        };
        let in_place = match kind {
            Broadcast | Message(_) => true,
            Shift => false,
            Alltoall => in_place && !is_uneven,
            _ => in_place,
        };
        Self { call, rank, size, in_place, counts, recv_counts, input, expected, offset }
    }

    /// The call's input and output arrays before it. In place, it uses only the second.
    pub fn before(&self) -> [Vec<T>; 2] {
        if !self.in_place {
            return [self.input.clone(), poison(self.expected.len())];
        }
        let mut data = poison(self.input.len().max(self.expected.len()));
        let range = self.place_of(&self.input, &data);
        data[range].copy_from_slice(&self.input);
        [vec![], data]
    }

    /// What is wrong with the arrays after the call.
    pub fn flaw(&self, [input, output]: [&[T]; 2], succeeded: bool) -> Option<String> {
        let only_sends = self.expected.is_empty() && self.call.kind != ReduceScatter;
        if self.in_place && only_sends {
            return difference("its input", output, &self.input);
        }
        let modified =
            difference("its input", input, if self.in_place { &[] } else { &self.input });
        let result = &output[self.place_of(&self.expected, output)];
        modified.or(difference("the result", result, &self.expected).filter(|_| succeeded))
    }

    fn place_of(&self, content: &[T], array: &[T]) -> Range<usize> {
        let start =
            if content.is_empty() || content.len() == array.len() { 0 } else { self.offset };
        start..start + content.len()
    }
}

/// SplitMix64.
fn mix(key: u64, index: usize) -> u64 {
    let bits = key.wrapping_add((index as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15));
    let bits = (bits ^ (bits >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let bits = (bits ^ (bits >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    bits ^ (bits >> 31)
}

fn periodic<T: Copy>(range: Range<usize>, value: impl Fn(usize) -> T) -> Vec<T> {
    let period: Vec<_> = range.clone().take(PERIOD).map(|index| value(index % PERIOD)).collect();
    let mut values = period.repeat(range.len().div_ceil(PERIOD));
    values.truncate(range.len());
    values
}

/// What lies wherever the library has no business.
pub fn poison<T: Value>(len: usize) -> Vec<T> {
    [bytemuck::pod_read_unaligned(&[0xdb; 8][..size_of::<T>()])].repeat(len)
}

pub fn difference<T: Value>(what: &str, found: &[T], right: &[T]) -> Option<String> {
    let bytes = bytemuck::cast_slice::<T, u8>;
    if bytes(found) == bytes(right) {
        return None;
    }
    let mut wrong = (0..found.len()).filter(|&at| bytes(&found[at..=at]) != bytes(&right[at..=at]));
    let at = wrong.next()?;
    let (count, len) = (1 + wrong.count(), found.len());
    let (found, right) = (found[at], right[at]);
    Some(format!("{what} has {found:?} for {right:?} at {at}; {count} of {len} elements differ"))
}
