//! What one rank has to say to another.

use std::collections::{BTreeMap, VecDeque};
use std::ptr;

use ibcomm_transport::Outgoing;

use super::frame::{Envelope, Frame};
use super::{ALLOWANCE, Carrier, Desk, EAGER_BYTES, Letter, broken};
use crate::engine::fault::Fault;
use crate::engine::track::Pass;

#[derive(Default)]
pub(super) struct Outbox {
    /// Sends that the peer has not heard of, oldest first.
    unsent: VecDeque<Letter>,
    announced: BTreeMap<u64, Letter>,
    cleared: VecDeque<Letter>,
    carrier: Carrier,
    is_carrying_eager: bool,
    /// The peer's messages that this end must clear.
    pub(super) clears: VecDeque<u64>,
    pub(super) posted: u64,
    /// This end's allowance: how much it has ever used, and the peer has given back.
    charged: u64,
    pub(super) refunded: u64,
    /// The peer's allowance: how much this end has given back, and has said so.
    pub(super) freed: u64,
    pub(super) told: u64,
}

impl Outbox {
    pub(super) fn post(&mut self, letter: Letter) {
        self.posted += 1;
        self.unsent.push_back(letter);
    }

    pub(super) fn is_idle(&self) -> bool {
        self.unsent.is_empty()
            && self.announced.is_empty()
            && self.cleared.is_empty()
            && self.carrier.load.is_none()
    }

    fn can_afford(&self, envelope: &Envelope) -> bool {
        self.charged + envelope.cost() <= self.refunded.saturating_add(ALLOWANCE)
    }

    /// Whether anything that the peer may have said would help.
    pub(super) fn awaits_word(&self) -> bool {
        let lacks_credit = |Letter { envelope, .. }: &Letter| {
            envelope.bytes <= EAGER_BYTES && !self.can_afford(envelope)
        };
        !self.announced.is_empty() || self.unsent.front().is_some_and(lacks_credit)
    }

    pub(super) fn unreceived(&self) -> Option<Envelope> {
        let eager = self.carrier.load.iter().filter(|_| self.is_carrying_eager).map(|load| &load.0);
        self.announced.values().chain(eager).chain(&self.unsent).next().map(|l| l.envelope)
    }

    pub(super) fn clear(&mut self, number: u64) -> Result<(), Fault> {
        let letter = self.announced.remove(&number);
        self.cleared.push_back(letter.ok_or_else(|| broken("an unknown message was cleared"))?);
        Ok(())
    }

    /// Until the inbox `has_heard_all`, the credit that a send lacks may still be in the link.
    pub(super) fn advance(
        &mut self,
        desk: &mut Desk<'_>,
        has_heard_all: bool,
    ) -> Result<Pass, Fault> {
        let moved = self.carrier.load.is_none() && self.begin_next(desk, has_heard_all)?;
        let pass = self.carrier.advance(desk, None)?;
        Ok(if moved { Pass::Moved } else { pass })
    }

    /// Says the next thing, or puts the next bytes on the track, and tells whether it did.
    fn begin_next(&mut self, desk: &mut Desk<'_>, has_heard_all: bool) -> Result<bool, Fault> {
        if let Some(&number) = self.clears.front() {
            let is_said = self.say(Frame::Clear(number), desk)?;
            return Ok(self.clears.pop_front_if(|_| is_said).is_some());
        }
        let (frame, letter) = if let Some(envelope) = self.unsent.front().map(|l| l.envelope) {
            if envelope.bytes > EAGER_BYTES || !self.can_afford(&envelope) {
                if envelope.bytes <= EAGER_BYTES && !has_heard_all {
                    return Ok(false);
                }
                let number = self.posted - self.unsent.len() as u64;
                let is_said = self.say(Frame::Announce(envelope), desk)?;
                self.announced.extend(self.unsent.pop_front_if(|_| is_said).map(|l| (number, l)));
                return Ok(is_said);
            }
            self.charged += envelope.cost();
            (Frame::Eager(envelope), self.unsent.pop_front())
        } else {
            (Frame::Data, self.cleared.pop_front())
        };
        let Some(letter) = letter else {
            if self.freed - self.told >= ALLOWANCE / 2 {
                // Credit is a courtesy: without it the peer announces, and if it has gone, it needs none.
                let _ = self.say(Frame::Credit, desk);
            }
            // A peer that has gone is noticed by whatever waits for its answer.
            let _ = desk.exchange(Default::default()).on(0, |link| link.flush());
            return Ok(false);
        };
        (self.is_carrying_eager, self.told) = (frame != Frame::Data, self.freed);
        self.carrier.begin(letter, frame.stamp(self.freed), desk.workshop)?;
        Ok(true)
    }

    /// Sends a frame that has no bytes, if the link has room.
    fn say(&mut self, frame: Frame, desk: &mut Desk<'_>) -> Result<bool, Fault> {
        let stamp = frame.stamp(self.freed);
        let message = Outgoing::new(stamp, ptr::dangling(), 0);
        // SAFETY: the message has no bytes.
        let is_said = desk.exchange(stamp).on(0, |link| unsafe { link.send(&message) })?.is_some();
        if is_said {
            self.told = self.freed;
        }
        Ok(is_said)
    }

    pub(super) fn into_letters(self) -> impl Iterator<Item = Letter> {
        let carried = self.carrier.load.map(|(letter, _)| letter);
        self.unsent
            .into_iter()
            .chain(self.announced.into_values())
            .chain(self.cleared)
            .chain(carried)
    }
}
