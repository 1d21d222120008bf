//! The one loop that runs every call, on every kind of memory.

use ibcomm_collectives::internal::{Executor, Pipeline, Progress, Schedule, Shape};
use ibcomm_staging::internal::{DeviceCall, StageFault};
use ibcomm_transport::internal::{Exchange, PeerFault};

use super::host::HostCall;
use super::ranges::StepRanges;
use super::wait::Waiter;
use crate::Error;

/// Why a call stopped, before it has been put into words.
pub(super) enum Fault {
    Peer(PeerFault),
    /// A link to this rank could not be opened, for the reason given.
    Unreachable(usize, String),
    /// This rank is closing and will not do its part.
    Closing(usize),
    /// The wait has reached its limit.
    Late,
    Known(Error),
}

impl From<PeerFault> for Fault {
    fn from(fault: PeerFault) -> Self {
        Self::Peer(fault)
    }
}

impl From<Error> for Fault {
    fn from(error: Error) -> Self {
        Self::Known(error)
    }
}

impl From<StageFault> for Fault {
    fn from(fault: StageFault) -> Self {
        match fault {
            StageFault::Peer(fault) => Self::Peer(fault),
            StageFault::Device(error) => Self::Known(error.into()),
        }
    }
}

/// An executor, and what it may have going on beside the pipeline.
pub(super) trait Backend<'a>: Executor<Error: Into<Fault>> {
    fn exchange(&mut self) -> &mut Exchange<'a>;

    /// Moves its own work along, and says whether any moved.
    #[inline]
    fn pump(&mut self) -> Result<bool, Self::Error> {
        Ok(false)
    }

    /// Whether it has no work of its own left.
    #[inline]
    fn is_settled(&self) -> bool {
        true
    }

    /// Whether it waits for something that cannot end a sleep.
    #[inline]
    fn must_poll(&self) -> bool {
        false
    }

    /// Returns once nothing but a link touches the call's memory.
    fn abandon(&mut self) {}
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

    fn is_settled(&self) -> bool {
        DeviceCall::is_settled(self)
    }

    fn must_poll(&self) -> bool {
        self.is_device_busy()
    }

    fn abandon(&mut self) {
        DeviceCall::abandon(self);
    }
}

/// Runs one call to its end, or to a fault.
#[inline]
pub(super) fn drive<'a, B: Backend<'a>>(
    backend: &mut B,
    pipeline: &mut Pipeline,
    schedule: &Schedule,
    shape: &Shape,
    waiter: &mut Waiter<'_>,
) -> Result<(), Fault> {
    let mut ranges = StepRanges::default();
    pipeline.begin(schedule, shape);
    loop {
        let progress =
            pipeline.advance(schedule, shape, &mut ranges.around(backend)).map_err(Into::into)?;
        let pumped = backend.pump().map_err(Into::into)?;
        if pumped || progress == Progress::Moved {
            waiter.moved(backend.exchange())?;
            continue;
        }
        // A link may hold the end of a message that a peer needs before it can answer.
        let mut is_flushed = true;
        for &peer in schedule.peers() {
            is_flushed &= backend.exchange().on(peer, |link| link.flush())?;
        }
        if progress == Progress::Finished && is_flushed && backend.is_settled() {
            return waiter.finished(backend.exchange());
        }
        let must_poll = backend.must_poll();
        waiter.stalled(backend.exchange(), must_poll)?;
    }
}
