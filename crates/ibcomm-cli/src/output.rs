//! Standard output and standard error. A reader that has gone away is no error.

use std::fmt::Display;
use std::io::{self, Write};

use anyhow::{Context, Result};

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
