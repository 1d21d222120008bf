//! Checks the shared-memory ring with loom, in every interleaving of its two ends and with every
//! stale value that the C++ memory model lets a load see.
//!
//! The ring's own source files are compiled here, against [`system`] in place of the real machine.
//! `LOOM_MAX_PREEMPTIONS` sets how deep the search goes.

#[expect(dead_code, reason = "only the link around the ring fetches device memory")]
#[path = "../../src/shm/device.rs"]
mod device;
#[path = "../../src/shm/doorbell.rs"]
mod doorbell;
#[expect(dead_code, reason = "only the link around the ring uses the rest")]
#[path = "../../src/shm/layout.rs"]
mod layout;
#[path = "../../src/shm/outbox.rs"]
mod outbox;
#[path = "../../src/shm/ring.rs"]
mod ring;

mod loans;
mod messages;
mod system;

use std::sync::Arc;

use ibcomm_transport::{Incoming, LinkCounters, LinkError, Stamp, Ticket};

use self::ring::Ring;

const PREEMPTIONS: usize = 2;

/// Runs the two ends of a link side by side in every way. They share a `T` besides.
fn check<T: Default + Send + Sync + 'static>(
    near: impl Fn(&mut Ring, &T) + Copy + Send + Sync + 'static,
    far: impl Fn(&mut Ring, &T) + Copy + Send + Sync + 'static,
) {
    let mut model = loom::model::Builder::new();
    model.preemption_bound.get_or_insert(PREEMPTIONS);
    model.check(move || {
        let ([mut near_end, mut far_end], common) = (system::pair(), Arc::new(T::default()));
        let far_common = common.clone();
        let far_thread = loom::thread::spawn(move || far(&mut far_end, &far_common));
        near(&mut near_end, &common);
        far_thread.join().unwrap();
    });
}

/// How an end waits until an attempt no longer says "not yet".
#[derive(Clone, Copy)]
enum Wait {
    /// Nothing but the ring's own orderings joins the two ends.
    Spin,
    /// As [`ibcomm_transport::Link`] prescribes.
    Sleep,
}

impl Wait {
    fn until<T>(
        self,
        ring: &mut Ring,
        mut attempt: impl FnMut(&mut Ring) -> Result<Option<T>, LinkError>,
    ) -> Result<T, LinkError> {
        loop {
            let mut outcome = attempt(ring)?;
            match self {
                _ if outcome.is_some() => {}
                Self::Spin => loom::thread::yield_now(),
                Self::Sleep => {
                    ring.doorbell.arm(&ring.shared);
                    // The try before the first sleep is left out: it only saves time.
                    ring.shared.sleep_briefly();
                    outcome = attempt(ring)?;
                    if outcome.is_none() {
                        ring.doorbell.socket.sleep();
                    }
                    ring.doorbell.disarm(&ring.shared);
                }
            }
            if let Some(value) = outcome {
                return Ok(value);
            }
        }
    }
}
