//! Times an f32 sum allreduce by MPI and by ibcomm, in alternating batches of the same processes.
//!
//! On a shared machine the same call varies severalfold from minute to minute, so only ratios
//! within one batch mean much. `cargo xtask bench-peers` builds this and runs it several times.
//!
//! ```sh
//! mpirun -np 2 --bind-to core target/release/examples/versus_mpi [SIZE…]
//! ```

use std::time::Instant;

use anyhow::{Context, Result, ensure};
use ibcomm::{Buffer, Communicator, Op};
use ibcomm_mpi::MpiBootstrap;
use ibcomm_mpi::mpi::collective::SystemOperation;
use ibcomm_mpi::mpi::topology::SimpleCommunicator;
use ibcomm_mpi::mpi::{self, traits::CommunicatorCollectives};

const SIZES: [&str; 8] = ["8", "1K", "16K", "256K", "1M", "4M", "32M", "256M"];
const BATCHES: usize = 11;

#[derive(Clone, Copy)]
enum Way {
    Mpi,
    Slices,
    Buffers,
}

const WAYS: [Way; 3] = [Way::Mpi, Way::Slices, Way::Buffers];

struct Contest {
    world: SimpleCommunicator,
    comm: Communicator,
    slices: (Vec<f32>, Vec<f32>),
    buffers: (Buffer<f32>, Buffer<f32>),
    round: usize,
}

impl Contest {
    /// The mean seconds of one call in a batch.
    fn time(&mut self, way: Way, len: usize) -> Result<f64> {
        let (input, output) = match way {
            Way::Buffers => (&mut self.buffers.0[..len], &mut self.buffers.1[..len]),
            _ => (&mut self.slices.0[..len], &mut self.slices.1[..len]),
        };
        // Small calls are timed back to back, refill included; larger ones singly, without it.
        let (timings, together) = match size_of_val(input) {
            ..=0x1000 => (1, 2000),
            0x1001..=0x10_0000 => (40, 1),
            0x10_0001..=0x100_0000 => (6, 1),
            _ => (1, 1),
        };
        let (rank, ranks) = (self.comm.rank(), self.comm.size());
        // An input that never changed would stay in every core's cache, and flatter direct reads.
        let mut refill = |input: &mut [f32]| {
            self.round = (self.round + 1) % 1000;
            let base = (self.round + rank) as f32;
            (0_i32..).zip(input).for_each(|(index, value)| *value = base + (index & 63) as f32);
        };
        let mut seconds = 0.0;
        for _ in 0..timings {
            refill(input);
            self.comm.barrier()?;
            let start = Instant::now();
            for call in 0..together {
                if call > 0 {
                    refill(input);
                }
                match way {
                    Way::Mpi => self.world.all_reduce_into(input, output, SystemOperation::sum()),
                    _ => self.comm.allreduce(input, output, Op::Sum)?,
                }
            }
            self.comm.barrier()?;
            seconds += start.elapsed().as_secs_f64();
        }
        let expected = |index| (ranks * (self.round + index % 64) + ranks * (ranks - 1) / 2) as f32;
        let is_right = output.iter().enumerate().all(|(index, &sum)| sum == expected(index));
        ensure!(is_right, "rank {rank} has a wrong result for {len} elements");
        Ok(seconds / f64::from(timings * together))
    }

    /// Each batch's times, by way. The order of the ways rotates, and the first batch only warms up.
    fn batches(&mut self, len: usize) -> Result<Vec<[f64; 3]>> {
        let mut batches = vec![[0.0; 3]; BATCHES + 1];
        for (number, times) in batches.iter_mut().enumerate() {
            for way in WAYS.into_iter().cycle().skip(number).take(WAYS.len()) {
                times[way as usize] = self.time(way, len)?;
            }
        }
        Ok(batches.split_off(1))
    }
}

fn median(values: impl Iterator<Item = f64>) -> f64 {
    let mut values: Vec<_> = values.collect();
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

fn main() -> Result<()> {
    let mut sizes: Vec<_> = std::env::args().skip(1).collect();
    if sizes.is_empty() {
        sizes = SIZES.map(String::from).into();
    }
    let mut lens = Vec::new();
    for size in &sizes {
        let bytes = parse_size::Config::new().with_binary().parse_size(size.trim());
        let bytes = bytes.with_context(|| format!("{size:?} is no size, such as 4096 or 64k"))?;
        ensure!(bytes < 8 << 30, "{size} is more than MPI can count");
        lens.push(bytes as usize / size_of::<f32>());
    }
    let most = lens.iter().copied().max().unwrap_or(0);

    let universe = mpi::initialize().context("MPI is already initialised")?;
    let world = universe.world();
    let comm = Communicator::builder().bootstrap(MpiBootstrap::new(&world)?).build()?;
    let (slices, buffers) =
        ((vec![0.0; most], vec![0.0; most]), (comm.alloc(most)?, comm.alloc(most)?));
    let is_first = comm.rank() == 0;
    let mut contest = Contest { world, comm, slices, buffers, round: 0 };

    if is_first {
        println!("# median time of one call, and how many times faster than MPI, batch by batch");
        println!("#     bytes     MPI µs  slices µs buffers µs  slices × buffers ×");
    }
    for len in lens {
        let batches = contest.batches(len)?;
        let time = |way: Way| 1e6 * median(batches.iter().map(|times| times[way as usize]));
        let gain = |way: Way| median(batches.iter().map(|times| times[0] / times[way as usize]));
        if is_first {
            let times = WAYS.map(|way| format!("{:10.3}", time(way))).join(" ");
            println!("{:11} {times} {:9.3} {:9.3}", 4 * len, gain(Way::Slices), gain(Way::Buffers));
        }
    }
    Ok(contest.comm.close()?)
}
