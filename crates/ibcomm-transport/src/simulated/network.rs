//! The clocks, the rails and the queue of events.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, HashMap};

use fastrand::Rng;

use super::channel::{Channel, Message, push_sparingly};
use super::{Conditions, Medium};

/// A pass over very many links is slow to simulate. A rank with more than this many therefore
/// sleeps until an eighth as many things have happened, or all that are under way.
const MANY_LINKS: usize = 64;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Event {
    /// The first byte of this channel's next message is at the receiver's rail.
    Reach(u32),
    /// A message, a credit or the end of a read is there for this rank to see.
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
    /// The news that is under way, and that has come since its last turn.
    awaited: usize,
    unseen: usize,
}

pub(super) struct Network {
    pub(super) conditions: Conditions,
    pub(super) random: Rng,
    pub(super) channels: Vec<Channel>,
    /// For each link that only one end has opened, the first of its two channels.
    half_open: HashMap<(usize, usize), usize>,
    ranks: Vec<Rank>,
    /// When each rail is free to send, and to receive.
    adapters: Vec<[f64; 2]>,
    /// By the bits of their times, which sort as the times do.
    events: BinaryHeap<Reverse<(u64, Event)>>,
    running: usize,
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
            ranks: places.iter().map(rank).collect(),
            adapters: vec![[0.0; 2]; adapters.len()],
            events: (0..places.len()).map(|rank| Reverse((0, Event::Turn(rank as u32)))).collect(),
            running: 0,
        }
    }

    /// The channels to and from `peer`.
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
        self.ranks[rank].awaited += 1;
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
            self.ranks[to].awaited += 1;
            self.schedule(departure + latency, Event::Reach(channel as u32));
        }
        push_sparingly(&mut self.channels[channel].messages, message);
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
    }

    fn reach(&mut self, channel: usize, time: f64) {
        let channel = &mut self.channels[channel];
        let message = &mut channel.messages[(channel.reached - channel.taken) as usize];
        channel.reached += 1;
        let free = &mut self.adapters[self.ranks[channel.to].adapter][1];
        *free = free.max(time) + message.len as f64 * self.conditions.remote.byte;
        message.arrival = *free;
        let (arrival, news) = (*free, Event::News(channel.to as u32));
        self.schedule(arrival, news);
    }

    pub(super) fn next_turn(&mut self) -> Option<usize> {
        loop {
            let Reverse((time, event)) = self.events.pop()?;
            let time = f64::from_bits(time);
            let index = match event {
                Event::Reach(channel) => {
                    self.reach(channel as usize, time);
                    continue;
                }
                Event::News(index) => {
                    let rank = &mut self.ranks[index as usize];
                    (rank.awaited, rank.unseen) = (rank.awaited - 1, rank.unseen + 1);
                    let enough = if rank.links > MANY_LINKS { rank.links / 8 } else { 1 };
                    if !rank.is_asleep || (rank.unseen < enough && rank.awaited > 0) {
                        continue;
                    }
                    rank.is_asleep = false;
                    let busy_until = rank.clock;
                    if busy_until > time {
                        self.schedule(busy_until, Event::Turn(index));
                        continue;
                    }
                    index
                }
                Event::Turn(index) => index,
            };
            self.running = index as usize;
            let rank = &mut self.ranks[self.running];
            (rank.clock, rank.unseen) = (time, 0);
            return Some(self.running);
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
