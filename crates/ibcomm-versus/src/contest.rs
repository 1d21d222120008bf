//! Times several ways to make one call, in alternating batches.

use anyhow::{Result, ensure};
use bytemuck::cast_slice_mut;
use clap::ValueEnum;
use ibcomm::{Buffer, Communicator, bf16, f16};
use rustix::time::{ClockId, clock_gettime};

use crate::peer::Peer;
use crate::shape::{Collective, Float, Ramp, Shape};

/// Calls up to this size are timed back to back, refill included. Larger ones are timed singly.
const BACK_TO_BACK_BYTES: usize = 4096;
/// Up to this size, arrays may stay in a cache from one call to the next.
const CACHED_BYTES: usize = 16 << 20;
/// About how long the calls of one batch take, in the slowest way.
const BATCH_SECONDS: f64 = 0.003;

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Way {
    /// The MPI library, on f32 slices
    Peer,
    /// The drop-in, which must be preloaded, on the same slices
    DropIn,
    /// ibcomm, on the same slices
    Slices,
    /// ibcomm, on f32 in its own buffers
    Buffers,
    /// ibcomm, on slices of as many bytes of bf16
    Bf16,
    /// The same with f16
    F16,
}

pub struct Contest {
    pub peer: Peer,
    pub comm: Communicator,
    pub collective: Collective,
    pub expects_ucc: bool,
    pub slices: [Vec<f32>; 2],
    pub buffers: [Buffer<f32>; 2],
    pub round: usize,
}

impl Contest {
    /// For each batch, the seconds of one call in each of `ways`, whose order rotates.
    pub fn batches(&mut self, ways: &[Way], bytes: usize) -> Result<Vec<Vec<f64>>> {
        let (warm_up_calls, most_calls, batches) = match bytes {
            ..=BACK_TO_BACK_BYTES => (50, 2000, 11),
            _ if bytes <= CACHED_BYTES => (2, 40, 11),
            _ if bytes <= 64 << 20 => (0, 1, 7),
            _ => (0, 1, 3),
        };
        let mut calls = 1;
        // The first pass opens links and makes plans. The second shows how many calls fill a batch.
        for _ in 0..if warm_up_calls > 0 { 2 } else { 0 } {
            let slowest =
                self.batch(ways, 0, bytes, warm_up_calls)?.into_iter().fold(0.0, f64::max);
            calls = ((BATCH_SECONDS / slowest) as usize).clamp(warm_up_calls, most_calls);
        }
        (0..batches).map(|first| self.batch(ways, first, bytes, calls)).collect()
    }

    fn batch(
        &mut self,
        ways: &[Way],
        first: usize,
        bytes: usize,
        calls: usize,
    ) -> Result<Vec<f64>> {
        let mut seconds = vec![0.0; ways.len()];
        for (index, &way) in ways.iter().enumerate().cycle().skip(first).take(ways.len()) {
            let spans_of = match way {
                Way::Bf16 => Self::spans::<bf16>,
                Way::F16 => Self::spans::<f16>,
                _ => Self::spans::<f32>,
            };
            // Or else a way would gain from following one that has warmed the same memory.
            if bytes <= CACHED_BYTES {
                spans_of(self, way, bytes, 1)?;
            }
            let posts = (self.peer.ucc_posts)();
            let spans = spans_of(self, way, bytes, calls)?;
            // Each span lies between two barriers.
            let (posts, made) = ((self.peer.ucc_posts)() - posts, calls + 2 * spans.len());
            let expected = if way == Way::Peer && self.expects_ucc { made } else { 0 };
            ensure!(posts as usize == expected, "UCC ran {posts} of {made} collectives");
            seconds[index] = self.total(&spans) / calls as f64;
        }
        Ok(seconds)
    }

    /// Makes `calls` calls, and returns when this rank began and ended each timed stretch.
    fn spans<T: Float>(&mut self, way: Way, bytes: usize, calls: usize) -> Result<Vec<[f64; 2]>> {
        let peer = if way == Way::DropIn { self.peer.through_drop_in() } else { self.peer };
        let (comm, is_mpi) = (&mut self.comm, matches!(way, Way::Peer | Way::DropIn));
        let shape = Shape::new(self.collective, peer.rank, peer.size, bytes / size_of::<T>());
        let [input, output] = match way {
            Way::Buffers => self.buffers.each_mut().map(|it| cast_slice_mut::<_, T>(&mut it[..])),
            _ => self.slices.each_mut().map(|it| cast_slice_mut::<_, T>(&mut it[..])),
        };
        let (input, output) = (&mut input[..shape.lens.0], &mut output[..shape.lens.1]);
        // Each library waits in its own way, which matters where ranks outnumber cores.
        let meet = |comm: &mut Communicator| {
            if is_mpi {
                (peer.barrier)();
                return Ok(());
            }
            comm.barrier()
        };
        let together = if bytes <= BACK_TO_BACK_BYTES { calls } else { 1 };
        // Rounds count down, so that each batch ends with another result than the one before.
        self.round += 1;
        let (ramp, mut round, mut spans) = (Ramp::new(), self.round + calls, Vec::new());
        while round > self.round {
            shape.refill(&ramp, input, output, round - 1);
            meet(comm)?;
            let start = now();
            for call in 0..together {
                round -= 1;
                if call > 0 {
                    shape.refill(&ramp, input, output, round);
                }
                if is_mpi {
                    let (input, output) = (bytemuck::cast_slice(input), cast_slice_mut(output));
                    peer.call(&shape, input, output, shape.root(round));
                } else {
                    shape.call(comm, input, output, shape.root(round))?;
                }
            }
            spans.push([start, now()]);
            meet(comm)?;
        }
        ensure!(shape.is_right(output, round), "{way:?} gave a wrong result for {bytes} bytes");
        Ok(spans)
    }

    /// A stretch lasts from the first rank's start to the last rank's end.
    fn total(&self, spans: &[[f64; 2]]) -> f64 {
        let all = self.peer.gather(spans);
        let length = |index| {
            let of_ranks = all.iter().skip(index).step_by(spans.len());
            let start = of_ranks.clone().map(|span| span[0]).fold(f64::INFINITY, f64::min);
            of_ranks.map(|span| span[1]).fold(0.0, f64::max) - start
        };
        (0..spans.len()).map(length).sum()
    }
}

/// Seconds, on a clock that all ranks share.
fn now() -> f64 {
    let time = clock_gettime(ClockId::Monotonic);
    time.tv_sec as f64 + 1e-9 * time.tv_nsec as f64
}
