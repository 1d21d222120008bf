//! Accepting connections. Each has a task of its own, so a stranger delays nobody.

use std::collections::VecDeque;
use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Duration;

use socket2::Socket;
use tokio::net::{TcpListener, UnixListener};
use tokio::task::AbortHandle;

use super::protocol::Request;
use super::socket::{Connection, within};
use super::{Shared, connect, watch};
use crate::Error;

/// How many connections may be unproven at once, beyond those that the job itself can open.
const MOST_STRANGERS: usize = 64;
const CONNECTIONS_PER_PEER: usize = 4;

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

    /// The inner error is one connection's, and the outer one the listener's.
    async fn accept(&self) -> io::Result<io::Result<Connection>> {
        Ok(match self {
            Self::Unix(listener) => Connection::over_unix(listener.accept().await?.0),
            Self::Tcp(listener) => Connection::over_tcp(listener.accept().await?.0),
        })
    }
}

pub(super) async fn serve(shared: Arc<Shared>, socket: Socket) {
    let listener = match Listener::new(socket) {
        Ok(listener) => listener,
        Err(why) => {
            return drop(shared.fail(Error::transport(format_args!("could not listen: {why}"))));
        }
    };
    let mut unproven: VecDeque<AbortHandle> = VecDeque::new();
    let mut has_warned = false;
    loop {
        let accepted = listener.accept().await;
        unproven.retain(|task| !task.is_finished());
        let is_full = unproven.len() >= MOST_STRANGERS + CONNECTIONS_PER_PEER * shared.job.size();
        if is_full && let Some(oldest) = unproven.pop_front() {
            oldest.abort();
        }
        match accepted {
            Ok(Ok(connection)) => unproven.extend(shared.spawn(admit(shared.clone(), connection))),
            Ok(Err(why)) => tracing::debug!("dropped a connection: {why}"),
            Err(why) => {
                if !std::mem::replace(&mut has_warned, true) {
                    tracing::warn!("could not accept a connection: {why}; is `ulimit -n` too low?");
                }
                tokio::time::sleep(Duration::from_millis(10)).await;
            }
        }
    }
}

async fn admit(shared: Arc<Shared>, connection: Connection) {
    match within(shared.job.settings.liveness, connection.admit(&shared.job)).await {
        Ok((peer, request)) => {
            drop(shared.spawn(respond(shared.clone(), connection, peer, request)))
        }
        Err(why) => tracing::debug!("dropped a connection that failed the handshake: {why}"),
    }
}

async fn respond(shared: Arc<Shared>, connection: Connection, peer: usize, request: Request) {
    match request {
        Request::Watch => watch::listen(&shared, connection, peer).await,
        Request::Inquiry { number } => {
            drop(connection.send(&shared.status_for(peer, number)).await)
        }
        Request::Link(channel) => connect::answer(&shared, connection, peer, channel).await,
    }
}
