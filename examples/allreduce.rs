//! Starts ibcomm inside an MPI program, and checks its allreduce against `MPI_Allreduce`.
//!
//! ```sh
//! cargo build --release -p ibcomm-examples --features mpi --example allreduce
//! mpirun -np 4 target/release/examples/allreduce [SIZE]
//! ```

use std::time::Instant;

use anyhow::{Context, Result, ensure};
use ibcomm::{Communicator, Launch, Op};
use ibcomm_mpi::MpiBootstrap;
use ibcomm_mpi::mpi::{self, collective::SystemOperation, traits::CommunicatorCollectives};

fn main() -> Result<()> {
    let size = std::env::args().nth(1).unwrap_or_else(|| "256 MiB".to_owned());
    let bytes = parse_size::Config::new().with_binary().parse_size(&size);
    let bytes = bytes.with_context(|| format!("{size:?} is no size, such as 4096, 64k or 1G"))?;
    let len = bytes as usize / size_of::<f32>();

    let universe = mpi::initialize().context("MPI is already initialised")?;
    let world = universe.world();
    let mut comm = Communicator::builder().bootstrap(MpiBootstrap::new(&world)?).build()?;
    let (rank, ranks) = (comm.rank(), comm.size());
    let launched = Launch::from_env()?.size();
    ensure!(ranks >= launched, "MPI sees {ranks} of {launched} ranks: start this with its mpirun");

    // Any slice will do, but peers and network adapters read these without a copy.
    let (mut input, mut output) = (comm.alloc::<f32>(len)?, comm.alloc::<f32>(len)?);
    // Sums of small whole numbers are exact in any order, so both libraries must give the same bits.
    for (index, value) in input.iter_mut().enumerate() {
        *value = (index % 1009 + rank) as f32;
    }

    // The first call also opens links and touches pages.
    comm.allreduce(&input, &mut output, Op::Max)?;
    comm.barrier()?;
    let start = Instant::now();
    comm.allreduce(&input, &mut output, Op::Sum)?;
    let time = start.elapsed();

    // MPI counts in 32 bits, so it gets a piece at a time.
    const PIECE: usize = 1 << 22;
    let mut wrong = 0;
    for (input, output) in input.chunks(PIECE).zip(output.chunks(PIECE)) {
        let mut expected = vec![0.0_f32; input.len()];
        world.all_reduce_into(input, &mut expected[..], SystemOperation::sum());
        wrong += output.iter().zip(&expected).filter(|(ours, theirs)| ours != theirs).count();
    }

    let verdict = if wrong == 0 { "OK" } else { "FAILED" };
    println!("rank {rank} of {ranks}: {verdict}, {len} f32 in {time:.2?}");
    comm.close()?;
    ensure!(wrong == 0, "{wrong} elements differ from MPI_Allreduce's");
    Ok(())
}
