//! Rank 0's listeners, and the connections that have yet to say which rank they are.

use std::collections::VecDeque;
use std::io;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags};
use rustix::io::Errno;
use rustix::process::{Resource, getrlimit};
use socket2::Socket;

use super::connection::Connection;
use super::message::{Message, unexpected};
use crate::handshake::{Acceptor, HandshakeError};
use crate::{BootstrapError, Token};

/// Room for visitors beyond the job's size. Past it the oldest goes; a rank would try again.
const SPARE_VISITORS: usize = 64;
const ACCEPTS_PER_ROUND: usize = 16;
/// How long a visitor may keep a file descriptor that another is waiting for.
const CROWDED_PATIENCE: Duration = Duration::from_millis(100);

pub struct Door {
    listeners: Vec<Socket>,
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
}

impl Door {
    pub fn new(listeners: Vec<Socket>, token: Token, size: usize) -> Door {
        Door { listeners, token, size, visitors: VecDeque::new(), refusal: None }
    }

    pub fn poll_fds(&self) -> impl Iterator<Item = PollFd<'_>> {
        let listeners = self.listeners.iter().map(|listener| PollFd::new(listener, PollFlags::IN));
        self.visitors.iter().map(|visitor| visitor.connection.poll_fd()).chain(listeners)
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
                Ok(Some((rank, size))) => {
                    arrivals.push(Arrival { connection: visitor.connection, rank, size });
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

    /// The rank and size that the visitor claims, once it has got that far.
    fn hear(&mut self, visitor: &mut Visitor) -> io::Result<Option<(usize, usize)>> {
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
            Some(Message::Hello { rank, size }) if rank < size => Ok(Some((rank, size))),
            Some(_) => Err(unexpected()),
        }
    }

    fn accept(&mut self, listener: usize) -> Result<(), BootstrapError> {
        for accepted in 0..ACCEPTS_PER_ROUND {
            let socket = match self.listeners[listener].accept() {
                Ok((socket, _)) => socket,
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
                self.visitors.pop_front();
            }
            let since = Instant::now();
            self.visitors.push_back(Visitor { connection, acceptor: Some(acceptor), since });
        }
        Ok(())
    }
}

pub fn is_out_of_files(error: &io::Error) -> bool {
    matches!(Errno::from_io_error(error), Some(Errno::MFILE | Errno::NFILE))
}

pub fn open_files_limit() -> u64 {
    getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX)
}

pub fn too_few_files(size: usize) -> BootstrapError {
    let action = format!(
        "hold a connection for each of {size} ranks within the limit of {} open files (raise it \
         with `ulimit -n`, or use the MPI bootstrap)",
        open_files_limit()
    );
    BootstrapError::io(action, Errno::MFILE)
}
