//! Whether private memory that will only be stored is lent, or copied through slots.
//!
//! A loan takes one copy where slots take two, but the kernel pins each page of it. Which is faster
//! depends on the kernel, the hypervisor and the caches that the two ends share, and can change as
//! threads move. So each end times its own copies, and a sender keeps trying the slower way.

use std::time::{Duration, Instant};

use crate::GRAIN;

/// A trial sends this many bytes the way that has seemed slower, at the start of each period. The
/// first loans after a pause are slow, so a short trial would never see them win.
const TRIAL_BYTES: usize = 2 << 20;
const PERIOD_BYTES: usize = 64 << 20;
/// A slot's two copies can overlap, so a loan must beat their sum by this many percent.
const HANDICAP: u64 = 10;
/// One in this many copies of a slot is timed.
const SLOTS_PER_SAMPLE: u32 = 4;

/// Picoseconds a byte, smoothed. Zero until the first sample.
#[derive(Clone, Copy, Default)]
pub(super) struct Pace(pub(super) u32);

impl Pace {
    pub(super) fn note(&mut self, taken: Duration, len: usize) {
        let sample = (taken.as_secs_f64() * 1e12 / len as f64) as u32;
        self.0 = match self.0 {
            0 => sample,
            // A thread that was preempted has not measured the copy.
            old => old.midpoint(sample.min(old.saturating_mul(2))),
        };
    }
}

/// What a receiver has seen.
#[derive(Clone, Copy, Default)]
pub(super) struct ReadPaces {
    pub(super) slot: Pace,
    pub(super) loan: Pace,
}

/// Picks the copies to time.
#[derive(Default)]
pub(super) struct Sampler(u32);

impl Sampler {
    pub(super) fn start(&self) -> Option<Instant> {
        self.0.is_multiple_of(SLOTS_PER_SAMPLE).then(Instant::now)
    }

    /// Counts a copy that has been made.
    pub(super) fn end(&mut self, started: Option<Instant>, len: usize, pace: &mut Pace) {
        self.0 = self.0.wrapping_add(1);
        started.inspect(|started| pace.note(started.elapsed(), len));
    }
}

/// A sender's side of the choice.
#[derive(Default)]
pub(super) struct Lender {
    pub(super) fill: Pace,
    /// How many bytes of the period have been sent.
    position: usize,
}

impl Lender {
    /// The most bytes to lend next, in whole grains, or none if the next go in a slot.
    pub(super) fn loan(&self, theirs: ReadPaces) -> Option<usize> {
        let [fill, slot, loan] = [self.fill, theirs.slot, theirs.loan].map(|it| u64::from(it.0));
        let loans_win = loan * (100 + HANDICAP) <= (fill + slot) * 100;
        match self.position < TRIAL_BYTES {
            true => (!loans_win).then(|| (TRIAL_BYTES - self.position).next_multiple_of(GRAIN)),
            false => loans_win.then_some(usize::MAX),
        }
    }

    pub(super) fn note_sent(&mut self, len: usize) {
        self.position += len;
        if self.position >= PERIOD_BYTES {
            self.position = 0;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// How many bytes of one period are lent, in messages of 1 MiB and slots of 32 KiB.
    fn lent(fill: u32, slot: u32, loan: u32) -> usize {
        let mut lender = Lender { fill: Pace(fill), position: 0 };
        let (theirs, mut sent, mut lent) = (ReadPaces { slot: Pace(slot), loan: Pace(loan) }, 0, 0);
        while sent < PERIOD_BYTES {
            let loan = lender.loan(theirs).map(|most| most.min((1 << 20) - sent % (1 << 20)));
            let len = loan.unwrap_or(32 << 10);
            lender.note_sent(len);
            (sent, lent) = (sent + len, lent + loan.unwrap_or(0));
        }
        assert_eq!(lender.position, 0);
        lent
    }

    #[test]
    fn each_period_tries_the_slower_way_and_then_takes_the_faster() {
        assert_eq!(lent(100, 100, 100), PERIOD_BYTES - TRIAL_BYTES);
        assert_eq!(lent(100, 100, 190), TRIAL_BYTES);
        assert_eq!(lent(0, 0, 0), PERIOD_BYTES - TRIAL_BYTES);
        assert_eq!(lent(u32::MAX, u32::MAX, u32::MAX), PERIOD_BYTES - TRIAL_BYTES);
    }

    #[test]
    fn a_trial_cuts_a_message_only_between_grains() {
        let theirs = ReadPaces { slot: Pace(1), loan: Pace(1000) };
        for position in (0..20).chain(TRIAL_BYTES - 20..TRIAL_BYTES) {
            let most = Lender { fill: Pace(1), position }.loan(theirs).unwrap();
            assert!(most > 0 && most.is_multiple_of(GRAIN), "{most} at {position}");
        }
    }

    #[test]
    fn one_slow_sample_moves_a_pace_by_half_at_most() {
        let mut pace = Pace::default();
        pace.note(Duration::from_micros(125), 1_000_000);
        assert_eq!(pace.0, 125);
        pace.note(Duration::from_secs(5), 1_000_000);
        assert_eq!(pace.0, 187);
    }
}
