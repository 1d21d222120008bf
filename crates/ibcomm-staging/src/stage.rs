//! What the library holds on one device. It is all made by the first call, and never grows.

use std::ptr::NonNull;
use std::sync::Arc;
use std::time::{Duration, Instant};

use ibcomm_collectives::internal::{Schedule, Shape};
use ibcomm_pool::{Buffer, Pool, PoolError};
use ibcomm_transport::Link;
use ibcomm_transport::internal::Exchange;

use crate::DeviceError;
use crate::call::{DeviceCall, DeviceJob};
use crate::device::{Allocation, Device};
use crate::inbound::{Inbound, Operand};
use crate::ipc::Ipc;
use crate::outbound::Outbound;
use crate::queues::Queues;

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
}

/// Pool memory that is pinned for a device.
pub(crate) struct Pinned {
    // Dropped before the buffer.
    _pin: Box<dyn Send>,
    pub(crate) start: NonNull<u8>,
    pub(crate) buffer: Buffer<u8>,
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
        Ok(Self { _pin: pin, start, buffer })
    }
}

/// One communicator's memory and streams on one device.
pub struct Stage {
    pub(crate) queues: Queues,
    pub(crate) outbound: Outbound,
    pub(crate) inbound: Inbound,
    pub(crate) ipc: Ipc,
    /// Kept between calls, so that a warm one allocates nothing.
    pub(crate) operands: Vec<Operand>,
    pub(crate) scratch: Box<dyn Allocation>,
    scratch_bytes: usize,
    device: Arc<dyn Device>,
}

impl Stage {
    /// Takes four eighths of the work memory for partial results, three to export, and one for
    /// chunks on their way in.
    pub fn new<E: From<DeviceError> + From<PoolError>>(
        device: Arc<dyn Device>,
        pool: &Pool,
        options: StageOptions,
    ) -> Result<Self, E> {
        let eighth = options.work_bytes / 8 / PART_ALIGNMENT * PART_ALIGNMENT;
        let scratch = device.allocate(4 * eighth)?;
        let inbox = device.allocate(eighth)?;
        let ipc = match options.ipc {
            true => {
                Ipc::new(&device, 3 * eighth, Pinned::new::<E>(&*device, pool, PART_ALIGNMENT)?)?
            }
            false => Ipc::off(),
        };
        Ok(Self {
            queues: Queues::new(&*device, options.streams)?,
            outbound: Outbound::new(Pinned::new::<E>(&*device, pool, eighth)?, pool, 3 * eighth),
            inbound: Inbound::new(Pinned::new::<E>(&*device, pool, eighth)?, pool, inbox),
            ipc,
            operands: Vec::new(),
            scratch,
            scratch_bytes: 4 * eighth,
            device,
        })
    }

    /// Whether this is the stage of `device`.
    pub fn serves(&self, device: &Arc<dyn Device>) -> bool {
        Arc::ptr_eq(&self.device, device)
    }

    /// Payload bytes that peers have read straight from this device.
    pub fn lent_bytes(&self) -> u64 {
        self.outbound.lent_bytes
    }

    /// Checks that the device can do `job`, and adapts the parts of its shape that are this rank's
    /// own business. Chunks are as large as the slots, unless `keep_chunk` is set.
    pub fn fit(
        &self,
        job: &DeviceJob,
        schedule: &Schedule,
        shape: Shape,
        keep_chunk: bool,
    ) -> Result<Shape, DeviceError> {
        if job.bytes > 0 {
            self.device.check_memory(job.buffers.input, job.bytes)?;
            if job.buffers.output != job.buffers.input {
                self.device.check_memory(job.buffers.output, job.bytes)?;
            }
        }
        if let Some((data_type, op)) = job.reduction {
            self.device.prepare(data_type, op)?;
        }
        let too_small = |what: String| {
            DeviceError::InvalidArgument(format!("IBCOMM_WORK_GPU_MEMORY_SIZE is too small {what}"))
        };
        let peers = schedule.peers().len();
        if !self.outbound.has_room_for(peers) || !self.inbound.has_room_for(peers) {
            return Err(too_small(format!("to trade with {peers} ranks at once")));
        }
        let chunk = if keep_chunk { shape.chunk } else { shape.window };
        let mut shape = Shape { chunk, open_windows: MOST_OPEN_WINDOWS, ..shape };
        let partial_size = job
            .reduction
            .filter(|_| schedule.needs_scratch())
            .map_or(0, |(data_type, _)| data_type.partial_size());
        while shape.scratch_len() * partial_size > self.scratch_bytes {
            if shape.open_windows == 1 {
                return Err(too_small(format!(
                    "for this call, which needs {} bytes",
                    2 * shape.scratch_len() * partial_size
                )));
            }
            shape.open_windows /= 2;
        }
        Ok(shape)
    }

    /// Starts a job that [`fit`](Self::fit) has accepted.
    ///
    /// # Safety
    ///
    /// The job's stream and buffers must stay valid, and be left alone, until the call is settled
    /// or abandoned. The call must only be given work of `schedule`, in the fitted shape.
    pub unsafe fn begin<'a>(
        &'a mut self,
        job: DeviceJob,
        schedule: &'a Schedule,
        exchange: Exchange<'a>,
    ) -> DeviceCall<'a> {
        // SAFETY: the caller vouches for the stream.
        unsafe { self.queues.begin_call(job.buffers.stream) };
        self.outbound.begin_call(schedule.peers().len());
        DeviceCall::new(self, job, schedule, exchange)
    }

    /// Frees the stages once no peer has their memory open. The links must have been revoked.
    pub fn retire(stages: Vec<Self>, mut links: Vec<Box<dyn Link>>) {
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
