//! The `ibcomm` program: launcher, benchmark and self-check.

mod bench;
mod case;
mod check;
mod collective;
mod element;
mod failure;
mod info;
mod launch;
mod memory;
mod output;
mod pattern;
mod plan;
mod rank;
mod trace;

use std::process::ExitCode;

use anyhow::Result;
use clap::Parser;

const EXIT_CODES: &str = "\
Exit codes: 0 success, 1 invalid argument or usage, 2 transport error, 3 device error,
4 not supported in this build, 5 wrong result, 6 a peer failed or timed out.";

/// Starts, measures and checks ibcomm jobs.
#[derive(Parser)]
#[command(name = "ibcomm", version, after_help = EXIT_CODES)]
enum Command {
    /// Start a program as several ranks on this host
    Run(launch::Args),
    /// Time a collective over a range of sizes, as nccl-tests does
    Bench(bench::Args),
    /// Run an allreduce and compare its result with an expression
    Check(check::Args),
    /// Predict what each algorithm takes for a collective on a cluster
    Plan(plan::Args),
    /// Work with the timelines that IBCOMM_TRACE_FILE gives
    #[command(subcommand)]
    Trace(trace::Args),
    /// Show what this build and this host can do
    Info,
}

fn main() -> ExitCode {
    ExitCode::from(match Command::try_parse() {
        Ok(command) => execute(command).unwrap_or_else(|error| failure::report(&error)),
        Err(message) => {
            _ = message.print();
            // clap's own code, 2, means a transport error here.
            if message.use_stderr() { failure::USAGE } else { 0 }
        }
    })
}

/// Returns the exit code, or an error that has not been reported yet.
fn execute(command: Command) -> Result<u8> {
    ibcomm::internal::start_log()?;
    match command {
        Command::Run(args) => launch::run(&args),
        Command::Bench(args) => bench::run(&args),
        Command::Check(args) => check::run(&args),
        Command::Plan(args) => plan::run(&args),
        Command::Trace(args) => trace::run(&args),
        Command::Info => info::run(),
    }
}
