//! Adds up an algorithm's longest path and its busiest rank's load, and makes a time of the two.

use super::prices::{COPY, Network, Prices, RAIL_CHANGE, REDUCED_BYTE};
use crate::pipeline::SHORTEST_PIECE;
use crate::shape::OPEN_WINDOWS;

/// The part of a rank's time between two sends that its adapter can fill with others' messages.
const STAGGER: f64 = 0.75;

/// Which way a rank's messages go.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Flow {
    /// It takes in as many as it sends.
    Both,
    In,
    Out,
}

/// What one rank does in one round, on one kind of link.
#[derive(Clone, Copy)]
pub(super) struct Hop {
    /// How many ranks use the same adapter at once, or zero within a host.
    pub(super) crowd: f64,
    /// The messages that it sends, or that it takes in if those are more.
    pub(super) messages: usize,
    /// The bytes of all of them.
    pub(super) bytes: f64,
    /// The bytes of the operands and results of reductions.
    pub(super) reduced: f64,
    /// How many doublings of the peers that send to it at once.
    pub(super) incast: f64,
    pub(super) flow: Flow,
    pub(super) changes_rail: bool,
    /// Whether the ranks behind an adapter have fallen out of step, as they do over many rounds.
    pub(super) is_staggered: bool,
    /// Whether the same round overwrites what it sends, which therefore can't be lent.
    pub(super) is_overwritten: bool,
}

impl Hop {
    /// One message within a host.
    pub(super) fn of(bytes: f64) -> Self {
        Self {
            crowd: 0.0,
            messages: 1,
            bytes,
            reduced: 0.0,
            incast: 0.0,
            flow: Flow::Both,
            changes_rail: false,
            is_staggered: false,
            is_overwritten: false,
        }
    }

    fn message_bytes(self) -> f64 {
        self.bytes / self.messages.max(1) as f64
    }

    pub(super) fn only(self, flow: Flow) -> Self {
        Self { flow, ..self }
    }

    pub(super) fn across_rails(self, changes_rail: bool) -> Self {
        Self { changes_rail, ..self }
    }

    pub(super) fn among(self, crowd: f64) -> Self {
        Self { crowd, ..self }
    }

    /// The same to or from each of `peers`.
    pub(super) fn each(self, peers: usize) -> Self {
        Self { messages: peers, bytes: self.bytes * peers as f64, ..self }
    }

    /// With all its messages arriving at once.
    pub(super) fn converging(self) -> Self {
        Self { incast: self.messages.max(1).ilog2().into(), ..self }
    }

    /// As one of `rounds` that each have another peer, and that overlap at their ends.
    pub(super) fn one_of(self, rounds: usize) -> Self {
        Self { incast: if rounds > 1 { 0.75 } else { 0.0 }, is_staggered: rounds > 1, ..self }
    }

    /// With what arrives folded into a block of the rank's own.
    pub(super) fn folded(self) -> Self {
        Self { reduced: self.bytes + 2.0 * self.message_bytes(), ..self }
    }
}

/// How a call is cut up.
#[derive(Clone, Copy)]
pub(super) struct Cuts {
    pub(super) windows: f64,
    /// The chunks of one block, over all windows.
    pub(super) chunks: f64,
    /// Whether a window stays open until the whole path has been travelled.
    pub(super) is_round_trip: bool,
}

pub(super) struct Tally {
    local: Network,
    remote: Network,
    chunk_bytes: f64,
    /// The longest path's time if messages were empty, and what their bytes add if none overlap.
    latency: f64,
    serial: f64,
    /// The busiest rank's time on one window's messages, on all bytes, and its adapter's time.
    overhead: f64,
    processor: f64,
    adapter: f64,
}

impl Tally {
    pub(super) fn new(local: Network, remote: Network, chunk_bytes: usize) -> Self {
        let chunk_bytes = chunk_bytes as f64;
        let [latency, serial, overhead, processor, adapter] = [0.0; 5];
        Self { local, remote, chunk_bytes, latency, serial, overhead, processor, adapter }
    }

    fn prices(&self, hop: Hop) -> Prices {
        if hop.crowd > 0.0 { self.remote.prices() } else { self.local.prices() }
    }

    /// How long the sender and the receiver take to copy one of the hop's messages, if not lent.
    fn copying(&self, hop: Hop) -> [f64; 2] {
        let (is_remote, one) = (hop.crowd > 0.0, hop.message_bytes());
        let is_copied =
            hop.is_overwritten || (is_remote && one < self.remote.shortest_loan() as f64);
        // A reduction reads its operands where they arrive, and within a host a fetch is the copy.
        [is_copied, is_copied && is_remote && hop.reduced == 0.0]
            .map(|copies| if copies { one * 2.0 * REDUCED_BYTE } else { 0.0 })
    }

    /// How much of that falls to the rank, for each message.
    fn own_copying(&self, hop: Hop) -> f64 {
        let [sending, taking] = self.copying(hop);
        match hop.flow {
            Flow::Both => sending + taking,
            Flow::In => taking,
            Flow::Out => sending,
        }
    }

    /// The time that the hop's bytes take on the busiest processor and on its adapter.
    fn work(&self, hop: Hop) -> (f64, f64) {
        let prices = self.prices(hop);
        let per_byte = prices.byte * (1.0 + prices.incast * hop.incast);
        let (one, shortest_loan) = (hop.message_bytes(), self.local.shortest_loan() as f64);
        let copied = (hop.messages as f64 * one.min(shortest_loan)) * 2.0 * REDUCED_BYTE;
        let handling = hop.reduced * REDUCED_BYTE + hop.bytes / self.chunk_bytes * prices.message;
        match hop.flow {
            _ if hop.crowd > 0.0 => (handling, hop.bytes * per_byte * hop.crowd),
            // Within a host each receiver fetches its own bytes.
            Flow::Out => (handling + copied + one * per_byte, 0.0),
            _ => (handling + hop.bytes * per_byte, 0.0),
        }
    }

    /// How long the hop's messages keep the rank busy, whatever their length.
    fn overhead(&self, hop: Hop) -> f64 {
        let ends = if hop.flow == Flow::Both { 1.0 } else { 0.5 };
        hop.messages as f64 * ends * self.prices(hop).message
    }

    /// Adds `rounds` of `hop` to the longest path.
    pub(super) fn path(&mut self, rounds: usize, hop: Hop) {
        if hop.messages == 0 {
            return;
        }
        let (prices, (processor, adapter)) = (self.prices(hop), self.work(hop));
        let detour = if hop.changes_rail && hop.crowd > 0.0 { RAIL_CHANGE } else { 0.0 };
        let (flight, messages) = (prices.round + detour + prices.message, hop.messages as f64);
        let others = (messages - 1.0) * prices.message / 2.0;
        // A reduction takes none of its messages until the last has come.
        let (before, after) = match (hop.flow, hop.reduced > 0.0) {
            (Flow::In, true) => (0.0, others),
            (Flow::Both, true) => (others, others),
            _ => (others.max(self.overhead(hop) - flight), 0.0),
        };
        self.latency += rounds as f64 * (before + flight + after);

        // A message of many chunks is worked on as it arrives.
        let chunks = (hop.message_bytes() / self.chunk_bytes).max(1.0);
        let copies = self.copying(hop).iter().sum::<f64>() / chunks;
        // The adapter works while the rank handles its other messages. If the ranks behind it are
        // staggered, it also serves the others while this one's message flies and is worked on.
        let own = adapter / hop.crowd.max(1.0);
        let away = if hop.is_staggered { flight + copies + processor / chunks } else { 0.0 };
        let last = own / messages + (messages - 1.0) * self.own_copying(hop);
        let adapter = ((adapter - STAGGER * away).max(own) - before).max(last);
        let overlapped = processor.max(adapter) + processor.min(adapter) / chunks;
        self.serial += rounds as f64 * (overlapped + copies);
    }

    /// Adds `rounds` of `hop` to the busiest rank's load.
    pub(super) fn load(&mut self, rounds: usize, hop: Hop) {
        let (processor, adapter) = self.work(hop);
        self.overhead += rounds as f64 * self.overhead(hop);
        let copies = hop.messages as f64 * self.own_copying(hop);
        self.processor += rounds as f64 * (processor + copies);
        self.adapter += rounds as f64 * adapter;
    }

    /// Adds rounds that every rank takes part in.
    pub(super) fn rounds(&mut self, rounds: usize, hop: Hop) {
        self.path(rounds, hop);
        self.load(rounds, hop);
    }

    /// Adds a round within a host that opens or closes each window. Its links carry windows in
    /// order, so the adapter idles for this `part` of it.
    pub(super) fn outer_round(&mut self, hop: Hop, part: f64) {
        self.rounds(1, hop);
        self.adapter += self.work(hop).0 * part;
    }

    /// Adds to the longest path the bytes of a hop whose messages are there when they are needed.
    pub(super) fn fetch(&mut self, rounds: usize, hop: Hop) {
        self.serial += rounds as f64 * self.work(hop).0;
    }

    /// Adds the wait behind early pieces: a rank starts on its `later` sends of the hop's bytes as
    /// soon as it has them, and its adapter carries those before the next round's.
    pub(super) fn early_pieces(&mut self, later: usize, hop: Hop) {
        // Only the size of the array is known, so its elements count as the commonest kind.
        let shortest = ((SHORTEST_PIECE * size_of::<f32>()) as f64).min(self.chunk_bytes);
        if hop.bytes >= shortest {
            let piece = Hop { bytes: hop.bytes.min(self.chunk_bytes), ..hop };
            self.serial += later as f64 * self.work(piece).1;
        }
    }

    /// Adds a round in which a rank talks within its host while it talks to others.
    pub(super) fn mixed_round(&mut self, near: Hop, far: Hop) {
        if far.messages == 0 {
            return self.rounds(1, near);
        }
        self.rounds(1, far);
        self.load(1, near);
        self.latency += self.overhead(near);
        // A reduction touches nothing until its last operand has come.
        let overlap = if near.reduced > 0.0 { 0.0 } else { self.work(far).1 };
        self.serial += (self.work(near).0 - overlap).max(0.0);
    }

    /// Adds copies of `bytes` each, which nothing overlaps.
    pub(super) fn copies(&mut self, copies: usize, bytes: f64) {
        let (starting, moving) = (copies as f64 * COPY, copies as f64 * 2.0 * bytes * REDUCED_BYTE);
        self.latency += starting;
        self.overhead += starting;
        self.serial += moving;
        self.processor += moving;
    }

    /// The first chunk travels the whole path, and the rest follow at the bottleneck's pace.
    pub(super) fn nanoseconds(&self, cuts: Cuts) -> f64 {
        let processor = self.processor + (cuts.windows - 1.0) * self.overhead;
        let first = self.latency + self.serial / cuts.chunks;
        let bottleneck = processor.max(self.adapter);
        let rest = bottleneck * (1.0 - 1.0 / cuts.chunks);
        let trips = if cuts.is_round_trip { cuts.windows / OPEN_WINDOWS as f64 } else { 1.0 };
        (first + rest).max(first * trips).max(bottleneck)
    }
}
