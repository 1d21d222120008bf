//! The ranks of `cargo xtask bench-peers`, which builds and starts them.
//!
//! On a shared machine the same call varies severalfold from minute to minute, so an MPI library and
//! ibcomm take turns in the same processes, and only ratios within one batch count. The MPI is loaded
//! at run time, so that one build meets every peer.

mod contest;
mod peer;
mod shape;

use std::path::PathBuf;

use anyhow::{Result, ensure};
use clap::{Parser, value_parser};
use ibcomm::{Communicator, LinkKind, Op};
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

use contest::{Contest, Way};
use peer::Peer;
use shape::Collective;

#[derive(Parser)]
enum Task {
    /// Under an MPI launcher: print each way's median time, and how many times as fast as the first
    Time(Timing),
    /// Join the job that the variables describe, make one call, and print "ready"
    Start,
}

#[derive(clap::Args)]
struct Timing {
    /// shim.c, compiled as a shared library with the peer's mpicc
    #[arg(long)]
    shim: PathBuf,
    /// What the MPI library must call itself
    #[arg(long)]
    vendor: String,
    /// Insist that UCC runs the peer's collectives
    #[arg(long)]
    ucc: bool,
    /// Put ibcomm on TCP, and not on shared memory
    #[arg(long)]
    tcp: bool,
    #[arg(long)]
    collective: Collective,
    #[arg(long, value_delimiter = ',', required = true)]
    ways: Vec<Way>,
    /// The bytes of each call's larger buffer
    #[arg(required = true, value_parser = value_parser!(u64).range(4..=1 << 32))]
    sizes: Vec<u64>,
}

fn main() -> Result<()> {
    let task = Task::parse();
    // The crowded cases are for two cores, however many there are.
    keep_to_cpus(2)?;
    match task {
        Task::Time(timing) => time(&timing),
        Task::Start => start(),
    }
}

/// Keeps to the first `count` of the CPUs that this thread may use, and returns them.
fn keep_to_cpus(count: usize) -> Result<Vec<usize>> {
    let (allowed, mut kept) = (sched_getaffinity(None)?, CpuSet::new());
    let cpus: Vec<_> =
        (0..CpuSet::MAX_CPU).filter(|&cpu| allowed.is_set(cpu)).take(count).collect();
    cpus.iter().for_each(|&cpu| kept.set(cpu));
    sched_setaffinity(None, &kept)?;
    Ok(cpus)
}

fn start() -> Result<()> {
    let mut comm = Communicator::from_env()?;
    let mut ranks = [1];
    comm.allreduce_in_place(&mut ranks, Op::Sum)?;
    ensure!(ranks == [comm.size()], "wrong result");
    println!("ready");
    Ok(comm.close()?)
}

fn time(timing: &Timing) -> Result<()> {
    let peer = Peer::start(&timing.shim)?;
    let is_labelled = peer.version.replace("(R)", "").starts_with(&timing.vendor);
    ensure!(is_labelled, "expected {}, but loaded {}", timing.vendor, peer.version);
    ensure!(peer.size > 1, "this rank is alone: the launcher is another MPI's");
    if peer.size == 2 {
        // A launcher binds a rank to all of a core's hardware threads.
        let cpus = peer.gather(&keep_to_cpus(1)?);
        ensure!(cpus[0] != cpus[1], "the ranks are not bound to a core each");
    }
    let link = if timing.tcp { LinkKind::Tcp } else { LinkKind::Shm };
    let comm = Communicator::builder().bootstrap(peer).transport([link]).build()?;

    // Parts are rounded up to whole elements. Every page is touched before any timing.
    let len = timing.sizes.iter().fold(0, |most, &bytes| most.max(bytes as usize / 4)) + peer.size;
    let buffer_len = if timing.ways.contains(&Way::Buffers) { len } else { 0 };
    let mut buffers = [comm.alloc(buffer_len)?, comm.alloc(buffer_len)?];
    buffers.iter_mut().for_each(|buffer| buffer.fill(-1.0));
    let slices = [vec![-1.0; len], vec![-1.0; len]];
    let (collective, expects_ucc) = (timing.collective, timing.ucc);
    let mut contest = Contest { peer, comm, collective, expects_ucc, slices, buffers, round: 0 };

    for &bytes in &timing.sizes {
        let batches = contest.batches(&timing.ways, bytes as usize)?;
        for way in (0..timing.ways.len()).filter(|_| peer.rank == 0) {
            let seconds = median(batches.iter().map(|times| times[way]));
            let gain = median(batches.iter().map(|times| times[0] / times[way]));
            println!("figure {bytes} {way} {seconds:e} {gain}");
        }
    }
    contest.comm.close()?;
    (peer.finish)();
    Ok(())
}

fn median(values: impl Iterator<Item = f64>) -> f64 {
    let mut values: Vec<_> = values.collect();
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}
