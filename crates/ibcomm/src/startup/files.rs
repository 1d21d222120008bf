//! Making sure of file descriptors while a shortage can still be told to all ranks.

use std::io;

use ibcomm_bootstrap::internal::open_files_limit;
use rustix::event::{EventfdFlags, eventfd};

use crate::{Error, Result};

/// For the pool, the listeners, the helper threads and a first link.
const FIXED: usize = 16;
/// A rank watches two neighbours for each doubling of the job, and may be asking both.
const PER_DOUBLING: usize = 4;

pub(super) fn check_room(size: usize) -> Result<()> {
    let needed = FIXED + PER_DOUBLING * size.next_power_of_two().ilog2() as usize;
    let files = (0..needed).map(|_| Ok(eventfd(0, EventfdFlags::CLOEXEC)?));
    files.collect::<io::Result<Vec<_>>>().map(drop).map_err(|why| {
        let limit = open_files_limit();
        Error::transport(format_args!(
            "could not open {needed} more files within the limit of {limit}: {why}; raise `ulimit -n`"
        ))
    })
}
