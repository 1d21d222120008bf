//! What the library holds on one device for one kind of call. It is all made by the first such call,
//! and never grows.

use std::ptr::NonNull;
use std::sync::Arc;
use std::time::{Duration, Instant};

use ibcomm_collectives::Place;
use ibcomm_collectives::internal::{Schedule, Shape};
use ibcomm_pool::internal::{Location, Locator};
use ibcomm_pool::{Buffer, Pool, PoolError};
use ibcomm_transport::Link;
use ibcomm_transport::internal::Exchange;

use crate::DeviceError;
use crate::call::{DeviceCall, DeviceJob};
use crate::device::{Allocation, Device, StreamHandle};
use crate::inbound::{Inbound, Operand};
use crate::ipc::Ipc;
use crate::outbound::Outbound;
use crate::queues::{After, Queues};

/// Slots start at multiples of this.
pub(crate) const SLOT_ALIGNMENT: usize = 256;
/// What a slot keeps spare, so that a chunk in it can be aligned like the caller's memory.
pub(crate) const SLOT_SLACK: usize = 128;
/// A device needs far more work in flight than a CPU does to hide its latency.
const MOST_OPEN_WINDOWS: usize = 16;
/// The work memory is shared out in eighths, each a whole number of the largest pages.
const PART_ALIGNMENT: usize = 64 << 10;
/// How long closing waits for peers to close this rank's memory, before a thread takes over.
const LONGEST_RETIREMENT: Duration = Duration::from_secs(1);

/// The settings of a [`Stage`].
#[derive(Clone, Copy, Debug)]
pub struct StageOptions {
    /// The device memory to take, at least 1 MiB. A quarter as much host memory is pinned.
    pub work_bytes: usize,
    /// The streams to make.
    pub streams: usize,
    /// Whether to trade device memory with ranks on this host.
    pub ipc: bool,
    /// Whether the chunk size was set. If not, chunks are as large as the slots.
    pub keeps_chunk: bool,
}

/// What a [`Stage`] is for. It serves one call at a time, and these may run side by side.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// All collectives.
    Collectives,
    /// Messages to this rank.
    Sending(usize),
    /// Messages from this rank.
    Receiving(usize),
}

/// Pool memory that is pinned for a device.
pub(crate) struct Pinned {
    // Dropped before the buffer.
    _pin: Box<dyn Send>,
    pub(crate) start: NonNull<u8>,
    pub(crate) buffer: Buffer<u8>,
    location: Option<Location>,
}

// SAFETY: `start` only points into `buffer`, which is `Send`.
unsafe impl Send for Pinned {}

impl Pinned {
    fn new<E: From<DeviceError> + From<PoolError>>(
        device: &dyn Device,
        pool: &Pool,
        bytes: usize,
    ) -> Result<Self, E> {
        let mut buffer = pool.alloc::<u8>(bytes)?;
        let start = NonNull::from(&mut *buffer).cast();
        // SAFETY: the buffer is whole pages, and outlives the pin.
        let pin = unsafe { device.pin(start, bytes) }?;
        let location = Locator::new(pool.clone()).locate(start.as_ptr(), bytes);
        Ok(Self { _pin: pin, start, buffer, location })
    }

    /// Where the byte at `offset` is in the pool.
    pub(crate) fn pooled(&self, offset: usize) -> Option<Location> {
        self.location.map(|location| location.advanced(offset))
    }
}

/// Memory and streams on one device, for one [`Role`] in one communicator.
pub struct Stage {
    pub(crate) queues: Queues,
    pub(crate) outbound: Outbound,
    pub(crate) inbound: Inbound,
    pub(crate) ipc: Ipc,
    /// Kept between calls, so that a warm one allocates nothing.
    pub(crate) operands: Vec<Operand>,
    scratch: Option<(Box<dyn Allocation>, usize)>,
    role: Role,
    keeps_chunk: bool,
    device: Arc<dyn Device>,
}

impl Stage {
    /// For collectives it takes four eighths of the work memory for scratch, three to export, and
    /// one for chunks on their way in. For messages it takes a quarter of what one direction needs.
    pub fn new<E: From<DeviceError> + From<PoolError>>(
        device: Arc<dyn Device>,
        pool: &Pool,
        role: Role,
        options: StageOptions,
    ) -> Result<Self, E> {
        let is_whole = role == Role::Collectives;
        let (sends, receives) =
            (!matches!(role, Role::Receiving(_)), !matches!(role, Role::Sending(_)));
        let eighth = options.work_bytes / if is_whole { 8 } else { 32 };
        let eighth = (eighth / PART_ALIGNMENT).max(1) * PART_ALIGNMENT;
        let part = |is_used| if is_used { eighth } else { PART_ALIGNMENT };
        let pinned = |bytes| Pinned::new::<E>(&*device, pool, bytes);

        let scratch = is_whole.then(|| device.allocate(4 * eighth)).transpose()?;
        // Only reductions use the device halves of inbound slots.
        let inbox = device.allocate(if is_whole { eighth } else { PART_ALIGNMENT })?;
        let shares = options.ipc && device.can_share();
        let bounce = (shares && receives).then(|| pinned(PART_ALIGNMENT)).transpose()?;
        Ok(Self {
            queues: Queues::new(&*device, if is_whole { options.streams } else { 1 })?,
            outbound: Outbound::new(pinned(part(sends))?, 3 * eighth),
            inbound: Inbound::new(pinned(part(receives))?, inbox),
            ipc: Ipc::new(&device, if shares && sends { 3 * eighth } else { 0 }, bounce)?,
            operands: Vec::new(),
            scratch: scratch.map(|scratch| (scratch, 4 * eighth)),
            role,
            keeps_chunk: options.keeps_chunk,
            device,
        })
    }

    /// What it is for.
    pub fn role(&self) -> Role {
        self.role
    }

    /// Whether this is the stage of `device`.
    pub fn serves(&self, device: &Arc<dyn Device>) -> bool {
        Arc::ptr_eq(&self.device, device)
    }

    /// Payload bytes that peers have read straight from this device.
    pub fn lent_bytes(&self) -> u64 {
        self.outbound.lent_bytes
    }

    /// Checks that the device can do `job`, whose input and output have `bytes`. Gives it scratch
    /// memory, and adapts the parts of its shape that are this rank's own business.
    pub fn fit(
        &self,
        job: &mut DeviceJob,
        bytes: [usize; 2],
        schedule: &Schedule,
        shape: &Shape,
    ) -> Result<Shape, DeviceError> {
        let [input, output] =
            [Place::Input, Place::Output].map(|place| job.places[place as usize].0);
        if bytes[0] > 0 {
            self.device.check_memory(input, bytes[0])?;
        }
        if bytes[1] > 0 && (output, bytes[1]) != (input, bytes[0]) {
            self.device.check_memory(output, bytes[1])?;
        }
        if let Some((data_type, op)) = job.reduction {
            self.device.prepare(data_type, op)?;
        }
        let peers = schedule.peers().len();
        if !self.outbound.has_room_for(peers) || !self.inbound.has_room_for(peers) {
            return Err(too_small(format_args!("to trade with {peers} ranks at once")));
        }
        let chunk = if self.keeps_chunk { shape.chunk } else { shape.window };
        let mut shape = Shape { chunk, open_windows: MOST_OPEN_WINDOWS, ..shape.clone() };
        self.share_scratch(job, schedule, &mut shape)?;
        Ok(shape)
    }

    /// Opens only as many windows as the scratch memory holds.
    fn share_scratch(
        &self,
        job: &mut DeviceJob,
        schedule: &Schedule,
        shape: &mut Shape,
    ) -> Result<(), DeviceError> {
        let Some((scratch, room)) = &self.scratch else { return Ok(()) };
        loop {
            let [partial, transit] = [Place::Partial, Place::Transit].map(|place| {
                let len =
                    if schedule.uses_scratch(place) { shape.scratch_len(schedule) } else { 0 };
                (len * job.element_size(place)).next_multiple_of(SLOT_ALIGNMENT)
            });
            if partial + transit <= *room {
                job.places[Place::Partial as usize].0 = scratch.start();
                job.places[Place::Transit as usize].0 = scratch.start().advanced(partial);
                return Ok(());
            } else if shape.open_windows == 1 {
                let needed = 2 * (partial + transit);
                return Err(too_small(format_args!("for this call, which needs {needed} bytes")));
            }
            shape.open_windows /= 2;
        }
    }

    /// Notes the work that is on `stream` now, for a call that begins later.
    ///
    /// # Safety
    ///
    /// It must be a live stream of the device.
    pub unsafe fn note(&mut self, stream: StreamHandle) -> Result<After, DeviceError> {
        // SAFETY: the caller's promise.
        unsafe { self.queues.note(stream) }
    }

    /// Begins a call, once the last one has settled.
    ///
    /// # Safety
    ///
    /// A stream must be one of the device's, and stay live until the call is settled or abandoned.
    pub unsafe fn begin(&mut self, after: After, schedule: &Schedule) {
        // SAFETY: the caller's promise.
        unsafe { self.queues.begin_call(after) };
        self.outbound.begin_call(schedule.peers().len());
    }

    /// Whether the call that has begun may use the device yet.
    pub fn may_start(&mut self) -> Result<bool, DeviceError> {
        self.queues.may_start()
    }

    /// Takes up the call that has begun and [may start](Self::may_start), for one pass.
    ///
    /// # Safety
    ///
    /// This stage must have [fitted](Self::fit) the job, whose buffers must stay valid, and be left
    /// alone, until the call is settled or abandoned. The call must only be given work of
    /// `schedule`, in the fitted shape.
    pub unsafe fn resume<'a>(
        &'a mut self,
        job: &'a DeviceJob,
        schedule: &'a Schedule,
        exchange: Exchange<'a>,
    ) -> DeviceCall<'a> {
        DeviceCall::new(self, job, schedule, exchange)
    }

    /// Waits until the device is done with the call's memory. The stage is no use afterwards.
    pub fn abandon(&mut self) {
        self.queues.drain();
    }

    /// Frees the stages once no peer has their memory open. The links must have been revoked.
    pub fn retire(stages: Vec<Self>, mut links: Vec<Box<dyn Link>>) {
        // Two ranks that retire wait for each other, so each first closes the other's memory.
        for link in &mut links {
            link.device_loans().into_iter().for_each(|mut loans| loans.close());
        }
        let exports: Vec<_> =
            stages.into_iter().filter_map(|stage| stage.ipc.into_export()).collect();
        let mut is_released = move || {
            links.retain_mut(|link| {
                link.device_loans().is_some_and(|mut loans| !loans.offer_is_released())
            });
            links.is_empty()
        };
        let started = Instant::now();
        while !exports.is_empty() && !is_released() {
            if started.elapsed() > LONGEST_RETIREMENT {
                // If the thread cannot start, leaking is the only safe thing left.
                let exports = std::mem::ManuallyDrop::new(exports);
                let _ = std::thread::Builder::new().name("ibcomm-retire".into()).spawn(move || {
                    while !is_released() {
                        std::thread::sleep(Duration::from_millis(100));
                    }
                    drop(std::mem::ManuallyDrop::into_inner(exports));
                });
                return;
            }
            std::thread::sleep(Duration::from_micros(200));
        }
    }
}

fn too_small(what: std::fmt::Arguments<'_>) -> DeviceError {
    DeviceError::InvalidArgument(format!("IBCOMM_WORK_GPU_MEMORY_SIZE is too small {what}"))
}
