//! `cargo xtask softroce`: real verbs on a machine that has no adapter.

mod guests;
mod image;

use std::ffi::OsString;
use std::process::{Command, ExitCode};
use std::time::Duration;

use anyhow::Result;

pub use guests::Guests;
pub use image::Image;

/// In every guest, the one folder whose changes the others and this machine see.
pub const SHARED: &str = "/run/job";

#[derive(clap::Args)]
#[command(after_help = "\
Host i is named host<i>, and has the device rxe0 at 192.0.2.<i+1>, on a network that joins the hosts \
to each other and to nothing else. Each runs the command in the current folder, with HOST_INDEX and \
HOST_COUNT set. They see this machine's files, but what they write stays in the guest, except in \
/run/job, which they share. The exit status is that of the first host to fail.")]
pub struct Args {
    /// How many hosts
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = clap::value_parser!(u8).range(1..=Guests::MOST_HOSTS.into()))]
    hosts: u8,
    /// How long the run may take, booting included: 90, 90s or 10m
    #[arg(long, value_name = "T", default_value = "10m", value_parser = duration)]
    timeout: Duration,
    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

pub fn run(args: &Args) -> Result<ExitCode> {
    let mut command = Command::new(&args.command[0]);
    command.args(&args.command[1..]);
    let guests = Guests { hosts: args.hosts.into(), timeout: args.timeout, shared: None };
    let status = guests.run(&command, |host, line| match args.hosts {
        1 => println!("{line}"),
        _ => println!("[host{host}] {line}"),
    })?;
    Ok(ExitCode::from(status))
}

pub fn duration(text: &str) -> Result<Duration, humantime::DurationError> {
    let text = text.trim().to_lowercase();
    text.parse().map(Duration::from_secs).or_else(|_| humantime::parse_duration(&text))
}
