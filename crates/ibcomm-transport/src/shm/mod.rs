//! The link within a host.
//!
//! Each direction is a ring of cells with one writer. A cell holds a tiny payload, or points to a
//! larger one: in a ring of slots beside it, or lent from the sender's pool, process or device.

mod device;
mod doorbell;
mod filler;
#[cfg(any(test, feature = "_fuzz"))]
pub(crate) mod fuzz;
mod layout;
mod lending;
mod outbox;
mod process;
mod relay;
mod ring;
mod system;

use std::os::fd::{AsFd, OwnedFd};
use std::ptr;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use ibcomm_pool::internal::PeerPool;
use ibcomm_reduce::internal::copy_streaming;
use rustix::event::{PollFd, PollFlags};
use rustix::rand::{GetRandomFlags, getrandom};

pub use self::device::{Answer, DeviceLoans, DeviceReader, Offer};
use self::layout::Carrier;
use self::lending::{Lender, Pace, ReadPaces, Sampler};
use self::process::PeerProcess;
pub use self::process::can_read_own_memory;
use self::relay::Relay;
use self::ring::{Current, Ring};
pub use self::system::Side;
use self::system::{Shared, Socket};
use crate::link::LinkSocket;
use crate::link::sealed::Sealed;
use crate::{
    DONE, GRAIN, Incoming, Link, LinkCounters, LinkError, LinkKind, Moved, Outgoing, Stamp, Target,
    Ticket, Usage,
};

/// From here on, the copy that a loan of pool memory saves outweighs waiting for its return.
const LEND_POOL_FROM: usize = 4 << 10;
/// From here on, it outweighs a system call as well.
const LEND_PROCESS_FROM: usize = 64 << 10;
/// A shorter copy from a slot says little about its pace.
const TIME_READS_FROM: usize = 16 << 10;
/// How much of a loan that is not mapped here is fetched for one view.
const FETCH_BYTES: usize = 128 << 10;

/// What the two ends of a [`ShmLink`] have traded.
pub struct ShmSetup {
    /// Which end this is.
    pub side: Side,
    /// The file from [`ShmLink::create_memory`].
    pub memory: OwnedFd,
    /// The file of the peer's pool.
    pub peer_pool: OwnedFd,
    /// A Unix stream socket to the peer, which the link uses from now on.
    pub socket: LinkSocket,
    /// Whether this end may read the peer's private memory, where the system allows it.
    pub cross_memory_reads: bool,
}

/// A copy of part of a loan that is not mapped here.
#[derive(Default)]
struct Fetched {
    bytes: Vec<u8>,
    /// How many messages came before the loan, and where in it the bytes start.
    message: u64,
    place: u64,
}

impl Fetched {
    fn end(&self) -> u64 {
        self.place + self.bytes.len() as u64
    }
}

/// One end of a link over shared memory.
pub struct ShmLink {
    ring: Ring,
    peer_pool: PeerPool,
    /// The peer's process id, until its first message lets this end probe it.
    unprobed: Option<libc::pid_t>,
    peer_process: Option<PeerProcess>,
    /// The peer reads it, to know this process.
    _cookie: Box<[u8; 8]>,
    fetched: Fetched,
    relay: Relay,
    lender: Lender,
    read_paces: ReadPaces,
    fills: Sampler,
    reads: Sampler,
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
        let status = &shared.mine().status;
        status.cookie.store(u64::from_ne_bytes(*cookie), Relaxed);
        status.cookie_address.store(cookie.as_ptr().expose_provenance() as u64, Relaxed);
        Ok(Self {
            peer_pool: PeerPool::new(setup.peer_pool),
            unprobed: setup.cross_memory_reads.then(|| PeerProcess::id(setup.socket.as_fd())),
            peer_process: None,
            ring: Ring::new(shared, Socket(setup.socket)),
            _cookie: cookie,
            fetched: Fetched::default(),
            relay: Relay::new(),
            lender: Lender::default(),
            read_paces: ReadPaces::default(),
            fills: Sampler::default(),
            reads: Sampler::default(),
        })
    }

    /// Sends a long message that the peer could read from this process.
    ///
    /// # Safety
    ///
    /// As for [`Link::send`].
    unsafe fn send_private(&mut self, message: &Outgoing) -> Result<Option<Moved>, LinkError> {
        let [slot, loan] = self.ring.shared.theirs().read_paces.0.each_ref();
        let theirs = ReadPaces { slot: Pace(slot.load(Relaxed)), loan: Pace(loan.load(Relaxed)) };
        let loan = match message.usage {
            // Receivers fetch side by side, where their sender would copy for one at a time.
            Usage::FanOut => Some(usize::MAX),
            _ => self.lender.loan(theirs),
        };
        let moved = if let Some(most) = loan {
            let (place, len) = (message.start.expose_provenance() as u64, message.len.min(most));
            let moved = self.lend(message.stamp, Carrier::Process, place, len)?;
            moved.inspect(|moved| self.relay.note_loan(moved.ticket, place, moved.len))
        } else {
            let started = self.fills.start();
            // SAFETY: the caller's promise.
            let moved = unsafe { self.send_copy(message) }?;
            moved.inspect(|moved| self.fills.end(started, moved.len, &mut self.lender.fill))
        };
        Ok(moved.inspect(|moved| self.lender.note_sent(moved.len)))
    }

    #[inline]
    fn lend(
        &mut self,
        stamp: Stamp,
        carrier: Carrier,
        place: u64,
        len: usize,
    ) -> Result<Option<Moved>, LinkError> {
        let len = len.min(Carrier::LONGEST);
        let ticket = self.ring.lend(stamp, carrier, place, len)?;
        self.unless_stalled(ticket.map(|ticket| Moved { len, ticket }))
    }

    /// # Safety
    ///
    /// The bytes must be readable.
    #[inline(always)]
    unsafe fn send_copy(&mut self, message: &Outgoing) -> Result<Option<Moved>, LinkError> {
        // SAFETY: the caller's promise.
        let len = unsafe { self.ring.send_copy(message.stamp, message.start, message.len) }?;
        self.unless_stalled(len.map(|len| Moved { len, ticket: DONE }))
    }

    /// The ring may be full because the peer waits for an earlier loan to be relayed.
    #[inline]
    fn unless_stalled(&mut self, moved: Option<Moved>) -> Result<Option<Moved>, LinkError> {
        if moved.is_none() {
            self.relay.serve(&mut self.ring)?;
        }
        Ok(moved)
    }

    fn publish_read_paces(&self) {
        let [slot, loan] = &self.ring.shared.mine().read_paces.0;
        slot.store(self.read_paces.slot.0, Relaxed);
        loan.store(self.read_paces.loan.0, Relaxed);
    }

    /// The current message, after looking for the next if there is none.
    #[inline(always)]
    fn current(&mut self) -> Result<Option<Current>, LinkError> {
        let current = self.ring.receive()?;
        if let (Some(_), Some(pid)) = (current, self.unprobed) {
            self.probe(pid);
        }
        Ok(current)
    }

    #[cold]
    fn probe(&mut self, pid: libc::pid_t) {
        self.unprobed = None;
        self.peer_process = PeerProcess::probe(pid, &self.ring.shared.theirs().status);
        let readable = self.peer_process.is_some();
        self.ring.shared.mine().status.reads_process.store(readable.into(), Relaxed);
        tracing::debug!(pid, readable, "probed cross-memory reads");
    }

    /// The next bytes of `current`, if they are at hand in this address space.
    #[inline(always)]
    fn at_hand(&mut self, current: Current) -> Result<Option<*const [u8]>, LinkError> {
        let (place, len) = (current.place as usize, current.incoming.len);
        let start = match current.carrier {
            Carrier::Inline => {
                self.ring.incoming_cell().words.as_ptr().cast::<u8>().wrapping_add(place)
            }
            Carrier::Slot => self.ring.shared.their_slot(place),
            Carrier::Pool => (self.peer_pool.resolve(current.place, len))
                .map_err(LinkError::system("map the peer's pool"))?,
            Carrier::Process | Carrier::Device => return self.already_fetched(current),
        };
        Ok(Some(ptr::slice_from_raw_parts(start, len)))
    }

    /// The same for a loan that is not mapped here.
    #[inline(never)]
    fn already_fetched(&mut self, current: Current) -> Result<Option<*const [u8]>, LinkError> {
        let len = current.incoming.len;
        if self.is_relayed(current)
            && (self.fetched.message != self.ring.received
                || current.place + GRAIN.min(len) as u64 > self.fetched.end())
            && let Some(bytes) = self.relay.ask(&mut self.ring, current)?
        {
            let message = self.ring.received;
            self.fetched = Fetched { bytes, message, place: current.place };
        }
        let Fetched { bytes, message, place: from } = &self.fetched;
        if *message != self.ring.received {
            return Ok(None);
        }
        let rest = bytes.get((current.place - from) as usize..).unwrap_or_default();
        let whole_grains = rest.len() - rest.len() % GRAIN;
        let rest = if rest.len() == len { rest } else { &rest[..whole_grains] };
        Ok((!rest.is_empty()).then_some(ptr::from_ref(rest)))
    }

    fn is_relayed(&self, current: Current) -> bool {
        self.relay.is_needed && current.carrier == Carrier::Process
    }

    /// Copies the next `len` bytes of a loan that is not mapped here, unless the system has begun
    /// to refuse that. Returns whether it did.
    ///
    /// # Safety
    ///
    /// `to` must be writable for `len` bytes, and `current` must have that many left.
    unsafe fn fetch(
        &mut self,
        current: Current,
        to: *mut u8,
        len: usize,
    ) -> Result<bool, LinkError> {
        let result = match (current.carrier, self.peer_process, &self.ring.device.accepted) {
            // SAFETY: the caller vouches for `to`.
            (Carrier::Process, Some(peer), _) => unsafe { peer.read(current.place, to, len) },
            (Carrier::Device, _, Some((reader, _))) => {
                // SAFETY: as above, and the message was checked to lie in the offer.
                unsafe { reader.read(current.place as usize, to, len) }.map_err(LinkError::Device)
            }
            _ => Err(LinkError::Protocol("a loan of memory that this end cannot read")),
        };
        // A failing peer frees what it lent, and that is no fault of this end.
        self.ring.confirm_loans()?;
        match result {
            Err(why @ LinkError::System { .. }) if current.carrier == Carrier::Process => {
                tracing::warn!("falling back to copies through shared memory: {why}");
                self.ring.shared.mine().status.reads_process.store(0, Relaxed);
                self.relay.is_needed = true;
                Ok(false)
            }
            result => result.map(|()| true),
        }
    }
}

impl Sealed for ShmLink {}

impl Link for ShmLink {
    fn kind(&self) -> LinkKind {
        LinkKind::Shm
    }

    unsafe fn send(&mut self, message: &Outgoing) -> Result<Option<Moved>, LinkError> {
        if message.may_lend && message.len >= LEND_POOL_FROM {
            if let Some(location) = message.pooled {
                return self.lend(message.stamp, Carrier::Pool, location.offset, message.len);
            }
            // What is reduced needs no copy out of a slot, and would need one out of a process.
            if message.len >= LEND_PROCESS_FROM
                && message.usage != Usage::Reduce
                && self.ring.shared.theirs().status.reads_process.load(Relaxed) != 0
            {
                // SAFETY: the same contract.
                return unsafe { self.send_private(message) };
            }
        }
        // SAFETY: the caller vouches for the bytes.
        unsafe { self.send_copy(message) }
    }

    fn send_is_done(&mut self, ticket: Ticket) -> Result<bool, LinkError> {
        let is_done = self.ring.is_consumed(ticket)?;
        if !is_done {
            self.relay.serve(&mut self.ring)?;
        }
        Ok(is_done)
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
        } else if self.is_relayed(current) {
            return Ok(None);
        }
        let mut bytes = std::mem::take(&mut self.fetched.bytes);
        bytes.resize(current.incoming.len.min(FETCH_BYTES), 0);
        // SAFETY: `bytes` is writable, and no longer than the rest of the message.
        if !unsafe { self.fetch(current, bytes.as_mut_ptr(), bytes.len()) }? {
            return self.view();
        }
        self.ring.counters.copied_bytes += bytes.len() as u64;
        self.fetched = Fetched { bytes, message: self.ring.received, place: current.place };
        Ok(Some(ptr::from_ref(&self.fetched.bytes[..])))
    }

    fn consume(&mut self, len: usize) -> Result<(), LinkError> {
        self.ring.consume(len)
    }

    unsafe fn read(&mut self, target: &Target) -> Result<Option<Moved>, LinkError> {
        let Some(current) = self.current()? else { return Ok(None) };
        let mut len = target.len.min(current.incoming.len);
        if let Some(bytes) = self.at_hand(current)? {
            len = len.min(bytes.len());
            let is_telling = current.carrier == Carrier::Slot && len >= TIME_READS_FROM;
            let started = if is_telling { self.reads.start() } else { None };
            // SAFETY: both are good for `len` bytes, and the link's mappings are nobody's target.
            unsafe {
                match target.is_streaming {
                    true => copy_streaming(bytes.cast(), target.start, len),
                    false => ptr::copy_nonoverlapping(bytes.cast(), target.start, len),
                }
            }
            if is_telling {
                self.reads.end(started, len, &mut self.read_paces.slot);
                started.inspect(|_| self.publish_read_paces());
            }
            if current.carrier != Carrier::Pool {
                self.ring.counters.copied_bytes += len as u64;
            }
        } else if self.is_relayed(current) {
            return Ok(None);
        } else {
            let started = Instant::now();
            // SAFETY: `len` is within both the target and the message.
            if !unsafe { self.fetch(current, target.start, len) }? {
                // SAFETY: the caller's promise still holds.
                return unsafe { self.read(target) };
            }
            if current.carrier == Carrier::Process && len >= LEND_PROCESS_FROM {
                self.read_paces.loan.note(started.elapsed(), len);
                self.publish_read_paces();
            }
        }
        self.ring.consume(len)?;
        Ok(Some(Moved { len, ticket: DONE }))
    }

    fn read_is_done(&mut self, _: Ticket) -> Result<bool, LinkError> {
        Ok(true)
    }

    fn arm(&mut self) -> Result<(), LinkError> {
        self.ring.doorbell.arm(&self.ring.shared);
        Ok(())
    }

    fn interest<'a>(&'a self, fds: &mut Vec<PollFd<'a>>) {
        if !self.ring.doorbell.peer_gone {
            fds.push(PollFd::new(&self.ring.doorbell.socket.0, PollFlags::IN));
        }
    }

    fn disarm(&mut self) -> Result<(), LinkError> {
        self.ring.doorbell.disarm(&self.ring.shared);
        Ok(())
    }

    fn revoke(&mut self) {
        self.relay.revoke();
        self.ring.revoke();
    }

    fn counters(&self) -> LinkCounters {
        self.ring.counters
    }

    fn device_loans(&mut self) -> Option<DeviceLoans<'_>> {
        Some(DeviceLoans(&mut self.ring))
    }
}

impl Drop for ShmLink {
    fn drop(&mut self) {
        DeviceLoans(&mut self.ring).close();
        self.revoke();
    }
}
