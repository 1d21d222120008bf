//! The library's streams on one device, and how far each has got.
//!
//! No work is queued until the caller's earlier work has ended. Queued work can't be taken back, so
//! a failing call would have to wait for it, and with that for the caller's kernels.

use crate::DeviceError;
use crate::device::{Device, Mark, Queue, StreamHandle};

/// A point on one of the queues. The default one has always been reached.
#[derive(Clone, Copy, Default)]
pub(crate) struct Point {
    queue: usize,
    pub(crate) mark: Mark,
}

/// The caller's work that a call comes after.
#[derive(Clone, Copy, Debug)]
pub enum After {
    /// Whatever is on this stream when the call first asks whether it may start.
    Stream(StreamHandle),
    /// What was on its stream when the call was [noted](crate::internal::Stage::note).
    Note(Mark),
}

struct Tracked {
    queue: Box<dyn Queue>,
    marked: Mark,
    reached: Mark,
}

/// The first queue copies chunks out. The others take turns to bring chunks in and reduce them.
pub(crate) struct Queues {
    queues: Vec<Tracked>,
    /// It has no work, only marks on callers' streams.
    notes: Box<dyn Queue>,
    after: Option<After>,
}

impl Queues {
    pub(crate) const OUTBOUND: usize = 0;

    pub(crate) fn new(device: &dyn Device, count: usize) -> Result<Self, DeviceError> {
        let track = |queue| Tracked { queue, marked: 0, reached: 0 };
        let queues =
            (0..count.max(1)).map(|_| device.queue().map(track)).collect::<Result<_, _>>()?;
        Ok(Self { queues, notes: device.queue()?, after: None })
    }

    /// The queue of the inbound chunk with this number.
    pub(crate) fn inbound(&self, number: u64) -> usize {
        (number as usize).checked_rem(self.queues.len() - 1).map_or(0, |turn| turn + 1)
    }

    /// # Safety
    ///
    /// `stream` must be a live stream of the device.
    pub(crate) unsafe fn note(&mut self, stream: StreamHandle) -> Result<After, DeviceError> {
        // SAFETY: the caller's promise.
        unsafe { self.notes.mark_on(stream) }.map(After::Note)
    }

    /// # Safety
    ///
    /// A stream must be one of the device's, and live until this call may start.
    pub(crate) unsafe fn begin_call(&mut self, after: After) {
        self.after = Some(after);
    }

    /// Whether work may be queued for this call.
    pub(crate) fn may_start(&mut self) -> Result<bool, DeviceError> {
        if let Some(After::Stream(stream)) = self.after {
            // SAFETY: `begin_call`'s caller vouches for the stream.
            self.after = Some(unsafe { self.note(stream) }?);
        }
        if let Some(After::Note(mark)) = self.after {
            if self.notes.reached()? < mark {
                return Ok(false);
            }
            self.after = None;
        }
        Ok(true)
    }

    /// Queues `work` of a call that may start, and returns the point after it.
    pub(crate) fn submit(
        &mut self,
        queue: usize,
        work: impl FnOnce(&mut dyn Queue) -> Result<(), DeviceError>,
    ) -> Result<Point, DeviceError> {
        let tracked = &mut self.queues[queue];
        work(&mut *tracked.queue)?;
        tracked.marked = tracked.queue.mark()?;
        Ok(Point { queue, mark: tracked.marked })
    }

    /// Asks the device how far it has got, and says whether that is further.
    pub(crate) fn poll(&mut self) -> Result<bool, DeviceError> {
        let mut moved = false;
        for tracked in self.queues.iter_mut().filter(|tracked| tracked.reached < tracked.marked) {
            let reached = tracked.queue.reached()?;
            moved |= reached > tracked.reached;
            tracked.reached = reached;
        }
        Ok(moved)
    }

    /// Whether `point` had been reached at the last poll.
    pub(crate) fn has_reached(&self, point: Point) -> bool {
        self.queues[point.queue].reached >= point.mark
    }

    pub(crate) fn has_copied_out(&self, mark: Mark) -> bool {
        self.has_reached(Point { queue: Self::OUTBOUND, mark })
    }

    pub(crate) fn is_busy(&self) -> bool {
        self.queues.iter().any(|tracked| tracked.reached < tracked.marked)
    }

    pub(crate) fn drain(&mut self) {
        for tracked in &mut self.queues {
            if let Err(error) = tracked.queue.drain() {
                tracing::debug!("a device queue ended in an error: {error}");
            }
        }
    }
}
