//! `ibcomm bench`.

mod counters;
mod report;
mod sweep;

use anyhow::Result;
use clap::value_parser;
use ibcomm::{Communicator, DataType};

use crate::case::Case;
use crate::collective::Collective;
use crate::memory::{Arrays, Device, Memory, Shape};
use crate::rank::{self, Choice, JobArgs, Rank};
use counters::Counters;
use report::{Measurement, Report, Row};
use sweep::Sweep;

/// Without `-n`, small sizes repeat until they have moved this much, so that their times are steady.
const BYTES_TO_TIME: usize = 16 << 20;
const FEWEST_ITERATIONS: usize = 20;
const MOST_ITERATIONS: usize = 1000;

#[derive(clap::Args)]
#[command(args_override_self = true)]
pub struct Args {
    /// What to time
    #[arg(ignore_case = true, default_value = "allreduce")]
    collective: Collective,
    /// auto, ring, rabenseifner, doubling, direct, circulant, tree or hierarchical
    /// [default: $IBCOMM_ALGORITHM, or auto]
    #[arg(long, value_name = "NAME")]
    algorithm: Option<Choice>,
    /// Timed calls at each size [default: 20, and up to 1000 at small sizes]
    #[arg(short = 'n', long, value_name = "N", value_parser = value_parser!(u32).range(1..))]
    iters: Option<u32>,
    /// Calls before those that are timed [default: a quarter as many]
    #[arg(short, long = "warmup_iters", alias = "warmup-iters", value_name = "N")]
    warmup_iters: Option<u32>,
    /// Calls whose results are checked, after those that are timed
    #[arg(short, long, value_name = "N", default_value_t = 1)]
    check: u32,
    /// Whose time to report
    #[arg(short, long, value_name = "WHOSE", ignore_case = true, default_value = "avg")]
    average: Average,
    /// Also show what one call sends, copies, posts and registers
    #[arg(long)]
    counters: bool,
    /// Print one JSON document in place of the table
    #[arg(long)]
    json: bool,
    // Command lines for nccl-tests often spell out these defaults.
    #[arg(short = 'g', long, hide = true, value_parser = one_to_a_rank)]
    ngpus: Option<u8>,
    #[arg(short = 't', long, hide = true, value_parser = one_to_a_rank)]
    nthreads: Option<u8>,
    #[command(flatten)]
    sweep: sweep::Args,
    #[command(flatten)]
    job: JobArgs,
}

fn one_to_a_rank(text: &str) -> Result<u8, &'static str> {
    (text == "1").then_some(1).ok_or("a rank has one thread and one GPU; use --ranks for more")
}

/// Each also goes by its number in nccl-tests.
#[derive(Clone, Copy, clap::ValueEnum)]
enum Average {
    #[value(alias = "0")]
    Rank0,
    #[value(alias = "1")]
    Avg,
    #[value(alias = "2")]
    Min,
    #[value(alias = "3")]
    Max,
}

impl Average {
    fn of(self, times: &[f64]) -> f64 {
        match self {
            Self::Rank0 => times[0],
            Self::Avg => times.iter().sum::<f64>() / times.len() as f64,
            Self::Min => times.iter().copied().fold(f64::INFINITY, f64::min),
            Self::Max => times.iter().copied().fold(0.0, f64::max),
        }
    }
}

pub fn run(args: &Args) -> Result<u8> {
    let job = args.job.job()?;
    let sweep = args.sweep.resolve(args.collective, job.ranks)?;
    let mut builder = Communicator::builder();
    if let Some(Choice(algorithm)) = args.algorithm {
        builder = builder.algorithm(algorithm);
    }
    job.run(builder, |rank| bench(rank, args, &sweep))
}

fn bench(rank: &mut Rank, args: &Args, sweep: &Sweep) -> Result<()> {
    // A size that does not fit should fail now, not at the end of the table.
    let memory = args.job.memory;
    drop(rank.alloc(Shape { data_type: DataType::U8, lens: [sweep.largest(); 2], memory })?);

    let mut report = start_report(rank, args)?;
    let mut is_read = args.json || rank.print(report.head())?;
    let mut cases = sweep.cases();
    while is_read && let Some(case) = cases.next() {
        let mut measure = |in_place| {
            let role = case.role(rank.comm.rank(), in_place);
            let mut arrays = rank.alloc(role.shape(memory))?;
            measure(&mut rank.comm, args, &case, &mut *arrays, in_place)
        };
        let row = Row::new(&case, measure(false)?, measure(true)?);
        is_read = args.json || rank.print(&row)?;
        report.rows.push(row);
    }
    rank.print(if args.json { serde_json::to_string_pretty(&report)? } else { report.foot() })?;
    report.verdict()
}

fn start_report(rank: &mut Rank, args: &Args) -> Result<Report> {
    Ok(Report {
        version: report::VERSION,
        collective: args.collective,
        ranks: rank.comm.size(),
        links: rank.links()?,
        kernels: ibcomm_reduce::instruction_set().to_string(),
        device: args.job.device,
        device_name: rank.place.name().to_owned(),
        memory: match (args.job.device, args.job.memory) {
            (Device::Cpu, Memory::Slice) => "slice",
            (Device::Cpu, Memory::Buffer) => "buffer",
            _ => "device",
        },
        rows: Vec::new(),
    })
}

fn measure(
    comm: &mut Communicator,
    args: &Args,
    case: &Case,
    arrays: &mut dyn Arrays,
    in_place: bool,
) -> Result<Measurement> {
    let enough = (BYTES_TO_TIME / case.bytes().max(1)).clamp(FEWEST_ITERATIONS, MOST_ITERATIONS);
    let iterations = args.iters.unwrap_or(enough as u32);
    let role = case.role(comm.rank(), in_place);

    // Pages that were never written are all one page, and would make reading look free.
    role.prepare(arrays, 0)?;
    comm.barrier()?;
    arrays.repeat(comm, &role.call, args.warmup_iters.unwrap_or(iterations.div_ceil(4)))?;
    comm.barrier()?;
    let before = comm.stats();
    let elapsed = arrays.repeat(comm, &role.call, iterations)?;
    let after = comm.stats();
    let counters = args.counters.then(|| Counters::per_call(comm, &before, &after, iterations));
    let times = rank::gather(comm, elapsed.as_secs_f64() / f64::from(iterations))?;

    let mut wrong = 0;
    for round in 1..=u64::from(args.check) {
        wrong += role.verify(comm, arrays, 2 * round + u64::from(in_place))?.count;
    }
    let wrong = rank::gather(comm, wrong)?.iter().sum();

    let seconds = args.average.of(&times);
    let algbw = if case.len == 0 { 0.0 } else { case.bytes() as f64 / seconds / 1e9 };
    Ok(Measurement {
        time_us: seconds * 1e6,
        algbw,
        busbw: algbw * case.collective.bus_factor(comm.size()),
        wrong: (args.check > 0).then_some(wrong),
        counters: counters.transpose()?,
        algorithm: case.collective.planned().and(after.last_algorithm),
    })
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use clap::Parser;

    use super::*;
    use crate::Command;
    use crate::memory::{Array, Call};

    /// Arrays that no call ever reaches.
    struct Untouched([[u8; 40]; 2]);

    impl Arrays for Untouched {
        fn write(&mut self, array: Array, fill: &mut dyn FnMut(&mut [u8])) -> Result<()> {
            fill(&mut self.0[array as usize]);
            Ok(())
        }

        fn read(&mut self, array: Array) -> Result<&[u8]> {
            Ok(&self.0[array as usize])
        }

        fn repeat(&mut self, _: &mut Communicator, _: &Call, times: u32) -> Result<Duration> {
            Ok(Duration::from_micros(4) * times)
        }
    }

    #[test]
    fn wrong_elements_fail_the_benchmark() -> Result<()> {
        let line = "ibcomm bench -b 40 -e 40 -c 3";
        let Command::Bench(args) = Command::parse_from(line.split(' ')) else { unreachable!() };
        let mut rank = Rank { comm: Communicator::from_env()?, place: Device::Cpu.open(0)? };
        let case = args.sweep.resolve(args.collective, 1)?.cases().next().unwrap();
        let arrays = &mut Untouched([[0; 40]; 2]);
        let mut measure = |in_place| measure(&mut rank.comm, &args, &case, arrays, in_place);
        let row = Row::new(&case, measure(false)?, measure(true)?);

        // On one rank, doing nothing is right in place.
        let columns = row.to_string().split_whitespace().collect::<Vec<_>>().join(" ");
        assert_eq!(columns, "40 10 f32 sum -1 4.00 0.01 0.00 30 4.00 0.01 0.00 0");
        let report = Report { rows: vec![row], ..start_report(&mut rank, &args)? };
        assert!(report.foot().contains("# Out of bounds values : 30 FAILED\n"));
        assert_eq!(crate::failure::code(&report.verdict().unwrap_err()), 5);
        Ok(())
    }
}
