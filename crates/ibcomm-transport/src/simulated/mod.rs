//! A network in virtual time, for tests. One thread steps all ranks, in the order of its events.
//!
//! Each rank has a clock, which its own work moves on. A message costs both ends some of that, and
//! between hosts it queues for the sender's rail and then for the receiver's. Times are in
//! nanoseconds.
//!
//! Links end as real ones do. What a rank had put in slots can still be taken after it has gone,
//! while what it had lent turns to garbage, which only its confirmation tells from data.

mod channel;
mod link;
mod network;

use std::sync::{Arc, Mutex, MutexGuard};

use self::link::SimulatedLink;
use self::network::Network;
use crate::{Link, LinkKind};

/// How one kind of link behaves.
#[derive(Clone, Copy, Debug)]
pub struct Medium {
    /// What its links claim to be.
    pub kind: LinkKind,
    /// How long a message's first byte, or a credit, is under way.
    pub latency: f64,
    /// How long a message keeps each end busy.
    pub overhead: f64,
    /// How long a byte occupies a rail in one direction. Within a host it occupies the receiver.
    pub byte: f64,
    /// The most messages without a credit.
    pub slots: usize,
    /// A send waits while this many bytes are without a credit. Loans within a host count nothing.
    pub room: usize,
    /// The longest message that is copied, and the longest that is lent. Multiples of a grain.
    pub longest: [usize; 2],
    /// The shortest message that is lent.
    pub lends_from: usize,
}

/// How a whole network behaves.
#[derive(Clone, Copy, Debug)]
pub struct Conditions {
    /// The links within a host.
    pub local: Medium,
    /// The links between hosts.
    pub remote: Medium,
    /// The latency that is added between rails of different numbers.
    pub rail_change: f64,
    /// The time to copy a byte into or out of a slot.
    pub copied_byte: f64,
    /// Whether to cut messages, hold them up and finish reads late, at random. Otherwise only
    /// latencies vary, by a few percent.
    pub is_erratic: bool,
    /// If not, only lengths travel: no link follows a pointer, and a view must not be read.
    pub carries_bytes: bool,
}

/// A handle to the network. Every rank has its first turn at time zero.
#[derive(Clone)]
pub struct Fabric(Arc<Mutex<Network>>);

impl Fabric {
    /// A network for ranks with these hosts and rails. The same seed gives the same events.
    pub fn new(places: &[(usize, usize)], conditions: Conditions, seed: u64) -> Self {
        Self(Arc::new(Mutex::new(Network::new(places, conditions, seed))))
    }

    fn network(&self) -> MutexGuard<'_, Network> {
        self.0.lock().expect("a panic ends the simulation")
    }

    /// The end that `rank` has of its link with `peer`. It may only be used in that rank's turns.
    pub fn link(&self, rank: usize, peer: usize) -> Box<dyn Link> {
        Box::new(SimulatedLink::new(self.clone(), rank, peer))
    }

    /// The rank whose turn it is, or `None` if nothing more can happen.
    pub fn next_turn(&self) -> Option<usize> {
        self.network().next_turn()
    }

    /// Ends a turn, and returns the rank's clock. Unless it `goes_on`, it sleeps until news comes.
    pub fn end_turn(&self, goes_on: bool) -> f64 {
        self.network().end_turn(goes_on)
    }

    /// Keeps the rank whose turn it is busy.
    pub fn spend(&self, time: f64) {
        self.network().spend(time);
    }

    /// The clock of the rank whose turn it is.
    pub fn now(&self) -> f64 {
        self.network().now()
    }

    /// Makes sure that `rank` has a turn at or after `time`.
    pub fn wake(&self, rank: usize, time: f64) {
        self.network().notify(rank, time);
    }

    /// From now on nothing crosses the link, if it is open. Unless the cut `is_silent`, both ends
    /// soon get an error.
    pub fn cut(&self, rank: usize, peer: usize, is_silent: bool) {
        let mut network = self.network();
        for channel in network.find(rank, peer).into_iter().flat_map(|it| [it, it ^ 1]) {
            network.channels[channel].is_cut = true;
            if !is_silent {
                network.hang_up(channel);
            }
        }
    }

    /// How many messages `rank` has taken from `peer`.
    pub fn taken(&self, rank: usize, peer: usize) -> u64 {
        let network = self.network();
        network.find(peer, rank).map_or(0, |channel| network.channels[channel].taken)
    }

    /// How many reads of a loan were refused their confirmation.
    pub fn spoilt_reads(&self) -> usize {
        self.network().spoilt_reads
    }

    /// Whether every message that was sent has been taken.
    pub fn is_drained(&self) -> bool {
        self.network().channels.iter().all(|channel| channel.messages.is_empty())
    }
}
