//! Lending host and device memory, and taking it back.

use std::error::Error;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use crate::device::{Answer, DeviceLoans, DeviceReader, Offer};
use crate::layout::Carrier;
use crate::ring::Ring;
use crate::system::{AtomicU64, Plain};
use crate::{Stamp, Wait, check};

const LENT: u64 = 1;
const OVERWRITTEN: u64 = 2;
const OFFER: Offer = Offer { handle: [7; 96], len: 16 };

/// These models read lent memory in place, as kernels do.
struct InPlace;

impl DeviceReader for InPlace {
    unsafe fn read(
        &self,
        _: usize,
        _: *mut u8,
        _: usize,
    ) -> Result<(), Box<dyn Error + Send + Sync>> {
        Err("nothing is fetched".into())
    }
}

fn lend(ring: &mut Ring, carrier: Carrier) -> u64 {
    ring.lend(Stamp::default(), carrier, 0, 16).unwrap().unwrap()
}

#[test]
fn memory_that_was_given_back_is_no_longer_read() {
    for wait in [Wait::Spin, Wait::Sleep] {
        check(
            move |ring, memory: &Plain<u64>| {
                memory.set(LENT);
                let ticket = lend(ring, Carrier::Pool);
                wait.until(ring, |ring| Ok(ring.is_consumed(ticket)?.then_some(()))).unwrap();
                memory.set(OVERWRITTEN);
            },
            move |ring, memory| {
                wait.until(ring, Ring::receive).unwrap();
                for _half in 0..2 {
                    assert_eq!(memory.get(), LENT);
                    ring.consume(8).unwrap();
                }
            },
        );
    }
}

#[test]
fn device_memory_that_was_given_back_is_no_longer_read() {
    for wait in [Wait::Spin, Wait::Sleep] {
        check(
            move |ring, memory: &Plain<u64>| {
                memory.set(LENT);
                let ticket = DeviceLoans(ring).lend(Stamp::default(), 8, 8).unwrap().unwrap();
                wait.until(ring, |ring| Ok(DeviceLoans(ring).is_returned(ticket)?.then_some(())))
                    .unwrap();
                memory.set(OVERWRITTEN);
            },
            move |ring, memory| {
                DeviceLoans(ring).accept(Arc::new(InPlace), OFFER.len);
                wait.until(ring, Ring::receive).unwrap();
                assert_eq!(DeviceLoans(ring).incoming_offset(), Some(8));
                DeviceLoans(ring).borrow(8);
                assert_eq!(memory.get(), LENT);
                DeviceLoans(ring).give_back(8).unwrap();
            },
        );
    }
}

/// The read races with the overwrite by design, so this memory is atomic, with no ordering.
#[test]
fn a_confirmed_read_never_saw_what_was_written_after_revoking() {
    for carrier in [Carrier::Pool, Carrier::Process, Carrier::Device] {
        check(
            move |ring, memory: &[AtomicU64; 2]| {
                memory.iter().for_each(|word| word.store(LENT, Relaxed));
                lend(ring, carrier);
                ring.revoke();
                memory.iter().for_each(|word| word.store(OVERWRITTEN, Relaxed));
            },
            |ring, memory| {
                DeviceLoans(ring).accept(Arc::new(InPlace), OFFER.len);
                Wait::Spin.until(ring, Ring::receive).unwrap();
                for word in memory {
                    let read = word.load(Relaxed);
                    assert!(ring.consume(8).is_err() || read == LENT);
                }
            },
        );
    }
}

#[test]
fn offered_memory_is_freed_only_if_the_peer_cannot_have_it_open() {
    check(
        |ring, is_freed: &Plain<bool>| {
            DeviceLoans(ring).offer(&OFFER);
            ring.revoke();
            let is_released = |ring: &mut Ring| DeviceLoans(ring).offer_is_released();
            Wait::Spin.until(ring, |ring| Ok(is_released(ring).then_some(()))).unwrap();
            is_freed.set(true);
        },
        |ring, is_freed| {
            if let Some(offer) = DeviceLoans(ring).claim_offer() {
                DeviceLoans(ring).accept(Arc::new(InPlace), offer.len);
                ring.revoke();
                assert!(!is_freed.get());
                DeviceLoans(ring).close();
            }
            ring.revoke();
        },
    );
}

#[test]
fn an_offer_arrives_whole_and_is_answered() {
    check(
        |ring, ()| {
            DeviceLoans(ring).offer(&OFFER);
            let is_open = |ring: &mut Ring| DeviceLoans(ring).answer() == Answer::Open;
            Wait::Spin.until(ring, |ring| Ok(is_open(ring).then_some(()))).unwrap();
        },
        |ring, ()| {
            let offer = Wait::Spin.until(ring, |ring| Ok(DeviceLoans(ring).claim_offer())).unwrap();
            assert_eq!((offer.handle, offer.len), (OFFER.handle, OFFER.len));
            DeviceLoans(ring).accept(Arc::new(InPlace), offer.len);
        },
    );
}
