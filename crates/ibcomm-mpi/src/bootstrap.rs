//! Gathers over a private duplicate of the program's communicator.

use std::ffi::c_int;
use std::thread::{self, ThreadId};
use std::time::{Duration, Instant};
use std::{fmt, mem, ptr};

use ibcomm_bootstrap::{Bootstrap, BootstrapError, WaitHook};
use mpi::{Threading, ffi};

use crate::progress;
use crate::request::Request;
use crate::runtime::{self, check, misuse};

/// How long dropping an unused bootstrap waits for the other ranks, to leave MPI nothing pending.
const DROP_PATIENCE: Duration = Duration::from_secs(1);

/// A [`Bootstrap`] over an MPI intracommunicator, whose ranks it keeps.
///
/// It works on a duplicate of the communicator, so it never meets the program's messages, and the
/// program may free the original. It stays on the thread that made it.
///
/// Its [`wait_hook`](Bootstrap::wait_hook) keeps the program's pending messages moving while it
/// waits in ibcomm. The hook calls MPI on any thread at `MPI_THREAD_MULTIPLE`, otherwise only on
/// the thread that made the bootstrap, and never once `MPI_Finalize` has begun. So at
/// `MPI_THREAD_SERIALIZED`, an ibcomm call on that thread counts as an MPI call.
///
/// MPI can't cancel a collective. After a timeout, end the job with `MPI_Abort` or by exiting.
pub struct MpiBootstrap {
    rank: usize,
    size: usize,
    level: Threading,
    home: ThreadId,
    state: State,
}

enum State {
    Duplicating {
        duplicate: Request<ffi::MPI_Comm>,
        /// A receive that is never started. It keeps the original alive if the program frees it,
        /// which Open MPI's `MPI_Comm_idup` doesn't do by itself.
        anchor: ffi::MPI_Request,
    },
    Ready(ffi::MPI_Comm),
    /// An operation may still be pending, so the duplicate is left alone.
    Failed,
}

impl MpiBootstrap {
    /// Prepares to start ibcomm on the ranks of `communicator`, which must be an
    /// intracommunicator. All of them call this, as for a collective, but it waits for none.
    pub fn new(communicator: &impl mpi::traits::Communicator) -> Result<Self, BootstrapError> {
        // SAFETY: rsmpi's communicators are live for as long as MPI runs.
        unsafe { Self::from_raw(communicator.as_raw()) }
    }

    /// Like [`new`](Self::new), for a handle from C, Fortran or another binding.
    ///
    /// # Safety
    /// If MPI is running, `communicator` is `MPI_COMM_NULL` or a live communicator of the MPI
    /// library that this crate is linked to.
    pub unsafe fn from_raw(communicator: ffi::MPI_Comm) -> Result<Self, BootstrapError> {
        const ACTION: &str = "duplicate the communicator";
        let (_running, level) = runtime::attach()?;
        // SAFETY: these are constants.
        let (null, mut anchor) = unsafe { (ffi::RSMPI_COMM_NULL, ffi::RSMPI_REQUEST_NULL) };
        if communicator == null {
            return Err(misuse("the communicator is MPI_COMM_NULL"));
        }

        let (mut is_inter, mut rank, mut size) = (0, 0, 0);
        // SAFETY: this thread may call MPI, and the caller vouches for the handle.
        unsafe {
            check(ACTION, ffi::MPI_Comm_test_inter(communicator, &mut is_inter))?;
            check(ACTION, ffi::MPI_Comm_rank(communicator, &mut rank))?;
            check(ACTION, ffi::MPI_Comm_size(communicator, &mut size))?;
        }
        if is_inter != 0 {
            return Err(misuse("this is an intercommunicator: merge it with MPI_Intercomm_merge"));
        }

        // SAFETY: as above. The receive has no buffer, and the duplication writes only its handle.
        let duplicate = unsafe {
            let (nowhere, byte) = (ptr::null_mut(), ffi::RSMPI_UINT8_T);
            check(
                ACTION,
                ffi::MPI_Recv_init(nowhere, 0, byte, rank, 0, communicator, &mut anchor),
            )?;
            Request::start(ACTION, null, |new, request| {
                ffi::MPI_Comm_idup(communicator, new, request)
            })?
        };
        Ok(MpiBootstrap {
            rank: rank as usize,
            size: size as usize,
            level,
            home: thread::current().id(),
            state: State::Duplicating { duplicate, anchor },
        })
    }

    /// Takes the duplicate, and leaves the state failed until it is put back.
    fn take_duplicate(
        &mut self,
        deadline: Option<Instant>,
        waiting: &mut dyn FnMut(),
    ) -> Result<ffi::MPI_Comm, BootstrapError> {
        match mem::replace(&mut self.state, State::Failed) {
            State::Duplicating { duplicate, mut anchor } => {
                let duplicate = duplicate.wait(deadline, waiting)?;
                let _running = runtime::running().ok_or_else(runtime::not_running)?;
                // SAFETY: MPI is running, and the request is ours and inactive.
                check("free a request", unsafe { ffi::MPI_Request_free(&mut anchor) })?;
                Ok(duplicate)
            }
            State::Ready(duplicate) => Ok(duplicate),
            State::Failed => Err(misuse("it can't be used again after a failure")),
        }
    }
}

impl Bootstrap for MpiBootstrap {
    fn rank(&self) -> usize {
        self.rank
    }

    fn size(&self) -> usize {
        self.size
    }

    fn allgather(
        &mut self,
        record: &[u8],
        deadline: Option<Instant>,
        waiting: &mut dyn FnMut(),
    ) -> Result<Vec<Vec<u8>>, BootstrapError> {
        let duplicate = self.take_duplicate(deadline, waiting)?;
        let (_, lengths) =
            start_lengths(duplicate, record.len(), self.size)?.wait(deadline, waiting)?;
        let Records { all, counts, offsets, .. } =
            start_records(duplicate, record, &lengths)?.wait(deadline, waiting)?;
        self.state = State::Ready(duplicate);
        let record = |(offset, count)| all[offset as usize..][..count as usize].to_vec();
        Ok(offsets.into_iter().zip(counts).map(record).collect())
    }

    fn wait_hook(&self) -> Option<WaitHook> {
        Some(progress::hook(self.level, self.home))
    }
}

fn start_lengths(
    duplicate: ffi::MPI_Comm,
    len: usize,
    size: usize,
) -> Result<Request<(u64, Vec<u64>)>, BootstrapError> {
    let _running = runtime::running().ok_or_else(runtime::not_running)?;
    // SAFETY: this is the bootstrap's thread, and there is room for a length from each rank.
    unsafe {
        Request::start("gather lengths", (len as u64, vec![0; size]), |(own, all), request| {
            let (own, all) = (ptr::from_ref(own).cast(), all.as_mut_ptr().cast());
            ffi::MPI_Iallgather(
                own,
                1,
                ffi::RSMPI_UINT64_T,
                all,
                1,
                ffi::RSMPI_UINT64_T,
                duplicate,
                request,
            )
        })
    }
}

struct Records {
    own: Vec<u8>,
    all: Vec<u8>,
    counts: Vec<c_int>,
    offsets: Vec<c_int>,
}

fn start_records(
    duplicate: ffi::MPI_Comm,
    record: &[u8],
    lengths: &[u64],
) -> Result<Request<Records>, BootstrapError> {
    let total = lengths.iter().fold(0, |sum: u64, &len| sum.saturating_add(len));
    if total > c_int::MAX as u64 {
        return Err(misuse(format!("the records have {total} bytes, and the limit is 2 GiB")));
    }
    let counts: Vec<_> = lengths.iter().map(|&len| len as c_int).collect();
    let offsets =
        counts.iter().scan(0, |end, count| Some(mem::replace(end, *end + count))).collect();
    // MPI gives some small addresses a meaning, such as the one that an empty vector has.
    let own = [record, &[0]].concat();
    let records = Records { own, all: vec![0; total as usize + 1], counts, offsets };

    let _running = runtime::running().ok_or_else(runtime::not_running)?;
    // SAFETY: this is the bootstrap's thread, and the counts and offsets lie within the buffers.
    unsafe {
        Request::start("gather records", records, |records, request| {
            ffi::MPI_Iallgatherv(
                records.own.as_ptr().cast(),
                record.len() as c_int,
                ffi::RSMPI_UINT8_T,
                records.all.as_mut_ptr().cast(),
                records.counts.as_ptr(),
                records.offsets.as_ptr(),
                ffi::RSMPI_UINT8_T,
                duplicate,
                request,
            )
        })
    }
}

impl Drop for MpiBootstrap {
    fn drop(&mut self) {
        let deadline = Instant::now() + DROP_PATIENCE;
        if let Ok(mut duplicate) = self.take_duplicate(Some(deadline), &mut || {})
            && let Some(_running) = runtime::running()
        {
            // SAFETY: MPI is running, the duplicate is ours, and nothing is pending on it.
            unsafe { ffi::MPI_Comm_free(&mut duplicate) };
        }
    }
}

impl fmt::Debug for MpiBootstrap {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("MpiBootstrap")
            .field("rank", &self.rank)
            .field("size", &self.size)
            .finish_non_exhaustive()
    }
}
