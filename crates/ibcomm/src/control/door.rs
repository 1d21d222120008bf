//! Accepting connections. Each has a task of its own, so a stranger delays nobody.
//!
//! A communicator that shrinks hands its door to its successor. So survivors keep their addresses,
//! and a rank that was left behind can always ask what became of it.

use std::collections::VecDeque;
use std::future::poll_fn;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::task::{Context, Poll};
use std::time::Duration;

use ibcomm_bootstrap::internal::{NotInherited, open_files_limit};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use socket2::Socket;
use tokio::net::{TcpListener, UnixListener};
use tokio::sync::watch::{self as channel, Receiver, Sender};
use tokio::task::{AbortHandle, JoinSet};

use super::protocol::{Opening, Request};
use super::shrink::Answer;
use super::socket::{Connection, within};
use super::{Shared, connect, watch};
use crate::Error;
use crate::startup::Listeners;

/// How many connections may be unproven at once, beyond those that the job itself can open.
const MOST_STRANGERS: usize = 64;
const CONNECTIONS_PER_PEER: usize = 4;
/// How often, and how many times, to try to accept before doing something about it.
const RETRY_PERIOD: Duration = Duration::from_millis(10);
const RETRIES: usize = 100;
/// Once unproven connections hold this part of the process's descriptors, a listener that has more
/// than a few drops one for each that it accepts.
const UNPROVEN_SHARE: u64 = 8;
const LEAST_ROOM: usize = 4;
/// Those that have been silent for so long keep only half of that, to leave room for ranks.
const STALE_AFTER: Duration = Duration::from_secs(1);

/// The unproven connections of all this process's listeners.
static UNPROVEN: AtomicU64 = AtomicU64::new(0);

/// One of those.
struct Unproven;

impl Unproven {
    fn new() -> Self {
        UNPROVEN.fetch_add(1, Relaxed);
        Self
    }

    fn exceed_share(share: u64) -> bool {
        UNPROVEN.load(Relaxed) >= open_files_limit() / share
    }

    /// Ends once this one is stale, and in the way.
    async fn outstay(self) -> io::Error {
        loop {
            tokio::time::sleep(STALE_AFTER).await;
            if Self::exceed_share(2 * UNPROVEN_SHARE) {
                return io::Error::other("too many are silent");
            }
        }
    }
}

impl Drop for Unproven {
    fn drop(&mut self) {
        UNPROVEN.fetch_sub(1, Relaxed);
    }
}

pub(super) struct Door {
    host: Sender<Arc<Shared>>,
    listeners: JoinSet<()>,
}

impl Door {
    pub(super) fn open(shared: &Arc<Shared>, sockets: Listeners) -> Self {
        let (host, mut listeners) = (channel::Sender::new(shared.clone()), JoinSet::new());
        for socket in [sockets.unix, sockets.tcp].into_iter().flatten() {
            listeners.spawn_on(serve(host.subscribe(), socket), &shared.runtime);
        }
        Self { host, listeners }
    }

    pub(super) fn hand_to(&self, successor: &Arc<Shared>) {
        self.host.send_replace(successor.clone());
    }

    pub(super) async fn shut(mut self) {
        self.listeners.shutdown().await;
        drop(self.host);
        // The tasks of connections that are half open end when they next run.
        tokio::task::yield_now().await;
    }
}

enum Listener {
    Unix(UnixListener),
    Tcp(TcpListener),
}

impl Listener {
    fn new(socket: Socket) -> io::Result<Self> {
        let is_unix = socket.local_addr()?.is_unix();
        match OwnedFd::from(socket) {
            socket if is_unix => UnixListener::from_std(socket.into()).map(Self::Unix),
            socket => TcpListener::from_std(socket.into()).map(Self::Tcp),
        }
    }

    /// A process that has no descriptor left cannot accept, whether or not anyone is calling.
    fn has_caller(&self) -> bool {
        let mut interest = [PollFd::new(self, PollFlags::IN)];
        poll(&mut interest, Some(&Timespec::default())) == Ok(1)
    }

    /// The inner error is one connection's, and the outer one the listener's.
    async fn accept(&self) -> io::Result<io::Result<Connection>> {
        Ok(match self {
            Self::Unix(listener) => {
                Connection::over_unix(accepted(|cx| listener.poll_accept(cx)).await?)
            }
            Self::Tcp(listener) => {
                Connection::over_tcp(accepted(|cx| listener.poll_accept(cx)).await?)
            }
        })
    }
}

/// The next stream from `accept`, of which no forked child has a copy.
async fn accepted<Stream: AsFd, Address>(
    accept: impl Fn(&mut Context<'_>) -> Poll<io::Result<(Stream, Address)>>,
) -> io::Result<NotInherited<Stream>> {
    poll_fn(|context| {
        let stream = NotInherited::open(|| match accept(context) {
            Poll::Ready(accepted) => Ok(accepted?.0),
            Poll::Pending => Err(io::ErrorKind::WouldBlock.into()),
        });
        match stream {
            Err(why) if why.kind() == io::ErrorKind::WouldBlock => Poll::Pending,
            outcome => Poll::Ready(outcome),
        }
    })
    .await
}

impl AsFd for Listener {
    fn as_fd(&self) -> BorrowedFd<'_> {
        match self {
            Self::Unix(listener) => listener.as_fd(),
            Self::Tcp(listener) => listener.as_fd(),
        }
    }
}

async fn serve(host: Receiver<Arc<Shared>>, socket: NotInherited<Socket>) {
    let current = || host.borrow().clone();
    let listener = match socket.map(Listener::new) {
        Ok(listener) => listener,
        Err(why) => {
            return drop(current().fail(Error::transport(format_args!("could not listen: {why}"))));
        }
    };
    let (mut tasks, mut unproven) = (JoinSet::new(), VecDeque::<AbortHandle>::new());
    let room = MOST_STRANGERS + CONNECTIONS_PER_PEER * current().job.size();
    let mut retries = 0;
    loop {
        let accepted = listener.accept().await;
        retries = if accepted.is_err() && listener.has_caller() { retries + 1 } else { 0 };
        while tasks.try_join_next().is_some() {}
        unproven.retain(|task| !task.is_finished());
        match accepted {
            Ok(Ok(connection)) => {
                let room = if Unproven::exceed_share(UNPROVEN_SHARE) { LEAST_ROOM } else { room };
                let task = challenge(host.clone(), connection, Unproven::new());
                unproven.push_back(tasks.spawn(task));
                if unproven.len() > room {
                    unproven.pop_front().inspect(AbortHandle::abort);
                    // Its descriptor is free only once it has run.
                    tokio::task::yield_now().await;
                }
            }
            Ok(Err(why)) => tracing::debug!("dropped a connection: {why}"),
            Err(why) => {
                // Those who have said nothing for so long may hold the descriptors that a rank needs.
                if retries == RETRIES {
                    unproven.iter().for_each(AbortHandle::abort);
                } else if retries == 2 * RETRIES {
                    current().fail_if_out_of_files(&why, "accept a connection");
                }
                tokio::time::sleep(RETRY_PERIOD).await;
            }
        }
    }
}

async fn challenge(host: Receiver<Arc<Shared>>, connection: Connection, unproven: Unproven) {
    let (token, liveness) = {
        let job = &host.borrow().job;
        (job.token.clone(), job.settings.liveness)
    };
    let outcome = tokio::select! {
        biased;
        outcome = within(liveness, connection.challenge(&token)) => outcome,
        why = unproven.outstay() => Err(why),
    };
    match outcome {
        // It is no stranger, so it gets a task that is never evicted.
        Ok(proof) => drop(tokio::spawn(admit(host, connection, proof, liveness))),
        Err(why) => tracing::debug!("dropped a connection that failed the handshake: {why}"),
    }
}

async fn admit(
    mut host: Receiver<Arc<Shared>>,
    connection: Connection,
    proof: impl AsRef<[u8]>,
    limit: Option<Duration>,
) {
    let mut shutting = host.clone();
    let admission = async {
        let opening = connection.confirm(proof.as_ref()).await?;
        // The peer may have heard first how a shrink has ended.
        let ready = host.wait_for(|shared| shared.generation >= opening.generation).await;
        Ok((ready.map_err(io::Error::other)?.clone(), opening))
    };
    let admitted = tokio::select! {
        admitted = within(limit, admission) => admitted.ok(),
        () = async { while shutting.changed().await.is_ok() {} } => None,
    };
    if let Some((shared, opening)) = admitted {
        shared.spawn(respond(shared.clone(), connection, opening));
    }
}

async fn respond(shared: Arc<Shared>, connection: Connection, opening: Opening) {
    let Opening { generation, from: peer, to, request } = opening;
    if generation < shared.generation {
        if let Request::Vote(_) = request {
            let lost = shared.losses.get(&generation).cloned().unwrap_or_default();
            let _ = connection.send(&Answer::in_hindsight(lost)).await;
        }
        return;
    }
    if to != shared.job.rank || shared.job.link_to(peer).is_none() {
        return;
    }
    let _ = match request {
        Request::Watch => return watch::listen(&shared, connection, peer).await,
        Request::Link(channel) => return connect::answer(&shared, connection, peer, channel).await,
        Request::Inquiry { number } => connection.send(&shared.status_for(peer, number)).await,
        Request::Report => connection.send(&shared.report()).await,
        Request::Vote(motion) => connection.send(&shared.consider(&motion)).await,
    };
}
