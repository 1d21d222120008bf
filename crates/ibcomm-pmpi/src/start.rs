//! The vote on whether a communicator is served, and ibcomm's start-up on it.
//!
//! All ranks are inside the same collective call, so they can trade records on the program's own
//! communicator. A duplicate would cost more, and would run the program's attribute callbacks.

use std::cell::Cell;
use std::ffi::c_int;
use std::fmt::Display;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::mem::ManuallyDrop;
use std::rc::Rc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;
use std::time::{Duration, Instant};

use bytemuck::{Pod, Zeroable};
use ibcomm::{Bootstrap, BootstrapError, Communicator, LinkKind};
use ibcomm_bootstrap::internal::HostId;

use crate::budget::{self, Lease, Twin};
use crate::mpi::{self, HEADER, Handle};
use crate::process::Process;
use crate::progress;
use crate::settings::Settings;

const YIELD_FOR: Duration = Duration::from_millis(2);
/// A gather takes several rounds, each of which needs a test, so naps are short.
const NAP: Duration = Duration::from_micros(50);

pub enum Outcome {
    Served(Twin),
    /// Vote again once it has made enough calls to be worth a start-up.
    Later,
    Never,
    Broken(Breakdown),
}

/// Why a vote did not reach its end. The ranks may then be at different points of it.
#[derive(Clone, Copy)]
pub enum Breakdown {
    TimedOut,
    /// The MPI has raised this error.
    Raised(c_int),
}

impl From<Breakdown> for Outcome {
    fn from(breakdown: Breakdown) -> Self {
        Self::Broken(breakdown)
    }
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Ballot {
    host: [u8; 8],
    refuses: u8,
    doubts_it_pays: u8,
    may_cross_hosts: u8,
}

/// Decides alike on all ranks. Only a communicator's first vote can be put off.
///
/// # Safety
/// All ranks of the intracommunicator `comm` call this, each from inside the same collective call.
#[cold]
pub unsafe fn vote(
    process: &Process,
    comm: Handle,
    rank: usize,
    size: usize,
    is_first: bool,
) -> Outcome {
    let timeout = process.settings.timeout;
    let ranks = Ranks { comm, rank, size, timeout, breakdown: Rc::default() };
    decide(&process.settings, &ranks, is_first).unwrap_or_else(|outcome| outcome)
}

fn decide(settings: &Settings, ranks: &Ranks, is_first: bool) -> Result<Outcome, Outcome> {
    let handle = ranks.comm;
    // SAFETY: ibcomm waits only inside a call on this communicator, or while it closes.
    let poke = move || unsafe { progress::poke(handle) };
    let lease = match settings.may_get_gpu_buffers {
        true => Err("its MPI takes GPU buffers (see IBCOMM_PMPI_HOST_BUFFERS)"),
        false => Lease::take(ranks.size, settings.most_communicators, poke),
    };
    let mut host = DefaultHasher::new();
    HostId::current().ok().hash(&mut host);
    let own = Ballot {
        host: host.finish().to_le_bytes(),
        refuses: lease.is_err().into(),
        doubts_it_pays: budget::starts_are_wasted().into(),
        may_cross_hosts: (settings.names_transport || cfg!(feature = "verbs")).into(),
    };
    let ballots = ranks.gather(&[own])?;

    let lease =
        lease.map_err(|why| declined(format_args!("rank {} declines, as {why}", ranks.rank)))?;
    if ballots.iter().any(|ballot| ballot.refuses != 0) {
        return Ok(Outcome::Never);
    }
    let is_one_host = ballots.iter().all(|ballot| ballot.host == own.host);
    if !is_one_host && ballots.iter().any(|ballot| ballot.may_cross_hosts == 0) {
        return Ok(declined("it would need TCP, which IBCOMM_TRANSPORT does not name"));
    }
    if is_first && ballots.iter().any(|ballot| ballot.doubts_it_pays != 0) {
        return Ok(Outcome::Later);
    }

    let mut builder = Communicator::builder().bootstrap(ranks.clone()).wait_hook(poke);
    builder = builder.timeout(settings.timeout).liveness(settings.liveness);
    if !settings.names_transport {
        let verbs = (!is_one_host).then_some(LinkKind::Verbs);
        builder = builder.transport([LinkKind::Shm].into_iter().chain(verbs));
    }
    let mut comm = ranks.unanimous(builder.build())?;
    // Links open on first use, so this finds a fabric that does not work.
    ranks.unanimous(comm.barrier())?;
    Ok(Outcome::Served(lease.fill(comm)))
}

/// Says why, for the first communicator that stays with the MPI. There may be thousands.
fn declined(why: impl Display) -> Outcome {
    static HAS_TOLD: AtomicBool = AtomicBool::new(false);
    if HAS_TOLD.swap(true, Relaxed) {
        tracing::debug!("a communicator stays with the MPI: {why}");
    } else {
        tracing::info!("a communicator stays with the MPI: {why}");
    }
    Outcome::Never
}

/// The ranks of a [`vote`], which it does not outlive.
#[derive(Clone)]
struct Ranks {
    comm: Handle,
    rank: usize,
    size: usize,
    /// For every gather: a late rank gets through the first, although the others have given up.
    timeout: Option<Duration>,
    /// It ends the vote, even if it was ibcomm's start-up that met it.
    breakdown: Rc<Cell<Option<Breakdown>>>,
}

impl Ranks {
    /// Every rank's `own`, one after another. All have the same length.
    fn gather<T: Pod>(&self, own: &[T]) -> Result<Vec<T>, Breakdown> {
        if let Some(breakdown) = self.breakdown.get() {
            return Err(breakdown);
        }
        self.exchange(own).inspect_err(|&breakdown| self.breakdown.set(Some(breakdown)))
    }

    fn exchange<T: Pod>(&self, own: &[T]) -> Result<Vec<T>, Breakdown> {
        let check = |code| mpi::check(code).map_err(Breakdown::Raised);
        // A collective can't be cancelled, so one that does not end keeps its memory.
        let mut memory =
            ManuallyDrop::new((own.to_vec(), vec![T::zeroed(); own.len() * self.size]));
        let (send, receive) = (memory.0.as_ptr().cast(), memory.1.as_mut_ptr().cast());
        let (bytes, byte, mut request) = (size_of_val(own) as c_int, HEADER.byte, Handle::UNSET);
        // SAFETY: the promise of `vote`'s caller. There is room for every rank's bytes.
        check(unsafe {
            mpi::PMPI_Iallgather(send, bytes, byte, receive, bytes, byte, self.comm, &mut request)
        })?;
        let (started, mut is_done) = (Instant::now(), 0);
        loop {
            // SAFETY: the request is active.
            check(unsafe { mpi::PMPI_Test(&mut request, &mut is_done, HEADER.status_ignore) })?;
            if is_done != 0 {
                return Ok(ManuallyDrop::into_inner(memory).1);
            } else if self.timeout.is_some_and(|timeout| started.elapsed() >= timeout) {
                return Err(Breakdown::TimedOut);
            } else if started.elapsed() < YIELD_FOR {
                thread::yield_now();
            } else {
                thread::sleep(NAP);
            }
        }
    }

    /// The value, if this step of start-up has succeeded on all ranks.
    fn unanimous<T>(&self, result: ibcomm::Result<T>) -> Result<T, Outcome> {
        static HAS_WARNED: AtomicBool = AtomicBool::new(false);
        let failed = self.gather(&[u8::from(result.is_err())])?;
        let first = failed.iter().position(|&failed| failed != 0);
        match result {
            Ok(value) if first.is_none() => Ok(value),
            Err(error) if first == Some(self.rank) && !HAS_WARNED.swap(true, Relaxed) => {
                tracing::warn!("a communicator stays with the MPI: {error}");
                Err(Outcome::Never)
            }
            _ => Err(Outcome::Never),
        }
    }
}

impl Bootstrap for Ranks {
    fn rank(&self) -> usize {
        self.rank
    }

    fn size(&self) -> usize {
        self.size
    }

    fn allgather(
        &mut self,
        record: &[u8],
        _deadline: Option<Instant>,
        _waiting: &mut dyn FnMut(),
    ) -> Result<Vec<Vec<u8>>, BootstrapError> {
        let failed = |_| BootstrapError::Other("MPI_Iallgather failed".into());
        let lens = self.gather(&[record.len()]).map_err(failed)?;
        let mut padded = record.to_vec();
        padded.resize(lens.iter().copied().fold(1, usize::max), 0);
        let all = self.gather(&padded).map_err(failed)?;
        Ok(all.chunks(padded.len()).zip(lens).map(|(record, len)| record[..len].to_vec()).collect())
    }
}
