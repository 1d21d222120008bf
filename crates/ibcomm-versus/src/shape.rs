//! What a call is given, and what it must give back.

use std::ops::Range;

use anyhow::Result;
use clap::ValueEnum;
use ibcomm::{Communicator, Element, Op, bf16, f16};

/// Values repeat with this period. It is prime, so that a misplaced block shows, and small enough
/// for bf16 to hold the sums of four ranks.
const PERIOD: usize = 61;
/// The elements that are written or compared at a time: whole periods, and whole cache lines.
const STRIDE: usize = 32 * PERIOD;

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Collective {
    Allreduce,
    Broadcast,
    ReduceScatter,
    Allgather,
    Alltoall,
}

pub trait Float: Element + PartialEq {
    fn rounding(value: f32) -> Self;
}

impl Float for f32 {
    fn rounding(value: f32) -> Self {
        value
    }
}

impl Float for bf16 {
    fn rounding(value: f32) -> Self {
        Self::from_f32(value)
    }
}

impl Float for f16 {
    fn rounding(value: f32) -> Self {
        Self::from_f32(value)
    }
}

pub struct Shape {
    pub collective: Collective,
    pub rank: usize,
    pub ranks: usize,
    /// The elements of one rank's part, or of the whole where there are no parts.
    pub part: usize,
    /// The lengths of the input and the output. A broadcast has only an output.
    pub lens: (usize, usize),
}

impl Shape {
    /// A call whose larger buffer has about `len` elements.
    pub fn new(collective: Collective, rank: usize, ranks: usize, len: usize) -> Self {
        let part = match collective {
            Collective::Allreduce | Collective::Broadcast => len,
            _ => len.div_ceil(ranks),
        };
        let lens = match collective {
            Collective::Allreduce => (part, part),
            Collective::Broadcast => (0, part),
            Collective::ReduceScatter => (part * ranks, part),
            Collective::Allgather => (part, part * ranks),
            Collective::Alltoall => (part * ranks, part * ranks),
        };
        Self { collective, rank, ranks, part, lens }
    }

    /// Roots take turns, or else broadcasts in a row would overlap.
    pub fn root(&self, round: usize) -> usize {
        round % self.ranks
    }

    #[inline]
    pub fn call<T: Float>(
        &self,
        comm: &mut Communicator,
        input: &[T],
        output: &mut [T],
        root: usize,
    ) -> Result<()> {
        Ok(match self.collective {
            Collective::Allreduce => comm.allreduce(input, output, Op::Sum),
            Collective::Broadcast => comm.broadcast(output, root),
            Collective::ReduceScatter => comm.reduce_scatter(input, output, Op::Sum),
            Collective::Allgather => comm.allgather(input, output),
            Collective::Alltoall => comm.alltoall(input, output),
        }?)
    }

    /// Writes this rank's data for `round`. An input that never changed would stay in every
    /// core's cache, which flatters whoever reads a peer's memory directly.
    #[inline]
    pub fn refill<T: Float>(
        &self,
        ramp: &Ramp<T>,
        input: &mut [T],
        output: &mut [T],
        round: usize,
    ) {
        let is_root = self.collective == Collective::Broadcast && self.root(round) == self.rank;
        let pattern = &ramp.0[phase(self.rank, round, 0)..];
        for stride in (if is_root { output } else { input }).chunks_mut(STRIDE) {
            // Short copies are plain stores, as in a computation. Long ones may bypass the cache.
            for (to, from) in stride.chunks_mut(256).zip(pattern.chunks(256)) {
                to.copy_from_slice(&from[..to.len()]);
            }
        }
    }

    pub fn is_right<T: Float>(&self, output: &[T], round: usize) -> bool {
        let (own, all) = (self.rank * self.part, 0..self.ranks);
        output.chunks(self.part).enumerate().all(|(index, part)| {
            let only = |rank| rank..rank + 1;
            let (sources, offset) = match self.collective {
                Collective::Allreduce => (all.clone(), 0),
                Collective::Broadcast => (only(self.root(round)), 0),
                Collective::ReduceScatter => (all.clone(), own),
                Collective::Allgather => (only(index), 0),
                Collective::Alltoall => (only(index), own),
            };
            is_sum(part, sources, round, offset)
        })
    }
}

/// The values 0, 1, … `PERIOD - 1`, over and over.
pub struct Ramp<T>(Vec<T>);

impl<T: Float> Ramp<T> {
    pub fn new() -> Self {
        Self((0..STRIDE + PERIOD).map(|index| T::rounding((index % PERIOD) as f32)).collect())
    }
}

/// The value of `rank`'s element at `index`.
fn phase(rank: usize, round: usize, index: usize) -> usize {
    (round + 7 * rank + index) % PERIOD
}

/// Whether `part` is the sum of the data of `sources`, from their element at `offset`.
fn is_sum<T: Float>(part: &[T], sources: Range<usize>, round: usize, offset: usize) -> bool {
    let sum = |index| sources.clone().map(|rank| phase(rank, round, offset + index)).sum::<usize>();
    let expected: Vec<_> = (0..STRIDE).map(|index| T::rounding(sum(index) as f32)).collect();
    let bytes = bytemuck::cast_slice::<T, u8>;
    part.chunks(STRIDE).all(|stride| bytes(stride) == bytes(&expected[..stride.len()]))
}
