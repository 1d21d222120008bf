//! The one loop that runs every plan, on every kind of memory, a pass at a time.

use ibcomm_collectives::Place;
use ibcomm_collectives::internal::{Executor, Pipeline, Progress, Schedule, Shape};
use ibcomm_staging::internal::{DeviceCall, StageFault};
use ibcomm_transport::internal::Exchange;

use super::fault::Fault;
use super::host::{HostCall, Region};
use super::planner::Program;
use super::ranges::{Probed, StepRanges};
use super::workshop::{Admitted, DeviceWork, Workshop};
use crate::Result;
use crate::trace::{Probe, Subject};

/// What a pass achieved, from least to most.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Pass {
    Stalled,
    /// It waits for a device, which cannot end a sleep.
    Polling,
    Moved,
    Finished,
}

/// Runs one program at a time.
pub(super) struct Track {
    pipeline: Pipeline,
    ranges: StepRanges,
    /// By place, for a program on host memory.
    regions: [Region; 4],
    is_streaming: bool,
    device: Option<DeviceWork>,
    /// Whom a trace puts the steps down to.
    pub(super) subject: Subject,
}

// SAFETY: the pointers are to memory that the running call has been given, not to a thread's own.
unsafe impl Send for Track {}

impl Default for Track {
    fn default() -> Self {
        let (pipeline, ranges, subject) = Default::default();
        let regions = [Region::NONE; 4];
        Self { pipeline, ranges, regions, is_streaming: false, device: None, subject }
    }
}

impl Track {
    /// # Safety
    ///
    /// The memory must be valid for `program`, and left alone, until a pass has finished it, or
    /// else the workshop has been abandoned and the links revoked. Passes must get the same program.
    #[inline(always)]
    pub(super) unsafe fn begin(
        &mut self,
        workshop: &mut Workshop,
        program: &Program,
        memory: Admitted,
    ) -> Result<()> {
        let schedule = &program.cached.schedule;
        match memory {
            Admitted::Host { starts, bytes } => {
                self.device = None;
                workshop.lay_out(&mut self.regions, program, starts, bytes)?;
                // A reduction in place has just read its output into the cache.
                let is_cached = schedule.aliasing().in_place && program.reduction.is_some();
                self.is_streaming = !is_cached && workshop.streams(bytes[1]);
                self.pipeline.begin(schedule, &program.shape);
            }
            Admitted::Device(work) => {
                // SAFETY: the caller vouches for the stream, if the work still has to follow one.
                unsafe { workshop.stages[work.stage].begin(work.after, schedule) };
                self.pipeline.begin(schedule, &self.device.insert(work).shape);
            }
        }
        Ok(())
    }

    #[inline]
    pub(super) fn advance(
        &mut self,
        workshop: &mut Workshop,
        program: &Program,
        exchange: Exchange<'_>,
    ) -> Result<Pass, Fault> {
        let Self { pipeline, ranges, subject, .. } = self;
        let timeline = workshop.timeline.as_deref_mut();
        let probe =
            timeline.map(|timeline| Probe { timeline, subject: *subject, widths: &program.widths });
        let schedule = &program.cached.schedule;
        let Some(work) = &self.device else {
            let mut backend = HostCall {
                exchange,
                regions: &self.regions,
                kernel: program.reduction.as_ref().map(|(.., kernel)| kernel),
                sources: &mut workshop.sources,
                may_lend: program.may_lend,
                fans_out: schedule.fans_out(),
                is_streaming: self.is_streaming,
            };
            return pass(&mut backend, pipeline, ranges, probe, schedule, &program.shape);
        };
        let stage = &mut workshop.stages[work.stage];
        if !stage.may_start().map_err(StageFault::from)? {
            return Ok(Pass::Polling);
        }
        // SAFETY: `begin`'s caller vouches for the memory, and this is the job that was begun.
        let mut backend = unsafe { stage.resume(&work.job, schedule, exchange) };
        pass(&mut backend, pipeline, ranges, probe, schedule, &work.shape)
    }
}

const _: () = assert!(Place::Transit as usize == 3, "a region for each place");

/// An executor, and what it may have going on beside the pipeline.
trait Backend<'a>: Executor<Error: Into<Fault>> {
    fn exchange(&mut self) -> &mut Exchange<'a>;

    /// Moves its own work along, and says whether any moved.
    #[inline]
    fn pump(&mut self) -> Result<bool, Self::Error> {
        Ok(false)
    }

    /// What its own work is waiting for, if it has any left.
    #[inline]
    fn unsettled(&self) -> Option<Pass> {
        None
    }
}

impl<'a> Backend<'a> for HostCall<'a> {
    #[inline]
    fn exchange(&mut self) -> &mut Exchange<'a> {
        &mut self.exchange
    }
}

impl<'a> Backend<'a> for DeviceCall<'a> {
    fn exchange(&mut self) -> &mut Exchange<'a> {
        &mut self.exchange
    }

    fn pump(&mut self) -> Result<bool, StageFault> {
        DeviceCall::pump(self)
    }

    fn unsettled(&self) -> Option<Pass> {
        match self.is_device_busy() {
            true => Some(Pass::Polling),
            false => (!self.is_settled()).then_some(Pass::Stalled),
        }
    }
}

#[inline]
fn pass<'a, B: Backend<'a>>(
    backend: &mut B,
    pipeline: &mut Pipeline,
    ranges: &mut StepRanges,
    probe: Option<Probe<'_>>,
    schedule: &Schedule,
    shape: &Shape,
) -> Result<Pass, Fault> {
    let mut executor = Probed { probe, executor: ranges.around(backend) };
    let progress = pipeline.advance(schedule, shape, &mut executor).map_err(Into::into)?;
    if backend.pump().map_err(Into::into)? || progress == Progress::Moved {
        return Ok(Pass::Moved);
    }
    // A link may hold the end of a message that a peer needs before it can answer.
    let mut is_flushed = true;
    for &peer in schedule.peers() {
        is_flushed &= backend.exchange().on(peer, |link| link.flush())?;
    }
    let is_finished = progress == Progress::Finished && is_flushed;
    Ok(backend.unsettled().unwrap_or(if is_finished { Pass::Finished } else { Pass::Stalled }))
}
