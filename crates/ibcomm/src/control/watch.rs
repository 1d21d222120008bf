//! Noticing that a rank has died or gone silent, and spreading the first failure.
//!
//! Each rank keeps a connection to the ranks at distances 1, 2, 4, … on either side. That is about
//! 2 log₂ p sockets, and news reaches every rank in log₂ p hops, around any few that are dead.

use std::collections::{BTreeSet, HashMap};
use std::io;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::Notify;

use super::protocol::{Message, Request, encode};
use super::socket::{Connection, within};
use super::{News, Shared};
use crate::sync::lock;
use crate::{Error, ErrorKind};

/// Silence is counted in this rank's own ticks, so a job that is suspended as a whole survives.
const TICKS_PER_LIVENESS: u32 = 8;
/// How long a rank that leaves waits for its neighbours to have read that it does.
const LONGEST_GOODBYE: Duration = Duration::from_millis(500);
const KNOCK_PERIOD: Duration = Duration::from_millis(200);

struct Neighbour {
    connection: Arc<Connection>,
    unsent: Vec<u8>,
    silent_ticks: u32,
}

impl Neighbour {
    fn tell(&mut self, frame: &[u8]) {
        self.unsent.extend_from_slice(frame);
        // A broken connection is reported by the task that reads it.
        let written = self.connection.try_write(&self.unsent).unwrap_or(0);
        self.unsent.drain(..written);
    }
}

pub(super) struct Watch {
    /// Neighbours that have not connected yet.
    expected: BTreeSet<usize>,
    connected: HashMap<usize, Neighbour>,
    is_leaving: bool,
    hang_ups: Arc<Notify>,
}

impl Watch {
    pub(super) fn new(rank: usize, size: usize) -> Self {
        let distances = (0..size.next_power_of_two().ilog2()).map(|power| 1 << power);
        let expected =
            distances.flat_map(|d| [(rank + d) % size, (rank + size - d) % size]).collect();
        Self { expected, connected: HashMap::new(), is_leaving: false, hang_ups: Arc::default() }
    }

    pub(super) fn missing(&self) -> Option<usize> {
        self.expected.first().copied()
    }

    pub(super) fn tell_all(&mut self, message: &Message) {
        if let Ok(frame) = encode(message) {
            self.connected.values_mut().for_each(|neighbour| neighbour.tell(&frame));
        }
    }

    /// Sends heartbeats, and returns a neighbour that has been silent for too long.
    fn tick(&mut self) -> Option<usize> {
        self.tell_all(&Message::Heartbeat);
        self.connected.values_mut().for_each(|neighbour| neighbour.silent_ticks += 1);
        let silent = self
            .connected
            .iter()
            .filter(|(_, neighbour)| neighbour.silent_ticks > TICKS_PER_LIVENESS);
        silent.map(|(&peer, _)| peer).min()
    }
}

fn accuse(shared: &Shared, peer: usize, what: impl std::fmt::Display) {
    if !lock(&shared.watch).is_leaving {
        let message = format!("{} {what}", shared.job.roster.name(peer));
        shared.fail(Error::new(ErrorKind::PeerFailed, message).blaming(peer));
    }
}

/// Dials the higher neighbours, looks out for the lower ones, and starts the heartbeat.
pub(super) fn start(shared: &Arc<Shared>) {
    let liveness = shared.job.settings.liveness;
    let expected = lock(&shared.watch).expected.clone();
    for peer in expected {
        let meeting = shared.clone();
        shared.spawn(async move {
            let shared = meeting;
            if let Err(why) = meet(&shared, peer).await {
                let caller = shared.job.roster.name(shared.job.rank);
                accuse(&shared, peer, format_args!("cannot be reached from {caller}: {why}"));
            }
        });
    }
    if let Some(liveness) = liveness {
        shared.spawn(beat(shared.clone(), liveness));
    }
}

async fn meet(shared: &Shared, peer: usize) -> io::Result<()> {
    let dial = |request| {
        within(shared.job.settings.liveness, Connection::dial(&shared.job, peer, request))
    };
    if peer > shared.job.rank {
        listen(shared, dial(Request::Watch).await?, peer).await;
        return Ok(());
    }
    // A neighbour that dies before it has dialled would otherwise only be silent.
    let is_missing = || lock(&shared.watch).expected.contains(&peer);
    loop {
        tokio::time::sleep(KNOCK_PERIOD).await;
        if !is_missing() {
            return Ok(());
        }
        if let Err(why) = dial(Request::Inquiry { number: 0 }).await
            && is_missing()
        {
            return Err(why);
        }
    }
}

async fn beat(shared: Arc<Shared>, liveness: Duration) {
    for ticks in 0.. {
        tokio::time::sleep(liveness / TICKS_PER_LIVENESS).await;
        let mut watch = lock(&shared.watch);
        let silent =
            watch.tick().or(watch.missing().filter(|_| ticks >= u64::from(TICKS_PER_LIVENESS)));
        drop(watch);
        if let Some(peer) = silent {
            let liveness = humantime::format_duration(liveness);
            return accuse(
                &shared,
                peer,
                format_args!("has not answered for {liveness} (IBCOMM_LIVENESS)"),
            );
        }
    }
}

/// Follows one neighbour until it leaves or dies.
pub(super) async fn listen(shared: &Shared, connection: Connection, peer: usize) {
    let connection = Arc::new(connection);
    {
        let mut watch = lock(&shared.watch);
        if !watch.expected.remove(&peer) {
            return;
        }
        let neighbour =
            Neighbour { connection: connection.clone(), unsent: Vec::new(), silent_ticks: 0 };
        watch.connected.insert(peer, neighbour);
        if let Some((_, from_afar)) = shared.failure.get() {
            watch.tell_all(&Message::Failed(from_afar.clone()));
        }
    }
    shared.alarm.ring();
    loop {
        match connection.receive().await {
            Ok(Message::Heartbeat) => {
                lock(&shared.watch)
                    .connected
                    .entry(peer)
                    .and_modify(|neighbour| neighbour.silent_ticks = 0);
            }
            Ok(Message::Failed(error)) => drop(shared.fail(error)),
            Ok(Message::Goodbye(status)) => break shared.publish(News::Status { peer, status }),
            Err(_) => {
                break accuse(shared, peer, "died, or exited without closing its communicator");
            }
        }
    }
    let mut watch = lock(&shared.watch);
    watch.connected.remove(&peer);
    watch.hang_ups.notify_one();
}

/// Says goodbye, and waits for the neighbours to hang up: a reset could discard the goodbye.
pub(super) async fn leave(shared: &Shared) {
    let hang_ups = lock(&shared.watch).hang_ups.clone();
    {
        let mut watch = lock(&shared.watch);
        watch.is_leaving = true;
        for (&peer, neighbour) in &mut watch.connected {
            neighbour
                .tell(&encode(&Message::Goodbye(shared.status_for(peer, 0))).unwrap_or_default());
        }
    }
    let hung_up = async {
        while !lock(&shared.watch).connected.is_empty() {
            hang_ups.notified().await;
        }
    };
    let _ = tokio::time::timeout(LONGEST_GOODBYE, hung_up).await;
    lock(&shared.watch).connected.clear();
}
