//! Sums `cust` buffers over all ranks. Ranks may share a GPU.
//!
//! ```sh
//! cargo build --release -p ibcomm-examples --features cuda --example allreduce_cuda
//! ibcomm run -n 2 target/release/examples/allreduce_cuda [SIZE]
//! ```

use std::time::Instant;

use anyhow::{Context as _, Result, ensure};
use ibcomm::cuda::cust::{self, prelude::*};
use ibcomm::{Communicator, Op};

fn main() -> Result<()> {
    let size = std::env::args().nth(1).unwrap_or_else(|| "256 MiB".to_owned());
    let bytes = parse_size::Config::new().with_binary().parse_size(&size);
    let bytes = bytes.with_context(|| format!("{size:?} is no size, such as 4096, 64k or 1G"))?;
    let len = bytes as usize / size_of::<f32>();

    let mut comm = Communicator::from_env()?;
    let (rank, ranks) = (comm.rank(), comm.size());

    cust::init(CudaFlags::empty()).context("no GPU can be used")?;
    let gpu = (comm.local_rank() as u32).checked_rem(Device::num_devices()?).context("no GPU")?;
    let _context = Context::new(Device::get_device(gpu)?)?;
    let stream = Stream::new(StreamFlags::DEFAULT, None)?;

    let on_gpu = DeviceBuffer::<f32>::zeroed(len);
    let mut on_gpu = on_gpu.with_context(|| format!("cannot allocate {size} on GPU {gpu}"))?;
    let mut on_host: Vec<_> = (0..len).map(|index| (index % 1009 + rank) as f32).collect();

    // The first call also loads kernels, pins memory and opens links.
    comm.on(&stream).allreduce_in_place(&mut on_gpu, Op::Sum)?;
    on_gpu.copy_from(&on_host)?;
    comm.barrier()?;

    // A call starts after the work on the stream, and returns when its result is complete.
    let start = Instant::now();
    comm.on(&stream).allreduce_in_place(&mut on_gpu, Op::Sum)?;
    let time = start.elapsed();

    on_gpu.copy_to(&mut on_host)?;
    let expected = |index: usize| (index % 1009 * ranks + ranks * (ranks - 1) / 2) as f32;
    let wrong = on_host.iter().enumerate().filter(|&(index, &sum)| sum != expected(index)).count();

    let verdict = if wrong == 0 { "OK" } else { "FAILED" };
    println!("rank {rank} of {ranks}: {verdict}, {len} f32 on GPU {gpu} in {time:.2?}");
    comm.close()?;
    ensure!(wrong == 0, "{wrong} elements are wrong");
    Ok(())
}
