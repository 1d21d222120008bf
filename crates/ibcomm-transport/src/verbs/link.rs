//! The two halves and their connection, behind the [`Link`] trait.

use std::fmt;

use rustix::event::PollFd;

use super::connection::{Connection, Mode};
use super::inbox::Inbox;
use super::outbox::Outbox;
use super::wire::{Kind, Notice};
use crate::link::sealed::Sealed;
use crate::{Incoming, Link, LinkCounters, LinkError, LinkKind, Moved, Outgoing, Target, Ticket};

/// A link over a reliable connection of InfiniBand or RoCE.
///
/// Revoking or dropping it first waits until the peer's adapter has acknowledged what was sent:
/// one round trip, or at most two seconds if that adapter is silent.
pub struct VerbsLink {
    connection: Connection,
    outbox: Outbox,
    inbox: Inbox,
}

impl VerbsLink {
    pub(super) fn new(connection: Connection, window: usize, max_message: usize) -> Self {
        Self { connection, outbox: Outbox::new(window), inbox: Inbox::new(window, max_message) }
    }

    /// Takes in all that the adapter has finished.
    #[inline]
    fn progress(&mut self) -> Result<(), LinkError> {
        self.connection.poll();
        // Posting can end the connection, and with that bring in more notices, so they come last.
        self.return_credits();
        while let Some(value) = self.connection.next_notice() {
            let notice = Notice::decode(value)?;
            self.outbox.credit(notice.credits)?;
            if notice.kind != Kind::Credits {
                self.inbox.arrive(&self.connection, notice)?;
            }
        }
        self.outbox.retire(&self.connection);
        Ok(())
    }

    #[inline]
    fn return_credits(&mut self) {
        self.inbox.retire(&self.connection);
        if self.inbox.credits_are_due() && self.connection.has_room() {
            self.connection.write_credits(self.inbox.take_credits(), Mode::Quiet);
        }
    }

    /// Tries `step`, and polls the adapter only if the answer would be "not yet".
    #[inline]
    fn attempt<T>(
        &mut self,
        mut step: impl FnMut(&mut Self) -> Option<T>,
    ) -> Result<Option<T>, LinkError> {
        if let Some(answer) = step(self) {
            return Ok(Some(answer));
        }
        self.progress()?;
        match step(self) {
            None => self.connection.check().map(|()| None),
            answer => Ok(answer),
        }
    }

    #[inline]
    fn holds(&mut self, condition: impl Fn(&Self) -> bool) -> Result<bool, LinkError> {
        Ok(self.attempt(|link| condition(link).then_some(()))?.is_some())
    }
}

impl Sealed for VerbsLink {}

impl Link for VerbsLink {
    fn kind(&self) -> LinkKind {
        LinkKind::Verbs
    }

    unsafe fn send(&mut self, message: &Outgoing) -> Result<Option<Moved>, LinkError> {
        self.attempt(|Self { connection, outbox, inbox }| {
            // SAFETY: the caller's promise is the same.
            let moved = unsafe { outbox.send(connection, message, inbox.credits()) }?;
            inbox.take_credits();
            Some(moved)
        })
    }

    fn send_is_done(&mut self, ticket: Ticket) -> Result<bool, LinkError> {
        self.holds(|link| link.outbox.is_done(ticket))
    }

    fn flush(&mut self) -> Result<bool, LinkError> {
        // Frames are with the adapter once they are sent, so only credits can be held up.
        if self.inbox.credits_are_due() {
            self.progress()?;
        }
        match self.connection.check() {
            Ok(()) => Ok(!self.inbox.credits_are_due()),
            // A peer that has left needs nothing more, and neither does one that has everything.
            Err(LinkError::Disconnected) => Ok(true),
            Err(error) => {
                self.progress()?;
                if self.outbox.is_all_credited() { Ok(true) } else { Err(error) }
            }
        }
    }

    fn peek(&mut self) -> Result<Option<Incoming>, LinkError> {
        self.attempt(|link| link.inbox.peek())
    }

    fn view(&mut self) -> Result<Option<*const [u8]>, LinkError> {
        self.attempt(|link| link.inbox.view(&mut link.connection))
    }

    fn consume(&mut self, len: usize) -> Result<(), LinkError> {
        self.inbox.consume(&self.connection, len)?;
        self.return_credits();
        Ok(())
    }

    unsafe fn read(&mut self, target: &Target) -> Result<Option<Moved>, LinkError> {
        // SAFETY: the caller's promise is the same.
        let moved =
            self.attempt(|link| unsafe { link.inbox.read(&mut link.connection, target) })?;
        self.return_credits();
        Ok(moved)
    }

    fn read_is_done(&mut self, ticket: Ticket) -> Result<bool, LinkError> {
        self.holds(|link| link.connection.has_completed(ticket))
    }

    fn arm(&mut self) -> Result<(), LinkError> {
        self.connection.arm();
        self.connection.probe();
        // A loan whose read has just finished must not wait for the end of the sleep.
        self.progress()
    }

    fn interest<'a>(&'a self, fds: &mut Vec<PollFd<'a>>) {
        self.connection.interest(fds);
    }

    fn disarm(&mut self) -> Result<(), LinkError> {
        self.connection.disarm();
        self.progress()
    }

    fn begin_revoke(&mut self, may_linger: bool) {
        self.connection.begin_close(self.inbox.take_credits(), may_linger);
    }

    fn revoke(&mut self) {
        self.connection.close(self.inbox.take_credits());
        self.inbox.discard();
    }

    fn counters(&self) -> LinkCounters {
        self.connection.counters
    }
}

impl Drop for VerbsLink {
    fn drop(&mut self) {
        let LinkCounters { sent_bytes, work_requests, most_in_flight, .. } = self.counters();
        tracing::debug!(sent_bytes, work_requests, most_in_flight, "a verbs link closes");
        self.revoke();
    }
}

impl fmt::Debug for VerbsLink {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("VerbsLink").field(&self.counters()).finish()
    }
}
