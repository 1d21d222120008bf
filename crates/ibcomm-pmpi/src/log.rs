//! Writes what `IBCOMM_LOG` selects to standard error.

use std::io;
use std::sync::Once;

use ibcomm_bootstrap::internal::variable;
use tracing_subscriber::filter::{LevelFilter, Targets};
use tracing_subscriber::prelude::*;

/// This library has its own copy of `tracing`, so a Rust program keeps its own subscriber.
pub fn start() {
    static STARTED: Once = Once::new();
    STARTED.call_once(|| {
        let text = variable("IBCOMM_LOG").ok().flatten().unwrap_or_else(|| "warn".to_owned());
        let chosen = text.to_lowercase().replace(' ', "").parse::<Targets>().ok();
        // Any word parses as a target, so a mistyped level would silently do nothing.
        let chosen = chosen.filter(|it| it.iter().all(|(target, _)| target.starts_with("ibcomm")));
        let filter = chosen.clone().unwrap_or_default();
        let level = filter.default_level().unwrap_or(LevelFilter::WARN);
        let lines =
            tracing_subscriber::fmt::layer().with_writer(io::stderr).log_internal_errors(false);
        let _ =
            tracing_subscriber::registry().with(lines).with(filter.with_default(level)).try_init();
        if chosen.is_none() {
            tracing::warn!("IBCOMM_LOG={text:?}: expected off, error, warn, info, debug or trace");
        }
    });
}
