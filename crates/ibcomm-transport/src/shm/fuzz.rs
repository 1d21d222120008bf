//! A shared-memory link whose peer may write anything into the memory that they share.

use std::error::Error;
use std::ops::Range;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, LazyLock};
use std::{ptr, slice};

use ibcomm_pool::internal::{Location, create_file};

use super::layout::{Carrier, Half, INLINE_BYTES};
use super::system::CELLS;
use super::{
    DeviceReader, FETCH_BYTES, LEND_POOL_FROM, LEND_PROCESS_FROM, Offer, ShmLink, ShmSetup, Side,
};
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
const LOSE_ACCESS: u8 = 11;
// What the peer does to the relay.
const FORGE_REQUEST: u8 = 12;
const FORGE_PIECE: u8 = 13;
const ACTIONS: u8 = 14;

/// The two ends of a link within this process, whose pools hold `pool`.
pub fn shm_pair(pool: &[u8]) -> [ShmLink; 2] {
    let (memory, pool_file) = (ShmLink::create_memory(128).unwrap(), create_file("fuzz").unwrap());
    assert_eq!(rustix::io::write(pool_file.as_fd(), pool), Ok(pool.len()));
    let (near, far) = UnixStream::pair().unwrap();
    [(Side::First, near), (Side::Second, far)].map(|(side, socket)| {
        let (memory, peer_pool) = (memory.try_clone().unwrap(), pool_file.try_clone().unwrap());
        ShmLink::new(ShmSetup {
            side,
            memory,
            peer_pool,
            socket: Box::new(socket),
            cross_memory_reads: true,
        })
        .unwrap()
    })
}

/// Cells, credits, offers, relays and flags. The link touches only memory that it may, and until the peer
/// misbehaves it delivers exactly what was sent.
pub fn shm(bytes: &[u8]) {
    let mut game = Game::new();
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
    let probed = [step(SEND, 0, 1, 0), takes[2], step(REPLY, 0, 1, 0), step(RECEIVE_ALL, 0, 0, 0)];
    let relayed = [step(SEND, 1, 70_000, 9), step(LOSE_ACCESS, 0, 0, 0), takes[1]];
    scripts.push([&probed[..], &relayed].concat());
    scripts.push([&probed[..], &relayed, &[step(FORGE_PIECE, 0, 0, 2)]].concat());
    for (ticket, offset) in [(2, 9), (2, 70_008), (2, 70_009), (2, 8), (3, 9)] {
        let forged = [step(REPLY, 1, 70_000, 9), step(FORGE_REQUEST, 0, ticket, offset)];
        scripts.push([&probed[..], &forged].concat());
    }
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
    /// What the link has lent: each ticket, and its part of [`SOURCE`].
    loans: Vec<(u64, Range<usize>)>,
}

impl Game {
    fn new() -> Self {
        let [link, peer] = shm_pair(&SOURCE);
        Self { link, peer, is_honest: true, claims: 0, loans: Vec::new() }
    }

    fn play(&mut self, step: Step) -> Result<(), LinkError> {
        let Self { link, peer, .. } = self;
        match step.action % ACTIONS {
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
                let (offset, len) = range_of(step);
                self.loans.extend(send(link, step)?.map(|ticket| (ticket, offset..offset + len)));
                let done = self.loans.iter().map(|&(ticket, _)| link.send_is_done(ticket));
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
            LOSE_ACCESS => link.relay.is_needed = true,
            FORGE_REQUEST => self.forge_request(step.len.into(), step.word as usize)?,
            FORGE_PIECE => {
                self.is_honest = false;
                peer.ring.shared.hatches()[0].served.store(step.word, Relaxed);
            }
            _ => link.arm().and_then(|()| link.disarm())?,
        }
        Ok(())
    }

    /// The link may answer only with what it has lent under that ticket.
    fn forge_request(&mut self, ticket: u64, offset: usize) -> Result<(), LinkError> {
        self.is_honest = false;
        let (link, hatch) = (&mut self.link, self.peer.ring.shared.hatches()[0]);
        hatch.ticket.store(ticket, Relaxed);
        hatch.address.store(SOURCE.as_ptr().addr().wrapping_add(offset) as u64, Relaxed);
        hatch.asked.fetch_add(1, Relaxed);
        let before = link.counters().copied_bytes;
        link.relay.serve(&mut link.ring)?;
        let len = (link.counters().copied_bytes - before) as usize;
        let covers = |lent: &Range<usize>| lent.contains(&offset) && offset + len <= lent.end;
        assert!(len == 0 || self.loans.iter().any(|(id, lent)| *id == ticket && covers(lent)));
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
        let mut taken = take(link, step.variant & 1 == 0, most)?;
        if taken.is_none() && link.is_relayed(current) {
            let _ = self.peer.relay.serve(&mut self.peer.ring);
            taken = take(link, step.variant & 1 == 0, most)?;
            if !self.is_honest {
                return Ok(());
            }
        }
        let taken = taken.expect("the message is there");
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
    let is_readable = link.ring.shared.theirs().status.reads_process.load(Relaxed) != 0;
    let is_lent = message.may_lend
        && match message.pooled {
            Some(_) => len >= LEND_POOL_FROM,
            None => len >= LEND_PROCESS_FROM && is_readable,
        };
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
    fn a_relay_serves_only_what_is_lent() {
        let is_served = |ticket, offset| {
            let mut game = Game::new();
            let steps = [(SEND, 0, 1), (TAKE, 0, 1), (REPLY, 0, 1), (RECEIVE_ALL, 0, 0)];
            for (action, variant, len) in steps.into_iter().chain([(REPLY, 1, 70_000)]) {
                game.play(Step::new(action, variant, len, 9)).unwrap();
            }
            game.forge_request(ticket, offset).is_ok()
        };
        if !super::super::can_read_own_memory() {
            return eprintln!("skipped: process_vm_readv is refused");
        }
        assert!(is_served(2, 9) && is_served(2, 70_008));
        assert!(!is_served(2, 8) && !is_served(2, 70_009) && !is_served(1, 9) && !is_served(3, 9));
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
