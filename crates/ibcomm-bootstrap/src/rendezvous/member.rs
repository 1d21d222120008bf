//! The side of the rendezvous of every rank but 0.

use std::io::{self, ErrorKind};
use std::net::IpAddr;
use std::time::{Duration, Instant};

use rustix::io::Errno;
use socket2::SockAddr;

use super::Records;
use super::connection::Connection;
use super::fault::Fault;
use super::message::{Message, unexpected};
use super::place::Place;
use super::pulse::Pulse;
use super::wait::{WARN_AFTER, Waiter};
use crate::error::is_out_of_files;
use crate::fork::NotInherited;
use crate::handshake::{Dialer, HandshakeError};
use crate::{BootstrapError, Token};

const FIRST_BACKOFF: Duration = Duration::from_micros(100);
const MAX_BACKOFF: Duration = Duration::from_millis(100);
/// How long one address may keep silent before the next is tried.
const ATTEMPT_PATIENCE: Duration = Duration::from_secs(10);
/// How long past the deadline a rank waits to hear from rank 0 who is missing.
const GRACE: Duration = Duration::from_millis(500);
/// How long a rank 0 that can't listen tries to reach the one that does.
const RIVAL_PATIENCE: Duration = Duration::from_secs(2);

pub struct Member {
    connection: Connection,
    _pulse: Pulse,
    size: usize,
    root_address: Option<IpAddr>,
}

/// Why an attempt to join came to nothing.
enum Setback {
    /// Rank 0 may just not be there yet.
    Unreachable(io::Error),
    /// Something answered, but the handshake failed. It may be an earlier job's rank 0.
    Refused(HandshakeError),
    Fatal(Fault),
}

impl Member {
    /// Knocks until rank 0 lets this rank in.
    pub fn join(
        mut place: Place,
        token: &Token,
        rank: usize,
        size: usize,
        waiter: &mut Waiter,
    ) -> Result<Member, Fault> {
        let hello = Message::Hello { rank, size, heartbeat_ms: waiter.heartbeat_ms() };
        let mut caller =
            Caller { token, hello, waiter, patience: ATTEMPT_PATIENCE, silence: Duration::ZERO };
        let mut warn_at = Some(Instant::now() + WARN_AFTER);
        let mut backoff = FIRST_BACKOFF;
        let (mut refusal, mut obstacle) = (None, io::Error::from(ErrorKind::TimedOut));
        loop {
            let silence_before = caller.silence;
            for address in &place.addresses {
                match caller.knock(address) {
                    Ok((connection, heartbeat_ms)) => {
                        let mut pulse = Pulse::new();
                        pulse.add(&connection, heartbeat_ms)?;
                        return Ok(Member { connection, _pulse: pulse, size, root_address: None });
                    }
                    Err(Setback::Unreachable(cause)) => obstacle = cause,
                    Err(Setback::Refused(cause)) => refusal = Some(cause),
                    Err(Setback::Fatal(error)) => return Err(error),
                }
            }
            if caller.silence == silence_before {
                caller.silence = Duration::ZERO;
            }
            let explain = || explain(&place, refusal, &obstacle);
            if warn_at.take_if(|time| Instant::now() >= *time).is_some() {
                tracing::warn!("rank {rank} is still waiting: {}", explain());
            }
            caller.waiter.pause(backoff)?;
            if caller.waiter.expired() {
                return Err(Fault::late(Some(0), explain()));
            }
            place.refresh()?;
            backoff = (backoff + backoff / 4).min(MAX_BACKOFF);
        }
    }

    pub fn local_address(&self) -> Option<IpAddr> {
        let own = self.connection.local_address()?;
        // A rank that came over loopback is on rank 0's host, and is reached where rank 0 is.
        Some(self.root_address.filter(|_| own.is_loopback()).unwrap_or(own))
    }

    pub fn gather(&mut self, record: &[u8], waiter: &mut Waiter) -> Result<Records, Fault> {
        let lost = |cause| Fault::gone(0, cause);
        self.connection.send(Message::Record(record.to_vec()).encode());
        let mut records = Vec::new();
        let mut out_of_time: Option<Instant> = None;
        loop {
            match self.connection.receive().map_err(lost)? {
                Some(Message::Record(record)) if records.len() < self.size => records.push(record),
                Some(Message::Gathered { root_address }) if records.len() == self.size => {
                    self.root_address = root_address;
                    self.connection.send(Message::Received.encode());
                    return Ok(records);
                }
                Some(Message::Failed(failure)) => return Err(failure.into()),
                Some(_) => return Err(lost(unexpected())),
                None if out_of_time.is_some_and(|since| since.elapsed() > GRACE) => {
                    return Err(Fault::late(Some(0), "rank 0 did not answer".to_owned()));
                }
                None if out_of_time.is_none() && waiter.expired() => {
                    self.connection.send(Message::OutOfTime.encode());
                    out_of_time = Some(Instant::now());
                }
                None => {
                    let silence = self.connection.silence_after(waiter.lap());
                    waiter.tolerate(0, silence)?;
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
                                     IBCOMM_TOKEN; if it runs on another host or in another \
                                     container, set IBCOMM_RANK, IBCOMM_SIZE and IBCOMM_ROOT"
            .to_owned(),
        None => format!("rank 0 did not arrive at {name} ({obstacle})"),
    }
}

/// For a rank 0 that can't listen: if another does, both learn of it, and so do that one's ranks.
pub fn meet_rival(place: &Place, token: &Token, size: usize, waiter: &mut Waiter) -> Option<Fault> {
    let hello = Message::Hello { rank: 0, size, heartbeat_ms: None };
    let mut caller =
        Caller { token, hello, waiter, patience: RIVAL_PATIENCE, silence: Duration::ZERO };
    place.addresses.iter().find_map(|address| match caller.knock(address) {
        Err(Setback::Fatal(fault)) if matches!(fault.error, BootstrapError::Setting { .. }) => {
            Some(fault)
        }
        _ => None,
    })
}

/// Begins to connect. If that fails later, the first read tells.
fn connect(address: &SockAddr) -> io::Result<Connection> {
    let socket = NotInherited::stream(address.domain())?;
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

struct Caller<'a, 'hook> {
    token: &'a Token,
    hello: Message,
    waiter: &'a mut Waiter<'hook>,
    /// For one attempt.
    patience: Duration,
    /// How long something has taken connections and said nothing, as a stopped rank 0 does.
    silence: Duration,
}

impl Caller<'_, '_> {
    /// One attempt to connect and be let in. Returns how often rank 0 wants a heartbeat, too.
    fn knock(&mut self, address: &SockAddr) -> Result<(Connection, Option<u32>), Setback> {
        let mut connection = connect(address).map_err(|cause| match is_out_of_files(&cause) {
            true => Setback::Fatal(BootstrapError::io("open a socket to rank 0", cause).into()),
            false => Setback::Unreachable(cause),
        })?;
        let end = Instant::now() + self.patience;

        let challenge = self.wait_for(&mut connection, end, Connection::receive_exact)?;
        let (dialer, response) =
            Dialer::respond(self.token, &challenge).map_err(Setback::Refused)?;
        connection.send(response);
        // Rank 0 tells a stranger nothing: it answers a wrong proof by hanging up.
        let confirmation = match self.wait_for(&mut connection, end, Connection::receive_exact) {
            Err(Setback::Unreachable(cause)) if cause.kind() == ErrorKind::UnexpectedEof => {
                Err(Setback::Refused(HandshakeError::WrongToken))
            }
            other => other,
        };
        dialer.confirm(&confirmation?).map_err(Setback::Refused)?;

        connection.send(self.hello.encode());
        match self.wait_for(&mut connection, end, Connection::receive)? {
            Message::Welcome { heartbeat_ms } => Ok((connection, heartbeat_ms)),
            Message::Failed(failure) => Err(Setback::Fatal(failure.into())),
            _ => Err(Setback::Unreachable(unexpected())),
        }
    }

    fn wait_for<T>(
        &mut self,
        connection: &mut Connection,
        end: Instant,
        receive: impl Fn(&mut Connection) -> io::Result<Option<T>>,
    ) -> Result<T, Setback> {
        let silence_before = std::mem::take(&mut self.silence);
        let mut silence = silence_before;
        self.waiter.lap();
        loop {
            match receive(connection) {
                Ok(Some(value)) => return Ok(value),
                Ok(None) => {}
                Err(cause) => {
                    self.silence = silence_before;
                    return Err(Setback::Unreachable(cause));
                }
            }
            let lap = self.waiter.lap();
            if connection.is_established() {
                silence += lap;
                self.waiter.tolerate(0, silence).map_err(Setback::Fatal)?;
            }
            if self.waiter.expired() || Instant::now() > end {
                self.silence = silence;
                return Err(Setback::Unreachable(ErrorKind::TimedOut.into()));
            }
            let polled = self.waiter.poll(&mut [connection.poll_fd()]);
            polled.map_err(|error| Setback::Fatal(error.into()))?;
            connection.flush();
        }
    }
}
