//! The project's automation, run as `cargo xtask`.

mod build;
mod bundle;
mod chaos;
mod cluster;
mod cuda_options;
mod drop_in;
mod feature_flags;
mod folders;
mod fuzz;
mod install;
mod interrupt;
mod lint;
mod machine;
mod probe;
mod process;
mod python;
mod ranks;
mod release;
mod selection;
mod setup;
mod simulate;
mod soak;
mod softroce;
mod table;
mod test;

use std::process::ExitCode;

use clap::Parser;

/// Finds the SDKs, builds with them and runs the tests.
#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Show which SDKs are installed, and where the others were looked for
    Probe(probe::Args),
    /// Build in release, with every feature that can run here
    Build(build::Args),
    /// Install the C library, the program and the MPI drop-in under a prefix
    Install(install::Args),
    /// Install the optional SDKs and test tools on Debian or Ubuntu
    Setup(setup::Args),
    /// Check formatting, clippy's lints and the documentation
    Lint,
    /// Run every test that this machine can
    Test(test::Args),
    /// Run the matrix and the examples across hosts: emulated ones, or your own
    TestCluster(cluster::Args),
    /// Build the MPI drop-in for one MPI, or check it on real programs with each that is installed
    DropIn(drop_in::Args),
    /// Inject faults into jobs of real processes, and judge what each rank does
    Chaos(chaos::Args),
    /// Make very many mixed calls, and check that memory and descriptors stay flat
    Soak(soak::Args),
    /// Feed every wire decoder with a coverage-guided fuzzer
    Fuzz(fuzz::Args),
    /// Time every algorithm on a simulated cluster, and check what `auto` takes
    Simulate(simulate::Args),
    /// Time allreduce on two ranks, paired with the installed MPI's
    BenchPeers(cluster::peer_bench::Args),
    /// Time allreduce between namespace hosts on shaped links, beside a plain TCP stream
    BenchNetwork(cluster::network_bench::Args),
    /// Time PyTorch's all_reduce and a DDP step on two ranks, paired with Gloo
    BenchTorch(python::bench::Args),
    /// Run a command in emulated hosts that have a real verbs device
    Softroce(softroce::Args),
    /// Pack the programs and tests for a node that has no Rust and no network
    Bundle(bundle::Args),
    /// Use the crates from new projects outside the checkout, install the program, and package them
    CheckRelease(release::Args),
}

fn main() -> ExitCode {
    let task = match Task::try_parse() {
        Ok(task) => task,
        Err(usage) => {
            let _ = usage.print();
            return ExitCode::from(u8::from(usage.use_stderr()));
        }
    };
    let result = match task {
        Task::Probe(args) => probe::run(&args),
        Task::Build(args) => build::run(&args).map(|()| ExitCode::SUCCESS),
        Task::Install(args) => install::run(&args).map(|()| ExitCode::SUCCESS),
        Task::Setup(args) => setup::run(&args).map(|()| ExitCode::SUCCESS),
        Task::Lint => lint::run().map(|()| ExitCode::SUCCESS),
        Task::Test(args) => test::run(&args),
        Task::TestCluster(args) => cluster::run(&args),
        Task::DropIn(args) => drop_in::run(&args).map(|()| ExitCode::SUCCESS),
        Task::Chaos(args) => chaos::run(&args),
        Task::Soak(args) => soak::run(&args),
        Task::Fuzz(args) => fuzz::run(&args).map(|()| ExitCode::SUCCESS),
        Task::Simulate(args) => simulate::run(&args).map(|()| ExitCode::SUCCESS),
        Task::BenchPeers(args) => cluster::peer_bench::run(&args).map(|()| ExitCode::SUCCESS),
        Task::BenchNetwork(args) => cluster::network_bench::run(&args).map(|()| ExitCode::SUCCESS),
        Task::BenchTorch(args) => python::bench::run(&args).map(|()| ExitCode::SUCCESS),
        Task::Softroce(args) => softroce::run(&args),
        Task::CheckRelease(args) => release::run(&args),
        Task::Bundle(args) => bundle::run(&args).map(|()| ExitCode::SUCCESS),
    };
    result.unwrap_or_else(|error| {
        eprintln!("error: {error:#}");
        ExitCode::from(if interrupt::check().is_err() { 130 } else { 1 })
    })
}
