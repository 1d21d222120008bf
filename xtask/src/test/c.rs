//! The C library, as it is installed.

use anyhow::Result;

use super::tally::Counts;
use crate::install::check::{CHECKS, Installation};
use crate::machine::Machine;
use crate::selection::Selection;
use crate::{install, interrupt};

/// Installs the build that the tests of `selection` have made, or else a plain one.
pub fn run(machine: &Machine, selection: &Selection) -> Result<Counts> {
    let cargo = match selection.features.is_empty() {
        true => install::cargo(machine, &[])?,
        false => selection.cargo(machine, &["build", "--bins", "--examples", "--tests"])?,
    };
    let _deferred = interrupt::defer();
    let installation = Installation::new(cargo, machine, &selection.features)?;
    let mut counts = Counts::default();
    for (name, check) in CHECKS {
        let result = check(&installation);
        interrupt::check()?;
        match &result {
            Ok(()) => println!("test {name} ... ok"),
            Err(error) => println!("test {name} ... FAILED: {error:#}"),
        }
        counts.passed += usize::from(result.is_ok());
        counts.failed += usize::from(result.is_err());
    }
    Ok(counts)
}
