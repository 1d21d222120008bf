//! One rank's real planner, workshop and track, at work on real bytes.

use std::sync::Arc;

use ibcomm_pool::Pool;
use ibcomm_staging::internal::StageOptions;
use ibcomm_transport::Stamp;

use super::exchange;
use super::intent::{Intent, has_data};
use super::model::Buffers;
use crate::Result;
use crate::call::Content;
use crate::engine::fault::Fault;
use crate::engine::peers::Slot;
use crate::engine::planner::{Planner, Route};
use crate::engine::track::{Pass, Track};
use crate::engine::workshop::{Admitted, Workshop};
use crate::order::{Counts, ElementType, Memory, Operands};

const NO_DEVICE: StageOptions =
    StageOptions { work_bytes: 0, streams: 0, ipc: false, keeps_chunk: false };

pub(super) struct Runner {
    planner: Planner,
    workshop: Workshop,
    track: Track,
}

impl Runner {
    pub(super) fn new(planner: Planner, pool: &Pool) -> Self {
        Self { planner, workshop: Workshop::new(pool.clone(), NO_DEVICE), track: Track::default() }
    }

    /// # Safety
    ///
    /// The buffers must stay, and be left alone, until a pass has finished the call or the links
    /// have been revoked.
    pub(super) unsafe fn begin(
        &mut self,
        intent: &Intent,
        rank: usize,
        in_place: bool,
        buffers: &mut Buffers,
    ) -> Result<Arc<Route>> {
        let used = [0, usize::from(!in_place)];
        let starts = used.map(|which| buffers[which].as_mut_ptr());
        let bytes = used.map(|which| buffers[which].len());
        let (content, size) = (Content(Some(intent.data_type)), intent.data_type.size());
        let element = ElementType { content, size };
        let operands = match has_data(intent.operation) {
            true => Operands { memory: Memory::Host(starts), bytes, element, in_place },
            false => Operands::none(),
        };
        let received: Vec<_>;
        let counts = match intent.is_even {
            true => Counts::Even,
            false if intent.is_pairwise() => {
                received = intent.counts.iter().map(|sent| sent[rank]).collect();
                Counts::Pairs(&intent.counts[rank], &received)
            }
            false => Counts::Uneven(&intent.counts[rank]),
        };
        let route = self.planner.route(intent.operation, counts, &operands)?;
        let memory = Admitted::Host { starts, bytes };
        // SAFETY: the caller's promise.
        unsafe { self.track.begin(&mut self.workshop, &route.program, memory) }?;
        Ok(route)
    }

    /// Gives the call that was begun last one pass.
    pub(super) fn advance(
        &mut self,
        route: &Route,
        stamp: Stamp,
        links: &mut [Slot],
    ) -> Result<Pass, Fault> {
        let mut exchange = exchange(route, links);
        exchange.stamp = stamp;
        self.track.advance(&mut self.workshop, &route.program, exchange)
    }
}
