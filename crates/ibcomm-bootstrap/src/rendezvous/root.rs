//! Rank 0's side of the rendezvous.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::Records;
use super::connection::Connection;
use super::door::{Arrival, Door, open_files_limit, too_few_files};
use super::fault::Fault;
use super::message::{Message, unexpected};
use super::place::Listener;
use super::pulse::Pulse;
use super::wait::Waiter;
use crate::{BootstrapError, Token};

/// How long rank 0 stays after a failure, and after each rank that it has told since, for ranks
/// that are still on their way.
const LINGER: Duration = Duration::from_secs(1);
/// How long after its last answer rank 0 keeps a connection whose rank may still be reading.
const LONGEST_DELIVERY: Duration = Duration::from_secs(10);

pub struct Root {
    /// Open until all ranks have come.
    door: Option<Door>,
    /// By rank; rank 0's own never has a connection.
    seats: Vec<Seat>,
    address: Option<IpAddr>,
    pulse: Pulse,
    /// Until when ranks may take to confirm the last answer.
    delivered_by: Option<Instant>,
}

#[derive(Default)]
struct Seat {
    taken: bool,
    connection: Option<Connection>,
    /// Its record for the gather that has not been answered yet.
    record: Option<Vec<u8>>,
    /// Whether it has yet to confirm the last answer.
    is_reading: bool,
}

impl Root {
    pub fn new(listeners: Vec<Listener>, token: Token, size: usize) -> Root {
        let door = Some(Door::new(listeners, token, size));
        let mut seats: Vec<_> = (0..size).map(|_| Seat::default()).collect();
        seats[0].taken = true;
        Root { door, seats, address: None, pulse: Pulse::new(), delivered_by: None }
    }

    pub fn local_address(&self) -> Option<IpAddr> {
        self.address
    }

    pub fn gather(&mut self, record: &[u8], waiter: &mut Waiter) -> Result<Records, Fault> {
        self.seats[0].record = Some(record.to_vec());
        self.collect(waiter)
            .and_then(|()| self.answer(waiter))
            .inspect_err(|fault| self.announce(fault, waiter))
    }

    /// Waits for every rank's record.
    fn collect(&mut self, waiter: &mut Waiter) -> Result<(), Fault> {
        if self.seats.len() as u64 >= open_files_limit() {
            return Err(too_few_files(self.seats.len()).into());
        }
        while self.seats.iter().any(|seat| seat.record.is_none()) {
            let mut arrivals = Vec::new();
            let ready = self.poll(waiter, &mut arrivals)?;
            // Departures first: a rank that left and came again is no second claim to its seat.
            ready.into_iter().try_for_each(|rank| self.hear(rank))?;
            let mut outcome = Ok(());
            for arrival in arrivals {
                outcome = outcome.and(self.seat(arrival, waiter));
            }
            outcome?;
            self.check_liveness(waiter, |_| true)?;
            if waiter.expired() && self.seats.iter().any(|seat| seat.record.is_none()) {
                return Err(self.timeout());
            }
        }
        if self.door.take().is_some() {
            self.address = self.reached_address();
        }
        Ok(())
    }

    /// Sends all records to all ranks.
    fn answer(&mut self, waiter: &mut Waiter) -> Result<Records, Fault> {
        let records: Records =
            self.seats.iter_mut().filter_map(|seat| seat.record.take()).collect();
        let end = Message::Gathered { root_address: self.address };
        let messages = records.iter().cloned().map(Message::Record).chain([end]);
        let frames: Arc<[u8]> = messages.map(|m| m.encode()).collect::<Vec<_>>().concat().into();
        self.connections_mut().for_each(|connection| connection.send(frames.clone()));
        self.seats[1..].iter_mut().for_each(|seat| seat.is_reading = true);
        loop {
            // Ranks that have their answer may leave, or go on, so only the others are watched.
            let (unsent, mut sockets): (Vec<_>, Vec<_>) = (self.connections())
                .filter(|(_, connection)| !connection.is_flushed())
                .map(|(rank, connection)| (rank, connection.poll_fd()))
                .unzip();
            if unsent.is_empty() {
                let patience = waiter.liveness.map(|limit| limit.min(LONGEST_DELIVERY));
                self.delivered_by = patience.map(|patience| Instant::now() + patience);
                return Ok(records);
            } else if waiter.expired() {
                let text = format!("{} stopped reading", name_ranks(unsent.iter().copied()));
                return Err(Fault::late(Some(unsent[0]), text));
            }
            waiter.poll(&mut sockets)?;
            // If one has left, the next gather tells.
            unsent.into_iter().for_each(|rank| drop(self.hear(rank)));
            self.check_liveness(waiter, |connection| !connection.is_flushed())?;
        }
    }

    fn check_liveness(
        &mut self,
        waiter: &mut Waiter,
        is_watched: impl Fn(&Connection) -> bool,
    ) -> Result<(), Fault> {
        let lap = waiter.lap();
        for (rank, seat) in self.seats.iter_mut().enumerate() {
            if let Some(connection) = seat.connection.as_mut().filter(|c| is_watched(c)) {
                waiter.tolerate(rank, connection.silence_after(lap))?;
            }
        }
        Ok(())
    }

    /// Serves the door, and returns the seated ranks whose sockets are ready.
    fn poll(
        &mut self,
        waiter: &mut Waiter,
        arrivals: &mut Vec<Arrival>,
    ) -> Result<Vec<usize>, Fault> {
        let (ranks, mut sockets): (Vec<_>, Vec<_>) =
            self.connections().map(|(rank, connection)| (rank, connection.poll_fd())).unzip();
        sockets.extend(self.door.iter().flat_map(Door::poll_fds));
        waiter.poll(&mut sockets)?;
        let ready: Vec<_> = sockets.iter().map(|socket| !socket.revents().is_empty()).collect();
        if let Some(door) = &mut self.door {
            door.serve(&ready[ranks.len()..], arrivals)?;
        }
        Ok(ranks.into_iter().zip(ready).filter_map(|(rank, ready)| ready.then_some(rank)).collect())
    }

    fn hear(&mut self, rank: usize) -> Result<(), Fault> {
        let Seat { connection: Some(connection), record, is_reading, .. } = &mut self.seats[rank]
        else {
            return Ok(());
        };
        connection.flush();
        let cause = loop {
            match connection.receive() {
                Ok(None) => return Ok(()),
                Ok(Some(Message::Record(bytes))) if record.is_none() => *record = Some(bytes),
                Ok(Some(Message::Received)) => *is_reading = false,
                // Without a record it is about a gather that was answered just in time.
                Ok(Some(Message::OutOfTime)) if record.is_none() => {}
                Ok(Some(Message::OutOfTime)) => {
                    let complete = self.seats.iter().all(|seat| seat.record.is_some());
                    return if complete { Ok(()) } else { Err(self.timeout()) };
                }
                Ok(Some(_)) => break unexpected(),
                Err(cause) => break cause,
            }
        };
        Err(Fault::gone(rank, cause))
    }

    fn seat(&mut self, arrival: Arrival, waiter: &Waiter) -> Result<(), Fault> {
        let Arrival { mut connection, rank, size, heartbeat_ms } = arrival;
        let own_size = self.seats.len();
        let error = match self.seats.get_mut(rank) {
            Some(seat) if size == own_size && !seat.taken => {
                connection.send(Message::Welcome { heartbeat_ms: waiter.heartbeat_ms() }.encode());
                if let Some((door, address)) = self.door.as_mut().zip(connection.local_address()) {
                    door.narrow_to(address);
                }
                seat.taken = true;
                self.pulse.add(seat.connection.insert(connection), heartbeat_ms)?;
                return Ok(());
            }
            Some(_) if size == own_size => {
                BootstrapError::setting("IBCOMM_RANK", format!("two processes claim rank {rank}"))
            }
            seat => {
                seat.into_iter().for_each(|seat| seat.taken = true);
                let reason = format!("is {own_size} on rank 0, but {size} on rank {rank}");
                BootstrapError::setting("IBCOMM_SIZE", reason)
            }
        };
        let fault = Fault::from(error);
        connection.send(Message::Failed(fault.on(0)).encode());
        Err(fault)
    }

    /// Tells every rank that can be reached why the rendezvous failed.
    fn announce(&mut self, fault: &Fault, waiter: &mut Waiter) {
        let notice = Message::Failed(fault.on(0)).encode();
        for mut connection in self.seats.iter_mut().filter_map(|seat| seat.connection.take()) {
            connection.send(notice.clone());
        }
        if matches!(fault.error, BootstrapError::Timeout(_)) {
            return;
        }
        let mut start = Instant::now();
        let mut arrivals = Vec::new();
        while self.seats.iter().any(|seat| !seat.taken)
            && start.elapsed() < LINGER
            && !waiter.expired()
            && self.poll(waiter, &mut arrivals).is_ok()
        {
            for Arrival { mut connection, rank, .. } in arrivals.drain(..) {
                // A rank that was here before has begun its next rendezvous, and will knock again.
                if self.seats.get_mut(rank).is_none_or(|s| !std::mem::replace(&mut s.taken, true)) {
                    connection.send(notice.clone());
                    start = Instant::now();
                }
            }
        }
    }

    fn timeout(&self) -> Fault {
        let mut missing = (0..self.seats.len()).filter(|&rank| self.seats[rank].record.is_none());
        let mut text = format!("{} did not arrive", name_ranks(missing.clone()));
        if let Some(refusal) = self.door.as_ref().and_then(|door| door.refusal) {
            text += &format!("; rank 0 refused a connection because {refusal}");
        }
        Fault::late(missing.next(), text)
    }

    /// The address that ranks connected to, by preference ranks on other hosts.
    fn reached_address(&self) -> Option<IpAddr> {
        self.connections()
            .filter_map(|(_, c)| c.local_address().zip(c.peer_address()))
            .min_by_key(|(local, peer)| (local.is_loopback(), local == peer))
            .map(|(local, _)| local)
    }

    fn connections(&self) -> impl Iterator<Item = (usize, &Connection)> {
        let seats = self.seats.iter().enumerate();
        seats.filter_map(|(rank, seat)| Some((rank, seat.connection.as_ref()?)))
    }

    fn connections_mut(&mut self) -> impl Iterator<Item = &mut Connection> {
        self.seats.iter_mut().filter_map(|seat| seat.connection.as_mut())
    }
}

impl Drop for Root {
    /// A heartbeat that meets a closed TCP socket resets it, which discards what is still unsent.
    fn drop(&mut self) {
        let Some(deadline) = self.delivered_by.filter(|_| !self.pulse.is_inherited()) else {
            return;
        };
        let mut no_hook = || {};
        let mut waiter = Waiter::new(Some(deadline), None, &mut no_hook);
        for rank in 1..self.seats.len() {
            while self.hear(rank).is_ok()
                && let Seat { connection: Some(connection), is_reading: true, .. } =
                    &self.seats[rank]
                && connection.peer_address().is_some()
                && !waiter.expired()
                && waiter.poll(&mut [connection.poll_fd()]).is_ok()
            {}
        }
    }
}

/// "rank 3", or "ranks 1, 4-7", from ascending ranks.
fn name_ranks(ranks: impl Iterator<Item = usize>) -> String {
    const MAX_RUNS: usize = 32;
    let ranks: Vec<_> = ranks.collect();
    let mut runs = ranks.chunk_by(|rank, next| rank + 1 == *next);
    let describe = |run: &[usize]| match run {
        [first, .., last] => format!("{first}-{last}"),
        _ => run[0].to_string(),
    };
    let named = runs.by_ref().take(MAX_RUNS).map(describe).collect::<Vec<_>>().join(", ");
    match (ranks.len(), runs.flatten().count()) {
        (1, _) => format!("rank {named}"),
        (_, 0) => format!("ranks {named}"),
        (_, more) => format!("ranks {named} and {more} more"),
    }
}
