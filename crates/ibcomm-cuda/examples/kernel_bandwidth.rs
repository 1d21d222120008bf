//! Times the reduction kernels against a device-to-device copy, and copies of pinned pool memory.

use std::ptr::NonNull;
use std::time::Instant;

use anyhow::{Result, ensure};
use clap::Parser;
use ibcomm_cuda::cust::device::Device as Gpu;
use ibcomm_cuda::{DeviceError, Session, View, ViewMut};
use ibcomm_pool::Pool;
use ibcomm_reduce::internal::reference;
use ibcomm_reduce::{DataType, Op};
use ibcomm_staging::internal::{DevicePtr, Fold, FoldSource, Queue, RawStream};

/// The operands repeat with this period, and sizes are multiples of it.
const TILE: usize = 64 << 10;

/// Times the f32 and bf16 sum kernels against a device-to-device copy, and pinned copies.
#[derive(Parser)]
struct Args {
    /// Bytes in each operand. It should be far more than the GPU's cache
    #[arg(long, default_value = "256M", value_parser = size)]
    size: usize,
    /// Rounds, in each of which every case has a turn. The median counts
    #[arg(long, default_value_t = 7, value_parser = clap::value_parser!(u16).range(1..))]
    rounds: u16,
    /// The GPU's ordinal
    #[arg(long, default_value_t = 0)]
    gpu: usize,
    /// Print JSON, with rates in GB/s
    #[arg(long)]
    json: bool,
}

fn size(text: &str) -> Result<usize> {
    let bytes = usize::try_from(parse_size::Config::new().with_binary().parse_size(text)?)?;
    ensure!(bytes > 0 && bytes.is_multiple_of(TILE), "it must be a positive multiple of 64K");
    Ok(bytes)
}

#[derive(Clone, Copy)]
enum Case {
    Copy,
    Sum(DataType),
    Upload,
    Download,
    BothWays,
}

const CASES: [Case; 6] = [
    Case::Copy,
    Case::Sum(DataType::F32),
    Case::Sum(DataType::Bf16),
    Case::Upload,
    Case::Download,
    Case::BothWays,
];

struct Bench {
    queues: [Box<dyn Queue>; 2],
    size: usize,
    sources: [DevicePtr; 2],
    output: DevicePtr,
    /// Pinned, and twice `size`: one half is uploaded, and the other downloaded to.
    host: NonNull<u8>,
}

impl Bench {
    fn submit(&mut self, case: Case) -> Result<(), DeviceError> {
        let Self { queues: [queue, other], size, sources, output, host } = self;
        let (size, output, host) = (*size, *output, host.as_ptr());
        // SAFETY: every range holds `size` bytes and outlives the queues, and the two directions
        // touch different ones.
        unsafe {
            match case {
                Case::Copy => queue.copy(sources[0], output, size),
                Case::Sum(data_type) => queue.fold(&Fold {
                    data_type,
                    op: Op::Sum,
                    sources: &sources.map(|start| FoldSource { start, partial: false }),
                    output,
                    finish: Some(2),
                    count: size / data_type.size(),
                }),
                Case::Upload => queue.upload(host, output, size),
                Case::Download => other.download(sources[0], host.add(size), size),
                Case::BothWays => self.submit(Case::Upload).and(self.submit(Case::Download)),
            }
        }
    }

    /// In GB/s: bytes read plus written on the device, or bytes in each direction to the host.
    fn rate(&mut self, case: Case) -> Result<f64> {
        // Enough repeats to hide the cost of starting and of waiting.
        let (operands, repeats) = match case {
            Case::Copy => (2, 50),
            Case::Sum(_) => (3, 50),
            Case::Upload | Case::Download | Case::BothWays => (1, 4),
        };
        let started = Instant::now();
        (0..repeats).try_for_each(|_| self.submit(case))?;
        self.queues.iter_mut().try_for_each(|queue| queue.drain())?;
        Ok((operands * repeats * self.size) as f64 / started.elapsed().as_secs_f64() / 1e9)
    }
}

/// The median rate of each of [`CASES`].
fn measure(session: &Session, size: usize, rounds: u16) -> Result<[f64; 6]> {
    let device = session.stream().device()?;
    let memory = [device.allocate(size)?, device.allocate(size)?, device.allocate(size)?];
    let [left, right, output] = memory.each_ref().map(|memory| memory.start());
    let tiles = [1, 2].map(|seed| reference::samples(DataType::F32, false, TILE / 4, seed));
    for (source, tile) in [left, right].into_iter().zip(&tiles) {
        // SAFETY: the range is allocated, and nothing else uses it yet.
        let mut view = unsafe { ViewMut::from_raw(source.offset, size) };
        session.upload(&mut view, &tile.repeat(size / TILE))?;
    }
    let mut buffer = Pool::builder().build()?.alloc::<u8>(2 * size)?;
    let host = NonNull::from(&mut *buffer).cast();
    // SAFETY: the buffer is whole pages, and is dropped after the pin.
    let _pin = unsafe { device.pin(host, 2 * size) }?;
    let queues = [device.queue()?, device.queue()?];
    let mut bench = Bench { queues, size, sources: [left, right], output, host };

    // This also warms the GPU up.
    for data_type in [DataType::F32, DataType::Bf16] {
        device.prepare(data_type, Op::Sum)?;
        bench.rate(Case::Sum(data_type))?;
        let (wanted, mut got) = (reference::reduce(data_type, Op::Sum, &tiles), vec![0; size]);
        // SAFETY: the range is allocated, and the queues have drained.
        session.download(&unsafe { View::from_raw(output.offset, size) }, &mut got)?;
        ensure!(got.chunks(TILE).all(|tile| tile == wanted), "the {data_type} sum is wrong");
    }
    let mut rates = CASES.map(|_| Vec::new());
    for _ in 0..rounds {
        for (case, rates) in CASES.into_iter().zip(&mut rates) {
            rates.push(bench.rate(case)?);
        }
    }
    Ok(rates
        .map(|mut rates| *rates.select_nth_unstable_by(usize::from(rounds / 2), f64::total_cmp).1))
}

fn main() -> Result<()> {
    let Args { size, rounds, gpu, json } = Args::parse();
    let session = Session::open(gpu)?;
    let [copy, f32, bf16, upload, download, both] = measure(&session, size, rounds)?;
    if json {
        let sum = |rate| serde_json::json!({"rate": rate, "share_of_copy": rate / copy});
        let report = serde_json::json!({
            "version": 1,
            "device": session.name(),
            "gpus": Gpu::num_devices()?,
            "size": size,
            "copy": copy,
            "sum": {"f32": sum(f32), "bf16": sum(bf16)},
            "pinned": {"to_device": upload, "to_host": download, "both_at_once": both},
        });
        println!("{report}");
        return Ok(());
    }
    println!("{}, {size} bytes in each operand, median of {rounds}", session.name());
    println!("device-to-device copy  {copy:8.1} GB/s read and written");
    for (name, rate) in [("f32 sum", f32), ("bf16 sum", bf16)] {
        println!("{name:22} {rate:8.1} GB/s, {:.1}% of the copy", 100.0 * rate / copy);
    }
    println!("pinned, to the device  {upload:8.1} GB/s");
    println!("pinned, to the host    {download:8.1} GB/s");
    println!("pinned, both at once   {both:8.1} GB/s in each direction");
    Ok(())
}
