//! The side of the rendezvous of every rank but 0.

use std::io::{self, ErrorKind};
use std::net::IpAddr;
use std::time::{Duration, Instant};

use rustix::io::Errno;
use socket2::{SockAddr, Socket, Type};

use super::Records;
use super::connection::Connection;
use super::door::is_out_of_files;
use super::message::{Message, unexpected};
use super::place::Place;
use super::wait::Waiter;
use crate::handshake::{Dialer, HandshakeError};
use crate::{BootstrapError, Token};

const FIRST_BACKOFF: Duration = Duration::from_micros(100);
const MAX_BACKOFF: Duration = Duration::from_millis(100);
/// How long one address may keep silent before the next is tried.
const ATTEMPT_PATIENCE: Duration = Duration::from_secs(10);
/// How long past the deadline a rank waits to hear from rank 0 who is missing.
const GRACE: Duration = Duration::from_millis(500);
/// When a rank that can't join first says so in the log.
const WARN_AFTER: Duration = Duration::from_secs(10);

pub struct Member {
    connection: Connection,
    size: usize,
    root_address: Option<IpAddr>,
}

/// Why an attempt to join came to nothing.
enum Setback {
    /// Rank 0 may just not be there yet.
    Unreachable(io::Error),
    /// Something answered, but the handshake failed. It may be an earlier job's rank 0.
    Refused(HandshakeError),
    Fatal(BootstrapError),
}

impl Member {
    /// Knocks until rank 0 lets this rank in.
    pub fn join(
        place: &Place,
        token: &Token,
        rank: usize,
        size: usize,
        waiter: &mut Waiter,
    ) -> Result<Member, BootstrapError> {
        let hello = Message::Hello { rank, size };
        let mut warn_at = Some(Instant::now() + WARN_AFTER);
        let mut backoff = FIRST_BACKOFF;
        let (mut refusal, mut obstacle) = (None, io::Error::from(ErrorKind::TimedOut));
        loop {
            for address in &place.addresses {
                match knock(address, token, &hello, waiter) {
                    Ok(connection) => return Ok(Member { connection, size, root_address: None }),
                    Err(Setback::Unreachable(cause)) => obstacle = cause,
                    Err(Setback::Refused(cause)) => refusal = Some(cause),
                    Err(Setback::Fatal(error)) => return Err(error),
                }
            }
            let explain = || explain(place, refusal, &obstacle);
            if warn_at.take_if(|time| Instant::now() >= *time).is_some() {
                tracing::warn!("rank {rank} is still waiting: {}", explain());
            }
            waiter.pause(backoff)?;
            if waiter.expired() {
                return Err(BootstrapError::Timeout(explain()));
            }
            backoff = (backoff + backoff / 4).min(MAX_BACKOFF);
        }
    }

    pub fn local_address(&self) -> Option<IpAddr> {
        let own = self.connection.local_address()?;
        // A rank that came over loopback is on rank 0's host, and is reached where rank 0 is.
        Some(self.root_address.filter(|_| own.is_loopback()).unwrap_or(own))
    }

    pub fn gather(
        &mut self,
        record: &[u8],
        waiter: &mut Waiter,
    ) -> Result<Records, BootstrapError> {
        let lost = |cause| BootstrapError::PeerFailed(format!("rank 0 died or gave up ({cause})"));
        self.connection.send(Message::Record(record.to_vec()).encode());
        let mut records = Vec::new();
        let mut out_of_time: Option<Instant> = None;
        loop {
            match self.connection.receive().map_err(lost)? {
                Some(Message::Record(record)) if records.len() < self.size => records.push(record),
                Some(Message::Gathered { root_address }) if records.len() == self.size => {
                    self.root_address = root_address;
                    return Ok(records);
                }
                Some(Message::Failed(failure)) => return Err(failure.into()),
                Some(_) => return Err(lost(unexpected())),
                None if out_of_time.is_some_and(|since| since.elapsed() > GRACE) => {
                    return Err(BootstrapError::Timeout("rank 0 did not answer".to_owned()));
                }
                None if out_of_time.is_none() && waiter.expired() => {
                    self.connection.send(Message::OutOfTime.encode());
                    out_of_time = Some(Instant::now());
                }
                None => {
                    waiter.poll(&mut [self.connection.poll_fd()])?;
                    self.connection.flush();
                }
            }
        }
    }
}

fn explain(place: &Place, refusal: Option<HandshakeError>, obstacle: &io::Error) -> String {
    let name = &place.name;
    match refusal {
        Some(cause @ HandshakeError::WrongToken) => format!(
            "cannot join rank 0 at {name}: {cause} (IBCOMM_TOKEN must be the same on all ranks)"
        ),
        Some(cause) => format!("cannot join rank 0 at {name}: {cause}"),
        None if place.is_local() => "rank 0 did not arrive on this host, or has a different \
                                     IBCOMM_TOKEN; if it runs elsewhere, set IBCOMM_ROOT"
            .to_owned(),
        None => format!("rank 0 did not arrive at {name} ({obstacle})"),
    }
}

/// One attempt to connect and be let in.
fn knock(
    address: &SockAddr,
    token: &Token,
    hello: &Message,
    waiter: &mut Waiter,
) -> Result<Connection, Setback> {
    let connection = connect(address).map_err(|cause| match is_out_of_files(&cause) {
        true => Setback::Fatal(BootstrapError::io("open a socket to rank 0", cause)),
        false => Setback::Unreachable(cause),
    })?;
    let mut attempt = Attempt { connection, waiter, start: Instant::now() };

    let challenge = attempt.wait_for(Connection::receive_exact)?;
    let (dialer, response) = Dialer::respond(token, &challenge).map_err(Setback::Refused)?;
    attempt.connection.send(response);
    // Rank 0 tells a stranger nothing: it answers a wrong proof by hanging up.
    let confirmation =
        attempt.wait_for(Connection::receive_exact).map_err(|setback| match setback {
            Setback::Unreachable(cause) if cause.kind() == ErrorKind::UnexpectedEof => {
                Setback::Refused(HandshakeError::WrongToken)
            }
            other => other,
        })?;
    dialer.confirm(&confirmation).map_err(Setback::Refused)?;

    attempt.connection.send(hello.encode());
    match attempt.wait_for(Connection::receive)? {
        Message::Welcome => Ok(attempt.connection),
        Message::Failed(failure) => Err(Setback::Fatal(failure.into())),
        _ => Err(Setback::Unreachable(unexpected())),
    }
}

/// Begins to connect. If that fails later, the first read tells.
fn connect(address: &SockAddr) -> io::Result<Connection> {
    let socket = Socket::new(address.domain(), Type::STREAM.nonblocking(), None)?;
    // The kernel may pick the root's own port for this end, which must not keep rank 0 from it.
    socket.set_reuse_address(true)?;
    match socket.connect(address) {
        Err(error) if Errno::from_io_error(&error) != Some(Errno::INPROGRESS) => return Err(error),
        _ => {}
    }
    if !address.is_unix() && socket.local_addr()?.as_socket() == address.as_socket() {
        // TCP has connected the socket to itself, so nobody listens there.
        return Err(ErrorKind::ConnectionRefused.into());
    }
    let connection = Connection::new(socket)?;
    if connection.is_another_users()? {
        return Err(io::Error::other("the socket is another user's"));
    }
    Ok(connection)
}

struct Attempt<'a, 'hook> {
    connection: Connection,
    waiter: &'a mut Waiter<'hook>,
    start: Instant,
}

impl Attempt<'_, '_> {
    fn wait_for<T>(
        &mut self,
        receive: impl Fn(&mut Connection) -> io::Result<Option<T>>,
    ) -> Result<T, Setback> {
        loop {
            if let Some(value) = receive(&mut self.connection).map_err(Setback::Unreachable)? {
                return Ok(value);
            }
            if self.waiter.expired() || self.start.elapsed() > ATTEMPT_PATIENCE {
                return Err(Setback::Unreachable(ErrorKind::TimedOut.into()));
            }
            self.waiter.poll(&mut [self.connection.poll_fd()]).map_err(Setback::Fatal)?;
            self.connection.flush();
        }
    }
}
