//! Completion queues, and the channels on which to sleep for them.

use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::{io, ptr, slice};

use ibverbs_sys as sys;
use rustix::param::page_size;

use crate::device::Raw;
use crate::error::check;
use crate::{Context, RequestError, VerbsError};

/// At least the memory that an adapter locks for a queue whose entries carry `payload` bytes.
///
/// Too low a guess would hide that the locked-memory limit caused a failure. Adapters add a header
/// to each entry, round sizes up to powers of two, and lock one more page for doorbells.
pub(crate) fn queue_bytes(entries: u32, payload: usize) -> usize {
    const ENTRY_HEADER: usize = 128;
    let ring = (entries as usize + 1) * (ENTRY_HEADER + payload);
    ring.next_power_of_two().max(page_size()) + page_size()
}

#[derive(Debug)]
struct Channel {
    raw: Raw<sys::ibv_comp_channel>,
    context: Context,
}

impl Drop for Channel {
    fn drop(&mut self) {
        // SAFETY: every queue held a handle, so all have gone.
        unsafe { sys::ibv_destroy_comp_channel(self.raw.get()) };
    }
}

/// A handle to a file that becomes readable when an [armed](CompletionQueue::arm) queue gets a
/// completion.
///
/// The file closes with the channel:
///
/// ```compile_fail,E0505
/// use std::os::fd::AsFd;
///
/// fn keep(channel: ibcomm_verbs::CompletionChannel) {
///     let file = channel.as_fd();
///     drop(channel);
///     let _ = file.try_clone_to_owned();
/// }
/// ```
#[derive(Clone, Debug)]
pub struct CompletionChannel(Arc<Channel>);

impl CompletionChannel {
    /// Takes the events that have come, so that the file is no longer readable. It never blocks.
    pub fn clear(&self) -> Result<(), VerbsError> {
        let (mut queue, mut user_data) = (ptr::null_mut(), ptr::null_mut());
        // SAFETY: the channel is alive, and both pointers are writable.
        while unsafe { sys::ibv_get_cq_event(self.0.raw.get(), &mut queue, &mut user_data) } == 0 {
            // SAFETY: destroying a queue waits until the events taken from it are acknowledged.
            unsafe { sys::ibv_ack_cq_events(queue, 1) };
        }
        let cause = io::Error::last_os_error();
        match cause.kind() {
            io::ErrorKind::WouldBlock | io::ErrorKind::Interrupted => Ok(()),
            _ => Err(VerbsError::call("read completion events", self.0.context.name(), cause)),
        }
    }
}

impl AsFd for CompletionChannel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the file is open as long as the channel is alive.
        unsafe { BorrowedFd::borrow_raw((*self.0.raw.get()).fd) }
    }
}

#[derive(Debug)]
struct Queue {
    raw: Raw<sys::ibv_cq>,
    poll: unsafe extern "C" fn(*mut sys::ibv_cq, i32, *mut sys::ibv_wc) -> i32,
    notify: unsafe extern "C" fn(*mut sys::ibv_cq, i32) -> i32,
    _channel: Option<CompletionChannel>,
    context: Context,
}

impl Drop for Queue {
    fn drop(&mut self) {
        // SAFETY: every queue pair held a handle, so all have gone.
        unsafe { sys::ibv_destroy_cq(self.raw.get()) };
    }
}

/// A handle to a completion queue.
#[derive(Clone, Debug)]
pub struct CompletionQueue(Arc<Queue>);

impl Context {
    /// Makes a completion channel.
    pub fn completion_channel(&self) -> Result<CompletionChannel, VerbsError> {
        let failed = |cause| VerbsError::call("make a completion channel", self.name(), cause);
        // SAFETY: the context is open.
        let raw = Raw::new(unsafe { sys::ibv_create_comp_channel(self.raw()) })
            .ok_or_else(|| failed(io::Error::last_os_error()))?;
        let channel = CompletionChannel(Arc::new(Channel { raw, context: self.clone() }));
        rustix::io::ioctl_fionbio(&channel, true).map_err(|cause| failed(cause.into()))?;
        Ok(channel)
    }

    /// Makes a queue with room for at least `entries`. A queue that overflows is lost, so count
    /// every request that can be outstanding: after a failure, unsignalled ones complete too.
    pub fn completion_queue(
        &self,
        entries: u32,
        channel: Option<&CompletionChannel>,
    ) -> Result<CompletionQueue, VerbsError> {
        let action = "make a completion queue";
        let poll = self.require(self.operations().poll_cq)?;
        let notify = self.require(self.operations().req_notify_cq)?;
        if let Some(channel) = channel {
            self.expect_same(&channel.0.context, "use a completion channel")?;
        }
        self.within("entries", entries, self.limits().completions, action)?;
        let events = channel.map_or(ptr::null_mut(), |channel| channel.0.raw.get());
        // SAFETY: the context is open, and the channel is null or one of its own.
        let raw =
            unsafe { sys::ibv_create_cq(self.raw(), entries as i32, ptr::null_mut(), events, 0) };
        let raw = Raw::new(raw)
            .ok_or_else(|| VerbsError::locking(action, self.name(), queue_bytes(entries, 0)))?;
        let queue = Queue { raw, poll, notify, _channel: channel.cloned(), context: self.clone() };
        Ok(CompletionQueue(Arc::new(queue)))
    }

    /// Names the size that is too large, where the driver would only say "invalid argument".
    pub(crate) fn within(
        &self,
        what: &str,
        asked: u32,
        limit: u32,
        action: &'static str,
    ) -> Result<(), VerbsError> {
        if asked <= limit {
            return Ok(());
        }
        let cause = format!("{asked} {what} are more than the device's {limit}");
        let cause = io::Error::new(io::ErrorKind::InvalidInput, cause);
        Err(VerbsError::call(action, self.name(), cause))
    }
}

impl CompletionQueue {
    /// Takes the oldest completions. Fewer than [`Completions::CAPACITY`] means that it is empty.
    ///
    /// They last until `room` is used again:
    ///
    /// ```compile_fail,E0499
    /// fn twice(queue: &ibcomm_verbs::CompletionQueue, room: &mut ibcomm_verbs::Completions) {
    ///     let first = queue.poll(room).unwrap();
    ///     let second = queue.poll(room).unwrap();
    ///     assert_eq!(first.len(), second.len());
    /// }
    /// ```
    #[inline]
    pub fn poll<'a>(&self, room: &'a mut Completions) -> Result<&'a [Completion], VerbsError> {
        let start = room.0.as_mut_ptr().cast::<sys::ibv_wc>();
        // SAFETY: the queue is alive, and `room` holds that many entries.
        let count = unsafe { (self.0.poll)(self.raw(), Completions::CAPACITY as i32, start) };
        let count = usize::try_from(count).map_err(|_| {
            let cause = io::Error::other(format!("the provider returned {count}"));
            VerbsError::call("poll a completion queue", self.0.context.name(), cause)
        })?;
        // SAFETY: `room` began as zeros, which are a valid completion, and `count` are within it.
        Ok(unsafe { slice::from_raw_parts(start.cast(), count) })
    }

    /// Asks for one event on its channel at the next completion. Those already in the queue cause
    /// none, so poll once more before sleeping.
    pub fn arm(&self) -> Result<(), VerbsError> {
        // SAFETY: the queue is alive.
        check(unsafe { (self.0.notify)(self.raw(), 0) }).map_err(|cause| {
            VerbsError::call("arm a completion queue", self.0.context.name(), cause)
        })
    }

    pub(crate) fn context(&self) -> &Context {
        &self.0.context
    }

    #[inline]
    pub(crate) fn raw(&self) -> *mut sys::ibv_cq {
        self.0.raw.get()
    }
}

/// Room for what one [`poll`](CompletionQueue::poll) returns. Keep it, and use it again.
#[derive(Debug)]
pub struct Completions([MaybeUninit<Completion>; Self::CAPACITY]);

impl Completions {
    /// The most completions that one poll returns.
    pub const CAPACITY: usize = 16;

    /// Makes the room.
    pub fn new() -> Self {
        Self([MaybeUninit::zeroed(); Self::CAPACITY])
    }
}

impl Default for Completions {
    fn default() -> Self {
        Self::new()
    }
}

/// The end of a work request, and of the unsignalled ones before it in its queue.
#[derive(Clone, Copy, Debug)]
#[repr(transparent)]
pub struct Completion(sys::ibv_wc);

impl Completion {
    /// The id that the request was posted with.
    #[inline]
    pub fn id(&self) -> u64 {
        self.0.wr_id()
    }

    /// Whether the request succeeded.
    #[inline]
    pub fn status(&self) -> Result<(), RequestError> {
        match self.0.error() {
            None => Ok(()),
            Some((status, vendor_code)) => Err(RequestError { status, vendor_code }),
        }
    }

    /// How many bytes a successful receive brought.
    #[inline]
    pub fn bytes(&self) -> usize {
        self.0.len()
    }

    /// The immediate value that a successful receive brought, if any.
    #[inline]
    pub fn immediate(&self) -> Option<u32> {
        self.0.imm_data().map(u32::from_be)
    }
}
