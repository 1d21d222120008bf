//! The engine: it checks a call, finds its plan, and runs that on host or device memory.

mod diagnosis;
mod drive;
mod host;
mod peers;
mod planner;
mod ranges;
mod session;
mod wait;

use std::mem::ManuallyDrop;
use std::ptr::NonNull;
use std::sync::Arc;
use std::time::Duration;

use ibcomm_bootstrap::WaitHook;
use ibcomm_pool::internal::Locator;
use ibcomm_reduce::internal::streaming_threshold;
use ibcomm_staging::internal::{Buffers, Device, DeviceJob, Stage, StageOptions};
use ibcomm_transport::internal::Exchange;

use self::diagnosis::Waiting;
use self::host::{HostCall, Operands, Region};
use self::peers::Links;
pub(crate) use self::planner::Planner;
use self::planner::{Cached, Route};
use self::ranges::Name;
use self::session::Session;
use crate::call::{Call, Operation};
use crate::startup::{Job, Member};
use crate::{Buffer, DeviceError, Error, Result, Stats};

/// How long a communicator that is dropped waits for the other ranks to close too.
const PATIENCE_WHEN_DROPPED: Duration = Duration::from_secs(1);

pub(crate) struct Engine {
    /// Not dropped in a forked child, where that would end the parent's links.
    parts: ManuallyDrop<Box<Parts>>,
    process: u32,
    is_closed: bool,
}

struct Parts {
    links: Links,
    session: Session,
    planner: Planner,
    locator: Locator,
    /// Holds the partial results of 16-bit floats.
    scratch: Option<Buffer<u8>>,
    operands: Operands,
    streaming_from: usize,
    stages: Vec<Stage>,
}

impl Engine {
    pub(crate) fn start(member: Member, hooks: Vec<WaitHook>) -> Result<Self> {
        let job = &member.job;
        let parts = Parts {
            links: Links::new(job.size()),
            planner: Planner::new(job),
            locator: Locator::new(job.pool.clone()),
            scratch: None,
            operands: Operands::default(),
            streaming_from: streaming_threshold(),
            stages: Vec::new(),
            session: Session::start(member, hooks)?,
        };
        Ok(Self {
            parts: ManuallyDrop::new(Box::new(parts)),
            process: std::process::id(),
            is_closed: false,
        })
    }

    pub(crate) fn job(&self) -> &Job {
        &self.parts.session.control.shared.job
    }

    pub(crate) fn planner(&self) -> &Planner {
        &self.parts.planner
    }

    pub(crate) fn stats(&self) -> Stats {
        let pool = self.job().pool.stats();
        let mut stats =
            Stats { registrations: pool.registrations, pool_bytes: pool.held, ..Stats::default() };
        stats.device_lent_bytes = self.parts.stages.iter().map(Stage::lent_bytes).sum();
        for link in self.parts.links.iter().map(|link| link.counters()) {
            stats.links += 1;
            stats.messages += link.messages;
            stats.sent_bytes += link.sent_bytes;
            stats.copied_bytes += link.copied_bytes;
            stats.work_requests += link.work_requests;
            stats.most_in_flight = stats.most_in_flight.max(link.most_in_flight);
        }
        stats
    }

    /// Returns what a call that is refused for its arguments should.
    pub(crate) fn refuse(&mut self, call: Call, error: Error) -> Error {
        self.parts.session.refuse(call, error)
    }

    /// # Safety
    ///
    /// Both pointers must be good for the call's bytes until it returns: `input` for reading, and
    /// `output` for writing too, unless the call is a send. They are equal or do not overlap.
    pub(crate) unsafe fn run_on_host(
        &mut self,
        call: Call,
        input: *const u8,
        output: *mut u8,
    ) -> Result<()> {
        let _range = ranges::enter(Name::of(call.operation));
        let Parts { links, session, planner, locator, scratch, operands, streaming_from, .. } =
            &mut **self.parts;
        session.control.shared.check()?;
        let in_place = input == output;
        let (route, cached) =
            planner.route(call, in_place).map_err(|error| session.refuse(call, error))?;

        let (size, partial_size) = route.element_sizes();
        let mut region = |start: *mut u8, bytes, size: usize, is_scratch| Region {
            start,
            pooled: locator.locate(start, bytes),
            shift: size.trailing_zeros(),
            is_scratch,
        };
        let output = region(output, call.bytes, size, false);
        let input =
            if in_place { output } else { region(input.cast_mut(), call.bytes, size, false) };
        let partial = if size == partial_size {
            output
        } else {
            let bytes = if cached.schedule.needs_scratch() {
                route.shape.scratch_len() * partial_size
            } else {
                0
            };
            let start = make_room(scratch, session, bytes)
                .map_err(|error| session.give_up(links, error))?;
            region(start, bytes, partial_size, true)
        };

        let Some(stamp) = begin(session, links, route, cached)? else { return Ok(()) };
        let waiting = Waiting { call: &route.call, stamp, peers: cached.schedule.peers() };
        let mut backend = HostCall {
            exchange: Exchange { links: links.of(route.channel), stamp },
            regions: [input, partial, output],
            kernel: route.reduction.map(|(.., kernel)| kernel),
            operands,
            may_lend: route.may_lend,
            // In place, the output has just been read into the cache.
            is_streaming: !in_place && call.bytes >= *streaming_from,
        };
        let outcome = session.run(&mut backend, &cached.schedule, &route.shape, waiting);
        outcome.or_else(|fault| session.conclude(links, fault, &waiting))
    }

    /// # Safety
    ///
    /// As for [`run_on_host`](Self::run_on_host). The stream must be one of the device's, and live.
    pub(crate) unsafe fn run_on_device(
        &mut self,
        call: Call,
        device: &Arc<dyn Device>,
        buffers: Buffers,
    ) -> Result<()> {
        let _range = ranges::enter(Name::of(call.operation));
        let Parts { links, session, planner, stages, .. } = &mut **self.parts;
        session.control.shared.check()?;
        let in_place = buffers.input == buffers.output;
        let (route, cached) =
            planner.route(call, in_place).map_err(|error| session.refuse(call, error))?;
        let stage = stage_for(stages, device, &session.control.shared.job)
            .map_err(|error| session.give_up(links, error))?;
        let job = DeviceJob {
            buffers,
            bytes: call.bytes,
            reduction: route.reduction.map(|(data_type, op, _)| (data_type, op)),
            channel: route.channel as usize,
            may_lend: route.may_lend,
        };
        let is_chunk_fixed = session.control.shared.job.settings.chunk_size.is_some();
        let shape =
            stage.fit(&job, &cached.schedule, route.shape, is_chunk_fixed).map_err(|error| {
                match error {
                    DeviceError::InvalidArgument(_) | DeviceError::Unsupported(_) => {
                        session.refuse(call, error.into())
                    }
                    _ => session.give_up(links, error.into()),
                }
            })?;

        let Some(stamp) = begin(session, links, route, cached)? else { return Ok(()) };
        let waiting = Waiting { call: &route.call, stamp, peers: cached.schedule.peers() };
        let exchange = Exchange { links: links.of(route.channel), stamp };
        // SAFETY: the caller vouches for the buffers, and `run` abandons the call unless it ends well.
        let mut backend = unsafe { stage.begin(job, &cached.schedule, exchange) };
        let outcome = session.run(&mut backend, &cached.schedule, &shape, waiting);
        outcome.or_else(|fault| session.conclude(links, fault, &waiting))
    }

    pub(crate) fn close(&mut self) -> Result<()> {
        self.is_closed = true;
        let session = &mut self.parts.session;
        session.control.shared.begin_closing(std::mem::take(&mut session.sends));
        let nowhere = NonNull::dangling().as_ptr();
        // SAFETY: the call has no bytes.
        unsafe { self.run_on_host(Call::without_data(Operation::Close), nowhere, nowhere) }
    }
}

/// Numbers a call and opens its links. `None` ends a close whose peers have left already.
#[inline]
fn begin(
    session: &mut Session,
    links: &mut Links,
    route: &Route,
    cached: &mut Cached,
) -> Result<Option<ibcomm_transport::Stamp>> {
    let stamp = session.begin(&route.call, route.code);
    if !cached.is_linked {
        let peers = cached.schedule.peers();
        if let Err(fault) = session.connect(links, route, peers) {
            return session
                .conclude(links, fault, &Waiting { call: &route.call, stamp, peers })
                .map(|()| None);
        }
        cached.is_linked = true;
    }
    Ok(Some(stamp))
}

/// The start of at least `bytes` of scratch memory.
fn make_room(scratch: &mut Option<Buffer<u8>>, session: &Session, bytes: usize) -> Result<*mut u8> {
    if bytes > scratch.as_ref().map_or(0, |buffer| buffer.len()) {
        *scratch = None;
        *scratch = Some(session.control.shared.job.pool.alloc(bytes.next_power_of_two())?);
    }
    Ok(scratch.as_mut().map_or(NonNull::dangling().as_ptr(), |buffer| buffer.as_mut_ptr()))
}

fn stage_for<'a>(
    stages: &'a mut Vec<Stage>,
    device: &Arc<dyn Device>,
    job: &Job,
) -> Result<&'a mut Stage> {
    let index = stages.iter().position(|stage| stage.serves(device)).unwrap_or(stages.len());
    if index == stages.len() {
        let _range = ranges::enter(Name::SetUpDevice);
        // A link carries one offer of device memory, which goes to the first device that is used.
        let options =
            StageOptions { ipc: job.settings.stage.ipc && stages.is_empty(), ..job.settings.stage };
        let stage = Stage::new::<Error>(device.clone(), &job.pool, options).map_err(|error| {
            let what = "could not set up its work memory (IBCOMM_WORK_GPU_MEMORY_SIZE) and streams";
            Error::new(error.kind(), format_args!("{}: {what}: {error}", device.name()))
        });
        stages.push(stage?);
    }
    Ok(&mut stages[index])
}

impl Drop for Engine {
    fn drop(&mut self) {
        if self.process != std::process::id() {
            return;
        }
        if !self.is_closed && std::thread::panicking() {
            self.parts.session.announce_panic();
        } else if !self.is_closed {
            self.parts.session.patience.is_dropping = true;
            self.parts.session.patience.timeout = Some(PATIENCE_WHEN_DROPPED);
            let _ = self.close();
        }
        // SAFETY: `parts` is not used again.
        let Parts { mut links, session, stages, .. } =
            *unsafe { ManuallyDrop::take(&mut self.parts) };
        // The goodbye goes first, so that peers know why their links end.
        drop(session);
        links.revoke_all();
        Stage::retire(stages, links.take_all());
    }
}
