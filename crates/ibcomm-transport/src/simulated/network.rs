//! The clocks, the rails and the queue of events.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, HashMap};

use fastrand::Rng;

use super::channel::{Channel, Message, Read, push_sparingly};
use super::{Conditions, Medium};
use crate::Ticket;

/// A pass over more links than this is slow to simulate, so such a rank takes its news in batches.
const MANY_LINKS: usize = 64;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Event {
    /// The first byte of this channel's next message is at the receiver's rail.
    Reach(u32),
    /// A read of a loan on this channel ends.
    Land(u32),
    /// There is something for this rank to see.
    News(u32),
    Turn(u32),
}

#[derive(Default)]
struct Rank {
    host: usize,
    rail: usize,
    /// Its rail's index among those of all hosts.
    adapter: usize,
    clock: f64,
    links: usize,
    is_asleep: bool,
}

pub(super) struct Network {
    pub(super) conditions: Conditions,
    pub(super) random: Rng,
    pub(super) channels: Vec<Channel>,
    /// For each link that only one end has opened, the first of its two channels.
    half_open: HashMap<(usize, usize), usize>,
    /// By rank and peer, when the next message and the next credit arrive. A rank polls its links
    /// far more often than it uses them, and this keeps its polls within the cache.
    due: Vec<[f64; 2]>,
    ranks: Vec<Rank>,
    /// When each rail is free to send, and to receive.
    adapters: Vec<[f64; 2]>,
    /// By the bits of their times, which sort as the times do.
    events: BinaryHeap<Reverse<(u64, Event)>>,
    running: usize,
    /// How many reads of a loan were refused their confirmation.
    pub(super) spoilt_reads: usize,
}

impl Network {
    pub(super) fn new(places: &[(usize, usize)], conditions: Conditions, seed: u64) -> Self {
        let mut adapters = HashMap::new();
        let rank = |&(host, rail)| {
            let next = adapters.len();
            let adapter = *adapters.entry((host, rail)).or_insert(next);
            Rank { host, rail, adapter, ..Rank::default() }
        };
        Self {
            conditions,
            random: Rng::with_seed(seed),
            channels: Vec::new(),
            half_open: HashMap::new(),
            due: vec![[f64::INFINITY; 2]; places.len().pow(2)],
            ranks: places.iter().map(rank).collect(),
            adapters: vec![[0.0; 2]; adapters.len()],
            events: (0..places.len()).map(|rank| Reverse((0, Event::Turn(rank as u32)))).collect(),
            running: 0,
            spoilt_reads: 0,
        }
    }

    /// The channels to and from `peer`. Their indices differ in the lowest bit.
    pub(super) fn open(&mut self, rank: usize, peer: usize) -> [usize; 2] {
        self.ranks[rank].links += 1;
        if let Some(first) = self.half_open.remove(&(peer, rank)) {
            return [first + 1, first];
        }
        let first = self.channels.len();
        self.half_open.insert((rank, peer), first);
        let channel = |(from, to)| Channel { from, to, ..Channel::default() };
        self.channels.extend([(rank, peer), (peer, rank)].map(channel));
        [first, first + 1]
    }

    /// Whether the rank whose turn it is has a message from `peer`, and whether it has a credit.
    /// The end of the link counts as both.
    pub(super) fn news_from(&self, peer: usize) -> [bool; 2] {
        self.due[self.running * self.ranks.len() + peer].map(|time| time <= self.now())
    }

    /// Must follow every change to the oldest message or debt of a channel.
    pub(super) fn refresh(&mut self, channel: usize) {
        let (Channel { from, to, messages, debts, .. }, ranks) =
            (&self.channels[channel], self.ranks.len());
        let [end, back] = [channel, channel ^ 1].map(|it| self.channels[it].end);
        let [end, back] = [end, back].map(|time| time.unwrap_or(f64::INFINITY));
        self.due[to * ranks + from][0] = messages.front().map_or(end, |it| it.arrival.min(end));
        self.due[from * ranks + to][1] = debts.front().map_or(back, |debt| debt.1.min(back));
    }

    /// Takes in the credits that have arrived, and returns how many have in all.
    pub(super) fn collect_credits(&mut self, channel: usize) -> Ticket {
        let now = self.now();
        self.channels[channel].collect_credits(now);
        self.refresh(channel);
        self.channels[channel].credited
    }

    pub(super) fn is_local(&self, channel: usize) -> bool {
        let Channel { from, to, .. } = self.channels[channel];
        self.ranks[from].host == self.ranks[to].host
    }

    pub(super) fn medium(&self, is_local: bool) -> Medium {
        if is_local { self.conditions.local } else { self.conditions.remote }
    }

    /// The clock of the rank whose turn it is.
    pub(super) fn now(&self) -> f64 {
        self.ranks[self.running].clock
    }

    pub(super) fn spend(&mut self, time: f64) {
        self.ranks[self.running].clock += time;
    }

    /// True now and then, if the network is erratic.
    pub(super) fn misbehaves(&mut self) -> bool {
        self.conditions.is_erratic && self.random.u8(..4) == 0
    }

    /// How long the next crossing of `channel` takes, either way.
    pub(super) fn latency(&mut self, channel: usize) -> f64 {
        let (Channel { from, to, .. }, is_local) =
            (&self.channels[channel], self.is_local(channel));
        let changes_rail = !is_local && self.ranks[*from].rail != self.ranks[*to].rail;
        let detour = if changes_rail { self.conditions.rail_change } else { 0.0 };
        let spread = if self.misbehaves() { 100.0 } else { 0.04 };
        (self.medium(is_local).latency + detour) * (1.0 + spread * self.random.f64())
    }

    fn schedule(&mut self, time: f64, event: Event) {
        self.events.push(Reverse((time.to_bits(), event)));
    }

    /// Makes sure that `rank` has a turn at or after `time`.
    pub(super) fn notify(&mut self, rank: usize, time: f64) {
        self.schedule(time, Event::News(rank as u32));
    }

    pub(super) fn launch(&mut self, channel: usize, mut message: Message) {
        let Channel { from, to, .. } = self.channels[channel];
        let now = self.now();
        let latency = self.latency(channel);
        if self.is_local(channel) {
            message.arrival = now + latency;
            self.notify(to, message.arrival);
        } else {
            let free = &mut self.adapters[self.ranks[from].adapter][0];
            let departure = free.max(now);
            *free = departure + message.len as f64 * self.conditions.remote.byte;
            self.schedule(departure + latency, Event::Reach(channel as u32));
        }
        push_sparingly(&mut self.channels[channel].messages, message);
        self.refresh(channel);
    }

    /// Makes a read of the loan that is next on the channel end later, and returns its ticket.
    pub(super) fn read_later(&mut self, index: usize, source: *const [u8], to: *mut u8) -> Ticket {
        let end = self.now() + self.latency(index);
        self.schedule(end, Event::Land(index as u32));
        let Channel { reads, taken, finished_reads, .. } = &mut self.channels[index];
        reads.push_back(Read { source, target: to, follows: *taken, end, has_landed: false });
        *finished_reads + reads.len() as Ticket
    }

    /// Lets the channel's receiver know that nothing more will be sent.
    pub(super) fn hang_up(&mut self, index: usize) {
        let time = self.now() + self.latency(index);
        let channel = &mut self.channels[index];
        let (receiver, end) = (channel.to, *channel.end.get_or_insert(time));
        self.notify(receiver, end);
        self.refresh(index);
        self.refresh(index ^ 1);
    }

    /// The channel from one rank to another, if either has opened it.
    pub(super) fn find(&self, from: usize, to: usize) -> Option<usize> {
        self.channels.iter().position(|channel| (channel.from, channel.to) == (from, to))
    }

    /// Sends the credits of the messages that the receiver no longer needs.
    pub(super) fn release(&mut self, index: usize) {
        let channel = &self.channels[index];
        let unneeded = channel.reads.front().map_or(channel.taken, |read| read.follows);
        for message in channel.released..unneeded {
            let arrival = self.now() + self.latency(index);
            let channel = &mut self.channels[index];
            channel.debts[(message - channel.credited) as usize].1 = arrival;
            channel.released += 1;
            let sender = channel.from;
            self.notify(sender, arrival);
        }
        self.refresh(index);
    }

    fn reach(&mut self, index: usize, time: f64) {
        let channel = &mut self.channels[index];
        let message = &mut channel.messages[(channel.reached - channel.taken) as usize];
        channel.reached += 1;
        let free = &mut self.adapters[self.ranks[channel.to].adapter][1];
        *free = free.max(time) + message.len as f64 * self.conditions.remote.byte;
        message.arrival = *free;
        let (arrival, news) = (*free, Event::News(channel.to as u32));
        self.schedule(arrival, news);
        self.refresh(index);
    }

    /// When a sleeping rank acts on news that comes `now`. One with many links lets more gather:
    /// for as long as a pass over them takes, or a hundredth of the time so far, or half of the
    /// time for which its rail has enough to send.
    fn waking_time(&self, rank: usize, now: f64) -> f64 {
        let Rank { links, clock, adapter, .. } = self.ranks[rank];
        let round = links as f64 * self.conditions.remote.overhead;
        let backlog = self.adapters[adapter][0] - now - round;
        let delay = (round / 16.0).max(now / 100.0).max(backlog / 2.0);
        clock.max(if links > MANY_LINKS { now + delay } else { now })
    }

    pub(super) fn next_turn(&mut self) -> Option<usize> {
        loop {
            let Reverse((time, event)) = self.events.pop()?;
            let time = f64::from_bits(time);
            match event {
                Event::Reach(channel) => self.reach(channel as usize, time),
                Event::Land(channel) => {
                    let channel = &mut self.channels[channel as usize];
                    channel.land(time, self.conditions.carries_bytes);
                    let reader = channel.to;
                    self.notify(reader, time);
                }
                Event::News(rank) => {
                    if std::mem::take(&mut self.ranks[rank as usize].is_asleep) {
                        self.schedule(self.waking_time(rank as usize, time), Event::Turn(rank));
                    }
                }
                Event::Turn(rank) => {
                    self.running = rank as usize;
                    self.ranks[self.running].clock = time;
                    return Some(self.running);
                }
            }
        }
    }

    pub(super) fn end_turn(&mut self, goes_on: bool) -> f64 {
        self.ranks[self.running].is_asleep = !goes_on;
        if goes_on {
            self.schedule(self.now(), Event::Turn(self.running as u32));
        }
        self.now()
    }
}
