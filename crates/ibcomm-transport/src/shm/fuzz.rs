//! A shared-memory link whose peer may write anything into the memory that they share.

use std::error::Error;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, LazyLock};
use std::{ptr, slice};

use ibcomm_pool::internal::{Location, create_file};

use super::layout::{Carrier, Half, INLINE_BYTES};
use super::system::CELLS;
use super::{DeviceReader, FETCH_BYTES, Offer, ShmLink, ShmSetup, Side};
use crate::fuzz::{Step, take};
use crate::{Link, LinkError, Outgoing, Stamp, Usage};

/// What honest messages are cut from, be it as pool, private or device memory.
static SOURCE: LazyLock<Vec<u8>> =
    LazyLock::new(|| (0..FETCH_BYTES + 4096).map(|index| (index % 251) as u8).collect());

// What the peer does.
const SEND: u8 = 0;
const OFFER: u8 = 1;
const LEND_DEVICE: u8 = 2;
const FORGE_CELL: u8 = 3;
const SCRIBBLE: u8 = 4;
const RECEIVE_ALL: u8 = 5;
const REVOKE: u8 = 6;
// What the link under test does.
const TAKE: u8 = 7;
const REPLY: u8 = 8;
const ACCEPT: u8 = 9;
const SLEEP: u8 = 10;

/// The two ends of a link within this process, whose pools hold `pool`.
pub fn shm_pair(pool: &[u8]) -> [ShmLink; 2] {
    let (memory, pool_file) = (ShmLink::create_memory(128).unwrap(), create_file("fuzz").unwrap());
    assert_eq!(rustix::io::write(pool_file.as_fd(), pool), Ok(pool.len()));
    let (near, far) = UnixStream::pair().unwrap();
    [(Side::First, near), (Side::Second, far)].map(|(side, socket)| {
        let (memory, peer_pool) = (memory.try_clone().unwrap(), pool_file.try_clone().unwrap());
        let socket = socket.into();
        ShmLink::new(ShmSetup { side, memory, peer_pool, socket, cross_memory_reads: true })
            .unwrap()
    })
}

/// Cells, credits, offers and flags. The link touches only memory that it may, and until the peer
/// misbehaves it delivers exactly what was sent.
pub fn shm(bytes: &[u8]) {
    let [link, peer] = shm_pair(&SOURCE);
    let mut game = Game { link, peer, is_honest: true, claims: 0, tickets: Vec::new() };
    let outcome = Step::all(bytes).try_for_each(|step| game.play(step));
    assert!(outcome.is_ok() || !game.is_honest, "{outcome:?}");
}

/// Valid inputs for [`shm`], and each way to spoil one.
pub fn shm_seeds() -> Vec<Vec<u8>> {
    let step = Step::new;
    let takes = [step(TAKE, 0, 5, 0), step(TAKE, 1, 9000, 0), step(TAKE, 0, !0, 0)];
    let sends = [(0, 0), (0, 32), (0, 33), (0, 40_000), (3, 5000), (1, 135_000)];
    let mut scripts: Vec<_> = (sends.into_iter())
        .map(|(way, len)| {
            vec![step(SEND, 0, 1, 0), takes[2], step(SLEEP, 0, 0, 0), step(SEND, way, len, 7)]
        })
        .collect();
    let open = [step(OFFER, 0, 0, SOURCE.len() as u64), step(ACCEPT, 0, 0, 0)];
    scripts.push([&open[..], &[step(LEND_DEVICE, 0, 10_000, 64)]].concat());
    for carrier in [Carrier::Inline, Carrier::Slot, Carrier::Pool, Carrier::Device] {
        scripts.push([&open[..], &[step(FORGE_CELL, 0, carrier.pack(32), 8)]].concat());
    }
    scripts.push(vec![step(SEND, 3, 5000, 0), step(REVOKE, 0, 0, 0), step(SLEEP, 0, 0, 0)]);
    let consumed = (std::mem::offset_of!(Half, consumed) / 8) as u32;
    for credit in [step(RECEIVE_ALL, 0, 0, 0), step(SCRIBBLE, 0, consumed, 3)] {
        let replies = [step(REPLY, 0, 16_000, 0); 5];
        scripts.push([&replies[..], &[credit, step(REPLY, 3, 5000, 0)], &replies].concat());
    }
    scripts.iter().map(|script| Step::encode(script.iter().chain(&takes))).collect()
}

struct Game {
    link: ShmLink,
    peer: ShmLink,
    is_honest: bool,
    claims: usize,
    tickets: Vec<u64>,
}

impl Game {
    fn play(&mut self, step: Step) -> Result<(), LinkError> {
        let Self { link, peer, .. } = self;
        match step.action % (SLEEP + 1) {
            SEND => drop(send(peer, step)),
            OFFER => {
                let offer = Offer { handle: [step.variant; 96], len: step.word as usize };
                self.is_honest &= offer.len == SOURCE.len();
                peer.device_loans().unwrap().offer(&offer);
            }
            LEND_DEVICE => {
                let (offset, len) = range_of(step);
                self.is_honest &= len > 0 && link.ring.device.accepted.is_some();
                let _ = peer.device_loans().unwrap().lend(stamp(offset, len), offset, len);
            }
            FORGE_CELL => {
                self.is_honest = false;
                if let Ok(Some(sent)) = peer.ring.lend(stamp(0, 0), Carrier::Pool, step.word, 1) {
                    let cell = &peer.ring.shared.mine().cells[((sent - 1) % CELLS) as usize].0;
                    cell.shape.store(step.len, Relaxed);
                }
            }
            SCRIBBLE => {
                self.is_honest = false;
                let shared = &peer.ring.shared;
                let half = if step.variant & 1 == 0 { shared.mine() } else { shared.theirs() };
                let index = step.len as usize % (size_of::<Half>() / 8);
                // SAFETY: a half is aligned, shared memory, and only this thread uses it.
                unsafe { &*ptr::from_ref(half).cast::<AtomicU64>().add(index) }
                    .store(step.word, Relaxed);
            }
            RECEIVE_ALL => {
                while let Ok(Some(incoming)) = peer.peek() {
                    peer.ring.advance(incoming.len);
                }
            }
            REVOKE => {
                self.is_honest = false;
                peer.revoke();
            }
            TAKE => self.take(step)?,
            REPLY => {
                self.tickets.extend(send(link, step)?);
                let done = self.tickets.iter().map(|&ticket| link.send_is_done(ticket));
                assert!(done.rev().collect::<Result<Vec<_>, _>>()?.is_sorted());
                assert!(!link.send_is_done(link.counters().messages + 1)?);
            }
            ACCEPT => {
                let mut loans = link.device_loans().unwrap();
                if let Some(Offer { len, .. }) = loans.claim_offer() {
                    self.claims += 1;
                    assert!(self.claims == 1 && len <= isize::MAX as usize);
                    loans.accept(Arc::new(Opened { len }), len);
                }
            }
            _ => link.arm().and_then(|()| link.disarm())?,
        }
        Ok(())
    }

    fn take(&mut self, step: Step) -> Result<(), LinkError> {
        let link = &mut self.link;
        let Some(current) = link.current()? else { return Ok(()) };
        let end = current.place as usize + current.incoming.len;
        match current.carrier {
            Carrier::Inline => assert!(end <= INLINE_BYTES),
            Carrier::Slot => assert!(end <= link.ring.shared.ring_bytes),
            _ => assert!(current.incoming.len > 0),
        }
        let most = SOURCE.len().min(step.len as usize);
        let taken = take(link, step.variant & 1 == 0, most)?.expect("the message is there");
        assert!(current.carrier != Carrier::Pool || end <= SOURCE.len());
        assert!(link.fetched.bytes.len() <= FETCH_BYTES);
        if self.is_honest {
            let Stamp([offset, len, _]) = current.incoming.stamp;
            let rest = &SOURCE[(offset + len) as usize - current.incoming.len..];
            assert!(rest.starts_with(&taken));
        }
        Ok(())
    }
}

/// Says which part of [`SOURCE`] a message holds.
fn stamp(offset: usize, len: usize) -> Stamp {
    Stamp([offset as u64, len as u64, 0])
}

fn range_of(step: Step) -> (usize, usize) {
    let offset = step.word as usize % SOURCE.len();
    (offset, (step.len as usize).min(SOURCE.len() - offset))
}

/// Sends one honest message, and returns its ticket if it is a loan.
fn send(link: &mut ShmLink, step: Step) -> Result<Option<u64>, LinkError> {
    let (offset, len) = range_of(step);
    let mut message = Outgoing {
        stamp: Stamp::default(),
        start: SOURCE[offset..].as_ptr(),
        len,
        pooled: (step.variant & 2 != 0).then_some(Location { offset: offset as u64, keys: None }),
        may_lend: step.variant & 1 != 0,
        usage: Usage::FanOut,
    };
    let is_lent = link.loan_for(&message).is_some();
    message.stamp = stamp(offset, if is_lent { len } else { len.min(link.ring.shared.slot_bytes) });
    // SAFETY: `SOURCE` never changes, and the pool is a copy of it.
    Ok(unsafe { link.send(&message) }?.filter(|_| is_lent).map(|moved| moved.ticket))
}

/// An offer that has been opened, which begins with [`SOURCE`].
struct Opened {
    len: usize,
}

impl DeviceReader for Opened {
    unsafe fn read(
        &self,
        offset: usize,
        to: *mut u8,
        len: usize,
    ) -> Result<(), Box<dyn Error + Send + Sync>> {
        assert!(offset + len <= self.len);
        let from = SOURCE.get(offset..offset + len).ok_or("the driver refused")?;
        // SAFETY: the caller vouches for `to`.
        unsafe { slice::from_raw_parts_mut(to, len) }.copy_from_slice(from);
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_peer_breaks_the_link() {
        crate::fuzz::check(shm, &shm_seeds(), 1000);
    }

    #[test]
    fn an_offer_that_is_longer_than_any_memory_is_refused() {
        let [mut link, mut peer] = shm_pair(&[]);
        peer.device_loans().unwrap().offer(&Offer { handle: [0; 96], len: usize::MAX });
        assert!(link.device_loans().unwrap().claim_offer().is_none());
        assert_eq!(peer.device_loans().unwrap().answer(), super::super::Answer::Closed);
    }

    #[test]
    fn a_peer_cannot_have_its_offer_opened_twice() {
        let [mut link, mut peer] = shm_pair(&[]);
        peer.device_loans().unwrap().offer(&Offer { handle: [0; 96], len: 8 });
        assert!(link.device_loans().unwrap().claim_offer().is_some());
        peer.ring.shared.theirs().device.answer.store(0, Relaxed);
        assert!(link.device_loans().unwrap().claim_offer().is_none());
    }

    #[test]
    fn an_empty_loan_is_refused() {
        let [mut link, mut peer] = shm_pair(&[]);
        peer.device_loans().unwrap().lend(Stamp::default(), 0, 0).unwrap();
        assert!(matches!(link.peek(), Err(LinkError::Protocol(_))));
    }

    #[test]
    fn a_flood_of_rings_is_taken_in_bounded_bites() {
        let [mut link, peer] = shm_pair(&[]);
        rustix::io::write(&peer.ring.doorbell.socket.0, &[0; 4096]).unwrap();
        link.disarm().unwrap();
        assert!(rustix::io::ioctl_fionread(&link.ring.doorbell.socket.0).unwrap() > 0);
    }
}
