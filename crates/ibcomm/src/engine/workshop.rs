//! The memory that calls work in: scratch on the host, and stages on devices.

use std::sync::Arc;

use ibcomm_collectives::Place;
use ibcomm_collectives::internal::Shape;
use ibcomm_pool::Pool;
use ibcomm_pool::internal::Locator;
use ibcomm_reduce::internal::streaming_threshold;
use ibcomm_staging::internal::StreamHandle;
use ibcomm_staging::internal::{After, Device, DeviceJob, DevicePtr, Role, Stage, StageOptions};

use super::host::{Region, Sources};
use super::planner::Program;
use super::ranges::{self, Other};
use crate::order::{Memory, Operands};
use crate::trace::Timeline;
use crate::{Buffer, DeviceError, Error, Result};

/// A call's memory, once it has been accepted.
pub(super) enum Admitted {
    Host { starts: [*mut u8; 2], bytes: [usize; 2] },
    Device(DeviceWork),
}

// SAFETY: the pointers are to memory that the call has been given, not to a thread's own.
unsafe impl Send for Admitted {}

impl Admitted {
    pub(super) fn is_on_device(&self) -> bool {
        matches!(self, Self::Device(_))
    }
}

pub(super) struct DeviceWork {
    pub(super) stage: usize,
    pub(super) job: DeviceJob,
    pub(super) shape: Shape,
    pub(super) after: After,
}

/// Why a call does not go ahead.
pub(super) enum Refusal {
    /// The communicator stays usable.
    Argument(Error),
    /// This rank lacks the means for a call that others may be in.
    Fatal(Error),
}

impl From<Error> for Refusal {
    fn from(error: Error) -> Self {
        Self::Argument(error)
    }
}

impl From<DeviceError> for Refusal {
    fn from(error: DeviceError) -> Self {
        match error {
            DeviceError::InvalidArgument(_) | DeviceError::Unsupported(_) => {
                Self::Argument(error.into())
            }
            _ => Self::Fatal(error.into()),
        }
    }
}

pub(super) struct Workshop {
    pool: Pool,
    locator: Locator,
    /// Holds partial results and blocks in transit. Only collectives use it, one at a time.
    scratch: Option<Buffer<u8>>,
    pub(super) sources: Sources,
    streaming_from: usize,
    stage_options: StageOptions,
    pub(super) stages: Vec<Stage>,
    /// While the communicator is traced.
    pub(super) timeline: Option<Box<Timeline>>,
}

impl Workshop {
    pub(super) fn new(pool: Pool, stage_options: StageOptions) -> Self {
        Self {
            locator: Locator::new(pool.clone()),
            pool,
            scratch: None,
            sources: Sources::default(),
            streaming_from: streaming_threshold(),
            stage_options,
            stages: Vec::new(),
            timeline: None,
        }
    }

    /// Checks that `program` can run on the memory. Unless it `begins_now`, it will start after the
    /// work that is on the operands' stream at this moment.
    ///
    /// # Safety
    ///
    /// That stream must be live.
    #[inline]
    pub(super) unsafe fn admit(
        &mut self,
        operands: &Operands,
        program: &Program,
        role: Role,
        begins_now: bool,
    ) -> Result<Admitted, Refusal> {
        let bytes = operands.bytes;
        match operands.memory {
            Memory::Host(starts) => Ok(Admitted::Host { starts, bytes }),
            Memory::Device(starts, ref device, stream) => {
                let stage = self.stage_for(device, role).map_err(Refusal::Fatal)?;
                let mut work = self.fit(stage, program, (starts, bytes), stream)?;
                if !begins_now {
                    // SAFETY: the caller vouches for the stream.
                    work.after = unsafe { self.stages[stage].note(stream) }?;
                }
                Ok(Admitted::Device(work))
            }
        }
    }

    fn fit(
        &self,
        stage: usize,
        program: &Program,
        (starts, bytes): ([DevicePtr; 2], [usize; 2]),
        stream: StreamHandle,
    ) -> Result<DeviceWork, DeviceError> {
        let reduction = program.reduction.map(|(data_type, op, _)| (data_type, op));
        let mut job = DeviceJob::new(starts, program.origins, reduction, program.may_lend);
        let shape =
            self.stages[stage].fit(&mut job, bytes, &program.cached.schedule, &program.shape)?;
        Ok(DeviceWork { stage, job, shape, after: After::Stream(stream) })
    }

    fn stage_for(&mut self, device: &Arc<dyn Device>, role: Role) -> Result<usize> {
        let is_it = |stage: &Stage| stage.role() == role && stage.serves(device);
        if let Some(index) = self.stages.iter().position(is_it) {
            return Ok(index);
        }
        let _range = ranges::enter(Other::SetUpDevice);
        // A link carries one offer of device memory, which goes to the first device that is used.
        let is_first = self.stages.iter().all(|stage| stage.role() != role);
        let options =
            StageOptions { ipc: self.stage_options.ipc && is_first, ..self.stage_options };
        let stage =
            Stage::new::<Error>(device.clone(), &self.pool, role, options).map_err(|error| {
                let what =
                    "could not set up its work memory (IBCOMM_WORK_GPU_MEMORY_SIZE) and streams";
                Error::new(error.kind(), format_args!("{}: {what}: {error}", device.name()))
            });
        self.stages.push(stage?);
        Ok(self.stages.len() - 1)
    }

    /// Whether an output of this size is too large for the caches to be of any use.
    #[inline]
    pub(super) fn streams(&self, bytes: usize) -> bool {
        bytes >= self.streaming_from
    }

    /// Finds the host memory of each place that `program` uses.
    #[inline]
    pub(super) fn lay_out(
        &mut self,
        regions: &mut [Region; 4],
        program: &Program,
        starts: [*mut u8; 2],
        bytes: [usize; 2],
    ) -> Result<()> {
        for (which, place) in [Place::Input, Place::Output].into_iter().enumerate() {
            regions[place as usize] = Region {
                start: starts[which],
                pooled: self.locator.locate(starts[which], bytes[which]),
                origin: program.origins[which],
                shift: program.widths.element.trailing_zeros(),
                is_scratch: false,
            };
        }
        let schedule = &program.cached.schedule;
        // Even where this rank has none, a peer's partial results need their width.
        regions[Place::Partial as usize] = match schedule.aliasing().partials_in_output {
            true => regions[Place::Output as usize],
            false => Region { shift: program.widths.partial.trailing_zeros(), ..Region::NONE },
        };
        regions[Place::Transit as usize].shift = program.widths.element.trailing_zeros();
        if schedule.uses_scratch(Place::Partial) || schedule.uses_scratch(Place::Transit) {
            self.lay_out_scratch(regions, program)?;
        }
        Ok(())
    }

    fn lay_out_scratch(&mut self, regions: &mut [Region; 4], program: &Program) -> Result<()> {
        let schedule = &program.cached.schedule;
        let len = program.shape.scratch_len(schedule).next_multiple_of(64);
        let sizes = [Place::Partial, Place::Transit].map(|place| {
            let len = if schedule.uses_scratch(place) { len } else { 0 };
            (place, len << regions[place as usize].shift)
        });
        let bytes = (sizes[0].1 + sizes[1].1).max(1);
        let scratch = match self.scratch.take().filter(|scratch| scratch.len() >= bytes) {
            Some(scratch) => scratch,
            None => self.pool.alloc(bytes.next_power_of_two())?,
        };
        let mut start = self.scratch.insert(scratch).as_mut_ptr();
        for (place, bytes) in sizes.into_iter().filter(|&(_, bytes)| bytes > 0) {
            let region = &mut regions[place as usize];
            (region.start, region.pooled) = (start, self.locator.locate(start, bytes));
            start = start.wrapping_add(bytes);
        }
        Ok(())
    }

    /// Returns once no device touches any call's memory. The stages are no use afterwards.
    pub(super) fn abandon(&mut self) {
        self.stages.iter_mut().for_each(Stage::abandon);
    }
}
