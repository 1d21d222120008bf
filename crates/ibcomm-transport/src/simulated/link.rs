//! One end of a simulated link.

use std::{ptr, slice};

use rustix::event::PollFd;

use super::Fabric;
use super::channel::{Message, Payload, Read, push_sparingly};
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
        next.ok_or(LinkError::Protocol("more was consumed than had been viewed"))?.taken += len;
        if channel.messages.pop_front_if(|next| next.taken == next.len).is_some() {
            channel.taken += 1;
            network.spend(medium.overhead);
            network.release(self.inbound);
        }
        Ok(())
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
            return Ok(None);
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
        }
        Ok(ticket <= self.credited)
    }

    fn flush(&mut self) -> Result<bool, LinkError> {
        Ok(true)
    }

    fn peek(&mut self) -> Result<Option<Incoming>, LinkError> {
        let network = self.fabric.network();
        let [true, _] = network.news_from(self.peer) else { return Ok(None) };
        let next = network.channels[self.inbound].next(network.now());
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
        let (rest, is_lent) = (next.rest(), matches!(next.payload, Payload::Loan(_)));
        let (len, mut ticket) = (cut(network, rest.len().min(target.len)), DONE);
        if is_lent && network.misbehaves() {
            let end = network.now() + network.latency(self.inbound);
            let channel = &mut network.channels[self.inbound];
            let source = ptr::slice_from_raw_parts(rest.cast(), len);
            let read = Read { source, target: target.start, follows: channel.taken, end };
            channel.reads.push_back(read);
            ticket = channel.finished_reads + channel.reads.len() as Ticket;
            let reader = channel.to;
            network.notify(reader, end);
        } else if network.conditions.carries_bytes {
            // SAFETY: the caller vouches for the target. The source is a slot, or a loan that has
            // had no credit.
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
        let (now, carries_bytes) = (network.now(), network.conditions.carries_bytes);
        let channel = &mut network.channels[self.inbound];
        let stands = !channel.is_revoked;
        while let Some(read) = channel.reads.pop_front_if(|read| read.end <= now && stands) {
            channel.finished_reads += 1;
            let Read { source, target, .. } = read;
            if carries_bytes {
                // SAFETY: `read`'s caller vouches for the target until now, and the loan has had
                // no credit.
                unsafe { ptr::copy_nonoverlapping(source.cast(), target, source.len()) };
            }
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

    /// Whatever was under way is lost. The peer is not told, and waits.
    fn revoke(&mut self) {
        let Ok(mut network) = self.fabric.0.lock() else { return };
        network.channels[self.inbound].reads.clear();
        network.channels[self.outbound].is_revoked = true;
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
