//! `ibcomm run`: ranks on this host.
//!
//! The launcher is two processes. The one that the user started only passes on signals. Its child,
//! the supervisor, owns the ranks, and outlives a launcher that is killed in order to end them.

mod binding;
mod signals;
mod supervisor;

use std::ffi::OsString;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Command, ExitStatus, Stdio};
use std::{env, io};

use anyhow::{Context, Result};
use rustix::process::{self, Pid, Signal, WaitOptions, WaitStatus};
use rustix::rand::{GetRandomFlags, getrandom};
use rustix::thread::{CpuSet, sched_setaffinity};

use crate::output;
use signals::Signals;
use supervisor::Supervisor;

/// More than any host can use, and few enough that a slip of the finger is no fork bomb.
pub const MOST_RANKS: usize = 4096;

#[derive(clap::Args)]
pub struct Args {
    /// The number of ranks
    #[arg(short = 'n', long, value_name = "N", value_parser = parse_count::<MOST_RANKS>)]
    ranks: usize,
    /// Let every rank run on any CPU, in place of its own share
    #[arg(long)]
    no_bind: bool,
    /// Let the other ranks run on when one fails, and succeed if any of them does
    #[arg(long)]
    keep_going: bool,
    /// The program, and its arguments
    #[arg(value_name = "PROGRAM", required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

pub fn parse_count<const MOST: usize>(text: &str) -> Result<usize, String> {
    let count = text.trim().parse().ok().filter(|count| (1..=MOST).contains(count));
    count.ok_or_else(|| format!("expected a number from 1 to {MOST}"))
}

pub fn run(args: &Args) -> Result<u8> {
    launch(args, |_| true)
}

/// Starts this program again as ranks. Those explain their own failures, unless they are killed.
pub fn run_self(ranks: usize) -> Result<u8> {
    let program = env::current_exe().context("cannot find this program's file")?;
    let command = [program.into()].into_iter().chain(env::args_os().skip(1)).collect();
    launch(&Args { ranks, no_bind: false, keep_going: false, command }, |status| {
        status.signal().is_some()
    })
}

/// Returns the job's exit code, in both of the launcher's processes.
fn launch(args: &Args, needs_report: fn(ExitStatus) -> bool) -> Result<u8> {
    let signals = Signals::block()?;
    let launcher = process::getpid();
    // SAFETY: the program has started no thread so far, so the child may do anything.
    let forked = match unsafe { libc::fork() } {
        -1 => return Err(io::Error::last_os_error()).context("cannot start a process"),
        pid => Pid::from_raw(pid),
    };
    if let Some(supervisor) = forked {
        return relay(&signals, supervisor);
    }

    let mut supervisor = Supervisor::new(signals, launcher)?;
    let token = random_token()?;
    let shares = if args.no_bind { None } else { binding::shares(args.ranks) };
    for rank in 0..args.ranks {
        let mut command = Command::new(&args.command[0]);
        command
            .args(&args.command[1..])
            .env("IBCOMM_RANK", rank.to_string())
            .env("IBCOMM_SIZE", args.ranks.to_string())
            .env("IBCOMM_TOKEN", &token)
            .env_remove("IBCOMM_ROOT")
            .stdin(if rank == 0 { Stdio::inherit() } else { Stdio::null() });
        prepare(&mut command, signals, shares.as_ref().map(|shares| shares[rank]));
        let started = supervisor.start(&mut command);
        started.with_context(|| format!("cannot start {:?} as rank {rank}", args.command[0]))?;
    }
    if args.keep_going && supervisor.outlast_failures()? {
        return supervisor.wait().map(|_| 0).map_err(Into::into);
    }
    let Some((rank, status)) = supervisor.wait()? else { return Ok(0) };
    if needs_report(status) {
        output::complain(format_args!("rank {rank} failed first, with {status}"));
    }
    Ok(exit_code(status))
}

/// Passes signals to the supervisor until it exits.
fn relay(signals: &Signals, supervisor: Pid) -> Result<u8> {
    loop {
        if let Some((_, status)) = process::waitpid(Some(supervisor), WaitOptions::NOHANG)? {
            return Ok(exit_code(exit_status(status)));
        }
        if let Some(signal) = signals.wait(None) {
            process::kill_process(supervisor, signal)?;
        }
    }
}

/// Makes a rank start on its CPUs, with the user's signal mask, and die with the supervisor.
fn prepare(command: &mut Command, signals: Signals, cpus: Option<CpuSet>) {
    let supervisor = process::getpid();
    let set_up = move || {
        process::set_parent_process_death_signal(Some(Signal::KILL))?;
        if process::getppid() != Some(supervisor) {
            return Err(io::ErrorKind::Interrupted.into());
        }
        if let Some(cpus) = &cpus {
            // A rank that may not be bound is only slower.
            _ = sched_setaffinity(None, cpus);
        }
        signals.unblock()
    };
    // SAFETY: `set_up` only makes system calls.
    unsafe { command.pre_exec(set_up) };
}

fn random_token() -> Result<String> {
    let mut bytes = [0; 16];
    // The kernel never cuts so short a request short.
    getrandom(&mut bytes, GetRandomFlags::empty()).context("cannot make a random token")?;
    Ok(format!("{:032x}", u128::from_le_bytes(bytes)))
}

fn exit_status(status: WaitStatus) -> ExitStatus {
    ExitStatus::from_raw(status.as_raw())
}

/// The code that a shell would give.
fn exit_code(status: ExitStatus) -> u8 {
    status.code().unwrap_or_else(|| 128 + status.signal().unwrap_or(0)) as u8
}
