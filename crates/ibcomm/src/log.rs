//! Writes what `IBCOMM_LOG` selects to standard error, for the program and the bindings.

use std::io;

use ibcomm_bootstrap::internal::variable;
use tracing_subscriber::filter::{LevelFilter, Targets};
use tracing_subscriber::prelude::*;

use crate::{Error, Result};

/// Only a process's first filter counts. After a bad one, warnings are logged.
pub fn start_log() -> Result<()> {
    let chosen = chosen_filter();
    let filter = chosen.clone().unwrap_or_default();
    let level = filter.default_level().unwrap_or(LevelFilter::WARN);
    let lines = tracing_subscriber::fmt::layer().with_writer(io::stderr).with_ansi(false);
    let lines = lines.log_internal_errors(false);
    let _ = tracing_subscriber::registry().with(lines).with(filter.with_default(level)).try_init();
    chosen.map(drop)
}

fn chosen_filter() -> Result<Targets> {
    let Some(text) = variable("IBCOMM_LOG")? else { return Ok(Targets::new()) };
    let filter = text.to_lowercase().replace(' ', "").parse::<Targets>().ok();
    // Any word parses as a target, so a mistyped level would silently do nothing.
    let filter = filter.filter(|it| it.iter().all(|(target, _)| target.starts_with("ibcomm")));
    filter.ok_or_else(|| {
        Error::invalid(format_args!(
            "IBCOMM_LOG={text:?}: expected off, error, warn, info, debug or trace, or a list such \
             as warn,ibcomm_transport=debug"
        ))
    })
}
