//! Writes what `IBCOMM_LOG` selects to standard error, since C cannot subscribe to `tracing`.

use std::io;

use ibcomm::Result;
use ibcomm_bootstrap::internal::variable;
use tracing_subscriber::filter::{LevelFilter, Targets};
use tracing_subscriber::prelude::*;

use crate::arguments::invalid;

/// Only a process's first filter counts.
pub fn start() -> Result<()> {
    let text = variable("IBCOMM_LOG")?.unwrap_or_else(|| "warn".to_owned());
    let filter = text.to_lowercase().replace(' ', "").parse::<Targets>().ok();
    // Any word parses as a target, so a mistyped level would silently do nothing.
    let filter = filter.filter(|it| it.iter().all(|(target, _)| target.starts_with("ibcomm")));
    let expected = "expected off, error, warn, info, debug or trace";
    let filter = filter.ok_or_else(|| invalid(format_args!("IBCOMM_LOG={text:?}: {expected}")))?;
    let level = filter.default_level().unwrap_or(LevelFilter::WARN);
    let lines = tracing_subscriber::fmt::layer().with_writer(io::stderr).log_internal_errors(false);
    let _ = tracing_subscriber::registry().with(lines).with(filter.with_default(level)).try_init();
    Ok(())
}
