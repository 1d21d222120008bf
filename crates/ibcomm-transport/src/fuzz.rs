//! Entry points for fuzzers. Each feeds any bytes to a real decoder, and panics only on a fault.

use std::slice;

use bytemuck::{Pod, Zeroable};
use fastrand::Rng;

pub use crate::shm::fuzz::{shm, shm_pair, shm_seeds};
pub use crate::tcp::fuzz::{tcp, tcp_seeds};
#[cfg(feature = "verbs")]
pub use crate::verbs::setup::fuzz::{verbs_address, verbs_address_seeds};
#[cfg(feature = "verbs")]
pub use crate::verbs::wire::fuzz::{verbs_frame, verbs_frame_seeds};
use crate::{GRAIN, Link, LinkError, Target};

/// Where a decoder has state, its input is a script of these.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
#[expect(missing_docs, reason = "each script gives them their meaning")]
pub struct Step {
    pub action: u8,
    pub variant: u8,
    unused: u16,
    pub len: u32,
    pub word: u64,
}

impl Step {
    /// A step for a seed.
    pub fn new(action: u8, variant: u8, len: u32, word: u64) -> Self {
        Self { action, variant, unused: 0, len, word }
    }

    /// The whole steps in `bytes`.
    pub fn all(bytes: &[u8]) -> impl Iterator<Item = Self> {
        bytes.chunks_exact(size_of::<Self>()).map(bytemuck::pod_read_unaligned)
    }

    /// The input that holds these steps.
    pub fn encode<'a>(steps: impl IntoIterator<Item = &'a Self>) -> Vec<u8> {
        steps.into_iter().flat_map(bytemuck::bytes_of).copied().collect()
    }
}

/// Takes up to `most` bytes, or else one, of the message that `peek` shows, in place or by a read.
/// The link must keep its promises about lengths, and finish reads at once.
pub fn take(
    link: &mut dyn Link,
    in_place: bool,
    most: usize,
) -> Result<Option<Vec<u8>>, LinkError> {
    const GUARD: [u8; GRAIN] = [0xa5; GRAIN];
    let Some(incoming) = link.peek()? else { return Ok(None) };
    let most = most.max(1).min(incoming.len);
    if in_place {
        let Some(view) = link.view()? else { return Ok(None) };
        let is_grains = view.len() >= GRAIN && view.len().is_multiple_of(GRAIN);
        assert!(view.len() == incoming.len || view.len() < incoming.len && is_grains);
        // SAFETY: a view is readable, and its peer is driven by this thread.
        let taken = unsafe { slice::from_raw_parts(view.cast(), most.min(view.len())) }.to_vec();
        return link.consume(taken.len()).map(|()| Some(taken));
    }
    let mut room = vec![GUARD[0]; most + GUARD.len()];
    // SAFETY: `room` is longer than the target.
    let moved = unsafe { link.read(&Target::at(room.as_mut_ptr(), most)) };
    assert!(room.ends_with(&GUARD));
    Ok(moved?.map(|moved| {
        let is_grains = moved.len >= GRAIN && moved.len.is_multiple_of(GRAIN);
        assert!(moved.len == most || moved.len < most && is_grains);
        room.truncate(moved.len);
        room
    }))
}

/// Feeds `decoder` its seeds, and then `cases` inputs that are random, cut short or mutated. They
/// are the same on every run.
pub fn check(decoder: fn(&[u8]), seeds: &[Vec<u8>], cases: u64) {
    seeds.iter().for_each(|seed| decoder(seed));
    for case in 0..cases {
        let rng = &mut Rng::with_seed(case);
        let mut input = seeds[rng.usize(..seeds.len())].clone();
        match case % 8 {
            0 => input = (0..rng.usize(..512)).map(|_| rng.u8(..)).collect(),
            1 => input.truncate(rng.usize(..=input.len())),
            _ => (0..rng.usize(1..4)).for_each(|_| mutate(&mut input, seeds, rng)),
        }
        let outcome = std::panic::catch_unwind(|| decoder(&input));
        assert!(outcome.is_ok(), "case {case}: {input:?}");
    }
}

fn mutate(input: &mut Vec<u8>, seeds: &[Vec<u8>], rng: &mut Rng) {
    let at = rng.usize(..input.len());
    match rng.u8(..5) {
        0 => input[at] ^= 1 << rng.u8(..8),
        1 => input[at] = rng.u8(..),
        2 => input.extend(&seeds[rng.usize(..seeds.len())]),
        // A whole field, at or beside a power of two.
        _ => {
            let width = if rng.bool() { 4 } else { 8 };
            let power = 1u64.checked_shl(rng.u32(..80)).unwrap_or(0);
            let value = power.wrapping_add_signed(rng.i64(-2..=1)).to_ne_bytes();
            let field = input[at - at % width..].iter_mut();
            field.zip(&value[..width]).for_each(|(byte, value)| *byte = *value);
        }
    }
}
