//! The control plane: one thread that opens links, watches other ranks and answers for this one,
//! whatever the application is doing.

mod accept;
mod connect;
mod protocol;
mod recorder;
mod socket;
mod watch;

use std::collections::HashMap;
use std::io;
use std::os::fd::OwnedFd;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use ibcomm_transport::Link;
use rustix::event::{EventfdFlags, eventfd};
use tokio::runtime;
use tokio::sync::oneshot;

use self::connect::Claim;
pub(crate) use self::protocol::{Channel, Status};
use self::protocol::{Message, Request};
pub(crate) use self::recorder::Recorder;
use self::socket::Connection;
use self::watch::Watch;
use crate::startup::{Job, Member};
use crate::{Error, Result};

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
    pub(crate) recorder: Recorder,
    /// The first error, as this rank reports it and as the others should.
    failure: OnceLock<(Error, Error)>,
    /// Once this rank is closing, how many messages it has sent to each peer.
    final_sends: OnceLock<HashMap<usize, u64>>,
    claims: Mutex<HashMap<(usize, Channel), Claim>>,
    watch: Mutex<Watch>,
    news: Mutex<Vec<News>>,
    has_news: AtomicBool,
    /// Readable while there is news or a failure.
    pub(crate) alarm: OwnedFd,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Shared {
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
            tracing::debug!(rank, "the communicator has failed: {error}");
            lock(&self.watch).tell_all(&Message::Failed(from_afar));
            self.sound_alarm();
        }
        self.check().err().unwrap_or(error)
    }

    pub(crate) fn begin_closing(&self, sends: HashMap<usize, u64>) {
        let _ = self.final_sends.set(sends);
    }

    /// What to tell `peer`, which asks about collective `number`.
    fn status_for(&self, peer: usize, number: u64) -> Status {
        Status {
            latest: self.recorder.latest().map(|stamp| stamp.0),
            asked: self.recorder.recall(number).map(|stamp| stamp.0),
            final_sends: self.final_sends.get().map(|sends| sends.get(&peer).copied().unwrap_or(0)),
            failure: self.failure.get().map(|(_, from_afar)| from_afar.clone()),
        }
    }

    fn publish(&self, news: News) {
        lock(&self.news).push(news);
        self.sound_alarm();
    }

    fn sound_alarm(&self) {
        self.has_news.store(true, Ordering::Release);
        let _ = rustix::io::write(&self.alarm, &1u64.to_ne_bytes());
    }

    /// The news since the last time. With none, it takes no lock.
    pub(crate) fn take_news(&self) -> Vec<News> {
        match self.has_news.load(Ordering::Relaxed) && self.has_news.swap(false, Ordering::Acquire)
        {
            true => std::mem::take(&mut lock(&self.news)),
            false => Vec::new(),
        }
    }

    /// Call after a sleep, and before looking for news.
    pub(crate) fn silence_alarm(&self) {
        let _ = rustix::io::read(&self.alarm, &mut [0; 8]);
    }

    /// A neighbour that is not watching this rank yet.
    pub(crate) fn missing_neighbour(&self) -> Option<usize> {
        lock(&self.watch).missing()
    }
}

/// The engine's handle to the control thread. Dropping it says goodbye to the other ranks.
pub(crate) struct Control {
    pub(crate) shared: Arc<Shared>,
    runtime: runtime::Handle,
    thread: Option<(oneshot::Sender<()>, JoinHandle<()>)>,
}

impl Control {
    pub(crate) fn start(member: Member) -> Result<Self> {
        Self::spawn(member).map_err(|why| {
            Error::transport(format_args!("could not start the control thread: {why}"))
        })
    }

    fn spawn(Member { job, listeners }: Member) -> io::Result<Self> {
        let shared = Arc::new(Shared {
            recorder: Recorder::new(),
            failure: OnceLock::new(),
            final_sends: OnceLock::new(),
            claims: Mutex::default(),
            watch: Mutex::new(Watch::new(job.rank, job.size())),
            news: Mutex::default(),
            has_news: AtomicBool::new(false),
            alarm: eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?,
            job,
        });
        let (stop, stopped) = oneshot::channel();
        let (report, started) = std::sync::mpsc::channel();
        let serving = shared.clone();
        // The runtime lives and dies on its own thread, since the caller may be inside another.
        let thread = thread::Builder::new().name("ibcomm-control".into()).spawn(move || {
            match runtime::Builder::new_current_thread().enable_all().build() {
                Ok(runtime) => runtime.block_on(async {
                    let _ = report.send(Ok(runtime.handle().clone()));
                    for listener in [listeners.unix, listeners.tcp].into_iter().flatten() {
                        tokio::spawn(accept::serve(serving.clone(), listener));
                    }
                    watch::start(&serving);
                    let _ = stopped.await;
                    watch::leave(&serving).await;
                }),
                Err(error) => drop(report.send(Err(error))),
            }
        })?;
        let runtime = started.recv().map_err(io::Error::other)??;
        Ok(Self { shared, runtime, thread: Some((stop, thread)) })
    }

    /// Starts opening a link, unless that has begun. The outcome comes as news.
    pub(crate) fn open_link(&self, peer: usize, channel: Channel) {
        if connect::claim_for_dialling(&self.shared, peer, channel) {
            self.runtime.spawn(connect::dial(self.shared.clone(), peer, channel));
        }
    }

    /// Asks `peer` what its collective `number` was, and what it is doing. An answer comes as news.
    pub(crate) fn inquire(&self, peer: usize, number: u64) {
        const PATIENCE: Duration = Duration::from_secs(5);
        let shared = self.shared.clone();
        let inquiry = async move {
            let connection =
                Connection::dial(&shared.job, peer, Request::Inquiry { number }).await?;
            shared.publish(News::Status { peer, status: connection.receive().await? });
            io::Result::Ok(())
        };
        self.runtime.spawn(socket::within(Some(PATIENCE), inquiry));
    }
}

impl Drop for Control {
    fn drop(&mut self) {
        if let Some((stop, thread)) = self.thread.take() {
            drop(stop);
            let _ = thread.join();
        }
    }
}
