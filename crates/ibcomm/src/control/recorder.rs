//! The flight recorder: this rank's recent calls. The engine writes, and the control thread reads.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU64, fence};
use std::time::Duration;

use ibcomm_transport::Stamp;
use rustix::time::{ClockId, clock_gettime};

use super::Status;
use crate::call::{Call, Content};
use crate::order::Address;

/// Ranks compare this many collectives when they find that they have disagreed.
const COLLECTIVES: usize = 256;
/// A report shows this many calls.
const REPORTED: usize = 6;

/// Numbered entries under sequence locks, in which an entry's own number is the sequence.
struct Ring<const LEN: usize, const WORDS: usize> {
    latest: AtomicU64,
    entries: [(AtomicU64, [AtomicU64; WORDS]); LEN],
}

impl<const LEN: usize, const WORDS: usize> Ring<LEN, WORDS> {
    fn new() -> Self {
        let entry = |_| (AtomicU64::new(0), std::array::from_fn(|_| AtomicU64::new(0)));
        Self { latest: AtomicU64::new(0), entries: std::array::from_fn(entry) }
    }

    /// Returns the entry's number, from one. Only one thread at a time may push.
    #[inline]
    fn push(&self, words: [u64; WORDS]) -> u64 {
        let number = self.latest.load(Relaxed) + 1;
        let (sequence, entry) = &self.entries[number as usize % LEN];
        sequence.store(0, Relaxed);
        fence(Release);
        entry.iter().zip(words).for_each(|(cell, word)| cell.store(word, Relaxed));
        sequence.store(number, Release);
        self.latest.store(number, Release);
        number
    }

    fn get(&self, number: u64) -> Option<[u64; WORDS]> {
        let (sequence, entry) = &self.entries[number as usize % LEN];
        let before = sequence.load(Acquire);
        let words = entry.each_ref().map(|cell| cell.load(Relaxed));
        fence(Acquire);
        (number != 0 && before == number && sequence.load(Relaxed) == number).then_some(words)
    }

    fn newest_first(&self) -> impl Iterator<Item = (u64, [u64; WORDS])> {
        let numbers = (1..=self.latest.load(Acquire)).rev();
        numbers.map_while(|number| Some((number, self.get(number)?)))
    }
}

/// Only one thread at a time may record.
pub(crate) struct Recorder {
    /// A stamp's code and size, and the time.
    collectives: Ring<COLLECTIVES, 3>,
    /// How many collectives came before, the address, the size, and the time.
    messages: Ring<{ REPORTED.next_power_of_two() }, 4>,
    /// The number of the last collective that ended well.
    finished: AtomicU64,
    /// Of every collective so far.
    digest: AtomicU64,
}

impl Recorder {
    pub(crate) fn new() -> Self {
        let (finished, digest) = Default::default();
        Self { collectives: Ring::new(), messages: Ring::new(), finished, digest }
    }

    /// Gives a collective's stamp the next number.
    #[inline]
    pub(crate) fn record_next(&self, stamp: Stamp) -> Stamp {
        let (Stamp([_, mut code, bytes]), digest) = (stamp, self.digest.load(Relaxed));
        self.digest.store(stir(stir(digest, code), bytes), Relaxed);
        if Call::is_checkpoint(stamp) {
            code |= digest << 32;
        }
        Stamp([self.collectives.push([code, bytes, milliseconds()]), code, bytes])
    }

    /// Notes that the latest collective has ended.
    #[inline]
    pub(crate) fn record_end(&self) {
        self.finished.store(self.collectives.latest.load(Relaxed), Release);
    }

    pub(crate) fn record_message(&self, is_send: bool, at: Address, what: Content, bytes: usize) {
        let kind = u64::from(is_send) << 8 | u64::from(what.code());
        let after = self.collectives.latest.load(Relaxed) << 9 | kind;
        let address = (at.peer as u64) << 32 | u64::from(at.tag);
        self.messages.push([after, address, bytes as u64, milliseconds()]);
    }

    pub(crate) fn recall(&self, number: u64) -> Option<Stamp> {
        self.collectives.get(number).map(|[code, size, _]| Stamp([number, code, size]))
    }

    pub(super) fn latest(&self) -> Option<Stamp> {
        self.recall(self.collectives.latest.load(Acquire))
    }

    pub(super) fn finished(&self) -> u64 {
        self.finished.load(Acquire)
    }

    /// What to tell a rank that asks about collective `number`.
    pub(crate) fn status(&self, number: u64) -> Status {
        let latest = self.latest();
        let asked = self.recall(number).or(latest).map_or(0, |stamp| stamp.0[0]);
        Status {
            latest: latest.map(|it| it.0),
            lead_up: self.lead_up_to(asked),
            ..Status::default()
        }
    }

    /// Call `number`, and those before it back to the last that all ranks are known to agree on.
    fn lead_up_to(&self, number: u64) -> Vec<[u64; 3]> {
        let is_open = |stamp: &Stamp| stamp.0[0] == number || !Call::is_checkpoint(*stamp);
        let recalled = (1..=number).rev().map_while(|number| self.recall(number));
        recalled.take_while(is_open).map(|stamp| stamp.0).collect()
    }

    /// The last few calls in words, oldest first, each with how long ago it began.
    pub(super) fn recent(&self) -> Vec<(String, Duration)> {
        let collectives = self.collectives.newest_first().map(|(number, [code, size, time])| {
            ((number, 0), time, Call::describe(Stamp([number, code, size])))
        });
        let messages = self.messages.newest_first().map(|(number, [after, at, bytes, time])| {
            let (verb, way) = if after >> 8 & 1 == 1 { ("send", "to") } else { ("recv", "from") };
            let amount = Content::from_code(after as u8).amount(bytes as usize);
            let tag = if at as u32 == 0 { String::new() } else { format!(", tag {}", at as u32) };
            ((after >> 9, number), time, format!("{verb}({amount}, {way} rank {}{tag})", at >> 32))
        });
        let mut calls: Vec<_> = collectives.take(REPORTED).chain(messages).collect();
        calls.sort_by_key(|&(order, ..)| order);
        let age = |time| Duration::from_millis(milliseconds().saturating_sub(time));
        let last = calls.drain(calls.len().saturating_sub(REPORTED)..);
        last.map(|(_, time, call)| (call, age(time))).collect()
    }
}

/// A clock that is only as fine as the kernel's tick, and so costs a few nanoseconds.
#[inline]
fn milliseconds() -> u64 {
    let time = clock_gettime(ClockId::MonotonicCoarse);
    time.tv_sec as u64 * 1000 + time.tv_nsec as u64 / 1_000_000
}

/// Every bit of either argument reaches the low half of the result.
#[inline]
fn stir(digest: u64, word: u64) -> u64 {
    let product = u128::from(digest ^ word) * 0x9e37_79b9_7f4a_7c15;
    product as u64 ^ (product >> 64) as u64
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::call::Operation;

    #[test]
    fn a_report_has_the_latest_calls_of_both_kinds_in_order() {
        let recorder = Recorder::new();
        let barrier = || recorder.record_next(Call::without_data(Operation::Barrier).stamp(0));
        assert!(recorder.recent().is_empty());
        for _ in 0..1000 {
            barrier();
            recorder.record_message(false, Address { peer: 1, tag: 0 }, Content::BYTES, 3);
        }
        recorder.record_message(true, Address { peer: 7, tag: 9 }, Content::of::<f32>(), 8);
        barrier();
        let recent = recorder.recent();
        let calls: Vec<_> = recent.iter().map(|(call, _)| call.as_str()).collect();
        let (receive, send) = ("recv(3 bytes, from rank 1)", "send(2 f32, to rank 7, tag 9)");
        let barriers = [999, 1000, 1001].map(|number| format!("call {number}, barrier"));
        assert_eq!(calls, [&barriers[0], receive, &barriers[1], receive, send, &barriers[2]]);
    }
}
