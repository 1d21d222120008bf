//! How a sender writes into slots: through its cache, or past it.
//!
//! A slot's lines were last read by the peer, and an ordinary store must first take each one back.
//! Between cores that share a cache that is quick. Between sockets or chiplets it costs more than
//! streaming the bytes through memory. Which case holds can change as threads or virtual CPUs move,
//! so a link keeps trying both. The bytes are the same either way.

use std::cell::Cell;
use std::ptr;
use std::time::Instant;

use ibcomm_reduce::internal::copy_streaming;

/// A shorter fill ends in the store buffer, where its cost does not show.
const STREAM_FROM: usize = 8 << 10;
/// A trial times this many fills of each kind, and the quickest of them counts.
const SAMPLES: u32 = 3;
const FILLS_PER_TRIAL: u32 = 128;
/// The reader of a streamed slot has to fetch it from memory, so streaming must win by this much.
const HANDICAP: f32 = 1.5;

#[derive(Default)]
pub(super) struct Filler(Cell<Trial>);

#[derive(Clone, Copy, Default)]
struct Trial {
    /// How many fills it has seen.
    fills: u32,
    /// The least seconds a byte of an ordinary fill, and of a streaming one.
    paces: [f32; 2],
}

impl Trial {
    fn is_timing(&self) -> bool {
        self.fills < 2 * SAMPLES
    }

    fn streams(&self) -> bool {
        let [ordinary, streaming] = self.paces;
        if self.is_timing() { self.fills % 2 == 1 } else { ordinary > HANDICAP * streaming }
    }

    /// Counts a fill, which has a pace if it was timed.
    fn after(mut self, pace: Option<f32>) -> Self {
        if let Some(pace) = pace {
            let least = &mut self.paces[usize::from(self.streams())];
            *least = if self.fills < 2 { pace } else { least.min(pace) };
        }
        Self { fills: (self.fills + 1) % FILLS_PER_TRIAL, ..self }
    }
}

impl Filler {
    /// Copies `len` bytes. Later stores with release ordering come after them.
    ///
    /// # Safety
    ///
    /// `from` must be readable and `to` writable for that many, and they must not overlap.
    #[inline]
    pub(super) unsafe fn fill(&self, from: *const u8, to: *mut u8, len: usize) {
        // SAFETY: the caller's promise.
        unsafe {
            match len < STREAM_FROM {
                true => ptr::copy_nonoverlapping(from, to, len),
                false => self.fill_long(from, to, len),
            }
        }
    }

    unsafe fn fill_long(&self, from: *const u8, to: *mut u8, len: usize) {
        let trial = self.0.get();
        let started = trial.is_timing().then(Instant::now);
        // SAFETY: the promise of `fill`'s caller.
        unsafe {
            match trial.streams() {
                true => copy_streaming(from, to, len),
                false => ptr::copy_nonoverlapping(from, to, len),
            }
        }
        self.0.set(trial.after(started.map(|it| it.elapsed().as_secs_f32() / len as f32)));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// How many fills of one trial stream, where the two kinds have these paces.
    fn streamed(trial: &mut Trial, paces: [f32; 2]) -> u32 {
        let mut fill = || {
            let streams = trial.streams();
            *trial = trial.after(trial.is_timing().then_some(paces[usize::from(streams)]));
            u32::from(streams)
        };
        (0..FILLS_PER_TRIAL).map(|_| fill()).sum()
    }

    #[test]
    fn each_trial_streams_only_if_that_is_clearly_faster_now() {
        let mut trial = Trial::default();
        assert_eq!(streamed(&mut trial, [1.0, 3.0]), SAMPLES);
        assert_eq!(streamed(&mut trial, [8.0, 4.0]), FILLS_PER_TRIAL - SAMPLES);
        assert_eq!(streamed(&mut trial, [5.0, 4.0]), SAMPLES);
    }
}
