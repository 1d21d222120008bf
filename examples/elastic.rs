//! Fits a linear model by gradient descent, and goes on when ranks are lost. Here two ranks kill
//! themselves, but you may as well kill or stop any by hand.
//!
//! ```sh
//! cargo build --release -p ibcomm-examples --example elastic
//! ibcomm run -n 4 --keep-going target/release/examples/elastic --lose 0@20 --lose 2@45
//! ```

use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use clap::Parser;
use ibcomm::{Communicator, Op};
use rustix::process::{Signal, getpid, kill_process};

const FEATURES: usize = 32;
const SAMPLES: usize = 1024;
const LEARNING_RATE: f32 = 0.5;

#[derive(Parser)]
struct Args {
    /// The steps of gradient descent
    #[arg(long, default_value_t = 200)]
    steps: u64,
    /// Have the rank that started as RANK kill itself at STEP
    #[arg(long, value_name = "RANK@STEP", value_parser = parse_loss)]
    lose: Vec<(usize, u64)>,
}

fn parse_loss(text: &str) -> Result<(usize, u64)> {
    let (rank, step) = text.split_once('@').context("expected a rank and a step, as in 2@45")?;
    Ok((rank.trim().parse()?, step.trim().parse()?))
}

struct Model {
    steps: u64,
    weights: [f32; FEATURES],
}

fn main() -> ExitCode {
    let Err(error) = run() else { return ExitCode::SUCCESS };
    eprintln!("error: {error:#}");
    error.downcast_ref().map_or(1, ibcomm::Error::code).into()
}

fn run() -> Result<()> {
    let (args, samples) = (Args::parse(), samples());
    let mut comm = Communicator::from_env()?;
    let first_rank = comm.rank();
    let mut model = Model { steps: 0, weights: [0.0; FEATURES] };
    let meet_fate = |step| {
        if args.lose.contains(&(first_rank, step)) {
            let _ = kill_process(getpid(), Signal::KILL);
        }
    };

    while let Err(error) = train(&mut comm, &mut model, &samples, args.steps, meet_fate) {
        // Code 6 is trouble with a peer. Any other error would only come again.
        ensure!(error.code() == 6, error);
        let survivors;
        (comm, survivors) = comm.shrink().with_context(|| format!("after this: {error}"))?;
        if comm.rank() == 0 {
            println!("at step {}: {error}; ranks {survivors:?} go on", model.steps);
        }
    }

    let loss =
        samples.iter().map(|sample| model.error(sample).powi(2)).sum::<f32>() / SAMPLES as f32;
    let bits = model.weights.iter().map(|weight| weight.to_bits());
    let checksum = bits.fold(0_u32, |sum, bits| sum.rotate_left(5) ^ bits);
    let (steps, ranks) = (model.steps, comm.size());
    println!(
        "rank {first_rank}, after {steps} steps on {ranks} ranks: loss {loss:.6}, weights {checksum:08x}"
    );
    Ok(())
}

fn train(
    comm: &mut Communicator,
    model: &mut Model,
    samples: &[Sample],
    steps: u64,
    before_step: impl Fn(u64),
) -> ibcomm::Result<()> {
    // A call that failed on some ranks may have succeeded on others, so all start from rank 0's
    // model. It arrives in a copy, since a call that fails leaves its output unspecified.
    let (mut step, mut weights) = ([model.steps], model.weights);
    comm.broadcast(&mut step, 0)?;
    comm.broadcast(&mut weights, 0)?;
    *model = Model { steps: step[0], weights };

    while model.steps < steps {
        before_step(model.steps);
        let mut gradient = [0.0; FEATURES];
        // However many ranks are left share all the samples.
        for sample in samples.iter().skip(comm.rank()).step_by(comm.size()) {
            let error = model.error(sample) / SAMPLES as f32;
            gradient.iter_mut().zip(sample.features).for_each(|(sum, x)| *sum += error * x);
        }
        comm.allreduce_in_place(&mut gradient, Op::Sum)?;
        model.weights.iter_mut().zip(gradient).for_each(|(w, slope)| *w -= LEARNING_RATE * slope);
        model.steps += 1;
    }
    // No rank leaves before all have the final weights.
    comm.barrier()
}

struct Sample {
    features: [f32; FEATURES],
    target: f32,
}

impl Model {
    fn error(&self, sample: &Sample) -> f32 {
        dot(&self.weights, &sample.features) - sample.target
    }
}

fn dot(a: &[f32], b: &[f32]) -> f32 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

/// Made-up data, the same on every rank.
fn samples() -> Vec<Sample> {
    let mut random = fastrand::Rng::with_seed(1);
    let mut vector = || -> [f32; FEATURES] { std::array::from_fn(|_| 2.0 * random.f32() - 1.0) };
    let truth = vector();
    let sample = |features: [f32; FEATURES]| Sample { features, target: dot(&truth, &features) };
    (0..SAMPLES).map(|_| sample(vector())).collect()
}
