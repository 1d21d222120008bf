//! What one rank hears from another, and the receives that it is matched with.

use std::collections::{BTreeMap, VecDeque};

use ibcomm_transport::internal::LoopLink;
use ibcomm_transport::{Incoming, Stamp};

use super::frame::{Envelope, Frame};
use super::outbox::Outbox;
use super::{ALLOWANCE, Carrier, Desk, EAGER_BYTES, Letter, broken};
use crate::engine::completion::Notice;
use crate::engine::fault::Fault;
use crate::engine::peers::Slot;
use crate::engine::track::Pass;
use crate::engine::workshop::Admitted;
use crate::trace::Subject;

/// Things in order of arrival, for each tag.
struct ByTag<T>(BTreeMap<(u32, u64), T>);

impl<T> Default for ByTag<T> {
    fn default() -> Self {
        Self(BTreeMap::new())
    }
}

impl<T> ByTag<T> {
    fn take_oldest(&mut self, tag: u32) -> Option<T> {
        let key = *self.0.range((tag, 0)..=(tag, u64::MAX)).next()?.0;
        self.0.remove(&key)
    }
}

/// A message that has come, and is not on the track.
struct Arrival {
    envelope: Envelope,
    number: u64,
    /// Unless it was only announced.
    bytes: Option<Vec<u8>>,
}

#[derive(Default)]
pub(super) struct Inbox {
    unmatched: ByTag<Letter>,
    early: ByTag<Arrival>,
    matched: VecDeque<(Letter, Arrival)>,
    /// Receives whose message has been cleared, oldest first.
    cleared: VecDeque<Letter>,
    carrier: Carrier,
    /// The early message that the track is reading from the link.
    keeping: Option<Arrival>,
    /// The early message that the track is reading in place of the link.
    replay: Slot,
    posted: u64,
    arrived: u64,
    /// How much of its allowance the peer has ever used.
    charged: u64,
}

impl Inbox {
    pub(super) fn post(&mut self, letter: Letter) {
        self.posted += 1;
        match self.early.take_oldest(letter.envelope.tag) {
            Some(arrival) => self.matched.push_back((letter, arrival)),
            None => drop(self.unmatched.0.insert((letter.envelope.tag, self.posted), letter)),
        }
    }

    /// Whether no receive is outstanding. A message may be half kept: the rest stays in the link.
    pub(super) fn is_idle(&self) -> bool {
        !self.awaits_word()
            && self.matched.is_empty()
            && (self.carrier.load.is_none() || self.keeping.is_some())
    }

    fn awaits_word(&self) -> bool {
        !self.unmatched.0.is_empty() || !self.cleared.is_empty()
    }

    pub(super) fn unmatched(&self) -> Option<(Envelope, u64)> {
        self.unmatched.0.values().next().map(|letter| (letter.envelope, self.arrived))
    }

    pub(super) fn advance(
        &mut self,
        peer: usize,
        outbox: &mut Outbox,
        desk: &mut Desk<'_>,
    ) -> Result<Pass, Fault> {
        let moved = self.carrier.load.is_none() && self.begin_next(peer, outbox, desk)?;
        let replay = self.replay.is_some().then_some(&mut self.replay);
        let pass = self.carrier.advance(desk, replay)?;
        if pass == Pass::Finished {
            self.replay = None;
            if let Some(arrival) = self.keeping.take() {
                self.file(arrival);
            }
        }
        Ok(if moved { Pass::Moved } else { pass })
    }

    fn file(&mut self, arrival: Arrival) {
        self.arrived += 1;
        match self.unmatched.take_oldest(arrival.envelope.tag) {
            Some(letter) => self.matched.push_back((letter, arrival)),
            None => drop(self.early.0.insert((arrival.envelope.tag, arrival.number), arrival)),
        }
    }

    /// Takes up the next match or frame, and tells whether there was one.
    fn begin_next(
        &mut self,
        peer: usize,
        outbox: &mut Outbox,
        desk: &mut Desk<'_>,
    ) -> Result<bool, Fault> {
        if let Some((letter, Arrival { envelope, number, bytes })) = self.matched.pop_front() {
            if let Some(bytes) = bytes {
                outbox.freed += envelope.cost();
                self.replay = Some(Box::new(LoopLink::holding(Stamp::default(), bytes)));
                self.carry(letter, envelope, Stamp::default(), desk)?;
            } else {
                let expected = letter.envelope;
                self.cleared.push_back(letter);
                check_fit(envelope, expected)?;
                outbox.clears.push_back(number);
            }
            return Ok(true);
        }
        if !self.awaits_word() && !outbox.awaits_word() {
            return Ok(false);
        }
        let mut exchange = desk.exchange(Stamp::default());
        let Some(Incoming { stamp, len, .. }) = exchange.on(0, |link| link.peek())? else {
            return Ok(false);
        };
        let (frame, refunded) =
            Frame::of(stamp).ok_or_else(|| broken("an unknown kind of frame"))?;
        outbox.refunded = refunded;
        match frame {
            Frame::Eager(envelope) => self.take_eager(peer, envelope, stamp, outbox, desk)?,
            Frame::Data => {
                let letter = self.cleared.pop_front().ok_or_else(|| broken("data came unasked"))?;
                self.carrier.begin(letter, stamp, desk.workshop)?;
            }
            _ if len > 0 => return Err(broken("a frame that should have no bytes")),
            _ if exchange.on(0, |link| link.view())?.is_none() => return Ok(false),
            _ => {
                exchange.on(0, |link| link.consume(0))?;
                match frame {
                    Frame::Announce(envelope) => {
                        self.file(Arrival { envelope, number: self.arrived, bytes: None });
                    }
                    Frame::Clear(number) => outbox.clear(number)?,
                    _ => {}
                }
            }
        }
        Ok(true)
    }

    fn take_eager(
        &mut self,
        peer: usize,
        envelope: Envelope,
        stamp: Stamp,
        outbox: &mut Outbox,
        desk: &mut Desk<'_>,
    ) -> Result<(), Fault> {
        if envelope.bytes > EAGER_BYTES || self.charged + envelope.cost() > outbox.told + ALLOWANCE
        {
            return Err(broken("a message beyond its sender's allowance"));
        }
        self.charged += envelope.cost();
        if let Some(letter) = self.unmatched.take_oldest(envelope.tag) {
            self.arrived += 1;
            outbox.freed += envelope.cost();
            return self.carry(letter, envelope, stamp, desk);
        }
        let mut bytes = vec![0; envelope.bytes];
        let memory = Admitted::Host { starts: [bytes.as_mut_ptr(); 2], bytes: [bytes.len(); 2] };
        let program = desk.planner.message(false, bytes.len(), false);
        self.keeping = Some(Arrival { envelope, number: self.arrived, bytes: Some(bytes) });
        let (memory, notice, subject) = (Some(memory), Notice::Nobody, Subject::default());
        let mut letter = Letter { envelope, program, memory, notice, subject };
        letter.trace("keep for later", peer, desk.workshop);
        self.carry(letter, envelope, stamp, desk)
    }

    fn carry(
        &mut self,
        letter: Letter,
        sent: Envelope,
        stamp: Stamp,
        desk: &mut Desk<'_>,
    ) -> Result<(), Fault> {
        // The letter is on the carrier either way, where a failure will find it.
        let expected = letter.envelope;
        self.carrier.begin(letter, stamp, desk.workshop)?;
        check_fit(sent, expected)
    }

    pub(super) fn into_letters(self) -> impl Iterator<Item = Letter> {
        let (carried, matched) =
            (self.carrier.load.map(|l| l.0), self.matched.into_iter().map(|m| m.0));
        self.unmatched.0.into_values().chain(matched).chain(self.cleared).chain(carried)
    }
}

fn check_fit(sent: Envelope, expected: Envelope) -> Result<(), Fault> {
    if sent == expected { Ok(()) } else { Err(Fault::Misfit { peer: 0, sent, expected }) }
}
