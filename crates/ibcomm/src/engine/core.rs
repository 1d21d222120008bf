//! The state of a communicator's calls. One thread at a time drives it, a pass at a time.
//!
//! Collectives run one after the other, in the order in which they came. Messages run beside them.

use std::collections::VecDeque;
use std::panic::{self, AssertUnwindSafe};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use ibcomm_collectives::Algorithm;
use ibcomm_staging::internal::{Role, Stage};
use ibcomm_transport::Stamp;
use ibcomm_transport::internal::Exchange;

use super::completion::{Notice, Notices};
use super::fault::{Fault, Topic};
use super::mail::{Desk, EAGER_BYTES, Envelope, Letter, Mailbox};
use super::peers::Peers;
use super::planner::{Planner, Route};
use super::ranges::{self, Name, Other, Span};
use super::track::{Pass, Track};
use super::wait::{Hooks, Patience};
use super::workshop::{Admitted, Refusal, Workshop};
use crate::call::{Call, Operation};
use crate::control::{Channel, Control};
use crate::geometry::check_rank;
use crate::order::{Address, Counts, Operands, Task};
use crate::trace::{Awaited, Subject, Timeline};
use crate::{Error, Result, Stats};

/// A collective that waits for its turn.
pub(super) enum Queued {
    Call(Arc<Route>, Admitted, Notice),
    /// It only uses up its number, so that no later call is taken for it.
    Refused,
}

/// The collective that is on the track.
pub(super) struct Current {
    pub(super) route: Arc<Route>,
    pub(super) stamp: Stamp,
    pub(super) notice: Notice,
    connecting: Option<Span>,
    _range: Option<Span>,
}

pub(super) struct Core {
    pub(super) control: Control,
    pub(super) peers: Peers,
    pub(super) patience: Patience,
    pub(super) workshop: Workshop,
    pub(super) notices: Notices,
    planner: Planner,
    pub(super) queue: VecDeque<Queued>,
    pub(super) current: Option<Current>,
    track: Track,
    /// By rank, from the first message on.
    pub(super) mailboxes: Vec<Option<Box<Mailbox>>>,
    /// The ranks whose mailboxes are not idle.
    pub(super) correspondents: Vec<usize>,
    last_algorithm: Option<Algorithm>,
    /// Whether the links have been revoked.
    pub(super) has_ended: bool,
}

impl Core {
    pub(super) fn new(control: Control, hooks: Hooks) -> Self {
        let job = &control.shared.job;
        let (layout, model) = job.roster.layout();
        let mut workshop = Workshop::new(job.pool.clone(), job.settings.stage);
        workshop.timeline = Timeline::of(job, control.shared.generation);
        Self {
            peers: Peers::new(job.size()),
            patience: Patience::new(job, hooks),
            workshop,
            notices: Notices::new(),
            planner: Planner::new(job.rank, layout, model, job.settings.plans),
            queue: VecDeque::new(),
            current: None,
            track: Track::default(),
            mailboxes: Vec::new(),
            correspondents: Vec::new(),
            last_algorithm: None,
            has_ended: false,
            control,
        }
    }

    #[inline]
    pub(super) fn is_idle(&self) -> bool {
        self.current.is_none() && self.correspondents.is_empty()
    }

    pub(super) fn stats(&self) -> Stats {
        let pool = self.control.shared.job.pool.stats();
        let mut stats = Stats {
            last_algorithm: self.last_algorithm,
            registrations: pool.registrations,
            pool_bytes: pool.held,
            device_lent_bytes: self.workshop.stages.iter().map(Stage::lent_bytes).sum(),
            ..Stats::default()
        };
        for link in self.peers.all_links().map(|link| link.counters()) {
            stats.links += 1;
            stats.messages += link.messages;
            stats.sent_bytes += link.sent_bytes;
            stats.copied_bytes += link.copied_bytes;
            stats.work_requests += link.work_requests;
            stats.most_in_flight = stats.most_in_flight.max(link.most_in_flight);
        }
        stats
    }

    /// Takes a call on, unless it is refused. Each of its [parts](Task::parts) then gets a notice.
    ///
    /// # Safety
    ///
    /// The operands' stream must be live during this call, and until the notice if that is the
    /// caller's. Their memory must be valid and left alone until the last notice: readable, and the
    /// output writable too if the task writes it.
    #[inline]
    pub(super) unsafe fn submit(
        &mut self,
        task: Task<'_>,
        operands: Result<Operands>,
        notice: Notice,
    ) -> Result<()> {
        self.control.shared.check().inspect_err(|_| self.trace_end())?;
        self.patience.note_progress();
        // SAFETY: the caller's promise.
        let taken = operands.map_err(Refusal::from).and_then(|operands| unsafe {
            match task {
                Task::Collective(operation, counts) => {
                    self.submit_collective(operation, counts, &operands, notice)
                }
                Task::Messages { to, from } => self.submit_messages([to, from], &operands, notice),
            }
        });
        taken.map_err(|refusal| self.refuse(task, refusal))
    }

    #[cold]
    fn refuse(&mut self, task: Task<'_>, refusal: Refusal) -> Error {
        match refusal {
            Refusal::Fatal(error) => self.give_up(error),
            Refusal::Argument(error) => {
                self.workshop.timeline.iter().for_each(|timeline| timeline.refuse(&error));
                if let Task::Collective(..) = task {
                    self.queue.push_back(Queued::Refused);
                    self.take_next();
                }
                error
            }
        }
    }

    #[inline]
    unsafe fn submit_collective(
        &mut self,
        operation: Operation,
        counts: Counts<'_>,
        operands: &Operands,
        notice: Notice,
    ) -> Result<(), Refusal> {
        let route = self.planner.route(operation, counts, operands)?;
        let is_blocking = matches!(notice, Notice::Caller);
        // SAFETY: `submit`'s caller vouches for the stream.
        let memory = unsafe {
            self.workshop.admit(operands, &route.program, Role::Collectives, is_blocking)
        }?;
        self.last_algorithm = Some(route.algorithm);
        match self.current {
            None => self.begin(route, memory, notice),
            Some(_) => {
                self.workshop.timeline.iter().for_each(|timeline| timeline.queue(route.call));
                self.queue.push_back(Queued::Call(route, memory, notice));
            }
        }
        Ok(())
    }

    /// Posts both the send and the receive, or neither.
    unsafe fn submit_messages(
        &mut self,
        addresses: [Option<Address>; 2],
        operands: &Operands,
        notice: Notice,
    ) -> Result<(), Refusal> {
        let ranks = self.control.shared.job.size();
        self.planner.check_chunk(operands.element.content)?;
        if addresses.iter().all(Option::is_some) && operands.in_place && operands.bytes[0] > 0 {
            return Err(Error::invalid("a sendrecv cannot receive into what it sends").into());
        }
        let mut letters = [None, None];
        for (which, address) in addresses.into_iter().enumerate() {
            let Some(address @ Address { peer, tag }) = address else { continue };
            check_rank(peer, ranks)?;
            let (is_send, bytes) = (which == 0, operands.bytes[which]);
            let program = self.planner.message(is_send, bytes, bytes > EAGER_BYTES);
            let role = if is_send { Role::Sending(peer) } else { Role::Receiving(peer) };
            // SAFETY: `submit`'s caller vouches for the stream.
            let memory =
                unsafe { self.workshop.admit(&operands.only(which), &program, role, false) }?;
            let content = operands.element.content;
            self.control.shared.recorder.record_message(is_send, address, content, bytes);
            let envelope = Envelope::new(tag, content, bytes);
            let (memory, notice, subject) = (Some(memory), notice.clone(), Subject::default());
            let letter = Letter { envelope, program, memory, notice, subject };
            letters[which] = Some((peer, letter, is_send));
        }
        self.mailboxes.resize_with(ranks, || None);
        for (peer, mut letter, is_send) in letters.into_iter().flatten() {
            letter.trace(if is_send { "send" } else { "recv" }, peer, &mut self.workshop);
            let mailbox = self.mailboxes[peer].get_or_insert_default();
            self.correspondents.extend(mailbox.is_idle().then_some(peer));
            mailbox.post(letter, is_send);
        }
        Ok(())
    }

    /// Gives a collective its number, and puts it on the track.
    #[inline(always)]
    fn begin(&mut self, route: Arc<Route>, memory: Admitted, notice: Notice) {
        let stamp = self.control.shared.recorder.record_next(route.stamp);
        if let Some(timeline) = &mut self.workshop.timeline {
            timeline.begin_collective(route.call, stamp, route.algorithm, memory.is_on_device());
        }
        // A blocking call has a range on its own thread.
        let name = Name::Collective(route.call.operation);
        let _range = (!matches!(notice, Notice::Caller)).then(|| ranges::span(name));
        let current =
            self.current.insert(Current { route, stamp, notice, connecting: None, _range });
        // SAFETY: `submit`'s caller vouches for the memory until the notice, and a failure abandons
        // the workshop and revokes the links before it posts that.
        let begun = unsafe { self.track.begin(&mut self.workshop, &current.route.program, memory) };
        if let Err(error) = begun {
            self.give_up(error);
        }
    }

    #[inline(never)]
    fn take_next(&mut self) {
        while self.current.is_none()
            && let Some(next) = self.queue.pop_front()
        {
            match next {
                Queued::Call(route, memory, notice) => self.begin(route, memory, notice),
                Queued::Refused => {
                    let refused = Call::without_data(Operation::Refused);
                    self.control.shared.recorder.record_next(refused.stamp(0));
                    self.control.shared.recorder.record_end();
                }
            }
        }
    }

    /// Gives every call that is under way one pass. A fault ends them all.
    #[inline]
    pub(super) fn advance(&mut self) -> Pass {
        let pass = self.guarded(|core| {
            let mut pass = core.advance_collective().map_err(|fault| (Topic::Collective, fault))?;
            if !core.correspondents.is_empty() {
                pass = pass.max(core.advance_mail()?);
            }
            Ok(pass)
        });
        let pass = pass.unwrap_or_else(|(topic, fault)| {
            self.fail(topic, fault);
            Pass::Moved
        });
        if pass >= Pass::Moved {
            self.patience.note_progress();
        } else {
            self.patience.idle_pass = pass;
        }
        if self.workshop.timeline.is_some() {
            self.trace_pass(pass);
        }
        pass
    }

    #[cold]
    fn trace_pass(&mut self, pass: Pass) {
        let connecting = self.current.as_ref().filter(|current| current.connecting.is_some());
        let unlinked = connecting.map(|current| current.route.program.cached.schedule.peers());
        let awaited = match pass {
            Pass::Stalled if unlinked.is_some() => Some(Awaited::Links),
            Pass::Stalled if !self.is_idle() => Some(Awaited::Peers),
            Pass::Polling => Some(Awaited::Device),
            _ => None,
        };
        if let Some(timeline) = &mut self.workshop.timeline {
            timeline.end_pass(awaited, [unlinked.unwrap_or_default(), &self.correspondents]);
        }
    }

    /// Ends the communicator's trace, with its error if it has failed, and writes it out.
    #[cold]
    pub(super) fn trace_end(&mut self) {
        if let Some(timeline) = self.workshop.timeline.take() {
            timeline.end(self.control.shared.check().err().as_ref());
        }
    }

    /// If `work` panics, nothing touches any call's memory by the time that the panic goes on.
    #[inline]
    pub(super) fn guarded<T>(&mut self, work: impl FnOnce(&mut Self) -> T) -> T {
        panic::catch_unwind(AssertUnwindSafe(|| work(self))).unwrap_or_else(|payload| {
            self.announce_panic();
            panic::resume_unwind(payload)
        })
    }

    #[inline]
    fn advance_collective(&mut self) -> Result<Pass, Fault> {
        let Some(Current { route, stamp, connecting, .. }) = &mut self.current else {
            return Ok(Pass::Stalled);
        };
        let cached = &*route.program.cached;
        if !cached.is_linked.load(Relaxed) {
            connecting.get_or_insert_with(|| ranges::span(Other::Connect));
            if !self.peers.connect(&self.control, Channel::Collective, cached.schedule.peers())? {
                return Ok(Pass::Stalled);
            }
            cached.is_linked.store(true, Relaxed);
            *connecting = None;
        }
        let mut exchange = Exchange::new(self.peers.links(Channel::Collective), *stamp);
        exchange.pair_offsets = route.pair_offsets.as_deref();
        let pass = self.track.advance(&mut self.workshop, &route.program, exchange)?;
        if pass == Pass::Finished {
            self.control.shared.recorder.record_end();
            if let Some(timeline) = &mut self.workshop.timeline {
                timeline.end_collective();
            }
            if let Some(finished) = self.current.take() {
                self.notices.post(finished.notice, Ok(()));
                self.planner.take_back(finished.route);
            }
            if !self.queue.is_empty() {
                self.take_next();
            }
        }
        Ok(pass)
    }

    fn advance_mail(&mut self) -> Result<Pass, (Topic, Fault)> {
        let mut most = Pass::Stalled;
        for index in (0..self.correspondents.len()).rev() {
            let peer = self.correspondents[index];
            let at_fault = |fault| (Topic::Mail(peer), fault);
            let channel = Channel::PointToPoint;
            if self.peers.link(channel, peer).is_none()
                && !self.peers.connect(&self.control, channel, &[peer]).map_err(at_fault)?
            {
                continue;
            }
            let Some(mailbox) = &mut self.mailboxes[peer] else { continue };
            let Self { planner, workshop, notices, .. } = self;
            let link = &mut self.peers.links(channel)[peer];
            let mut desk = Desk { link, planner, workshop, notices };
            most = most.max(mailbox.advance(peer, &mut desk).map_err(at_fault)?);
            if mailbox.is_idle() {
                self.correspondents.swap_remove(index);
            }
        }
        Ok(most)
    }

    /// Says goodbye, ends the links and frees the devices' memory. No call may be under way.
    pub(super) fn dissolve(mut self) {
        self.trace_end();
        let Self { control, mut peers, workshop, .. } = self;
        // The goodbye goes first, so that peers know why their links end.
        drop(control);
        peers.revoke_all();
        Stage::retire(workshop.stages, peers.into_links());
    }
}
