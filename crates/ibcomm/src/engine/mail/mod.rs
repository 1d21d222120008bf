//! Point-to-point messages: matching by tag, and flow control.
//!
//! A short message goes at once, within an allowance that bounds what its receiver may have to keep.
//! Any other is announced, and moves only when its receive has been posted. So whatever is at the
//! head of a link can always be taken, and no message holds up another. The bytes themselves are
//! moved by the same tracks as a collective's.

mod frame;
mod inbox;
mod outbox;

use std::slice;

use ibcomm_transport::internal::{Exchange, PeerFault};
use ibcomm_transport::{LinkError, Stamp};

pub(super) use self::frame::Envelope;
#[cfg(any(test, feature = "_fuzz"))]
pub(crate) use self::frame::fuzz_frame;
use self::inbox::Inbox;
use self::outbox::Outbox;
use super::completion::{Notice, Notices};
use super::fault::Fault;
use super::peers::Slot;
use super::planner::{Planner, Program};
use super::track::{Pass, Track};
use super::workshop::{Admitted, Workshop};
use crate::call::Content;
use crate::order::Address;
use crate::trace::Subject;
use crate::{Error, Result};

/// A message up to this size is copied, so that its sender need not wait.
pub const EAGER_BYTES: usize = 32 << 10;
/// The most that a receiver keeps of one peer's messages without a receive for them.
const ALLOWANCE: u64 = 256 << 10;
/// What keeping a message costs, beyond its bytes.
const OVERHEAD: u64 = 128;

impl Envelope {
    pub(super) fn new(tag: u32, content: Content, bytes: usize) -> Self {
        Self { tag, content, bytes }
    }

    fn cost(&self) -> u64 {
        OVERHEAD.saturating_add(self.bytes as u64)
    }
}

/// A send or a receive.
pub(super) struct Letter {
    pub(super) envelope: Envelope,
    pub(super) program: Program,
    /// Until a track has it.
    pub(super) memory: Option<Admitted>,
    pub(super) notice: Notice,
    pub(super) subject: Subject,
}

impl Letter {
    /// Begins its slice in the trace, if there is one.
    #[inline]
    pub(super) fn trace(&mut self, name: &'static str, peer: usize, workshop: &mut Workshop) {
        if let Some(timeline) = &mut workshop.timeline {
            let Envelope { tag, bytes, .. } = self.envelope;
            let is_on_device = self.memory.as_ref().is_some_and(Admitted::is_on_device);
            self.subject = timeline.begin_message(name, Address { peer, tag }, bytes, is_on_device);
        }
    }
}

/// What a mailbox works with.
pub(super) struct Desk<'a> {
    pub(super) link: &'a mut Slot,
    pub(super) planner: &'a Planner,
    pub(super) workshop: &'a mut Workshop,
    pub(super) notices: &'a mut Notices,
}

impl Desk<'_> {
    /// The link, as that of rank zero.
    fn exchange(&mut self, stamp: Stamp) -> Exchange<'_> {
        Exchange::new(slice::from_mut(self.link), stamp)
    }
}

/// One direction's track, and the message that is on it.
#[derive(Default)]
struct Carrier {
    track: Track,
    load: Option<(Letter, Stamp)>,
}

impl Carrier {
    fn begin(&mut self, letter: Letter, stamp: Stamp, workshop: &mut Workshop) -> Result<()> {
        let (letter, _) = self.load.insert((letter, stamp));
        let memory = letter.memory.take().expect("a letter is carried once");
        self.track.subject = letter.subject;
        // SAFETY: whoever posted the letter vouches for its memory until its notice.
        unsafe { self.track.begin(workshop, &letter.program, memory) }
    }

    /// Gives the load a pass, over the desk's link or else `over`.
    fn advance(&mut self, desk: &mut Desk<'_>, over: Option<&mut Slot>) -> Result<Pass, Fault> {
        let Some((letter, stamp)) = &self.load else { return Ok(Pass::Stalled) };
        let exchange = Exchange::new(slice::from_mut(over.unwrap_or(desk.link)), *stamp);
        let pass = self.track.advance(desk.workshop, &letter.program, exchange)?;
        if let Some((letter, _)) = self.load.take_if(|_| pass == Pass::Finished) {
            if let Some(timeline) = &mut desk.workshop.timeline {
                timeline.end_message(letter.subject);
            }
            desk.notices.post(letter.notice, Ok(()));
        }
        Ok(pass)
    }
}

fn broken(rule: &'static str) -> Fault {
    PeerFault::Link(0, LinkError::Protocol(rule)).into()
}

/// What a mailbox waits for.
pub(super) struct Needs {
    /// A send that cannot end unless the peer receives.
    pub(super) send: Option<Envelope>,
    /// A receive that no message has matched, and how many messages have come.
    pub(super) receive: Option<(Envelope, u64)>,
}

/// The messages to and from one rank.
#[derive(Default)]
pub(super) struct Mailbox {
    outbox: Outbox,
    inbox: Inbox,
}

impl Mailbox {
    /// The letter's memory must stay valid, and be left alone, until its notice is posted.
    pub(super) fn post(&mut self, letter: Letter, is_send: bool) {
        if is_send { self.outbox.post(letter) } else { self.inbox.post(letter) }
    }

    pub(super) fn is_idle(&self) -> bool {
        self.outbox.is_idle() && !self.is_receiving()
    }

    pub(super) fn is_receiving(&self) -> bool {
        !self.inbox.is_idle()
    }

    /// How many sends have ever been posted.
    pub(super) fn sends(&self) -> u64 {
        self.outbox.posted
    }

    pub(super) fn needs(&self) -> Needs {
        Needs { send: self.outbox.unreceived(), receive: self.inbox.unmatched() }
    }

    pub(super) fn advance(&mut self, peer: usize, desk: &mut Desk<'_>) -> Result<Pass, Fault> {
        let Self { outbox, inbox } = self;
        // Reading comes first, for the credit that a send may be short of.
        let passes = inbox.advance(peer, outbox, desk).and_then(|inward| {
            Ok(inward.max(outbox.advance(desk, inward == Pass::Stalled)?).min(Pass::Moved))
        });
        passes.map_err(|fault| match fault {
            Fault::Peer(PeerFault::Link(_, why)) => PeerFault::Link(peer, why).into(),
            Fault::Peer(PeerFault::Stamp(..)) => {
                PeerFault::Link(peer, LinkError::Protocol("a message was cut short")).into()
            }
            Fault::Misfit { sent, expected, .. } => Fault::Misfit { peer, sent, expected },
            other => other,
        })
    }

    /// Ends every send and receive. Nothing may be using their memory any more.
    pub(super) fn cancel(self, notices: &mut Notices, error: &Error) {
        for letter in self.outbox.into_letters().chain(self.inbox.into_letters()) {
            notices.post(letter.notice, Err(error.clone()));
        }
    }
}
