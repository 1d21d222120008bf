//! One end of a simulated link.

use std::{ptr, slice};

use rustix::event::PollFd;

use super::Fabric;
use super::channel::{Message, Payload, push_sparingly};
use super::network::Network;
use crate::link::sealed::Sealed;
use crate::{
    DONE, GRAIN, Incoming, Link, LinkCounters, LinkError, LinkKind, Moved, Outgoing, Target, Ticket,
};

pub(super) struct SimulatedLink {
    fabric: Fabric,
    peer: usize,
    outbound: usize,
    inbound: usize,
    is_local: bool,
    /// How many messages have had their credit.
    credited: Ticket,
    counters: LinkCounters,
}

/// All of `len` bytes, or now and then a multiple of a grain.
fn cut(network: &mut Network, len: usize) -> usize {
    match len > GRAIN && network.misbehaves() {
        true => GRAIN * network.random.usize(1..=len / GRAIN),
        false => len,
    }
}

impl SimulatedLink {
    pub(super) fn new(fabric: Fabric, rank: usize, peer: usize) -> Self {
        let mut network = fabric.network();
        let [outbound, inbound] = network.open(rank, peer);
        let is_local = network.is_local(outbound);
        drop(network);
        let counters = LinkCounters::default();
        Self { fabric, peer, outbound, inbound, is_local, credited: 0, counters }
    }

    fn take(&self, network: &mut Network, len: usize) -> Result<(), LinkError> {
        let medium = network.medium(self.is_local);
        network.spend(if self.is_local { len as f64 * medium.byte } else { 0.0 });
        let channel = &mut network.channels[self.inbound];
        let next = channel.messages.front_mut().filter(|next| len <= next.rest().len());
        let next = next.ok_or(LinkError::Protocol("more was consumed than had been viewed"))?;
        if let Payload::Revoked(_) = next.payload {
            network.spoilt_reads += 1;
            return Err(LinkError::Disconnected);
        }
        next.taken += len;
        if channel.messages.pop_front_if(|next| next.taken == next.len).is_some() {
            channel.taken += 1;
            network.spend(medium.overhead);
            network.release(self.inbound);
        }
        Ok(())
    }

    /// Fails if a credit that has not come never will.
    fn await_credit(&self, network: &Network) -> Result<(), LinkError> {
        let is_under_way = network.channels[self.outbound].released > self.credited;
        network.channels[self.inbound].check(network.now(), is_under_way)
    }
}

impl Sealed for SimulatedLink {}

impl Link for SimulatedLink {
    fn kind(&self) -> LinkKind {
        self.fabric.network().medium(self.is_local).kind
    }

    unsafe fn send(&mut self, message: &Outgoing) -> Result<Option<Moved>, LinkError> {
        let network = &mut *self.fabric.network();
        self.credited = network.collect_credits(self.outbound);
        let (medium, channel) = (network.medium(self.is_local), &network.channels[self.outbound]);
        if channel.debts.len() >= medium.slots || channel.owed_bytes >= medium.room {
            return self.await_credit(network).map(|()| None);
        }
        let lends = message.may_lend && message.len >= medium.lends_from;
        let len = cut(network, message.len.min(medium.longest[usize::from(lends)]));
        let payload = match lends {
            true => Payload::Loan(message.start),
            false if !network.conditions.carries_bytes => Payload::Slot(Vec::new()),
            // SAFETY: the caller vouches for the message's bytes.
            false => Payload::Slot(unsafe { slice::from_raw_parts(message.start, len) }.into()),
        };
        let copied = if lends { 0 } else { len };
        network.spend(medium.overhead + copied as f64 * network.conditions.copied_byte);
        let (stamp, arrival) = (message.stamp, f64::INFINITY);
        network.launch(self.outbound, Message { stamp, payload, len, taken: 0, arrival });

        let (channel, room) =
            (&mut network.channels[self.outbound], if self.is_local { copied } else { len });
        push_sparingly(&mut channel.debts, (room, f64::INFINITY));
        channel.owed_bytes += room;
        channel.sent += 1;
        self.counters.messages += 1;
        self.counters.sent_bytes += len as u64;
        self.counters.copied_bytes += copied as u64;
        Ok(Some(Moved { len, ticket: if lends { channel.sent } else { DONE } }))
    }

    fn send_is_done(&mut self, ticket: Ticket) -> Result<bool, LinkError> {
        let mut network = self.fabric.network();
        if let [_, true] = network.news_from(self.peer) {
            self.credited = network.collect_credits(self.outbound);
            if ticket > self.credited {
                self.await_credit(&network)?;
            }
        }
        Ok(ticket <= self.credited)
    }

    fn flush(&mut self) -> Result<bool, LinkError> {
        Ok(true)
    }

    fn peek(&mut self) -> Result<Option<Incoming>, LinkError> {
        let network = self.fabric.network();
        let [true, _] = network.news_from(self.peer) else { return Ok(None) };
        let channel = &network.channels[self.inbound];
        channel.check(network.now(), !channel.messages.is_empty())?;
        let next = channel.next(network.now());
        Ok(next.map(|next| Incoming { stamp: next.stamp, len: next.rest().len() }))
    }

    fn view(&mut self) -> Result<Option<*const [u8]>, LinkError> {
        let network = &mut *self.fabric.network();
        let rest = network.channels[self.inbound].next(network.now()).map(Message::rest);
        Ok(rest.map(|rest| ptr::slice_from_raw_parts(rest.cast(), cut(network, rest.len()))))
    }

    fn consume(&mut self, len: usize) -> Result<(), LinkError> {
        self.take(&mut self.fabric.network(), len)
    }

    unsafe fn read(&mut self, target: &Target) -> Result<Option<Moved>, LinkError> {
        let network = &mut *self.fabric.network();
        let Some(next) = network.channels[self.inbound].next(network.now()) else {
            return Ok(None);
        };
        let (rest, is_lent) = (next.rest(), !matches!(next.payload, Payload::Slot(_)));
        let (len, mut ticket) = (cut(network, rest.len().min(target.len)), DONE);
        if is_lent && network.misbehaves() {
            let source = ptr::slice_from_raw_parts(rest.cast(), len);
            ticket = network.read_later(self.inbound, source, target.start);
        } else if network.conditions.carries_bytes {
            // SAFETY: the caller vouches for the target. The source is the channel's own, or a
            // loan that stands and has had no credit.
            unsafe { ptr::copy_nonoverlapping(rest.cast(), target.start, len) };
        }
        if !is_lent && !self.is_local {
            network.spend(len as f64 * network.conditions.copied_byte);
            self.counters.copied_bytes += len as u64;
        }
        self.take(network, len).map(|()| Some(Moved { len, ticket }))
    }

    fn read_is_done(&mut self, ticket: Ticket) -> Result<bool, LinkError> {
        let network = &mut *self.fabric.network();
        let now = network.now();
        let channel = &mut network.channels[self.inbound];
        channel.check(now, true)?;
        while channel.reads.pop_front_if(|read| read.has_landed).is_some() {
            if channel.is_revoked {
                network.spoilt_reads += 1;
                return Err(LinkError::Disconnected);
            }
            channel.finished_reads += 1;
        }
        let is_done = ticket <= channel.finished_reads;
        network.release(self.inbound);
        Ok(is_done)
    }

    fn arm(&mut self) -> Result<(), LinkError> {
        Ok(())
    }

    fn interest<'a>(&'a self, _: &mut Vec<PollFd<'a>>) {}

    fn disarm(&mut self) -> Result<(), LinkError> {
        Ok(())
    }

    fn revoke(&mut self) {
        let Ok(mut network) = self.fabric.0.lock() else { return };
        network.channels[self.inbound].reads.clear();
        let carries_bytes = network.conditions.carries_bytes;
        network.channels[self.outbound].revoke(carries_bytes);
        if !network.channels[self.outbound].is_cut {
            network.hang_up(self.outbound);
        }
    }

    fn counters(&self) -> LinkCounters {
        self.counters
    }
}

impl Drop for SimulatedLink {
    fn drop(&mut self) {
        self.revoke();
    }
}
