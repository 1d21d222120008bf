//! A rank without memory: it runs the real pipeline and host executor on lengths alone, and spends
//! the time that its copies and reductions would take.

use std::sync::Arc;

use ibcomm_collectives::Place;
use ibcomm_collectives::internal::{
    Action, COPY, Executor, Lane, Pipeline, Progress, REDUCED_BYTE, Started, Work,
};
use ibcomm_transport::internal::{Fabric, PeerFault};

use super::{Actor, exchange};
use crate::engine::fault::Fault;
use crate::engine::host::{HostCall, Region, Sources};
use crate::engine::peers::Slot;
use crate::engine::planner::Route;
use crate::engine::track::Pass;

pub(super) struct Weightless<'a> {
    fabric: &'a Fabric,
    route: Arc<Route>,
    pipeline: Pipeline,
    regions: [Region; 4],
    sources: Sources,
}

impl<'a> Weightless<'a> {
    /// The fabric must carry no bytes.
    pub(super) fn new(fabric: &'a Fabric, route: Arc<Route>) -> Self {
        let (mut pipeline, program) = (Pipeline::default(), &route.program);
        pipeline.begin(&program.cached.schedule, &program.shape);
        let mut regions = [Region { shift: program.widths.element.ilog2(), ..Region::NONE }; 4];
        regions[Place::Partial as usize].shift = program.widths.partial.ilog2();
        Self { fabric, route, pipeline, regions, sources: Sources::default() }
    }
}

impl Actor for Weightless<'_> {
    fn route(&self) -> &Route {
        &self.route
    }

    fn advance(&mut self, links: &mut [Slot]) -> Result<Pass, Fault> {
        let program = &self.route.program;
        // With no kernel, and with its copies kept from it, it only hands pointers to the links.
        let host = HostCall {
            fans_out: false,
            exchange: exchange(&self.route, links),
            regions: &self.regions,
            kernel: None,
            sources: &mut self.sources,
            may_lend: program.may_lend,
            is_streaming: false,
        };
        let mut meter = Meter { fabric: self.fabric, host };
        Ok(match self.pipeline.advance(&program.cached.schedule, &program.shape, &mut meter)? {
            Progress::Finished => Pass::Finished,
            Progress::Moved => Pass::Moved,
            Progress::Stalled => Pass::Stalled,
        })
    }
}

struct Meter<'a> {
    fabric: &'a Fabric,
    host: HostCall<'a>,
}

impl Executor for Meter<'_> {
    type Error = PeerFault;

    fn start(&mut self, work: &Work<'_>) -> Result<Option<Started>, PeerFault> {
        let regions = self.host.regions;
        let touch =
            |place: Place, len: usize| (len << regions[place as usize].shift) as f64 * REDUCED_BYTE;
        if let Action::Copy { from, into, .. } = *work.action {
            self.fabric.spend(COPY + touch(from, work.len) + touch(into, work.len));
            return Ok(Some(Started { len: work.len, ticket: 0 }));
        }
        let started = self.host.start(work)?;
        if let (Action::Reduce { sources, into }, Some(Started { len, .. })) =
            (work.action, started)
        {
            let places = sources.iter().map(|source| source.place).chain([*into]);
            self.fabric.spend(places.map(|place| touch(place, len)).sum());
        }
        Ok(started)
    }

    fn is_done(&mut self, lane: Lane, ticket: u64) -> Result<bool, PeerFault> {
        self.host.is_done(lane, ticket)
    }
}
