//! `cargo xtask chaos`: jobs of real processes, each with a fault at a random moment.

mod execute;
mod fault;
mod judge;
mod leftovers;
mod network;
mod recovery;
mod report;
mod scenario;
#[cfg(test)]
mod tests;

use std::process::{Command, ExitCode};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::mpsc;
use std::time::{Duration, Instant};
use std::{env, fs, thread};

use anyhow::{Result, bail, ensure};
use clap::{ValueEnum, value_parser};
use ibcomm_probe::Environment;

use crate::cluster::namespace::Namespace;
use crate::ranks::{self, BuildFlags, Program};
use crate::softroce::Guests;
use crate::{interrupt, process};

use fault::{Fault, Link, Memory, name};
use judge::Verdict;
use report::Report;
use scenario::{Menu, Scenario};

const RUNS_PER_PROGRESS_LINE: usize = 50;
const GUEST_TIME_PER_RUN: Duration = Duration::from_secs(120);

#[derive(clap::Args)]
pub struct Args {
    /// The first run's seed. Each further run takes the next
    #[arg(long, value_name = "S", default_value_t = 1)]
    seed: u64,
    #[arg(long, value_name = "N", default_value_t = 1000, value_parser = value_parser!(u32).range(1..))]
    runs: u32,
    /// Make each run this many times, since no seed fixes the timing
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = value_parser!(u16).range(1..))]
    repeat: u16,
    /// How many runs at once [default: two for each CPU; in a guest, one]
    #[arg(long, value_name = "N", value_parser = value_parser!(u16).range(1..))]
    jobs: Option<u16>,
    /// Only these faults
    #[arg(long, value_name = "F", value_delimiter = ',', ignore_case = true)]
    fault: Vec<Fault>,
    /// Only these links, which then must run [default: all that this machine has]
    #[arg(long, value_name = "L", value_delimiter = ',', ignore_case = true)]
    link: Vec<Link>,
    /// Only this memory [default: mostly the host's, and sometimes a device's]
    #[arg(long, value_name = "M", ignore_case = true)]
    memory: Option<Memory>,
    /// On a busy machine: report errors that come too late, but don't fail for them
    #[arg(long)]
    loaded: bool,
    /// Print the logs of runs that pass, too
    #[arg(long)]
    verbose: bool,
    #[command(flatten)]
    build: BuildFlags,
    #[arg(long, hide = true)]
    in_guest: bool,
}

pub fn run(args: &Args) -> Result<ExitCode> {
    let program = args.build.build()?;
    let menu = menu(args, &program)?;
    if args.link.contains(&Link::Verbs) && !program.has_verbs_device && args.build.program.is_none()
    {
        ensure!(
            args.link == [Link::Verbs],
            "with no verbs device, verbs runs in a guest, and alone"
        );
        return in_guest(args, &program);
    }

    let (started, next) = (Instant::now(), AtomicU64::new(0));
    let (repeat, total) = (u64::from(args.repeat), u64::from(args.runs) * u64::from(args.repeat));
    let default_jobs = if args.in_guest { 1 } else { 2 * thread::available_parallelism()?.get() };
    let (mut report, mut repeats) = (Report::default(), Vec::new());
    thread::scope(|scope| {
        let (sender, outcomes) = mpsc::channel();
        for _ in 0..args.jobs.map_or(default_jobs, usize::from) {
            let (sender, next, menu, program) = (sender.clone(), &next, &menu, &program);
            scope.spawn(move || {
                leftovers::isolate_shared_memory(&program.path);
                let turns = std::iter::repeat_with(|| next.fetch_add(1, Relaxed));
                for turn in turns.take_while(|&turn| turn < total) {
                    let scenario = Scenario::new(args.seed.wrapping_add(turn / repeat), menu);
                    let (verdict, log) = try_out(&scenario, program);
                    if interrupt::check().is_err() || sender.send((scenario, verdict, log)).is_err()
                    {
                        break;
                    }
                }
            });
        }
        drop(sender);
        for (scenario, verdict, log) in outcomes {
            report.add(&scenario, &verdict);
            let has_failed = !verdict.problems.is_empty() || (verdict.is_slow() && !args.loaded);
            if has_failed || args.verbose {
                show(&scenario, &verdict, &log, has_failed);
            } else if let (true, Some((_, time))) = (verdict.is_slow(), verdict.detection) {
                println!("too slow, at {time:.3?}: seed {}: {scenario}", scenario.seed);
            }
            repeats.extend(has_failed.then(|| repeat_command(args, &scenario)));
            if report.runs % RUNS_PER_PROGRESS_LINE == 0 {
                println!(
                    "{} of {total} runs, {} failed, {:.0?}",
                    report.runs,
                    repeats.len(),
                    started.elapsed()
                );
            }
        }
    });

    report.print();
    let Report { runs, failed, slow, .. } = report;
    println!("{runs} runs in {:.0?}: {failed} failed, {slow} too slow", started.elapsed());
    if !repeats.is_empty() {
        println!("\nTo repeat them (add --repeat 50 for a race):\n{}", repeats.join("\n"));
    }
    interrupt::check()?;
    Ok(if repeats.is_empty() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

fn menu(args: &Args, program: &Program) -> Result<Menu> {
    let mut links = args.link.clone();
    if links.is_empty() {
        links = vec![Link::Shm, Link::Tcp, Link::Hosts];
        links.extend(program.has_verbs_device.then_some(Link::Verbs));
    }
    if links.contains(&Link::Hosts)
        && let Err(obstacle) = Namespace::available(&Environment::current())
    {
        ensure!(args.link.is_empty(), "{obstacle}");
        println!("No run has several hosts, or a cut or lossy network: {}", obstacle.summary());
        links.retain(|&link| link != Link::Hosts);
    }

    let is_possible = |fault: &Fault| !fault.needs_hosts() || links.contains(&Link::Hosts);
    if let Some(&fault) = args.fault.iter().find(|fault| !is_possible(fault)) {
        bail!("--fault {} needs --link hosts", name(fault));
    }
    let faults = if args.fault.is_empty() { Fault::value_variants() } else { &args.fault };
    let faults = faults.iter().copied().filter(is_possible).collect();

    let is_here = |memory: &Memory| memory.device().is_none_or(|it| program.devices.contains(&it));
    let mut memories: Vec<_> = Memory::value_variants().iter().copied().filter(is_here).collect();
    if let Some(memory) = args.memory {
        let is_unknown = args.build.program.is_some();
        ensure!(
            is_here(&memory) || is_unknown,
            "the build or this machine has no {}",
            name(memory)
        );
        memories = vec![memory];
    }
    Ok(Menu { faults, links, memories, is_emulated: args.in_guest })
}

fn try_out(scenario: &Scenario, program: &Program) -> (Verdict, Vec<String>) {
    match execute::execute(scenario, program) {
        Ok(trial) => (judge::judge(scenario, &trial), ranks::log(&trial.records)),
        Err(error) => {
            let problems = vec![format!("it could not be carried out: {error:#}")];
            (Verdict { problems, ..Verdict::default() }, Vec::new())
        }
    }
}

fn show(scenario: &Scenario, verdict: &Verdict, log: &[String], has_failed: bool) {
    println!(
        "\n{} seed {}: {scenario}",
        if has_failed { "FAILED" } else { "passed" },
        scenario.seed
    );
    verdict.problems.iter().for_each(|problem| println!("  ! {problem}"));
    if let (true, Some((_, time))) = (verdict.is_slow(), verdict.detection) {
        println!("  ! the last error came after {time:.3?}");
    }
    log.iter().for_each(|line| println!("  {line}"));
}

fn repeat_command(args: &Args, scenario: &Scenario) -> String {
    let mut cargo = Command::new("cargo");
    cargo.args(["xtask", "chaos", "--runs", "1", "--seed", &scenario.seed.to_string()]);
    cargo.args(["--fault", &name(scenario.fault), "--link", &name(scenario.link)]);
    cargo.args(["--memory", &name(scenario.memory)]).args(args.build.words());
    if let (Some(program), false) = (&args.build.program, args.in_guest) {
        cargo.arg("--program").arg(program);
    }
    process::shell_line(&cargo)
}

/// Makes all runs in one boot. Its emulated CPU says nothing about speed.
fn in_guest(args: &Args, program: &Program) -> Result<ExitCode> {
    let copy = program.path.with_file_name("xtask");
    fs::copy(env::current_exe()?, &copy)?;
    let mut xtask = Command::new(copy);
    xtask.args(["chaos", "--in-guest", "--loaded", "--link=verbs", "--program"]).arg(&program.path);
    let Args { seed, runs, repeat, .. } = *args;
    xtask.args([format!("--seed={seed}"), format!("--runs={runs}"), format!("--repeat={repeat}")]);
    xtask.args(args.jobs.map(|jobs| format!("--jobs={jobs}")));
    xtask.args(args.fault.iter().map(|&fault| format!("--fault={}", name(fault))));
    xtask.args(args.memory.map(|memory| format!("--memory={}", name(memory))));
    xtask.args(args.verbose.then_some("--verbose")).args(args.build.words());
    xtask.envs(program.loader_path.iter().map(|path| ("LD_LIBRARY_PATH", path)));

    println!("Booting a Soft-RoCE guest");
    let timeout = GUEST_TIME_PER_RUN * runs.saturating_mul(repeat.into()).saturating_add(3);
    let status =
        Guests { hosts: 1, timeout, shared: None }.run(&xtask, |_, line| println!("{line}"))?;
    Ok(ExitCode::from(status))
}
