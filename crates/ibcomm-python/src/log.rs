//! Writes what `IBCOMM_LOG` selects to standard error. Python's `logging` would need the GIL on the
//! library's threads.

use std::io;

use ibcomm_bootstrap::internal::variable;
use tracing_subscriber::filter::{LevelFilter, Targets};
use tracing_subscriber::prelude::*;

use crate::error::{Failure, Result};

/// Only a process's first filter counts.
pub fn start() -> Result<()> {
    let text = variable("IBCOMM_LOG").map_err(Failure::invalid)?.unwrap_or("warn".to_owned());
    let filter = text.to_lowercase().replace(' ', "").parse::<Targets>().ok();
    // Any word parses as a target, so a mistyped level would silently do nothing.
    let Some(filter) = filter.filter(|it| it.iter().all(|(name, _)| name.starts_with("ibcomm")))
    else {
        return Err(Failure::invalid(format_args!(
            "IBCOMM_LOG={text:?}: expected off, error, warn, info, debug or trace"
        )));
    };
    let level = filter.default_level().unwrap_or(LevelFilter::WARN);
    let lines = tracing_subscriber::fmt::layer().with_writer(io::stderr).log_internal_errors(false);
    let _ = tracing_subscriber::registry().with(lines).with(filter.with_default(level)).try_init();
    Ok(())
}
