//! Rank 0's listeners, and the connections that have yet to say which rank they are.

use std::collections::VecDeque;
use std::io;
use std::net::IpAddr;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags};
use rustix::io::Errno;
use rustix::process::{Resource, getrlimit};

use super::connection::Connection;
use super::message::{Message, unexpected};
use super::place::Listener;
use crate::error::is_out_of_files;
use crate::fork::NotInherited;
use crate::handshake::{Acceptor, HandshakeError};
use crate::{BootstrapError, Token};

/// Room for visitors beyond the job's size. Past it the oldest that has proved nothing goes; a
/// rank would try again.
const SPARE_VISITORS: usize = 64;
const ACCEPTS_PER_ROUND: usize = 16;
/// How long a visitor may keep a file descriptor that another is waiting for.
const CROWDED_PATIENCE: Duration = Duration::from_millis(100);

pub struct Door {
    listeners: Vec<Listener>,
    token: Token,
    size: usize,
    /// Oldest first.
    visitors: VecDeque<Visitor>,
    /// The last refusal of something that spoke ibcomm's protocol.
    pub refusal: Option<HandshakeError>,
}

struct Visitor {
    connection: Connection,
    /// `None` once it has proved that it holds the token.
    acceptor: Option<Acceptor>,
    since: Instant,
}

/// A process that holds the token, and what it claims.
pub struct Arrival {
    pub connection: Connection,
    pub rank: usize,
    pub size: usize,
    pub heartbeat_ms: Option<u32>,
}

impl Door {
    pub fn new(listeners: Vec<Listener>, token: Token, size: usize) -> Door {
        Door { listeners, token, size, visitors: VecDeque::new(), refusal: None }
    }

    pub fn poll_fds(&self) -> impl Iterator<Item = PollFd<'_>> {
        let listeners = self.listeners.iter().map(|it| PollFd::new(&it.socket, PollFlags::IN));
        self.visitors.iter().map(|visitor| visitor.connection.poll_fd()).chain(listeners)
    }

    /// A rank has come to `address`. If that was a guess, those on other interfaces were wrong.
    pub fn narrow_to(&mut self, address: IpAddr) {
        let address_of = |it: &Listener| Some(it.socket.local_addr().ok()?.as_socket()?.ip());
        let mut guesses = self.listeners.iter().filter(|it| it.guess.is_some());
        if let Some(right) = guesses.find(|it| address_of(it) == Some(address)) {
            let right = right.guess.clone();
            self.listeners.retain(|it| it.guess.is_none() || it.guess == right);
        }
    }

    /// Serves the sockets of [`poll_fds`](Self::poll_fds) that are `ready`.
    pub fn serve(
        &mut self,
        ready: &[bool],
        arrivals: &mut Vec<Arrival>,
    ) -> Result<(), BootstrapError> {
        let (visitors_ready, listeners_ready) = ready.split_at(self.visitors.len());
        for (mut visitor, &ready) in
            std::mem::take(&mut self.visitors).into_iter().zip(visitors_ready)
        {
            match if ready { self.hear(&mut visitor) } else { Ok(None) } {
                Ok(Some((rank, size, heartbeat_ms))) => {
                    arrivals.push(Arrival {
                        connection: visitor.connection,
                        rank,
                        size,
                        heartbeat_ms,
                    });
                }
                Ok(None) => self.visitors.push_back(visitor),
                Err(cause) => tracing::debug!(%cause, "dropped a connection to the rendezvous"),
            }
        }
        // Arrivals that are turned away free their descriptors, so they are dealt with first.
        if arrivals.is_empty() {
            for (listener, _) in listeners_ready.iter().enumerate().filter(|(_, ready)| **ready) {
                self.accept(listener)?;
            }
        }
        Ok(())
    }

    /// The visitor's hello, once it has got that far.
    fn hear(&mut self, visitor: &mut Visitor) -> io::Result<Option<(usize, usize, Option<u32>)>> {
        let Visitor { connection, acceptor, .. } = visitor;
        connection.flush();
        if let Some(waiting) = acceptor.take() {
            match connection.receive_exact()?.as_ref() {
                None => *acceptor = Some(waiting),
                Some(response) => connection.send(waiting.verify(response).map_err(|refusal| {
                    if refusal != HandshakeError::NotIbcomm {
                        self.refusal = Some(refusal);
                    }
                    io::Error::other(refusal)
                })?),
            }
            // The hello answers the confirmation, so it can't be here yet.
            return Ok(None);
        }
        match connection.receive()? {
            None => Ok(None),
            Some(Message::Hello { rank, size, heartbeat_ms }) if rank < size => {
                Ok(Some((rank, size, heartbeat_ms)))
            }
            Some(_) => Err(unexpected()),
        }
    }

    fn accept(&mut self, listener: usize) -> Result<(), BootstrapError> {
        for accepted in 0..ACCEPTS_PER_ROUND {
            let accept = || Ok(self.listeners[listener].socket.accept()?.0);
            let socket = match NotInherited::open(accept) {
                Ok(socket) => socket,
                // With no descriptor left, `accept` fails even if nobody is waiting.
                Err(error) if accepted == 0 && is_out_of_files(&error) => {
                    if self.visitors.is_empty() {
                        return Err(too_few_files(self.size));
                    }
                    self.visitors.pop_front_if(|oldest| oldest.since.elapsed() > CROWDED_PATIENCE);
                    break;
                }
                // Nobody is waiting, or the error belongs to the one connection: see accept(2).
                Err(_) => break,
            };
            let Ok(mut connection) = Connection::new(socket) else { continue };
            if connection.is_another_users().unwrap_or(true) {
                continue;
            }
            let (acceptor, challenge) = Acceptor::new(&self.token)
                .map_err(|cause| BootstrapError::io("draw random bytes", cause))?;
            connection.send(challenge);
            if self.visitors.len() >= self.size + SPARE_VISITORS {
                let stranger = self.visitors.iter().position(|it| it.acceptor.is_some());
                self.visitors.remove(stranger.unwrap_or(0));
            }
            let since = Instant::now();
            self.visitors.push_back(Visitor { connection, acceptor: Some(acceptor), since });
        }
        Ok(())
    }
}

/// How many descriptors this process may have.
pub fn open_files_limit() -> u64 {
    getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX)
}

pub fn too_few_files(size: usize) -> BootstrapError {
    let action = format!(
        "hold a connection for each of {size} ranks within the limit of {} open files (raise it \
         with `ulimit -n`, or use the MPI bootstrap)",
        open_files_limit()
    );
    BootstrapError::Io { action, cause: Errno::MFILE.into() }
}
