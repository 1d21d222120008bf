//! The control plane: one thread that opens links, watches other ranks and answers for this one,
//! whatever the application is doing.

mod connect;
mod contacts;
mod door;
mod inquest;
mod inquiry;
mod protocol;
mod recorder;
mod shrink;
mod socket;
mod thread;
mod watch;

use std::collections::{BTreeMap, HashMap};
use std::fmt;
use std::io;
use std::panic::{self, AssertUnwindSafe};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, OnceLock, mpsc};

use ibcomm_transport::Link;
use rustix::event::{Timespec, poll};
use rustix::io::Errno;
use tokio::runtime;
use tokio::task::{AbortHandle, JoinSet};

use self::connect::Claim;
use self::door::Door;
pub(crate) use self::inquest::{LONGEST_INQUEST, Stall};
use self::protocol::Message;
#[cfg(any(test, feature = "_fuzz"))]
pub(crate) use self::protocol::fuzz;
pub(crate) use self::protocol::{Channel, Status};
pub(crate) use self::recorder::Recorder;
#[cfg(any(test, feature = "_simulation"))]
pub(crate) use self::shrink::simulation::simulate_shrink;
pub(crate) use self::shrink::{Lost, list};
pub(crate) use self::thread::ControlThread;
use self::watch::Watch;
use crate::bell::Bell;
use crate::fork::Origin;
use crate::startup::{Job, Member};
use crate::sync::lock;
use crate::{Error, ErrorKind, Result};

/// What the control thread has found out for the engine.
pub(crate) enum News {
    Link {
        peer: usize,
        channel: Channel,
        link: Box<dyn Link>,
    },
    /// A link could not be opened, for the reason given.
    Unreachable {
        peer: usize,
        cause: String,
    },
    Status {
        peer: usize,
        status: Status,
    },
}

/// What the engine and the control thread both see.
pub(crate) struct Shared {
    pub(crate) job: Job,
    pub(crate) origin: Origin,
    /// How many shrinks have led to this communicator, and whom those left out that left out any.
    pub(crate) generation: u64,
    losses: BTreeMap<u64, Lost>,
    pub(crate) recorder: Recorder,
    /// What the engine is waiting for, once that has taken a while.
    pub(crate) stall: Mutex<Option<Stall>>,
    /// The latest abort on this rank, which need not be the first error.
    pub(crate) abortion: Mutex<Option<Error>>,
    /// The first error, as this rank reports it and as the others should.
    failure: OnceLock<(Error, Error)>,
    /// Once this rank is closing, how many messages it has sent to each peer.
    final_sends: OnceLock<HashMap<usize, u64>>,
    has_stopped_receiving: AtomicBool,
    has_closed: AtomicBool,
    claims: Mutex<HashMap<(usize, Channel), Claim>>,
    watch: Mutex<Watch>,
    news: Mutex<Vec<News>>,
    has_news: AtomicBool,
    /// Wakes whichever thread sleeps on this communicator, for news or a failure.
    pub(crate) alarm: Bell,
    runtime: runtime::Handle,
    /// This communicator's tasks on the control thread, until it has left.
    tasks: Mutex<Option<JoinSet<()>>>,
}

impl Shared {
    fn new(job: Job, runtime: runtime::Handle) -> io::Result<Self> {
        Ok(Self {
            origin: Origin::here(),
            generation: 0,
            losses: BTreeMap::new(),
            recorder: Recorder::new(),
            stall: Mutex::default(),
            abortion: Mutex::default(),
            failure: OnceLock::new(),
            final_sends: OnceLock::new(),
            has_stopped_receiving: AtomicBool::new(false),
            has_closed: AtomicBool::new(false),
            claims: Mutex::default(),
            watch: Mutex::new(Watch::new(&job)),
            news: Mutex::default(),
            has_news: AtomicBool::new(false),
            alarm: Bell::new()?,
            runtime,
            tasks: Mutex::new(Some(JoinSet::new())),
            job,
        })
    }

    /// The first error, if the communicator has failed.
    #[inline]
    pub(crate) fn check(&self) -> Result<()> {
        self.failure.get().map_or(Ok(()), |(error, _)| Err(error.clone()))
    }

    /// Fails the communicator on every rank, and returns the first error, which may be an older one.
    #[cold]
    pub(crate) fn fail(&self, error: Error) -> Error {
        let rank = self.job.rank;
        let from_afar = error.seen_from_afar(rank, self.job.roster.name(rank));
        let is_first = self.failure.set((error.clone(), from_afar.clone())).is_ok();
        if is_first {
            lock(&self.watch).tell_all(&Message::Failed(from_afar));
            self.alarm.ring();
            // The subscriber is the application's code, and the caller has memory to let go of.
            let log = || tracing::debug!(rank, "the communicator has failed: {error}");
            let _ = panic::catch_unwind(AssertUnwindSafe(log));
        }
        self.check().err().unwrap_or(error)
    }

    pub(crate) fn abort(&self, reason: fmt::Arguments<'_>) {
        let (rank, me) = (self.job.rank, self.job.roster.name(self.job.rank));
        let error =
            Error::new(ErrorKind::Aborted, format_args!("{me} aborted{reason}")).blaming(rank);
        *lock(&self.abortion) = Some(error.clone());
        self.fail(error);
    }

    pub(crate) fn check_abortion(&self) -> Result<()> {
        lock(&self.abortion).clone().map_or(Ok(()), Err)
    }

    /// Such an error is this rank's own, and no fault of the peer.
    fn fail_if_out_of_files(&self, why: &io::Error, to_do: impl fmt::Display) -> bool {
        let is_out = matches!(Errno::from_io_error(why), Some(Errno::MFILE | Errno::NFILE));
        if is_out {
            self.fail(Error::transport(format_args!("could not {to_do}: {why}")));
        }
        is_out
    }

    pub(crate) fn begin_closing(&self, sends: HashMap<usize, u64>) {
        let _ = self.final_sends.set(sends);
    }

    pub(crate) fn is_closing(&self) -> bool {
        self.final_sends.get().is_some()
    }

    /// Says that this rank is closing, and that all its receives have ended.
    pub(crate) fn stop_receiving(&self) {
        self.has_stopped_receiving.store(true, Ordering::Release);
    }

    pub(crate) fn finish_closing(&self) {
        self.has_closed.store(true, Ordering::Release);
    }

    fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) -> Option<AbortHandle> {
        let mut tasks = lock(&self.tasks);
        let tasks = tasks.as_mut()?;
        while tasks.try_join_next().is_some() {}
        Some(tasks.spawn_on(task, &self.runtime))
    }

    /// What to tell `peer`, which asks about collective `number`.
    fn status_for(&self, peer: usize, number: u64) -> Status {
        Status {
            final_sends: self.final_sends.get().map(|sends| sends.get(&peer).copied().unwrap_or(0)),
            has_stopped_receiving: self.has_stopped_receiving.load(Ordering::Acquire),
            has_closed: self.has_closed.load(Ordering::Acquire),
            failure: self.failure.get().map(|(_, from_afar)| from_afar.clone()),
            ..self.recorder.status(number)
        }
    }

    fn publish(&self, news: News) {
        lock(&self.news).push(news);
        self.has_news.store(true, Ordering::Release);
        self.alarm.ring();
    }

    /// The news since the last time. With none, it takes no lock.
    pub(crate) fn take_news(&self) -> Vec<News> {
        match self.has_news.load(Ordering::Relaxed) && self.has_news.swap(false, Ordering::Acquire)
        {
            true => std::mem::take(&mut lock(&self.news)),
            false => Vec::new(),
        }
    }

    /// Sleeps until the alarm sounds, or for a millisecond.
    pub(crate) fn await_news(&self) {
        let limit = Timespec { tv_sec: 0, tv_nsec: 1_000_000 };
        if poll(&mut [self.alarm.interest()], Some(&limit)) == Ok(1) {
            self.alarm.silence();
        }
    }

    /// A neighbour that is not watching this rank yet.
    pub(crate) fn missing_neighbour(&self, besides: Option<usize>) -> Option<usize> {
        lock(&self.watch).missing(besides)
    }
}

/// A communicator's share of the control thread. Dropping it says goodbye to the other ranks.
pub(crate) struct Control {
    pub(crate) shared: Arc<Shared>,
    /// Until a successor has it.
    door: Option<Door>,
}

impl Control {
    pub(crate) fn start(
        Member { job, listeners }: Member,
        thread: &ControlThread,
    ) -> io::Result<Self> {
        let shared = Arc::new(Shared::new(job, thread.runtime.clone())?);
        let door = Some(Door::open(&shared, listeners));
        watch::start(&shared);
        Ok(Self { shared, door })
    }

    /// Starts the communicator of those who have agreed to go on without the `lost`.
    pub(crate) fn succeed(&mut self, job: Job, lost: Lost) -> io::Result<Self> {
        let (generation, mut losses) = (self.shared.generation, self.shared.losses.clone());
        losses.extend((!lost.is_empty()).then_some((generation, lost)));
        let fresh = Shared::new(job, self.shared.runtime.clone())?;
        let shared = Arc::new(Shared { generation: generation + 1, losses, ..fresh });
        let door = self.door.take().inspect(|door| door.hand_to(&shared));
        watch::start(&shared);
        Ok(Self { shared, door })
    }

    /// Starts opening a link, unless that has begun. The outcome comes as news.
    pub(crate) fn open_link(&self, peer: usize, channel: Channel) {
        if connect::claim_for_dialling(&self.shared, peer, channel) {
            self.shared.spawn(connect::dial(self.shared.clone(), peer, channel));
        }
    }

    /// Asks `peer` what its collective `number` was, and what it is doing. An answer comes as news.
    pub(crate) fn inquire(&self, peer: usize, number: u64) {
        self.shared.spawn(inquiry::inquire(self.shared.clone(), peer, number));
    }
}

impl Drop for Control {
    fn drop(&mut self) {
        let (shared, (leaving, left)) = (self.shared.clone(), mpsc::channel::<()>());
        let door = self.door.take();
        self.shared.runtime.spawn(async move {
            watch::leave(&shared).await;
            if let Some(door) = door {
                door.shut().await;
            }
            let tasks = lock(&shared.tasks).take();
            tasks.unwrap_or_default().shutdown().await;
            // Links that the engine never collected.
            lock(&shared.news).clear();
            drop((shared, leaving));
        });
        let _ = left.recv();
    }
}
