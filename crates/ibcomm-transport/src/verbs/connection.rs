//! A queue pair's bookkeeping: what is outstanding, and how it ends.
//!
//! A failure is recorded, not returned. It surfaces when a caller would otherwise be told "not
//! yet", so that all that arrived before it can be taken, and a lost credit fails nobody.

use std::collections::VecDeque;
use std::error::Error;
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use ibcomm_verbs::{
    CompletionChannel, CompletionQueue, Completions, Endpoint, Operation, QueuePair, Remote,
    Request, RequestError, Service, Span, VerbsError,
};
use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::io::Errno;
use rustix::net::{RecvFlags, Shutdown};

use super::memory::LinkMemory;
use super::wire::{Kind, Notice};
use crate::link::LinkSocket;
use crate::{LinkCounters, LinkError};

/// The id of every receive. Requests of the send queue are numbered from 1.
const RECEIVE: u64 = 0;
/// Receives are posted again this many at a time.
const RECEIVE_BATCH: usize = 16;
/// The most RDMA reads in flight.
pub(super) const MAX_READS: usize = 16;
/// The longest wait for the peer's adapter to acknowledge the last writes.
const LONGEST_LINGER: Duration = Duration::from_secs(2);
/// The longest wait for this end's adapter to flush.
const LONGEST_DRAIN: Duration = Duration::from_secs(1);
/// How often an end that sleeps checks that the peer's adapter still answers.
const PROBE_PERIOD: Duration = Duration::from_secs(1);

#[derive(Clone, Copy)]
pub(super) struct Depths {
    pub sends: usize,
    pub receives: usize,
}

impl Depths {
    /// A peer can send a window of frames, and as many notices of credits, before it must wait.
    pub fn for_window(window: usize) -> Self {
        Self { sends: 2 * window, receives: 2 * window + RECEIVE_BATCH }
    }
}

pub(super) struct Queues {
    /// Declared before the memory, which the adapter may use until this is dropped.
    pair: Option<QueuePair>,
    completions: CompletionQueue,
    channel: CompletionChannel,
    pub memory: LinkMemory,
    depths: Depths,
}

impl Queues {
    pub fn new(
        mut pair: QueuePair,
        completions: CompletionQueue,
        channel: CompletionChannel,
        memory: LinkMemory,
        depths: Depths,
    ) -> Result<Self, VerbsError> {
        pair.post_empty_receives(RECEIVE, depths.receives)?;
        Ok(Self { pair: Some(pair), completions, channel, memory, depths })
    }

    pub fn connect(&mut self, peer: &Endpoint, service: Service) -> Result<(), VerbsError> {
        self.pair.as_mut().map_or(Ok(()), |pair| pair.connect(peer, service))
    }
}

enum Ending {
    Gone,
    Protocol(&'static str),
    Fault(Arc<dyn Error + Send + Sync>),
}

/// How a request is posted.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Mode {
    /// Copied into the request. A completion is asked for only now and then.
    Inline,
    /// A completion is asked for only now and then.
    Quiet,
    Signalled,
}

pub(super) struct Connection {
    queues: Queues,
    socket: LinkSocket,
    peer_slots: Remote,
    room: Completions,
    /// Immediate values that have arrived.
    notices: VecDeque<u32>,
    /// The number of the last request posted.
    posted: u64,
    /// Requests up to this one have succeeded.
    completed: u64,
    /// The signalled requests that have no completion yet, good or bad.
    signalled: VecDeque<u64>,
    last_signalled: u64,
    last_write: u64,
    receives: usize,
    ending: Option<Ending>,
    /// The failed request that caused any others, as far as is known.
    failure: Option<RequestError>,
    next_probe: Instant,
    /// Set once the farewell is posted.
    linger_until: Option<Instant>,
    /// Set once the queue pair has been stopped.
    drain_until: Option<Instant>,
    pub counters: LinkCounters,
}

impl Connection {
    pub fn new(queues: Queues, peer_slots: Remote, socket: LinkSocket) -> Self {
        let Depths { sends, receives } = queues.depths;
        Self {
            queues,
            socket,
            peer_slots,
            room: Completions::new(),
            notices: VecDeque::with_capacity(receives),
            posted: 0,
            completed: 0,
            signalled: VecDeque::with_capacity(sends),
            last_signalled: 0,
            last_write: 0,
            receives,
            ending: None,
            failure: None,
            next_probe: Instant::now() + PROBE_PERIOD,
            linger_until: None,
            drain_until: None,
            counters: LinkCounters::default(),
        }
    }

    #[inline]
    pub fn memory(&self) -> &LinkMemory {
        &self.queues.memory
    }

    #[inline]
    pub fn inline_bytes(&self) -> usize {
        self.queues.pair.as_ref().map_or(0, QueuePair::inline_bytes)
    }

    #[inline]
    pub fn has_completed(&self, request: u64) -> bool {
        request <= self.completed
    }

    #[inline]
    pub fn has_ended(&self) -> bool {
        self.ending.is_some()
    }

    /// The error that stands in for "not yet", once nothing more can come.
    #[inline]
    pub fn check(&self) -> Result<(), LinkError> {
        match &self.ending {
            None => Ok(()),
            Some(Ending::Gone) => Err(LinkError::Disconnected),
            Some(Ending::Protocol(what)) => Err(LinkError::Protocol(what)),
            Some(Ending::Fault(cause)) => Err(LinkError::Adapter(Box::new(cause.clone()))),
        }
    }

    /// Whether a request can be posted. One place is kept for the farewell.
    #[inline]
    pub fn has_room(&self) -> bool {
        !self.has_ended() && self.posted - self.completed + 1 < self.queues.depths.sends as u64
    }

    /// Posts a write to the peer's slots, and returns its number unless the connection ended.
    ///
    /// # Safety
    ///
    /// As for [`QueuePair::post`].
    #[inline]
    pub unsafe fn write(&mut self, notice: Notice, spans: &[Span], mode: Mode) -> Option<u64> {
        let address = self.peer_slots.address.wrapping_add(notice.offset as u64);
        let to = Remote { address, ..self.peer_slots };
        let operation = Operation::WriteWithImmediate(to, notice.encode());
        // SAFETY: the caller vouches for the spans.
        self.last_write = unsafe { self.post(operation, spans, mode) }?;
        Some(self.last_write)
    }

    pub fn write_credits(&mut self, credits: usize, mode: Mode) {
        // SAFETY: it names no memory.
        unsafe { self.write(Notice { kind: Kind::Credits, offset: 0, credits }, &[], mode) };
    }

    /// Posts an RDMA read, and returns its number unless the connection ended.
    ///
    /// # Safety
    ///
    /// As for [`QueuePair::post`].
    pub unsafe fn read(&mut self, from: Remote, into: Span) -> Option<u64> {
        // SAFETY: the caller vouches for the span.
        unsafe { self.post(Operation::Read(from), &[into], Mode::Signalled) }
    }

    #[inline]
    unsafe fn post(&mut self, operation: Operation, spans: &[Span], mode: Mode) -> Option<u64> {
        let number = self.posted + 1;
        let mut request = Request::new(number, operation, spans);
        request.inline = mode == Mode::Inline;
        request.signalled = mode == Mode::Signalled
            || number - self.last_signalled >= self.queues.depths.sends as u64 / 4;
        // SAFETY: the caller vouches for the spans.
        if let Err(error) = unsafe { self.queues.pair.as_mut()?.post(&request) } {
            self.fail(Arc::new(error));
            return None;
        }
        self.posted = number;
        self.counters.work_requests += 1;
        // Earlier unsignalled requests are not counted: they have probably long finished.
        let in_flight = self.signalled.len() as u64 + 1;
        self.counters.most_in_flight = self.counters.most_in_flight.max(in_flight);
        if request.signalled {
            self.last_signalled = number;
            self.signalled.push_back(number);
        }
        Some(number)
    }

    /// Takes in every completion.
    #[inline]
    pub fn poll(&mut self) {
        if self.has_ended() {
            return;
        }
        if let Err(cause) = self.collect() {
            return self.fail(cause);
        }
        let spent = self.queues.depths.receives - self.receives;
        if spent >= RECEIVE_BATCH
            && let Some(pair) = &mut self.queues.pair
        {
            match pair.post_empty_receives(RECEIVE, spent) {
                Ok(()) => self.receives += spent,
                Err(error) => self.fail(Arc::new(error)),
            }
        }
    }

    #[inline]
    pub fn next_notice(&mut self) -> Option<u32> {
        self.notices.pop_front()
    }

    /// Empties the completion queue, and returns the failure that caused any others.
    fn collect(&mut self) -> Result<(), Arc<dyn Error + Send + Sync>> {
        loop {
            let batch = self.queues.completions.poll(&mut self.room);
            let batch = batch.map_err(|error| Arc::new(error) as Arc<dyn Error + Send + Sync>)?;
            for completion in batch {
                let id = completion.id();
                if id == RECEIVE {
                    self.receives = self.receives.saturating_sub(1);
                } else {
                    self.signalled.pop_front_if(|first| *first == id);
                }
                match completion.status() {
                    // A send with no immediate value becomes a notice that doesn't decode.
                    Ok(()) if id == RECEIVE => {
                        self.notices.push_back(completion.immediate().unwrap_or(u32::MAX));
                    }
                    Ok(()) => self.completed = id,
                    Err(error) if self.failure.is_none_or(|first| first.is_flush()) => {
                        self.failure = Some(error);
                    }
                    Err(_) => {}
                }
            }
            if batch.len() < Completions::CAPACITY {
                return self.failure.map_or(Ok(()), |failure| Err(Arc::new(failure)));
            }
        }
    }

    pub fn arm(&mut self) {
        if let Err(error) = self.queues.completions.arm() {
            self.fail(Arc::new(error));
        }
    }

    /// Writes no bytes to the peer now and then, which its adapter acknowledges by itself.
    ///
    /// Only a request can find out that the network is cut or the peer's queue pair has failed. The
    /// peer's own may fail unseen, since a send does not wait for its acknowledgement.
    pub fn probe(&mut self) {
        let now = Instant::now();
        if now >= self.next_probe && self.signalled.is_empty() && self.has_room() {
            self.next_probe = now + PROBE_PERIOD;
            // The counters are of what calls cost.
            let counters = self.counters;
            // SAFETY: it names no memory.
            unsafe { self.post(Operation::Write(self.peer_slots), &[], Mode::Signalled) };
            self.counters = counters;
        }
    }

    pub fn interest<'a>(&'a self, fds: &mut Vec<PollFd<'a>>) {
        fds.push(PollFd::new(&self.queues.channel, PollFlags::IN));
        // A closed socket stays readable, and would keep the sleeper from sleeping on other links.
        if !self.has_ended() {
            fds.push(PollFd::new(&self.socket, PollFlags::IN));
        }
    }

    pub fn disarm(&mut self) {
        if !self.has_ended()
            && let Some(ending) = self.socket_ending()
        {
            self.end(ending);
        }
        if let Err(error) = self.queues.channel.clear() {
            self.fail(Arc::new(error));
        }
    }

    fn socket_ending(&self) -> Option<Ending> {
        match rustix::net::recv(&self.socket, &mut [0], RecvFlags::DONTWAIT | RecvFlags::PEEK) {
            Err(Errno::AGAIN | Errno::INTR) => None,
            Ok((0, _)) | Err(_) => Some(Ending::Gone),
            Ok(_) => Some(Ending::Protocol("bytes on a verbs link's socket")),
        }
    }

    /// A request that fails because the peer has left is no fault of the adapter's.
    #[cold]
    fn fail(&mut self, cause: Arc<dyn Error + Send + Sync>) {
        self.end(self.socket_ending().unwrap_or(Ending::Fault(cause)));
        // The receives may be flushed before the request that was at fault completes.
        if let Some(Ending::Fault(cause)) = &mut self.ending
            && let Some(failure) = self.failure.filter(|failure| !failure.is_flush())
        {
            *cause = Arc::new(failure);
        }
    }

    /// Moves the queue pair to the error state, without waiting for its requests to be flushed.
    fn stop(&mut self, ending: Ending) -> Instant {
        self.ending.get_or_insert(ending);
        *self.drain_until.get_or_insert_with(|| {
            let flushes = self.queues.pair.as_mut().is_some_and(|pair| pair.fail().is_ok());
            Instant::now() + if flushes { LONGEST_DRAIN } else { Duration::ZERO }
        })
    }

    /// Stops the queue pair, and takes in all that reached it. The adapter then neither serves the
    /// peer nor touches any memory.
    fn end(&mut self, ending: Ending) {
        let deadline = self.stop(ending);
        while self.queues.pair.is_some() {
            // Failures are what is expected now.
            let _ = self.collect();
            if (self.receives == 0 && self.signalled.is_empty()) || Instant::now() >= deadline {
                // Soundness rests on this, not on the flush: the driver returns only once the
                // adapter has let go of the queue pair, or has itself been reset or removed.
                self.queues.pair = None;
            } else {
                thread::yield_now();
            }
        }
    }

    /// Does the part of [`close`](Self::close) that needs no waiting, and starts its clocks.
    pub fn begin_close(&mut self, credits: usize, may_linger: bool) {
        if !may_linger {
            self.hang_up();
        } else if !self.has_ended()
            && self.linger_until.is_none()
            && (credits > 0 || !self.has_completed(self.last_write))
        {
            self.write_credits(credits, Mode::Signalled);
            self.linger_until = Some(Instant::now() + LONGEST_LINGER);
        }
    }

    /// Returns the last `credits`, lets what was written arrive, and ends the connection.
    ///
    /// Waiting here is what lets a send return without waiting for its acknowledgement.
    pub fn close(&mut self, credits: usize) {
        self.begin_close(credits, true);
        if let Some(deadline) = self.linger_until.filter(|_| !self.has_ended()) {
            self.linger(deadline);
        }
        self.hang_up();
        self.end(Ending::Gone);
        self.notices.clear();
    }

    fn hang_up(&mut self) {
        // Duplicates of the socket may stay open, so closing it would not tell the peer.
        let _ = rustix::net::shutdown(&self.socket, Shutdown::Write);
        self.stop(Ending::Gone);
    }

    fn linger(&mut self, deadline: Instant) {
        loop {
            self.arm();
            self.poll();
            let left = deadline.saturating_duration_since(Instant::now());
            if self.has_ended() || self.has_completed(self.last_write) || left.is_zero() {
                return;
            }
            let mut fds = Vec::new();
            self.interest(&mut fds);
            let _ = rustix::event::poll(&mut fds, Timespec::try_from(left).ok().as_ref());
            self.disarm();
        }
    }
}
