//! After a timeout: following who waits for whom, to the rank that is really behind.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Write;
use std::io::ErrorKind::ConnectionRefused;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use tokio::task::JoinSet;
use tokio::time::{Instant, timeout_at};

use super::Shared;
use super::protocol::Request;
use super::shrink::list;
use super::socket::{Connection, within};
use crate::sync::lock;
use crate::{Error, ErrorKind};

pub(crate) const LONGEST_INQUEST: Duration = Duration::from_secs(4);
/// For one rank's answer.
const PATIENCE: Duration = Duration::from_secs(1);
const MOST_OPEN_QUESTIONS: usize = 64;

/// A wait that has gone on for a while.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Stall {
    pub(crate) call: String,
    /// The ranks that it may be waiting for, each with the number of the collective, if it is one.
    pub(crate) needs: Vec<(usize, Option<u64>)>,
    pub(crate) is_for_device: bool,
}

/// What a rank is doing, and what it has done.
#[derive(Debug, Serialize, Deserialize)]
pub(super) struct Report {
    /// The numbers of the last collective that it began, and of the last that it finished.
    begun: u64,
    finished: u64,
    stall: Option<Stall>,
    /// From its flight recorder.
    recent: Vec<(String, Duration)>,
}

impl Report {
    /// Whether the trail ends at this rank.
    fn waits_for_nobody(&self) -> bool {
        self.stall.as_ref().is_none_or(|stall| stall.is_for_device)
    }

    fn state(&self) -> String {
        match (&self.stall, self.recent.last()) {
            (Some(Stall { call, is_for_device: true, .. }), _) => {
                format!("is in {call}, where it waits for work on its device")
            }
            (Some(Stall { call, needs, .. }), _) => {
                format!("is in {call}, where it waits for {}", list(needs.iter().map(|it| it.0)))
            }
            (None, _) if self.begun > self.finished => format!("is in call {}", self.begun),
            (None, Some((call, _))) => format!("has made no call since {call}"),
            (None, None) => "has made no call yet".to_owned(),
        }
    }
}

impl Shared {
    pub(super) fn report(&self) -> Report {
        Report {
            finished: self.recorder.finished(),
            begun: self.recorder.latest().map_or(0, |stamp| stamp.0[0]),
            stall: lock(&self.stall).clone(),
            recent: self.recorder.recent(),
        }
    }

    /// Fails the communicator within [`LONGEST_INQUEST`], since `own` has lasted for `limit`.
    pub(crate) fn hold_inquest(self: &Arc<Self>, own: Stall, limit: Duration) {
        let shared = self.clone();
        self.spawn(async move {
            let mut trail =
                Trail::new(shared.job.rank, Report { stall: Some(own), ..shared.report() });
            trail.follow(&shared).await;
            shared.fail(trail.verdict(|rank| shared.job.roster.name(rank), limit));
        });
    }
}

struct Trail {
    rank: usize,
    /// The ranks that have been asked. One that has not answered has no report.
    reports: BTreeMap<usize, Option<Report>>,
    /// Those among them that had long enough to answer, and have not left.
    mute: BTreeSet<usize>,
}

impl Trail {
    fn new(rank: usize, own: Report) -> Self {
        Self { rank, reports: BTreeMap::from([(rank, Some(own))]), mute: BTreeSet::new() }
    }

    /// Asks ever further, until it has found a rank that waits for nobody.
    async fn follow(&mut self, shared: &Arc<Shared>) {
        let (deadline, mut questions) = (Instant::now() + LONGEST_INQUEST, JoinSet::new());
        let mut unasked: Vec<usize> = self.needs_of(self.rank).map(|(peer, _)| peer).collect();
        loop {
            while questions.len() < MOST_OPEN_QUESTIONS
                && let Some(peer) = unasked.pop()
            {
                if shared.job.link_to(peer).is_some() && !self.reports.contains_key(&peer) {
                    self.reports.insert(peer, None);
                    let shared = shared.clone();
                    let question = async move {
                        Connection::dial(&shared, peer, Request::Report).await?.receive().await
                    };
                    questions.spawn(async move { (peer, within(Some(PATIENCE), question).await) });
                }
            }
            let Ok(Some(Ok((peer, answer)))) = timeout_at(deadline, questions.join_next()).await
            else {
                return;
            };
            let report: Report = match answer {
                Ok(report) => report,
                Err(why) => {
                    self.mute.extend((why.kind() != ConnectionRefused).then_some(peer));
                    continue;
                }
            };
            let may_be_behind = report.waits_for_nobody();
            self.reports.insert(peer, Some(report));
            if may_be_behind && self.awaited().contains_key(&peer) {
                return;
            }
            unasked.extend(self.needs_of(peer).map(|(peer, _)| peer));
        }
    }

    fn report(&self, rank: usize) -> Option<&Report> {
        self.reports.get(&rank)?.as_ref()
    }

    fn needs_of(&self, rank: usize) -> impl Iterator<Item = (usize, Option<u64>)> {
        let stall = self.report(rank).and_then(|report| report.stall.as_ref());
        stall.into_iter().flat_map(|stall| stall.needs.iter().copied())
    }

    /// The ranks that this one waits for, at any remove, each with the rank that waits for it.
    fn awaited(&self) -> BTreeMap<usize, usize> {
        let (mut awaited, mut waiters) = (BTreeMap::new(), vec![self.rank]);
        while !waiters.is_empty() {
            for waiter in std::mem::take(&mut waiters) {
                for (peer, number) in self.needs_of(waiter) {
                    let finished = self.report(peer).map(|report| report.finished);
                    let has_done_its_part = number.is_some() && finished >= number;
                    let is_new = peer != self.rank && !awaited.contains_key(&peer);
                    if is_new
                        && !has_done_its_part
                        && (finished.is_some() || self.mute.contains(&peer))
                    {
                        awaited.insert(peer, waiter);
                        waiters.push(peer);
                    }
                }
            }
        }
        awaited
    }

    fn verdict(&self, name: impl Fn(usize) -> String, limit: Duration) -> Error {
        let (me, limit) = (name(self.rank), humantime::format_duration(limit));
        let own = self.report(self.rank).and_then(|report| report.stall.as_ref());
        let call = own.map_or("a call", |stall| &stall.call);
        let mut text = format!("{me} waited {limit} (IBCOMM_TIMEOUT) in {call}");
        let awaited = self.awaited();
        // A rank that is doing something else, or else a mute one, or else the least advanced.
        let suspicion = |&peer: &usize| match self.report(peer) {
            Some(report) if report.waits_for_nobody() => (0, report.begun),
            None => (1, 0),
            Some(report) => (2, report.begun),
        };
        let behind = match awaited.keys().copied().min_by_key(suspicion) {
            _ if own.is_some_and(|stall| stall.is_for_device) => {
                text.push_str(", for work on its own device");
                Some(self.rank)
            }
            Some(peer) => {
                let state = self.report(peer).map_or("does not answer".to_owned(), Report::state);
                let waiter = awaited[&peer];
                let _ = write!(text, ", for {}, which {state}", name(peer));
                if waiter != self.rank {
                    let _ = write!(text, "\nthe wait goes through {}", name(waiter));
                }
                Some(peer)
            }
            None => {
                let peers = list(self.needs_of(self.rank).map(|(peer, _)| peer));
                let _ = write!(text, ", which {peers} had finished: is the network losing data?");
                None
            }
        };
        for rank in behind.filter(|&rank| rank != self.rank).into_iter().chain([self.rank]) {
            let recent = self.report(rank).map_or(&[][..], |report| &report.recent);
            if !recent.is_empty() {
                let _ = write!(text, "\nthe last calls of rank {rank}:");
            }
            for (call, age) in recent {
                let _ = write!(text, "\n  {:.2} s ago: {call}", age.as_secs_f64());
            }
        }
        let error = Error::new(ErrorKind::Timeout, text);
        behind.into_iter().fold(error, Error::blaming)
    }
}
