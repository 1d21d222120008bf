//! What surrounds every call: its number, its links, and what happens when it fails.

use std::collections::HashMap;
use std::panic::{self, AssertUnwindSafe};
use std::time::{Duration, Instant};

use ibcomm_bootstrap::WaitHook;
use ibcomm_collectives::internal::{Pipeline, Schedule, Shape};
use ibcomm_transport::internal::PeerFault;
use ibcomm_transport::{LinkError, Stamp};

use super::diagnosis::{self, Waiting};
use super::drive::{Backend, Fault, drive};
use super::peers::{Links, Tidings};
use super::planner::Route;
use super::ranges::{self, Name};
use super::wait::{Patience, Waiter};
use crate::call::{Call, Operation};
use crate::control::Control;
use crate::startup::Member;
use crate::{Error, ErrorKind, Result};

/// How long to wait to hear why a peer has gone. It may only have been the first to give up.
const LONGEST_EXPLANATION: Duration = Duration::from_secs(1);

pub(super) struct Session {
    pub(super) control: Control,
    pub(super) patience: Patience,
    pub(super) tidings: Tidings,
    pipeline: Pipeline,
    /// Point-to-point messages so far, by peer.
    pub(super) sends: HashMap<usize, u64>,
    receives: HashMap<usize, u64>,
}

impl Session {
    /// Returns once this rank's neighbours would notice its death.
    pub(super) fn start(member: Member, hooks: Vec<WaitHook>) -> Result<Self> {
        let (job, started) = (&member.job, Instant::now());
        let is_crowded = job.roster.is_crowded(job.rank);
        let mut patience = Patience {
            hooks,
            timeout: job.settings.timeout,
            is_crowded,
            is_dropping: false,
            hooks_called: started,
        };
        let control = Control::start(member)?;
        let shared = &*control.shared;
        while let Some(peer) = shared.missing_neighbour() {
            shared.check()?;
            if patience.timeout.is_some_and(|timeout| started.elapsed() >= timeout) {
                let message = format!(
                    "{} did not finish starting in time (IBCOMM_TIMEOUT)",
                    shared.job.roster.name(peer)
                );
                return Err(shared.fail(Error::new(ErrorKind::Timeout, message).blaming(peer)));
            }
            patience.call_hooks(Instant::now());
            patience.sleep(shared, Vec::new(), false);
        }
        let (sends, receives) = Default::default();
        Ok(Self {
            control,
            patience,
            tidings: Tidings::default(),
            pipeline: Pipeline::default(),
            sends,
            receives,
        })
    }

    /// Gives a call its number.
    #[inline]
    pub(super) fn begin(&mut self, call: &Call, code: u64) -> Stamp {
        let count = match call.operation {
            Operation::Send { to } => self.sends.entry(to).or_default(),
            Operation::Receive { from } => self.receives.entry(from).or_default(),
            _ => {
                let recorder = &self.control.shared.recorder;
                let stamp = call.stamp(recorder.next_number(), code);
                recorder.record(stamp);
                return stamp;
            }
        };
        *count += 1;
        call.stamp(*count, code)
    }

    /// Uses up a refused collective's number, so that no later call is taken for it.
    #[cold]
    pub(super) fn refuse(&mut self, call: Call, error: Error) -> Error {
        if call.operation.is_collective() {
            let refused = Call::without_data(Operation::Refused);
            self.begin(&refused, refused.code());
        }
        self.control.shared.check().err().unwrap_or(error)
    }

    /// Fails the communicator, since this rank lacks the means for a call that others may be in.
    #[cold]
    pub(super) fn give_up(&mut self, links: &mut Links, error: Error) -> Error {
        let error = self.control.shared.fail(error);
        links.revoke_all();
        error
    }

    /// Waits until the call's links are open, which takes only the peers' control threads.
    #[cold]
    pub(super) fn connect(
        &mut self,
        links: &mut Links,
        route: &Route,
        peers: &[usize],
    ) -> Result<(), Fault> {
        let _range = ranges::enter(Name::Connect);
        let (shared, started) = (&*self.control.shared, Instant::now());
        peers.iter().for_each(|&peer| self.control.open_link(peer, route.channel));
        loop {
            self.tidings.collect(shared);
            links.adopt(&mut self.tidings);
            let mut missing =
                peers.iter().filter(|&&peer| links.of(route.channel)[peer].is_none()).peekable();
            if missing.peek().is_none() {
                return Ok(());
            }
            shared.check()?;
            if let Some((peer, cause)) =
                missing.find_map(|&peer| Some((peer, self.tidings.why_unreachable(peer)?)))
            {
                return Err(Fault::Unreachable(peer, cause.to_owned()));
            }
            if self.patience.timeout.is_some_and(|timeout| started.elapsed() >= timeout) {
                return Err(Fault::Late);
            }
            self.patience.call_hooks(Instant::now());
            self.patience.sleep(shared, Vec::new(), false);
        }
    }

    /// Runs a call. If that fails or panics, nothing touches the call's memory afterwards.
    #[inline]
    pub(super) fn run<'a>(
        &mut self,
        backend: &mut impl Backend<'a>,
        schedule: &Schedule,
        shape: &Shape,
        waiting: Waiting<'_>,
    ) -> Result<(), Fault> {
        let mut waiter = Waiter::new(&self.control, &mut self.patience, &mut self.tidings, waiting);
        let outcome = panic::catch_unwind(AssertUnwindSafe(|| {
            drive(backend, &mut self.pipeline, schedule, shape, &mut waiter)
        }));
        if !matches!(outcome, Ok(Ok(()))) {
            match &outcome {
                Ok(Err(fault)) => self.announce(fault, &waiting),
                _ => self.announce_panic(),
            }
            backend.abandon();
            backend.exchange().links.iter_mut().flatten().for_each(|link| link.revoke());
        }
        outcome.unwrap_or_else(|payload| panic::resume_unwind(payload))
    }

    #[cold]
    pub(super) fn announce_panic(&self) {
        let job = &self.control.shared.job;
        let message = format!("{} panicked", job.roster.name(job.rank));
        self.control.shared.fail(Error::new(ErrorKind::PeerFailed, message).blaming(job.rank));
    }

    /// Fails the communicator, if the fault speaks for itself. This comes before the links are
    /// revoked, so that peers hear the cause before they see its effect.
    #[cold]
    fn announce(&self, fault: &Fault, waiting: &Waiting<'_>) {
        let shared = &*self.control.shared;
        shared.fail(match fault {
            Fault::Known(error) => error.clone(),
            // Only the peer can say what it made of this call.
            Fault::Peer(PeerFault::Stamp(_, theirs)) if waiting.is_overtaken_by(*theirs) => return,
            Fault::Peer(PeerFault::Stamp(peer, theirs)) => {
                diagnosis::mismatch(shared, waiting, *peer, *theirs)
            }
            Fault::Closing(peer) => diagnosis::closed_during(shared, waiting, *peer),
            Fault::Peer(PeerFault::Link(_, LinkError::Device(why))) => {
                Error::new(ErrorKind::Device, why)
            }
            // A dropped communicator stops waiting for its peers, which is no failure.
            Fault::Late if self.patience.is_dropping => return,
            Fault::Late => diagnosis::timed_out(
                shared,
                waiting,
                &self.tidings,
                self.patience.timeout.unwrap_or_default(),
            ),
            Fault::Peer(PeerFault::Link(..)) | Fault::Unreachable(..) => return,
        });
    }

    /// Turns a fault into the call's result, and ends all links.
    #[cold]
    pub(super) fn conclude(
        &mut self,
        links: &mut Links,
        fault: Fault,
        waiting: &Waiting<'_>,
    ) -> Result<()> {
        self.announce(&fault, waiting);
        match fault {
            Fault::Peer(PeerFault::Link(peer, LinkError::Disconnected)) => {
                self.mourn(peer, "the link has ended", waiting)
            }
            Fault::Peer(PeerFault::Stamp(peer, theirs))
                if !self.await_explanation(peer, waiting) =>
            {
                let shared = &*self.control.shared;
                shared.fail(diagnosis::mismatch(shared, waiting, peer, theirs));
            }
            Fault::Unreachable(peer, cause) => self.mourn(peer, &cause, waiting),
            Fault::Peer(PeerFault::Link(peer, why)) if !self.await_explanation(peer, waiting) => {
                let shared = &*self.control.shared;
                let them = shared.job.roster.name(peer);
                shared.fail(
                    Error::transport(format_args!("the link to {them} failed: {why}"))
                        .blaming(peer),
                );
            }
            _ => {}
        }
        links.revoke_all();
        self.control.shared.check()
    }

    /// `peer` seems to have left. To a rank that is closing, that alone is no error.
    fn mourn(&mut self, peer: usize, cause: &str, waiting: &Waiting<'_>) {
        if !self.await_explanation(peer, waiting) && waiting.call.operation != Operation::Close {
            let shared = &*self.control.shared;
            shared.fail(diagnosis::lost(shared, waiting, peer, cause));
        }
    }

    /// Whether the end of the link to `peer` has been accounted for, by a failure or a goodbye.
    fn await_explanation(&mut self, peer: usize, waiting: &Waiting<'_>) -> bool {
        let (shared, started) = (&*self.control.shared, Instant::now());
        let is_closing = waiting.call.operation == Operation::Close;
        self.control.inquire(peer, waiting.number());
        while shared.check().is_ok() && started.elapsed() < LONGEST_EXPLANATION {
            self.tidings.collect(shared);
            if let Some(status) = self.tidings.status(peer) {
                match diagnosis::judge(waiting, peer, status) {
                    Err(fault) => self.announce(&fault, waiting),
                    // It made the same calls, and was dropped before the others had closed.
                    Ok(()) if is_closing && status.latest == Some(waiting.stamp.0) => return true,
                    Ok(()) => {}
                }
            }
            self.patience.sleep(shared, Vec::new(), false);
        }
        shared.check().is_err()
    }
}
