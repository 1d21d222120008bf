//! Bounds what ibcomm's communicators take from the program, and gives it back without waiting.

use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};
use std::{fs, thread};

use ibcomm::{Communicator, ErrorKind};
use ibcomm_bootstrap::internal::open_files_limit;

use crate::progress;

/// The calls that earn a start-up back, roughly.
pub const CALLS_WORTH_A_START: u32 = 100;
/// After this many communicators have made fewer, each new one must first make that many.
const MOST_WASTED_STARTS: usize = 64;

/// How long a close may take before the program is taken to have freed on some ranks only.
const CLOSING_PATIENCE: Duration = Duration::from_secs(1);
const NAP: Duration = Duration::from_micros(200);

const DESCRIPTORS_PER_COMMUNICATOR: u64 = 16;
const DESCRIPTORS_PER_PEER: u64 = 4;
/// In a larger communicator, a rank has links to few of the others.
const MOST_PEERS: usize = 256;

struct Ledger {
    communicators: usize,
    descriptors: u64,
    starts: usize,
    wasted_starts: usize,
    closings: usize,
    last_closing: Option<Instant>,
}

static LEDGER: Mutex<Ledger> = Mutex::new(Ledger {
    communicators: 0,
    descriptors: 0,
    starts: 0,
    wasted_starts: 0,
    closings: 0,
    last_closing: None,
});

fn ledger() -> MutexGuard<'static, Ledger> {
    LEDGER.lock().unwrap_or_else(PoisonError::into_inner)
}

/// The right to one communicator, until it has closed.
pub struct Lease {
    descriptors: u64,
    is_closing: bool,
}

impl Lease {
    /// At a limit it waits for closes that are under way, so that their timing does not decide
    /// which library adds a sum.
    pub fn take(
        ranks: usize,
        most_communicators: usize,
        waiting: impl Fn(),
    ) -> Result<Self, &'static str> {
        loop {
            let Ledger { closings, last_closing, .. } = *ledger();
            let is_recent = last_closing.is_some_and(|began| began.elapsed() < CLOSING_PATIENCE);
            match Self::take_now(ranks, most_communicators) {
                Err(_) if closings > 0 && is_recent => waiting(),
                outcome => return outcome,
            }
            thread::sleep(NAP);
        }
    }

    /// Links open on first use, when it is too late to turn back, so their descriptors count now.
    fn take_now(ranks: usize, most_communicators: usize) -> Result<Self, &'static str> {
        let peers = (ranks - 1).min(MOST_PEERS) as u64;
        let descriptors = DESCRIPTORS_PER_COMMUNICATOR + DESCRIPTORS_PER_PEER * peers;
        let mut ledger = ledger();
        if ledger.communicators >= most_communicators {
            return Err("it already serves as many as IBCOMM_PMPI_COMMUNICATORS allows");
        }
        let limit = open_files_limit();
        let open = fs::read_dir("/proc/self/fd").map_or(limit, |all| all.count() as u64);
        if ledger.descriptors + descriptors > (limit / 2).min(limit.saturating_sub(open)) {
            return Err("it has too few file descriptors to spare (ulimit -n)");
        }
        ledger.communicators += 1;
        ledger.descriptors += descriptors;
        Ok(Self { descriptors, is_closing: false })
    }

    fn begin_closing(&mut self) {
        let mut ledger = ledger();
        (ledger.closings, ledger.last_closing) = (ledger.closings + 1, Some(Instant::now()));
        self.is_closing = true;
    }

    pub fn fill(self, comm: Communicator) -> Twin {
        ledger().starts += 1;
        Twin { comm, calls: 0, lease: self }
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        let mut ledger = ledger();
        ledger.communicators -= 1;
        ledger.descriptors -= self.descriptors;
        ledger.closings -= usize::from(self.is_closing);
    }
}

/// Whether the program has made a habit of freeing communicators that it has hardly used.
pub fn starts_are_wasted() -> bool {
    ledger().wasted_starts >= MOST_WASTED_STARTS
}

/// The ibcomm communicator that serves an MPI communicator.
pub struct Twin {
    pub comm: Communicator,
    pub calls: u64,
    lease: Lease,
}

impl Twin {
    /// Closing waits for all ranks. `MPI_Comm_free` does not, and programs rely on that: they free
    /// in different orders, or on some ranks only.
    pub fn close_in_background(self) {
        let Self { comm, calls, mut lease } = self;
        ledger().wasted_starts += usize::from(calls < CALLS_WORTH_A_START.into());
        lease.begin_closing();
        let close = move || {
            // Any other error has been reported, or concerns no call.
            if let Some(error) = comm.close().err().filter(|it| it.kind() == ErrorKind::Mismatch) {
                tracing::warn!("closing a communicator: {error}");
            }
            drop(lease);
        };
        // With no thread to be had it is dropped here, which waits a second at most.
        let thread = thread::Builder::new().name("ibcomm-close".into());
        let _ = progress::without_mpi(|| thread.spawn(|| progress::without_mpi(close)));
    }
}

/// Waits until all communicators have closed, and returns how many there ever were.
pub fn await_closings(waiting: impl Fn()) -> usize {
    while ledger().communicators > 0 {
        waiting();
        thread::sleep(NAP);
    }
    ledger().starts
}
