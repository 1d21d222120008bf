//! Standard output, standard error and the log. A reader that has gone away is no error.

use std::fmt::Display;
use std::io::{self, Write};

use anyhow::{Context, Result, bail};
use ibcomm_bootstrap::internal::variable;
use tracing_subscriber::filter::{LevelFilter, Targets};
use tracing_subscriber::prelude::*;

const LOG_VARIABLE: &str = "IBCOMM_LOG";

/// Prints a line, and returns whether anyone still reads.
pub fn print(text: impl Display) -> Result<bool> {
    match io::stdout().write_all(format!("{text}\n").as_bytes()) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(false),
        outcome => outcome.map(|()| true).context("cannot write to standard output"),
    }
}

/// Prints a line to standard error in one piece, so that those of several ranks don't mix.
pub fn complain(text: impl Display) {
    _ = io::stderr().write_all(format!("ibcomm: {text}\n").as_bytes());
}

/// `items` with commas between them, or "none".
pub fn list(items: impl IntoIterator<Item: Display>) -> String {
    let items: Vec<_> = items.into_iter().map(|item| item.to_string()).collect();
    if items.is_empty() { "none".to_owned() } else { items.join(", ") }
}

pub fn start_log() -> Result<()> {
    let text = variable(LOG_VARIABLE)?.unwrap_or_else(|| "warn".to_owned());
    let Some(filter) = parse_filter(&text) else {
        bail!(
            "{LOG_VARIABLE}={text:?}: expected off, error, warn, info, debug or trace, or a list \
             such as warn,ibcomm_transport=debug"
        );
    };
    let lines = tracing_subscriber::fmt::layer()
        .with_writer(io::stderr)
        .with_ansi(false)
        .log_internal_errors(false);
    Ok(tracing_subscriber::registry().with(lines).with(filter).try_init()?)
}

fn parse_filter(text: &str) -> Option<Targets> {
    let filter: Targets = text.to_lowercase().replace(' ', "").parse().ok()?;
    // Any word parses as a target, so a mistyped level would silently do nothing.
    let is_ours = filter.iter().all(|(target, _)| target.starts_with("ibcomm"));
    let level = filter.default_level().unwrap_or(LevelFilter::WARN);
    is_ours.then(|| filter.with_default(level))
}
