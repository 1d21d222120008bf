//! The link within a host.
//!
//! Each direction is a ring of cells with one writer. A cell holds a tiny payload, or points to a
//! larger one: in a ring of slots beside it, or lent from the sender's pool, process or device.

mod device;
mod doorbell;
mod layout;
mod outbox;
mod process;

use std::os::fd::OwnedFd;
use std::ptr;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::fence;

use ibcomm_pool::internal::PeerPool;
use rustix::event::PollFd;
use rustix::rand::{GetRandomFlags, getrandom};

use self::device::DeviceState;
pub use self::device::{Answer, DeviceLoans, DeviceReader, Offer};
use self::doorbell::Doorbell;
pub use self::layout::Side;
use self::layout::{CELLS, Carrier, INLINE_BYTES, Shared};
use self::outbox::Outbox;
use self::process::PeerProcess;
pub use self::process::can_read_own_memory;
use crate::link::sealed::Sealed;
use crate::{
    DONE, Incoming, Link, LinkCounters, LinkError, LinkKind, Moved, Outgoing, Stamp, Target,
    Ticket, Usage,
};

/// The largest slot: the receiver works on one while the sender fills the next.
const SLOT_BYTES: usize = 32 << 10;
/// From here on, the copy that a loan of pool memory saves outweighs waiting for its return.
const LEND_POOL_FROM: usize = 4 << 10;
/// From here on, it outweighs a system call as well.
const LEND_PROCESS_FROM: usize = 64 << 10;
/// How much of a loan that is not mapped here is fetched for one view.
const FETCH_BYTES: usize = 128 << 10;

/// What the two ends of a [`ShmLink`] have traded.
#[derive(Debug)]
pub struct ShmSetup {
    /// Which end this is.
    pub side: Side,
    /// The file from [`ShmLink::create_memory`].
    pub memory: OwnedFd,
    /// The file of the peer's pool.
    pub peer_pool: OwnedFd,
    /// A Unix stream socket to the peer, which the link uses from now on.
    pub socket: OwnedFd,
    /// Whether this end may read the peer's private memory, where the system allows it.
    pub cross_memory_reads: bool,
}

/// The message that is being received.
#[derive(Clone, Copy)]
struct Current {
    incoming: Incoming,
    carrier: Carrier,
    /// Where its rest starts, in the carrier's terms.
    place: u64,
}

/// One end of a link over shared memory.
pub struct ShmLink {
    shared: Shared,
    outbox: Outbox,
    doorbell: Doorbell,
    received: u64,
    current: Option<Current>,
    peer_pool: PeerPool,
    /// The peer's process id, until its first message lets this end probe it.
    unprobed: Option<libc::pid_t>,
    peer_process: Option<PeerProcess>,
    cookie: Box<[u8; 8]>,
    /// The next bytes of the current message, where they had to be fetched.
    fetched: Vec<u8>,
    fetched_from: usize,
    device: DeviceState,
    counters: LinkCounters,
}

impl ShmLink {
    /// Makes the memory for one link. Links get less of it on a host with many ranks.
    pub fn create_memory(local_ranks: usize) -> Result<OwnedFd, LinkError> {
        Shared::create(local_ranks).map_err(LinkError::system("create shared memory"))
    }

    /// Makes one end of a link. It may send before the other end exists.
    pub fn new(setup: ShmSetup) -> Result<Self, LinkError> {
        let shared = Shared::map(&setup.memory, setup.side)
            .map_err(LinkError::system("map shared memory"))?;
        let mut cookie = Box::new([0; 8]);
        getrandom(&mut *cookie, GetRandomFlags::empty())
            .map_err(LinkError::system("get random bytes"))?;
        let link = Self {
            shared,
            outbox: Outbox::new(),
            received: 0,
            current: None,
            peer_pool: PeerPool::new(setup.peer_pool),
            unprobed: setup.cross_memory_reads.then(|| PeerProcess::id(&setup.socket)),
            peer_process: None,
            doorbell: Doorbell::new(setup.socket),
            cookie,
            fetched: Vec::new(),
            fetched_from: 0,
            device: DeviceState::default(),
            counters: LinkCounters::default(),
        };
        let status = &link.shared.mine().status;
        status.cookie.store(u64::from_ne_bytes(*link.cookie), Relaxed);
        status.cookie_address.store(link.cookie.as_ptr().expose_provenance() as u64, Relaxed);
        Ok(link)
    }

    /// How to lend `message`, where that is cheaper than copying it.
    #[inline]
    fn loan_for(&self, message: &Outgoing) -> Option<(Carrier, u64)> {
        if !message.may_lend || message.len < LEND_POOL_FROM {
            return None;
        }
        if let Some(location) = message.pooled {
            return Some((Carrier::Pool, location.offset));
        }
        // Bytes that are reduced would be copied once either way, and a slot needs no system call.
        let pays = message.usage == Usage::Store && message.len >= LEND_PROCESS_FROM;
        (pays && self.shared.theirs().status.reads_process.load(Relaxed) != 0)
            .then(|| (Carrier::Process, message.start.expose_provenance() as u64))
    }

    #[inline]
    fn sent(&mut self, len: usize) {
        self.doorbell.ring(&self.shared);
        self.counters.messages += 1;
        self.counters.sent_bytes += len as u64;
    }

    /// The current message, after looking for the next if there is none.
    #[inline]
    fn current(&mut self) -> Result<Option<Current>, LinkError> {
        if self.current.is_some() {
            return Ok(self.current);
        }
        let cell = &self.shared.theirs().cells[(self.received % CELLS) as usize].0;
        if cell.number.load(Acquire) != (self.received + 1) as u32 {
            return self.doorbell.not_yet(None);
        }
        let (carrier, len) = Carrier::unpack(cell.shape.load(Relaxed))
            .ok_or(LinkError::Protocol("a message of an unknown kind"))?;
        let place = if carrier == Carrier::Inline { 0 } else { cell.words[0].load(Relaxed) };
        let room = match carrier {
            Carrier::Inline => INLINE_BYTES,
            Carrier::Slot => self.shared.ring_bytes,
            Carrier::Device => self.device.accepted.as_ref().map_or(0, |&(_, len)| len),
            // These are checked as they are read.
            Carrier::Pool | Carrier::Process => isize::MAX as usize,
        };
        if place.saturating_add(len as u64) > room as u64 {
            return Err(LinkError::Protocol("a message outside the memory that holds it"));
        }
        let stamp = Stamp(cell.stamp.each_ref().map(|word| word.load(Relaxed)));
        self.current = Some(Current { incoming: Incoming { stamp, len }, carrier, place });
        if let Some(pid) = self.unprobed.take() {
            self.probe(pid);
        }
        Ok(self.current)
    }

    #[cold]
    fn probe(&mut self, pid: libc::pid_t) {
        self.peer_process = PeerProcess::probe(pid, &self.shared.theirs().status);
        let readable = self.peer_process.is_some();
        self.shared.mine().status.reads_process.store(readable.into(), Relaxed);
        tracing::debug!(pid, readable, "probed cross-memory reads");
    }

    /// The next bytes of `current`, if they are at hand in this address space.
    #[inline]
    fn at_hand(&mut self, current: Current) -> Result<Option<*const [u8]>, LinkError> {
        let (place, len) = (current.place as usize, current.incoming.len);
        let start = match current.carrier {
            Carrier::Inline => {
                let cell = &self.shared.theirs().cells[(self.received % CELLS) as usize].0;
                cell.words.as_ptr().cast::<u8>().wrapping_add(place)
            }
            Carrier::Slot => self.shared.their_ring(place),
            Carrier::Pool => (self.peer_pool.resolve(current.place, len))
                .map_err(LinkError::system("map the peer's pool"))?,
            Carrier::Process | Carrier::Device => {
                let rest = &self.fetched[self.fetched_from..];
                let whole_grains = rest.len() - rest.len() % crate::GRAIN;
                let rest = if rest.len() == len { rest } else { &rest[..whole_grains] };
                return Ok((!rest.is_empty()).then_some(ptr::from_ref(rest)));
            }
        };
        Ok(Some(ptr::slice_from_raw_parts(start, len)))
    }

    /// Copies the next `len` bytes of a loan that is not mapped here.
    ///
    /// # Safety
    ///
    /// `to` must be writable for `len` bytes, and `current` must have that many left.
    unsafe fn fetch(&self, current: Current, to: *mut u8, len: usize) -> Result<(), LinkError> {
        let result = match (current.carrier, self.peer_process, &self.device.accepted) {
            // SAFETY: the caller vouches for `to`.
            (Carrier::Process, Some(peer), _) => unsafe { peer.read(current.place, to, len) },
            (Carrier::Device, _, Some((reader, _))) => {
                // SAFETY: as above, and the message was checked to lie in the offer.
                unsafe { reader.read(current.place as usize, to, len) }.map_err(LinkError::Device)
            }
            _ => Err(LinkError::Protocol("a loan of memory that this end cannot read")),
        };
        // A failing peer frees what it lent, and that is no fault of this end.
        self.confirm_loans().and(result)
    }

    /// Fails if something that was read from a loan before now may not have been the peer's data.
    #[inline]
    fn confirm_loans(&self) -> Result<(), LinkError> {
        // As in a sequence lock: the reads of the data come before this read of the flag.
        fence(Acquire);
        match self.shared.theirs().status.revoked.load(Relaxed) {
            0 => Ok(()),
            _ => Err(LinkError::Disconnected),
        }
    }

    /// Moves past `len` bytes of the current message, and past the message if they were its last.
    #[inline]
    fn advance(&mut self, len: usize) {
        let Some(current) = &mut self.current else { return };
        let len = len.min(current.incoming.len);
        current.incoming.len -= len;
        current.place += len as u64;
        self.fetched_from = self.fetched.len().min(self.fetched_from + len);
        if current.incoming.len == 0 {
            self.current = None;
            self.received += 1;
            self.shared.mine().consumed.0.store(self.received, Release);
            self.doorbell.ring(&self.shared);
        }
    }
}

impl Sealed for ShmLink {}

impl Link for ShmLink {
    fn kind(&self) -> LinkKind {
        LinkKind::Shm
    }

    unsafe fn send(&mut self, message: &Outgoing) -> Result<Option<Moved>, LinkError> {
        let Some(cell) = self.outbox.cell(&self.shared) else { return self.doorbell.not_yet(None) };
        let moved = if let Some((carrier, place)) = self.loan_for(message) {
            let len = message.len.min(Carrier::LONGEST);
            cell.words[0].store(place, Relaxed);
            Moved { len, ticket: self.outbox.publish(cell, message.stamp, carrier, len) }
        } else {
            let len = message.len.min(SLOT_BYTES).min(self.shared.ring_bytes / 4);
            let carrier = if len <= INLINE_BYTES {
                // The peer polls this line, so it is written in one burst, from registers.
                let mut words = [0u64; INLINE_BYTES / 8];
                // SAFETY: the caller vouches for the source, and `words` has room.
                unsafe { ptr::copy_nonoverlapping(message.start, words.as_mut_ptr().cast(), len) };
                cell.words.iter().zip(words).for_each(|(word, value)| word.store(value, Relaxed));
                Carrier::Inline
            } else {
                let Some(offset) = self.outbox.claim_slot(&self.shared, len) else {
                    return self.doorbell.not_yet(None);
                };
                // SAFETY: the caller vouches for the source, and the peer is done with the slot.
                unsafe {
                    ptr::copy_nonoverlapping(message.start, self.shared.my_ring(offset), len)
                };
                cell.words[0].store(offset as u64, Relaxed);
                Carrier::Slot
            };
            self.outbox.publish(cell, message.stamp, carrier, len);
            self.counters.copied_bytes += len as u64;
            Moved { len, ticket: DONE }
        };
        self.sent(moved.len);
        Ok(Some(moved))
    }

    fn send_is_done(&mut self, ticket: Ticket) -> Result<bool, LinkError> {
        if self.outbox.is_consumed(&self.shared, ticket) {
            return Ok(true);
        }
        self.doorbell.not_yet(false)
    }

    fn flush(&mut self) -> Result<bool, LinkError> {
        Ok(true)
    }

    fn peek(&mut self) -> Result<Option<Incoming>, LinkError> {
        Ok(self.current()?.map(|current| current.incoming))
    }

    fn view(&mut self) -> Result<Option<*const [u8]>, LinkError> {
        let Some(current) = self.current()? else { return Ok(None) };
        if let Some(bytes) = self.at_hand(current)? {
            return Ok(Some(bytes));
        }
        let mut fetched = std::mem::take(&mut self.fetched);
        self.fetched_from = 0;
        fetched.resize(current.incoming.len.min(FETCH_BYTES), 0);
        // SAFETY: `fetched` is writable, and no longer than the rest of the message.
        unsafe { self.fetch(current, fetched.as_mut_ptr(), fetched.len()) }?;
        self.counters.copied_bytes += fetched.len() as u64;
        self.fetched = fetched;
        Ok(Some(ptr::from_ref(&self.fetched[..])))
    }

    fn consume(&mut self, len: usize) -> Result<(), LinkError> {
        match self.current {
            Some(Current { incoming, carrier, .. }) if len <= incoming.len => match carrier {
                Carrier::Inline | Carrier::Slot => {}
                Carrier::Pool | Carrier::Process => self.confirm_loans()?,
                Carrier::Device => DeviceLoans(self).give_back(len)?,
            },
            _ => return Err(LinkError::Protocol("more was consumed than had been viewed")),
        }
        self.advance(len);
        Ok(())
    }

    unsafe fn read(&mut self, target: &Target) -> Result<Option<Moved>, LinkError> {
        let Some(current) = self.current()? else { return Ok(None) };
        let mut len = target.len.min(current.incoming.len);
        if let Some(bytes) = self.at_hand(current)? {
            len = len.min(bytes.len());
            // SAFETY: both are good for `len` bytes. They overlap only if a process lends to itself.
            unsafe { ptr::copy(bytes.cast(), target.start, len) };
            if current.carrier != Carrier::Pool {
                self.counters.copied_bytes += len as u64;
            }
        } else {
            // SAFETY: `len` is within both the target and the message.
            unsafe { self.fetch(current, target.start, len) }?;
        }
        self.consume(len)?;
        Ok(Some(Moved { len, ticket: DONE }))
    }

    fn read_is_done(&mut self, _: Ticket) -> Result<bool, LinkError> {
        Ok(true)
    }

    fn arm(&mut self) -> Result<(), LinkError> {
        self.doorbell.arm(&self.shared);
        Ok(())
    }

    fn interest<'a>(&'a self, fds: &mut Vec<PollFd<'a>>) {
        fds.extend(self.doorbell.interest());
    }

    fn disarm(&mut self) -> Result<(), LinkError> {
        self.doorbell.disarm(&self.shared);
        Ok(())
    }

    fn revoke(&mut self) {
        self.shared.mine().status.revoked.store(1, SeqCst);
        // Whatever the caller writes to lent memory next is seen only after the flag.
        fence(SeqCst);
        // The peer takes a hang-up to mean that its device memory is no longer open here.
        DeviceLoans(self).close();
        self.doorbell.hang_up();
    }

    fn counters(&self) -> LinkCounters {
        self.counters
    }

    fn device_loans(&mut self) -> Option<DeviceLoans<'_>> {
        Some(DeviceLoans(self))
    }
}

impl Drop for ShmLink {
    fn drop(&mut self) {
        self.revoke();
    }
}
