//! What happens when a call fails: peers are told, memory is let go, and every call ends.

use std::time::{Duration, Instant};

use ibcomm_transport::LinkError;
use ibcomm_transport::internal::PeerFault;

use super::core::{Core, Queued};
use super::diagnosis::{self, Waiting};
use super::fault::{Fault, Topic};
use crate::call::Operation;
use crate::control::{LONGEST_INQUEST, Stall};
use crate::{Error, ErrorKind};

/// How long to wait to hear why a peer has gone. It may only have been the first to give up.
const LONGEST_EXPLANATION: Duration = Duration::from_secs(1);
/// A link that broke, and did not just end, speaks for itself, unless its peer was dying just then.
const LONGEST_EXCUSE: Duration = Duration::from_millis(250);
const FIRST_INQUIRY_GAP: Duration = Duration::from_millis(10);

impl Core {
    pub(super) fn topics(&self) -> impl Iterator<Item = Topic> {
        let collective = self.current.as_ref().map(|_| Topic::Collective);
        collective.into_iter().chain(self.correspondents.iter().copied().map(Topic::Mail))
    }

    pub(super) fn waiting(&self, topic: Topic) -> Option<Waiting> {
        Some(match topic {
            Topic::Collective => {
                let current = self.current.as_ref()?;
                Waiting::Collective(current.route.clone(), current.stamp)
            }
            Topic::Mail(peer) => Waiting::Mail(peer, self.mailboxes[peer].as_ref()?.needs()),
        })
    }

    /// Fails the communicator on every rank, and returns its first error.
    #[cold]
    pub(super) fn give_up(&mut self, error: Error) -> Error {
        let error = self.control.shared.fail(error);
        self.let_go();
        self.end_all();
        error
    }

    #[cold]
    pub(super) fn announce_panic(&mut self) {
        let job = &self.control.shared.job;
        let message = format!("{} panicked", job.roster.name(job.rank));
        self.give_up(Error::new(ErrorKind::PeerFailed, message).blaming(job.rank));
    }

    #[cold]
    pub(super) fn fail(&mut self, topic: Topic, fault: Fault) {
        let waiting = self.waiting(topic);
        // Peers must hear the cause before they see its effect.
        waiting.iter().for_each(|waiting| self.announce(&fault, waiting));
        self.let_go();
        waiting.into_iter().for_each(|waiting| self.explain(&fault, &waiting));
        self.end_all();
    }

    /// On return, no device, adapter or peer uses any call's memory.
    fn let_go(&mut self) {
        self.has_ended = true;
        self.workshop.abandon();
        // A rank that only stops waiting for the others to close must still deliver its messages.
        match self.control.shared.is_closing() && self.control.shared.check().is_ok() {
            true => self.peers.revoke_all(),
            false => self.peers.sever_all(),
        }
    }

    fn end_all(&mut self) {
        self.trace_end();
        let outcome = self.control.shared.check();
        let error = outcome.clone().err().unwrap_or_else(|| {
            Error::invalid("the communicator was dropped before the call had ended")
        });
        if let Some(current) = self.current.take() {
            let is_close = current.route.call.operation == Operation::Close;
            self.notices.post(current.notice, if is_close { outcome } else { Err(error.clone()) });
        }
        for queued in self.queue.drain(..) {
            if let Queued::Call(.., notice) = queued {
                self.notices.post(notice, Err(error.clone()));
            }
        }
        for mailbox in self.correspondents.drain(..).filter_map(|peer| self.mailboxes[peer].take())
        {
            mailbox.cancel(&mut self.notices, &error);
        }
    }

    /// Fails the communicator, if the fault speaks for itself.
    fn announce(&self, fault: &Fault, waiting: &Waiting) {
        let shared = &*self.control.shared;
        shared.fail(match fault {
            Fault::Known(error) => error.clone(),
            // Only the peer can say what it made of this call, or of those before it.
            Fault::Peer(PeerFault::Stamp(_, theirs))
                if theirs.0[0] > waiting.number() || waiting.differs_only_in_history(*theirs) =>
            {
                return;
            }
            Fault::Peer(PeerFault::Stamp(peer, theirs)) | Fault::History(peer, theirs) => {
                diagnosis::mismatch(shared, waiting, *peer, *theirs)
            }
            Fault::Misfit { peer, sent, expected } => {
                diagnosis::misfit(shared, *peer, sent, expected)
            }
            Fault::Closing(peer) => diagnosis::closed_during(shared, waiting, *peer),
            Fault::Peer(PeerFault::Link(_, LinkError::Device(why))) => {
                Error::new(ErrorKind::Device, why)
            }
            // A dropped communicator stops waiting for its peers, which is no failure.
            Fault::Late(_) if self.patience.is_dropping => return,
            Fault::Late(stall) => self.await_inquest(stall),
            Fault::Peer(PeerFault::Link(..)) | Fault::Unreachable(..) => return,
        });
    }

    /// The error of a timeout. The links stay up meanwhile, or peers would blame this rank.
    fn await_inquest(&self, stall: &Stall) -> Error {
        let (shared, started) = (&self.control.shared, Instant::now());
        shared.hold_inquest(stall.clone(), self.patience.timeout.unwrap_or_default());
        while started.elapsed() < 2 * LONGEST_INQUEST {
            match shared.check() {
                Ok(()) => shared.await_news(),
                Err(error) => return error,
            }
        }
        let me = shared.job.roster.name(shared.job.rank);
        Error::new(
            ErrorKind::Timeout,
            format_args!("{me} reached IBCOMM_TIMEOUT in {}", stall.call),
        )
    }

    /// Fails the communicator for a fault whose cause may lie with a peer, after asking that peer.
    fn explain(&mut self, fault: &Fault, waiting: &Waiting) {
        let (Fault::Peer(PeerFault::Link(peer, _) | PeerFault::Stamp(peer, _))
        | Fault::Unreachable(peer, _)) = *fault
        else {
            return;
        };
        let is_broken = matches!(fault, Fault::Peer(PeerFault::Link(_, why)) if !matches!(why, LinkError::Disconnected));
        let patience = if is_broken { LONGEST_EXCUSE } else { LONGEST_EXPLANATION };
        if self.await_explanation(peer, waiting, patience) {
            return;
        }
        let shared = &*self.control.shared;
        shared.fail(match fault {
            Fault::Peer(PeerFault::Stamp(_, theirs)) => {
                diagnosis::mismatch(shared, waiting, peer, *theirs)
            }
            Fault::Peer(PeerFault::Link(_, why)) if is_broken => {
                let them = shared.job.roster.name(peer);
                Error::transport(format_args!("the link to {them} failed: {why}")).blaming(peer)
            }
            // To a rank that is closing, it is no error that a peer has left.
            _ if waiting.is_close() => return,
            Fault::Unreachable(_, cause) => diagnosis::lost(shared, waiting, peer, cause),
            _ => diagnosis::lost(shared, waiting, peer, "the link has ended"),
        });
    }

    /// Whether the trouble with `peer` has been accounted for, by a failure or a goodbye.
    fn await_explanation(&mut self, peer: usize, waiting: &Waiting, limit: Duration) -> bool {
        let (shared, started) = (&*self.control.shared, Instant::now());
        let mut next_inquiry = Duration::ZERO;
        while shared.check().is_ok() && started.elapsed() < limit {
            if started.elapsed() >= next_inquiry {
                next_inquiry = 2 * started.elapsed() + FIRST_INQUIRY_GAP;
                self.control.inquire(peer, waiting.number());
            }
            self.peers.collect(shared);
            if let Some(status) = self.peers.status(peer) {
                // Until it has closed, it may only be asking another rank what went wrong.
                let last_number = status.latest.filter(|_| status.has_closed).map(|stamp| stamp[0]);
                match diagnosis::judge(&shared.recorder, waiting, peer, status) {
                    Err(fault) => self.announce(&fault, waiting),
                    // It made the same calls, and was dropped before the others had closed.
                    Ok(()) if waiting.is_close() && last_number == Some(waiting.number()) => {
                        return true;
                    }
                    Ok(()) => {}
                }
            }
            shared.await_news();
        }
        shared.check().is_err()
    }
}
