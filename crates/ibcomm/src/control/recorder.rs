//! The stamps of this rank's recent collectives. The engine writes, and the control thread reads.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU64, fence};

use ibcomm_transport::Stamp;

const ENTRIES: u64 = 256;

/// A ring of sequence locks, in which a stamp's own number is the sequence.
pub(crate) struct Recorder {
    latest: AtomicU64,
    entries: [[AtomicU64; 3]; ENTRIES as usize],
}

impl Recorder {
    pub(super) fn new() -> Self {
        Self { latest: AtomicU64::new(0), entries: std::array::from_fn(|_| Default::default()) }
    }

    /// Gives a collective's stamp the next number. Only one thread at a time may do so.
    #[inline]
    pub(crate) fn record_next(&self, Stamp([_, code, bytes]): Stamp) -> Stamp {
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
}
