//! The connections to a rank's neighbours. They show that a rank has died or gone silent, and spread
//! the first failure and the votes of a shrink.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::io;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::Notify;

use super::contacts::{Contacts, Ending};
use super::protocol::{Message, Request, encode};
use super::shrink::{Ledger, Motion};
use super::socket::{Connection, within};
use super::{News, Shared};
use crate::startup::Job;
use crate::sync::lock;
use crate::{Error, ErrorKind};

/// How long a rank that leaves waits for its neighbours to have read that it does.
const LONGEST_GOODBYE: Duration = Duration::from_millis(500);
const KNOCK_PERIOD: Duration = Duration::from_millis(200);

struct Neighbour {
    connection: Arc<Connection>,
    unsent: Vec<u8>,
    /// A socket gives its error once. If a write has had it, reads see only an end.
    failure: Option<io::ErrorKind>,
}

impl Neighbour {
    fn tell(&mut self, message: &Message) {
        self.unsent.extend(encode(message).unwrap_or_default());
        match self.connection.try_write(&self.unsent).map_err(|why| why.kind()) {
            Ok(written) => drop(self.unsent.drain(..written)),
            Err(io::ErrorKind::WouldBlock | io::ErrorKind::BrokenPipe) => {}
            Err(failure) => _ = self.failure.get_or_insert(failure),
        }
    }
}

pub(super) struct Watch {
    /// Neighbours that have not connected yet.
    expected: BTreeSet<usize>,
    connected: HashMap<usize, Neighbour>,
    pub(super) contacts: Contacts,
    /// The ranks whose silence no further inquiry need look out for: the neighbours, those that
    /// have left, and those that one is asking.
    covered: HashSet<usize>,
    pub(super) ledger: Ledger,
    is_leaving: bool,
    hang_ups: Arc<Notify>,
}

impl Watch {
    pub(super) fn new(job: &Job) -> Self {
        let liveness = job.settings.liveness.or(job.settings.timeout);
        let contacts = Contacts::new(job.rank, job.size(), liveness);
        let (connected, ledger, is_leaving, hang_ups) = Default::default();
        let (expected, covered) =
            (contacts.neighbours().collect(), contacts.neighbours().collect());
        Self { expected, connected, contacts, covered, ledger, is_leaving, hang_ups }
    }

    pub(super) fn missing(&self, besides: Option<usize>) -> Option<usize> {
        self.expected.iter().copied().find(|&peer| Some(peer) != besides)
    }

    /// Whether it falls to the caller to notice that `peer` is silent, until it ends the vigil.
    pub(super) fn begin_vigil(&mut self, peer: usize) -> bool {
        self.covered.insert(peer)
    }

    pub(super) fn end_vigil(&mut self, peer: usize) {
        self.covered.remove(&peer);
    }

    pub(super) fn tell_all(&mut self, message: &Message) {
        self.connected.values_mut().for_each(|neighbour| neighbour.tell(message));
    }

    /// A rank that has said goodbye counts as exited, so it must not vote again.
    pub(super) fn consider(&mut self, motion: &Motion) {
        if !self.is_leaving && self.ledger.consider(motion) {
            self.tell_all(&Message::Votes(self.ledger.votes.clone()));
        }
    }

    fn beat(&mut self) {
        let heeding =
            self.connected.iter_mut().filter(|(peer, _)| self.contacts.is_heeding(**peer));
        heeding.for_each(|(_, neighbour)| neighbour.tell(&Message::Heartbeat));
    }
}

fn accuse(shared: &Shared, peer: usize, what: impl std::fmt::Display) {
    if !lock(&shared.watch).is_leaving {
        let message = format!("{} {what}", shared.job.roster.name(peer));
        shared.fail(Error::new(ErrorKind::PeerFailed, message).blaming(peer));
    }
}

pub(super) fn accuse_of_silence(shared: &Shared, peer: usize) {
    if let Some(limit) = shared.job.settings.liveness.map(humantime::format_duration) {
        accuse(shared, peer, format_args!("has not answered for {limit} (IBCOMM_LIVENESS)"));
    }
}

/// Dials the higher neighbours, looks out for the lower ones, and starts the heartbeat.
pub(super) fn start(shared: &Arc<Shared>) {
    let expected = lock(&shared.watch).expected.clone();
    for peer in expected {
        let meeting = shared.clone();
        shared.spawn(async move {
            let shared = meeting;
            if let Err(why) = meet(&shared, peer).await {
                shared.fail_if_out_of_files(&why, format_args!("connect to rank {peer}"));
                lose(&shared, peer, &why);
            }
        });
    }
    shared.spawn(beat(shared.clone()));
}

fn lose(shared: &Shared, peer: usize, why: &io::Error) {
    use io::ErrorKind::*;
    let mut watch = lock(&shared.watch);
    // Neighbours hang up on a rank that leaves, and live on.
    if watch.is_leaving {
        return;
    }
    let failure = watch.connected.get(&peer).and_then(|neighbour| neighbour.failure);
    let ending = match failure.unwrap_or(why.kind()) {
        UnexpectedEof => Ending::Closed,
        // A Unix socket has delivered whatever was written to it.
        ConnectionReset if shared.job.roster.same_host(shared.job.rank, peer) => Ending::Closed,
        BrokenPipe | ConnectionAborted | ConnectionRefused | ConnectionReset => Ending::Reset,
        _ => Ending::Lost,
    };
    let had_met = !watch.expected.contains(&peer);
    watch.contacts.end(peer, ending);
    drop(watch);
    if had_met && ending != Ending::Lost {
        return accuse(shared, peer, "died, or exited without closing its communicator");
    }
    let caller = shared.job.roster.name(shared.job.rank);
    accuse(shared, peer, format_args!("cannot be reached from {caller}: {why}"));
}

async fn meet(shared: &Shared, peer: usize) -> io::Result<()> {
    let dial =
        |request| within(shared.job.settings.liveness, Connection::dial(shared, peer, request));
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

async fn beat(shared: Arc<Shared>) {
    let period = lock(&shared.watch).contacts.period();
    loop {
        tokio::time::sleep(period).await;
        let mut watch = lock(&shared.watch);
        watch.contacts.tick(shared.failure.get().is_some());
        watch.beat();
        let silent = watch.contacts.silent().next();
        drop(watch);
        silent.into_iter().for_each(|peer| accuse_of_silence(&shared, peer));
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
        let mut neighbour =
            Neighbour { connection: connection.clone(), unsent: Vec::new(), failure: None };
        neighbour.tell(&Message::Votes(watch.ledger.votes.clone()));
        if let Some((_, from_afar)) = shared.failure.get() {
            neighbour.tell(&Message::Failed(from_afar.clone()));
        }
        watch.connected.insert(peer, neighbour);
    }
    shared.alarm.ring();
    loop {
        let message = match connection.receive().await {
            Ok(message) => message,
            Err(why) => break lose(shared, peer, &why),
        };
        lock(&shared.watch).contacts.hear(peer);
        match message {
            Message::Heartbeat => {}
            Message::Failed(error) => drop(shared.fail(error)),
            Message::Votes(votes) => drop(shared.consider(&votes.into())),
            Message::Goodbye(status) => {
                lock(&shared.watch).contacts.end(peer, Ending::Closed);
                break shared.publish(News::Status { peer, status });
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
        (watch.is_leaving, watch.ledger.is_shrinking) = (true, false);
        for (&peer, neighbour) in &mut watch.connected {
            neighbour.tell(&Message::Goodbye(shared.status_for(peer, 0)));
        }
    }
    let is_awaited = || {
        let watch = lock(&shared.watch);
        watch.connected.keys().any(|&peer| !watch.contacts.is_silent(peer))
    };
    let hung_up = async {
        while is_awaited() {
            hang_ups.notified().await;
        }
    };
    let _ = tokio::time::timeout(LONGEST_GOODBYE, hung_up).await;
    lock(&shared.watch).connected.clear();
}
