//! Rank 0's side of the rendezvous.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::Records;
use super::connection::Connection;
use super::door::{Arrival, Door, open_files_limit, too_few_files};
use super::message::{Failure, Message, unexpected};
use super::place::Place;
use super::wait::Waiter;
use crate::{BootstrapError, Token};

/// How long rank 0 stays after a failure, to tell ranks that are still on their way.
const LINGER: Duration = Duration::from_secs(1);

pub struct Root {
    /// Open until all ranks have come.
    door: Option<Door>,
    /// By rank; rank 0's own never has a connection.
    seats: Vec<Seat>,
    address: Option<IpAddr>,
}

#[derive(Default)]
struct Seat {
    taken: bool,
    connection: Option<Connection>,
    /// Its record for the gather that has not been answered yet.
    record: Option<Vec<u8>>,
}

impl Root {
    pub fn open(
        place: &Place,
        token: Token,
        size: usize,
        waiter: &mut Waiter,
    ) -> Result<Root, BootstrapError> {
        let door = Door::new(place.listen(waiter)?, token, size);
        let mut seats: Vec<_> = (0..size).map(|_| Seat::default()).collect();
        seats[0].taken = true;
        Ok(Root { door: Some(door), seats, address: None })
    }

    pub fn local_address(&self) -> Option<IpAddr> {
        self.address
    }

    pub fn gather(
        &mut self,
        record: &[u8],
        waiter: &mut Waiter,
    ) -> Result<Records, BootstrapError> {
        self.seats[0].record = Some(record.to_vec());
        self.collect(waiter)
            .and_then(|()| self.answer(waiter))
            .inspect_err(|error| self.announce(error, waiter))
    }

    /// Waits for every rank's record.
    fn collect(&mut self, waiter: &mut Waiter) -> Result<(), BootstrapError> {
        if self.seats.len() as u64 >= open_files_limit() {
            return Err(too_few_files(self.seats.len()));
        }
        while self.seats.iter().any(|seat| seat.record.is_none()) {
            let mut arrivals = Vec::new();
            let ready = self.poll(waiter, &mut arrivals)?;
            // Departures first: a rank that left and came again is no second claim to its seat.
            ready.into_iter().try_for_each(|rank| self.hear(rank))?;
            let mut outcome = Ok(());
            for arrival in arrivals {
                outcome = outcome.and(self.seat(arrival));
            }
            outcome?;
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
    fn answer(&mut self, waiter: &mut Waiter) -> Result<Records, BootstrapError> {
        let records: Records =
            self.seats.iter_mut().filter_map(|seat| seat.record.take()).collect();
        let end = Message::Gathered { root_address: self.address };
        let messages = records.iter().cloned().map(Message::Record).chain([end]);
        let frames: Arc<[u8]> = messages.map(|m| m.encode()).collect::<Vec<_>>().concat().into();
        self.connections_mut().for_each(|connection| connection.send(frames.clone()));
        loop {
            // Ranks that have their answer may leave, or go on, so only the others are watched.
            let unsent: Vec<_> = self.connections().filter(|(_, c)| !c.is_flushed()).collect();
            if unsent.is_empty() {
                return Ok(records);
            } else if waiter.expired() {
                let ranks = name_ranks(unsent.iter().map(|(rank, _)| *rank));
                return Err(BootstrapError::Timeout(format!("{ranks} stopped reading")));
            }
            waiter.poll(&mut unsent.iter().map(|(_, c)| c.poll_fd()).collect::<Vec<_>>())?;
            self.connections_mut().for_each(Connection::flush);
        }
    }

    /// Serves the door, and returns the seated ranks whose sockets are ready.
    fn poll(
        &mut self,
        waiter: &mut Waiter,
        arrivals: &mut Vec<Arrival>,
    ) -> Result<Vec<usize>, BootstrapError> {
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

    fn hear(&mut self, rank: usize) -> Result<(), BootstrapError> {
        let Seat { connection: Some(connection), record, .. } = &mut self.seats[rank] else {
            return Ok(());
        };
        connection.flush();
        let cause = loop {
            match connection.receive() {
                Ok(None) => return Ok(()),
                Ok(Some(Message::Record(bytes))) if record.is_none() => *record = Some(bytes),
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
        Err(BootstrapError::PeerFailed(format!("rank {rank} died or gave up ({cause})")))
    }

    fn seat(&mut self, arrival: Arrival) -> Result<(), BootstrapError> {
        let Arrival { mut connection, rank, size } = arrival;
        let own_size = self.seats.len();
        let error = match self.seats.get_mut(rank) {
            Some(seat) if size == own_size && !seat.taken => {
                connection.send(Message::Welcome.encode());
                *seat = Seat { taken: true, connection: Some(connection), record: None };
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
        connection.send(Message::Failed(Failure::of(0, &error)).encode());
        Err(error)
    }

    /// Tells every rank that can be reached why the rendezvous failed.
    fn announce(&mut self, error: &BootstrapError, waiter: &mut Waiter) {
        let notice = Message::Failed(Failure::of(0, error)).encode();
        for mut connection in self.seats.iter_mut().filter_map(|seat| seat.connection.take()) {
            connection.send(notice.clone());
        }
        if matches!(error, BootstrapError::Timeout(_)) {
            return;
        }
        let start = Instant::now();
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
                }
            }
        }
    }

    fn timeout(&self) -> BootstrapError {
        let missing = (0..self.seats.len()).filter(|&rank| self.seats[rank].record.is_none());
        let mut text = format!("{} did not arrive", name_ranks(missing));
        if let Some(refusal) = self.door.as_ref().and_then(|door| door.refusal) {
            text += &format!("; rank 0 refused a connection because {refusal}");
        }
        BootstrapError::Timeout(text)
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
