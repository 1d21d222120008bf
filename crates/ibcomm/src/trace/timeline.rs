//! One communicator's tracks. Slices on a track must nest, so whatever can overlap has its own: the
//! collectives, the waits, each lane of the plans, and each message while it is outstanding.

use std::collections::{BTreeSet, HashMap, VecDeque};
use std::sync::Arc;

use ibcomm_collectives::Place;
use ibcomm_collectives::internal::{Action, Lane, Started, Widths};
use ibcomm_transport::Stamp;
use serde_json::json;

use super::event::{Args, Category, Context, Event, Phase, Time};
use super::sink::{Sink, instant, metadata, monotonic};
use crate::call::{Call, Operation, Size};
use crate::order::Address;
use crate::startup::Job;
use crate::{Algorithm, Error};

/// A wait that lasts this long is written before it has ended, since it may never end.
const LONG_WAIT: Time = 5_000_000;

/// What a program is run for.
#[derive(Clone, Copy, Default)]
pub(crate) enum Subject {
    #[default]
    Collective,
    /// The message in this row.
    Message(usize),
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Awaited {
    Peers,
    Links,
    Device,
}

/// A track of steps, which end in the order in which they began.
struct Row {
    tid: u64,
    /// When its last slice ended.
    free_from: Time,
    /// Each with its ticket, or zero if it only waits for those before it.
    unfinished: VecDeque<(u64, Event)>,
}

impl Row {
    fn new(tid: u64) -> Self {
        Self { tid, free_from: 0, unfinished: VecDeque::new() }
    }

    /// Ends the oldest step, and any that only waited for it.
    fn finish(&mut self, sink: &Sink, now: Time) {
        let mut next = self.unfinished.pop_front();
        while let Some((_, step)) = next {
            let ts = step.ts.max(self.free_from);
            // Perfetto would nest slices of no length in each other.
            self.free_from = now.max(ts + 1);
            sink.push(Event { phase: Phase::Whole { dur: self.free_from - ts }, ts, ..step });
            next = self.unfinished.pop_front_if(|(ticket, _)| *ticket == 0);
        }
    }
}

/// A call that has begun: its name, and for a message its peer.
type Open = (&'static str, usize);

struct Wait {
    awaited: Awaited,
    since: Time,
    /// Its beginning, until that has been written.
    unwritten: Option<Event>,
}

pub(crate) struct Timeline {
    sink: Arc<Sink>,
    /// What the names of its tracks begin with.
    label: String,
    calls: u64,
    waits: u64,
    collective: Option<(&'static str, Context)>,
    lanes: HashMap<Lane, Row>,
    messages: Vec<(Row, Option<Open>)>,
    free_rows: BTreeSet<usize>,
    wait: Option<Wait>,
    /// The peers that a collective's steps could not go on without, in this pass.
    blockers: Vec<usize>,
}

impl Awaited {
    fn name(self) -> &'static str {
        match self {
            Self::Peers => "wait",
            Self::Links => "connect",
            Self::Device => "wait for the device",
        }
    }
}

impl Timeline {
    pub(crate) fn of(job: &Job, generation: u64) -> Option<Box<Self>> {
        let sink = job.settings.trace.clone()?;
        let label = match sink.add_communicator() {
            0 => String::new(),
            number => format!("communicator {number}: "),
        };
        let [calls, waits] = ["calls", "waits"].map(|it| sink.add_track(&format!("{label}{it}")));
        // Each rank's name is random, and every rank knows them all. A shrink keeps the names.
        let names = (0..job.size()).map(|rank| job.roster.endpoints(rank).unix as u64);
        let id = names.fold(generation, u64::wrapping_add);
        let about = json!({
            "id": format!("{id:016x}"), "rank": job.rank, "size": job.size(),
            "monotonic_ns": monotonic(),
        });
        sink.push(metadata("ibcomm_communicator", calls, about));
        // However soon the rank is killed, its file says which job it was in.
        sink.write_out();
        let (lanes, messages, free_rows, blockers) = Default::default();
        let (collective, wait) = (None, None);
        Some(Box::new(Self {
            sink,
            label,
            calls,
            waits,
            collective,
            lanes,
            messages,
            free_rows,
            wait,
            blockers,
        }))
    }

    #[cold]
    pub(crate) fn begin_collective(
        &mut self,
        call: Call,
        stamp: Stamp,
        algorithm: Algorithm,
        is_on_device: bool,
    ) {
        let (name, ts) = (Operation::NAMES[call.operation.index()], self.end_wait());
        let context = Context { call: stamp.0[0], algorithm };
        let args = Args::Collective {
            context,
            what: call,
            bytes: if let Size::Bytes(bytes) = call.size { Some(bytes) } else { None },
            memory: memory(is_on_device),
            synchronizes: Call::is_checkpoint(stamp),
        };
        self.collective = Some((name, context));
        self.sink.push(begin(Category::Collective, name, self.calls, ts, args));
    }

    #[cold]
    pub(crate) fn end_collective(&mut self) {
        let now = self.end_wait();
        if let Some((name, _)) = self.collective.take() {
            self.sink.push(end(Category::Collective, name, self.calls, now));
        }
    }

    /// Notes a collective that has to wait for its turn.
    #[cold]
    pub(crate) fn queue(&self, call: Call) {
        let args = json!({ "what": call.to_string() });
        self.sink.push(instant("queued", self.calls, self.sink.now(), args));
    }

    #[cold]
    pub(crate) fn refuse(&self, error: &Error) {
        if !self.sink.is_forked() {
            let args = json!({ "error": error.to_string() });
            self.sink.push(instant("refused", self.calls, self.sink.now(), args));
        }
    }

    #[cold]
    pub(crate) fn begin_message(
        &mut self,
        name: &'static str,
        Address { peer, tag }: Address,
        bytes: usize,
        is_on_device: bool,
    ) -> Subject {
        let index = self.free_rows.pop_first().unwrap_or_else(|| {
            let name = format!("{}messages {}", self.label, self.messages.len() + 1);
            self.messages.push((Row::new(self.sink.add_track(&name)), None));
            self.messages.len() - 1
        });
        let ts = self.end_wait();
        let (row, open) = &mut self.messages[index];
        *open = Some((name, peer));
        let args = Args::Message { peer, tag, bytes, memory: memory(is_on_device) };
        self.sink.push(begin(Category::Message, name, row.tid, ts.max(row.free_from), args));
        Subject::Message(index)
    }

    #[cold]
    pub(crate) fn end_message(&mut self, subject: Subject) {
        let now = self.end_wait();
        if let Subject::Message(index) = subject
            && let (row, open) = &mut self.messages[index]
            && let Some((name, _)) = open.take()
        {
            self.sink.push(end(Category::Message, name, row.tid, now.max(row.free_from)));
            self.free_rows.insert(index);
        }
    }

    /// Call after each pass, with what it waits for if nothing moved, and the peers that it waits
    /// for beside those of a collective's steps.
    #[cold]
    pub(crate) fn end_pass(&mut self, awaited: Option<Awaited>, others: [&[usize]; 2]) {
        if self.wait.as_ref().is_some_and(|wait| Some(wait.awaited) != awaited) {
            self.end_wait();
        }
        match (&mut self.wait, awaited) {
            (Some(Wait { since, unwritten, .. }), _) => {
                let is_long = |_: &mut Event| self.sink.now() - *since >= LONG_WAIT;
                unwritten.take_if(is_long).into_iter().for_each(|event| self.sink.push(event));
            }
            (None, Some(awaited)) => {
                let mut peers = [&self.blockers[..], others[0], others[1]].concat();
                peers.sort_unstable();
                peers.dedup();
                let (since, context) = (self.sink.now(), self.collective.map(|it| it.1));
                let args = Args::Wait { context, peers };
                let event = begin(Category::Wait, awaited.name(), self.waits, since, args);
                self.wait = Some(Wait { awaited, since, unwritten: Some(event) });
            }
            (None, None) => {}
        }
        self.blockers.clear();
    }

    /// Returns the time.
    fn end_wait(&mut self) -> Time {
        let now = self.sink.now();
        self.end_wait_at(now);
        now
    }

    fn end_wait_at(&mut self, now: Time) {
        let Some(Wait { awaited, since, unwritten }) = self.wait.take() else { return };
        self.sink.push(match unwritten {
            Some(event) => {
                Event { phase: Phase::Whole { dur: now.saturating_sub(since) }, ..event }
            }
            None => end(Category::Wait, awaited.name(), self.waits, now),
        });
    }

    /// Ends whatever is under way, and returns once all of it is in the file.
    #[cold]
    pub(crate) fn end(mut self, failure: Option<&Error>) {
        if self.sink.is_forked() {
            return;
        }
        let (now, sink) = (self.end_wait(), &*self.sink);
        for row in self.lanes.values_mut().chain(self.messages.iter_mut().map(|(row, _)| row)) {
            for (_, step) in &mut row.unfinished {
                if let Args::Step { unfinished, .. } = &mut step.args {
                    *unfinished = true;
                }
            }
            while !row.unfinished.is_empty() {
                row.finish(sink, now);
            }
        }
        let now = self.messages.iter().fold(now, |now, (row, _)| now.max(row.free_from));
        let collective = self.collective.map(|(name, _)| (Category::Collective, name, self.calls));
        let messages = self
            .messages
            .iter()
            .filter_map(|(row, open)| open.map(|(name, _)| (Category::Message, name, row.tid)));
        for (cat, name, tid) in messages.chain(collective) {
            let args = Args::Other(json!({ "unfinished": true }));
            sink.push(Event { args, ..end(cat, name, tid, now) });
        }
        match failure {
            Some(error) => sink.push_failure(self.calls, now, error),
            None => sink.push(instant("end", self.calls, now, json!({}))),
        }
        sink.write_out();
    }

    fn row(&mut self, subject: Subject, lane: Lane) -> (&mut Row, &Sink) {
        let row = match subject {
            Subject::Message(index) => &mut self.messages[index].0,
            Subject::Collective => self.lanes.entry(lane).or_insert_with(|| {
                Row::new(self.sink.add_track(&match lane {
                    Lane::To(peer) => format!("{}to rank {peer}", self.label),
                    Lane::From(peer) => format!("{}from rank {peer}", self.label),
                    Lane::Local => format!("{}local", self.label),
                }))
            }),
        };
        (row, &self.sink)
    }
}

/// Watches an executor for one pass.
pub(crate) struct Probe<'a> {
    pub(crate) timeline: &'a mut Timeline,
    pub(crate) subject: Subject,
    pub(crate) widths: &'a Widths,
}

impl Probe<'_> {
    #[cold]
    pub(crate) fn now(&self) -> u64 {
        self.timeline.sink.now()
    }

    /// Notes what came of starting `action` at the time `since`.
    #[cold]
    pub(crate) fn started(&mut self, action: &Action, since: u64, started: Option<Started>) {
        let timeline = &mut *self.timeline;
        let (name, place, peer, sources) = match *action {
            Action::Send { to, from } => ("send", from, Some(to), &[][..]),
            Action::Receive { from, into } => ("receive", into, Some(from), &[][..]),
            Action::Reduce { ref sources, into } => ("reduce", into, None, &sources[..]),
            Action::Copy { into, .. } => ("copy", into, None, &[][..]),
        };
        let peers = peer.into_iter().chain(sources.iter().filter_map(|source| source.peer));
        let Some(Started { len, ticket }) = started else {
            if let Subject::Collective = self.subject {
                timeline.blockers.extend(peers);
            }
            return;
        };
        let now = timeline.sink.now();
        timeline.end_wait_at(since);
        let (context, peers) = match self.subject {
            Subject::Collective => (timeline.collective.map(|it| it.1), Vec::from_iter(peers)),
            // A message's plan calls its peer number zero.
            Subject::Message(index) => {
                (None, Vec::from_iter(timeline.messages[index].1.map(|(_, peer)| peer)))
            }
        };
        let lane = match (action, peers.first()) {
            (Action::Send { .. }, Some(&peer)) => Lane::To(peer),
            (_, Some(&peer)) => Lane::From(peer),
            (_, None) => Lane::Local,
        };
        let width = if place == Place::Partial { self.widths.partial } else { self.widths.element };
        let args = Args::Step { context, peers, bytes: len * width, unfinished: false };
        let (row, sink) = timeline.row(self.subject, lane);
        row.unfinished.push_back((ticket, begin(Category::Step, name, row.tid, since, args)));
        if ticket == 0 && row.unfinished.len() == 1 {
            row.finish(sink, now);
        }
    }

    /// Notes whether the oldest unfinished step on `lane` is done.
    #[cold]
    pub(crate) fn asked(&mut self, lane: Lane, is_done: bool) {
        if is_done {
            let now = self.timeline.end_wait();
            let (row, sink) = self.timeline.row(self.subject, lane);
            row.finish(sink, now);
        } else if let (Subject::Collective, Lane::To(peer) | Lane::From(peer)) =
            (self.subject, lane)
        {
            self.timeline.blockers.push(peer);
        }
    }
}

fn memory(is_on_device: bool) -> &'static str {
    if is_on_device { "device" } else { "host" }
}

fn begin(cat: Category, name: &'static str, tid: u64, ts: Time, args: Args) -> Event {
    Event { phase: Phase::Begin, cat, name, tid, ts, args }
}

fn end(cat: Category, name: &'static str, tid: u64, ts: Time) -> Event {
    Event { phase: Phase::End, cat, name, tid, ts, args: Args::Nothing {} }
}
