//! Entry points that feed arbitrary bytes to this crate's wire decoders.

use ibcomm_transport::Stamp;

use crate::call::Call;

/// The frames between control threads.
pub fn control(bytes: &[u8]) {
    crate::control::fuzz(bytes);
}

fn stamps(bytes: &[u8]) -> impl Iterator<Item = Stamp> {
    bytes.chunks_exact(size_of::<Stamp>()).map(bytemuck::pod_read_unaligned)
}

/// The stamps of collectives.
pub fn stamp(bytes: &[u8]) {
    for stamp in stamps(bytes) {
        let text = Call::describe(stamp);
        if let Some((number, call)) = Call::of(stamp) {
            assert_eq!(Call::of(call.stamp(number)), Some((number, call)));
            assert!(text.starts_with(&format!("call {number}, ")));
        }
    }
}

/// The frames of point-to-point messages.
pub fn mail(bytes: &[u8]) {
    stamps(bytes).for_each(crate::engine::fuzz_frame);
}

/// The records that ranks gather at start-up.
pub fn startup(bytes: &[u8]) {
    crate::startup::fuzz(bytes);
}

/// Valid inputs for [`startup`].
pub fn startup_seeds() -> Vec<Vec<u8>> {
    crate::startup::seeds()
}

#[cfg(test)]
mod tests {
    use fastrand::Rng;

    /// Mostly small bytes, which are what tags and lengths are made of.
    #[test]
    fn no_decoder_trips_over_random_bytes() {
        let mut random = Rng::with_seed(6);
        for _ in 0..20_000 {
            let bound = random.choice([1, 4, 12, u8::MAX]).unwrap();
            let bytes: Vec<_> = (0..random.usize(..100)).map(|_| random.u8(..=bound)).collect();
            for decoder in [super::control, super::stamp, super::mail, super::startup] {
                decoder(&bytes);
            }
        }
    }
}
