//! What every link promises.

use std::fmt;
use std::os::fd::AsFd;
use std::time::Duration;

use bytemuck::{Pod, Zeroable};
use ibcomm_pool::internal::Location;
use rustix::event::PollFd;

use crate::LinkError;
use crate::shm::DeviceLoans;

/// A link cuts a message only at multiples of this many bytes, so never inside an element.
pub const GRAIN: usize = 8;

/// How long a link that has just been [armed](Link::arm) may fail to wake its sleeper. What is sent
/// at that very moment can be seen after this time, which spares every send a memory fence.
pub const FIRST_SLEEP: Duration = Duration::from_micros(100);

/// The ways to reach a peer, best first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum LinkKind {
    /// Shared memory, within a host.
    Shm,
    /// InfiniBand or RoCE.
    Verbs,
    /// TCP.
    Tcp,
}

impl fmt::Display for LinkKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Shm => "shm",
            Self::Verbs => "verbs",
            Self::Tcp => "tcp",
        })
    }
}

/// Says which call a message belongs to. Links carry it and never look inside.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(transparent)]
pub struct Stamp(pub [u64; 3]);

/// What the receiver will do with a message, which decides the cheapest way to move it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Usage {
    /// Compute on it where it lies, with [`Link::view`].
    Reduce,
    /// Keep it, with [`Link::read`].
    Store,
    /// The same, where the sender feeds many more links than feed it.
    FanOut,
}

/// Bytes offered to [`Link::send`].
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Outgoing {
    /// The call that they belong to.
    pub stamp: Stamp,
    /// The first byte.
    pub start: *const u8,
    /// How many there are. Zero makes an empty message.
    pub len: usize,
    /// Where they are in the link's pool, if they are.
    #[doc(hidden)]
    pub pooled: Option<Location>,
    /// Whether the sender can wait for the receiver to take them. If not, the send must finish
    /// without any help from the receiver.
    pub may_lend: bool,
    /// A hint: either way of receiving works on every message.
    pub usage: Usage,
}

impl Outgoing {
    /// Bytes that are not in the pool, and that the link must copy.
    #[inline]
    pub fn new(stamp: Stamp, start: *const u8, len: usize) -> Self {
        Self { stamp, start, len, pooled: None, may_lend: false, usage: Usage::Store }
    }
}

/// Room offered to [`Link::read`].
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Target {
    /// The first byte.
    pub start: *mut u8,
    /// The most bytes to take.
    pub len: usize,
    /// Where it is in the link's pool, if it is.
    #[doc(hidden)]
    pub pooled: Option<Location>,
    /// A hint that nothing will read it soon, so that stores may bypass the cache.
    pub is_streaming: bool,
}

impl Target {
    /// Room that is not in the pool, and that will be read soon.
    #[inline]
    pub fn at(start: *mut u8, len: usize) -> Self {
        Self { start, len, pooled: None, is_streaming: false }
    }
}

/// Numbers a link's unfinished sends, and apart from them its reads. They finish in order.
pub type Ticket = u64;

/// The ticket of work that was finished when it returned.
pub const DONE: Ticket = 0;

/// What a send or a read took on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Moved {
    /// How many bytes, from the start. Zero only for an empty message.
    pub len: usize,
    /// The link uses those bytes until this ticket is done.
    pub ticket: Ticket,
}

/// The oldest message that has not been wholly taken.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Incoming {
    /// The call that it belongs to.
    pub stamp: Stamp,
    /// How many of its bytes are left.
    pub len: usize,
}

impl Incoming {
    /// For the model checker, which compiles a ring outside this crate.
    #[doc(hidden)]
    #[inline]
    pub fn new(stamp: Stamp, len: usize) -> Self {
        Self { stamp, len }
    }
}

/// What a link has done since it opened.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct LinkCounters {
    /// Messages sent.
    pub messages: u64,
    /// Payload bytes sent.
    pub sent_bytes: u64,
    /// Payload bytes that this end copied into or out of the link's own memory.
    pub copied_bytes: u64,
    /// Work requests posted to the send queue, on verbs.
    pub work_requests: u64,
    /// The most work requests that were in flight at once, on verbs.
    pub most_in_flight: u64,
}

pub(crate) mod sealed {
    pub trait Sealed {}
}

/// One end of an ordered, reliable, flow-controlled, two-way connection.
///
/// No method blocks: `None` means "not yet". Every method moves along whatever its own answer
/// depends on, so polling that method alone is enough. Once the peer has gone, what it had already
/// sent can still be taken, and then "not yet" becomes [`LinkError::Disconnected`], at the latest
/// after one sleep.
///
/// Dropping a link [revokes](Self::revoke) whatever is unfinished.
pub trait Link: Send + sealed::Sealed {
    /// Which kind of link this is.
    fn kind(&self) -> LinkKind;

    /// Sends as much of `message` as suits the link: all of it, a multiple of [`GRAIN`], or just
    /// what the last send left.
    ///
    /// What is taken may arrive as a message of its own, or joined with the rest. If any is left,
    /// the next send must start with all of that rest, under the same stamp.
    ///
    /// # Safety
    ///
    /// The bytes must be readable, and those taken must stay so, unchanged, until their ticket is
    /// done or the link is revoked. `pooled` must be true of them.
    unsafe fn send(&mut self, message: &Outgoing) -> Result<Option<Moved>, LinkError>;

    /// Whether the send with this ticket is done.
    fn send_is_done(&mut self, ticket: Ticket) -> Result<bool, LinkError>;

    /// Whether all that was sent or taken will reach the peer with no further call on this link.
    /// It does not wait for tickets, and is cheap when there is nothing to do.
    fn flush(&mut self) -> Result<bool, LinkError>;

    /// The next message, if its start has arrived.
    fn peek(&mut self) -> Result<Option<Incoming>, LinkError>;

    /// The next bytes of the message that [`peek`](Self::peek) showed: all that are left, or at
    /// least [`GRAIN`], and then a multiple of it.
    ///
    /// They have no alignment, and are readable until the next call on this link. A failing peer
    /// may change them, so they must not be put behind a reference, and nothing made from them
    /// may be used before [`consume`](Self::consume) succeeds.
    fn view(&mut self) -> Result<Option<*const [u8]>, LinkError>;

    /// Takes the first `len` bytes of the last view, and confirms that they were the peer's.
    /// Taking the last byte of a message, or none of an empty one, ends the message.
    fn consume(&mut self, len: usize) -> Result<(), LinkError>;

    /// Takes the next bytes of the message that [`peek`](Self::peek) showed: all that are left,
    /// all that fit, or a multiple of [`GRAIN`]. The target must not be empty unless the message
    /// is, and its bytes past those taken may be overwritten with later bytes of the message.
    ///
    /// # Safety
    ///
    /// The target must be writable, and the bytes taken must stay so, untouched, until their
    /// ticket is done or the link is revoked. `pooled` must be true of it.
    unsafe fn read(&mut self, target: &Target) -> Result<Option<Moved>, LinkError>;

    /// Whether the read with this ticket is done, and its bytes are confirmed.
    fn read_is_done(&mut self, ticket: Ticket) -> Result<bool, LinkError>;

    /// Asks to be woken by whatever happens on the link from now on.
    ///
    /// To sleep: call this, try once more whatever was "not yet", and poll
    /// [`interest`](Self::interest) for [`FIRST_SLEEP`]. If that runs out, try again, and poll for
    /// as long as you like. Then call [`disarm`](Self::disarm).
    #[doc(hidden)]
    fn arm(&mut self) -> Result<(), LinkError>;

    /// Adds what to poll in order to sleep.
    #[doc(hidden)]
    fn interest<'a>(&'a self, fds: &mut Vec<PollFd<'a>>);

    /// Ends a sleep, and notices if the peer has gone.
    #[doc(hidden)]
    fn disarm(&mut self) -> Result<(), LinkError>;

    /// Starts to [`revoke`](Self::revoke), which must follow, so that several links can end side by
    /// side. It does not wait. Unless the link `may_linger`, what is still on its way may be lost.
    #[doc(hidden)]
    fn begin_revoke(&mut self, _may_linger: bool) {}

    /// Ends the link. On return nothing writes to any target, and nothing that is read from any
    /// message's bytes from now on is confirmed to the peer.
    fn revoke(&mut self);

    /// What the link has done.
    fn counters(&self) -> LinkCounters;

    /// The link's way of lending device memory, if it stays within a host.
    #[doc(hidden)]
    fn device_loans(&mut self) -> Option<DeviceLoans<'_>> {
        None
    }
}

/// Whatever owns a link's socket. Its maker may have more to do at the end than close it.
pub type LinkSocket = Box<dyn AsFd + Send>;
