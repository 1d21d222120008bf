//! The stamps of this rank's recent collectives. The engine writes, and the control thread reads.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU64, fence};

use ibcomm_transport::Stamp;

use crate::call::Call;

const ENTRIES: u64 = 256;

/// A ring of sequence locks, in which a stamp's own number is the sequence.
pub(crate) struct Recorder {
    latest: AtomicU64,
    /// Of every call so far.
    digest: AtomicU64,
    entries: [[AtomicU64; 3]; ENTRIES as usize],
}

impl Recorder {
    pub(super) fn new() -> Self {
        let (latest, digest) = Default::default();
        Self { latest, digest, entries: std::array::from_fn(|_| Default::default()) }
    }

    /// Gives a collective's stamp the next number. Only one thread at a time may do so.
    #[inline]
    pub(crate) fn record_next(&self, stamp: Stamp) -> Stamp {
        let (Stamp([_, mut code, bytes]), digest) = (stamp, self.digest.load(Relaxed));
        self.digest.store(stir(stir(digest, code), bytes), Relaxed);
        if Call::is_checkpoint(stamp) {
            code |= digest << 32;
        }
        let number = self.latest.load(Relaxed) + 1;
        let entry = &self.entries[(number % ENTRIES) as usize];
        entry[0].store(0, Relaxed);
        fence(Release);
        entry[1].store(code, Relaxed);
        entry[2].store(bytes, Relaxed);
        entry[0].store(number, Release);
        self.latest.store(number, Release);
        Stamp([number, code, bytes])
    }

    pub(crate) fn recall(&self, number: u64) -> Option<Stamp> {
        let entry = &self.entries[(number % ENTRIES) as usize];
        let stamp = Stamp([entry[0].load(Acquire), entry[1].load(Relaxed), entry[2].load(Relaxed)]);
        fence(Acquire);
        (number != 0 && stamp.0[0] == number && entry[0].load(Relaxed) == number).then_some(stamp)
    }

    pub(super) fn latest(&self) -> Option<Stamp> {
        self.recall(self.latest.load(Acquire))
    }

    /// Call `number`, and those before it back to the last that all ranks are known to agree on.
    pub(super) fn lead_up_to(&self, number: u64) -> Vec<[u64; 3]> {
        let is_open = |stamp: &Stamp| stamp.0[0] == number || !Call::is_checkpoint(*stamp);
        let recalled = (1..=number).rev().map_while(|number| self.recall(number));
        recalled.take_while(is_open).map(|stamp| stamp.0).collect()
    }
}

/// Every bit of either argument reaches the low half of the result.
#[inline]
fn stir(digest: u64, word: u64) -> u64 {
    let product = u128::from(digest ^ word) * 0x9e37_79b9_7f4a_7c15;
    product as u64 ^ (product >> 64) as u64
}
