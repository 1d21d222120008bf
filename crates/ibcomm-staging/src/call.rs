//! Does a plan's work on device memory.

use ibcomm_collectives::internal::{Action, Executor, Lane, Offsets, Schedule, Started, Work};
use ibcomm_collectives::{Place, Source};
use ibcomm_reduce::{DataType, Op};
use ibcomm_transport::Usage;
use ibcomm_transport::internal::{Exchange, PeerFault};

use crate::DeviceError;
use crate::device::{DevicePtr, Fold};
use crate::inbound::{Operand, Origin};
use crate::outbound::Payload;
use crate::stage::Stage;

/// Why a call on device memory stopped.
#[derive(Debug)]
#[expect(missing_docs, reason = "the two things that can fail")]
pub enum StageFault {
    Peer(PeerFault),
    Device(DeviceError),
}

impl From<PeerFault> for StageFault {
    fn from(fault: PeerFault) -> Self {
        Self::Peer(fault)
    }
}

impl From<DeviceError> for StageFault {
    fn from(error: DeviceError) -> Self {
        Self::Device(error)
    }
}

/// A call that is about to run.
#[derive(Clone, Copy, Debug)]
pub struct DeviceJob {
    /// By place: its first byte, and the element of the whole array that is there.
    pub(crate) places: [(DevicePtr, usize); 4],
    pub(crate) reduction: Option<(DataType, Op)>,
    may_lend: bool,
}

impl DeviceJob {
    /// `starts` are those of the input and the output, which are the same or do not overlap, and
    /// `origins` the elements of the whole array that are there. Without a `reduction` it moves
    /// bytes. `may_lend` says whether sends may wait for their receivers.
    pub fn new(
        starts: [DevicePtr; 2],
        origins: [usize; 2],
        reduction: Option<(DataType, Op)>,
        may_lend: bool,
    ) -> Self {
        let mut places = [(DevicePtr::default(), 0); 4];
        places[Place::Input as usize] = (starts[0], origins[0]);
        places[Place::Output as usize] = (starts[1], origins[1]);
        Self { places, reduction, may_lend }
    }

    pub(crate) fn element_size(&self, place: Place) -> usize {
        let size = if place == Place::Partial { DataType::partial_size } else { DataType::size };
        self.reduction.map_or(1, |(data_type, _)| size(data_type))
    }
}

/// One call on device memory, from [`Stage::resume`].
pub struct DeviceCall<'a> {
    /// The call's links.
    pub exchange: Exchange<'a>,
    stage: &'a mut Stage,
    job: &'a DeviceJob,
    schedule: &'a Schedule,
}

impl<'a> DeviceCall<'a> {
    pub(crate) fn new(
        stage: &'a mut Stage,
        job: &'a DeviceJob,
        schedule: &'a Schedule,
        exchange: Exchange<'a>,
    ) -> Self {
        let mut call = Self { exchange, stage, job, schedule };
        call.negotiate();
        call
    }

    fn negotiate(&mut self) {
        for &peer in self.schedule.peers() {
            if let Some(link) = self.exchange.links[peer].as_deref_mut() {
                self.stage.ipc.negotiate(peer, link);
            }
        }
    }

    /// Moves every chunk that is under way on to its next stage, and says whether any moved.
    pub fn pump(&mut self) -> Result<bool, StageFault> {
        let Stage { queues, outbound, inbound, .. } = &mut *self.stage;
        let mut moved = queues.poll()?;
        for (lane, &peer) in self.schedule.peers().iter().enumerate() {
            let stamp = self.exchange.stamp_to(peer);
            moved |= self
                .exchange
                .on(peer, |link| outbound.pump(queues, lane, link, stamp, self.job.may_lend))?;
        }
        Ok(inbound.pump(queues, &mut self.exchange)? || moved)
    }

    /// Whether no chunk is under way.
    pub fn is_settled(&self) -> bool {
        self.stage.outbound.is_empty() && self.stage.inbound.is_empty()
    }

    /// Whether the device has work of this call's.
    pub fn is_device_busy(&self) -> bool {
        self.stage.queues.is_busy()
    }

    fn address(&self, place: Place, at: Offsets) -> DevicePtr {
        let memory = self.schedule.aliasing().memory_of(place);
        let (start, origin) = self.job.places[memory as usize];
        let is_scratch = matches!(memory, Place::Partial | Place::Transit);
        let index = if is_scratch { at.scratch } else { at.first - origin };
        start.advanced(index * self.job.element_size(place))
    }

    fn copy(
        &mut self,
        from: Place,
        into: Place,
        work: &Work<'_>,
    ) -> Result<Option<Started>, StageFault> {
        let (from, to) = (self.address(from, work.source), self.address(into, work.at));
        let Stage { queues, inbound, .. } = &mut *self.stage;
        if work.len == 0 || from == to {
            return Ok(Some(Started { len: work.len, ticket: 0 }));
        } else if inbound.is_full() {
            return Ok(None);
        }
        let bytes = work.len * self.job.element_size(into);
        // SAFETY: `resume`'s caller vouches for the memory, and the schedule keeps other steps off it.
        let stored =
            unsafe { inbound.store(queues, &mut self.exchange, Origin::Local(from), to, bytes) }?;
        Ok(stored.map(|(_, ticket)| Started { len: work.len, ticket }))
    }

    fn send(
        &mut self,
        to: usize,
        from: Place,
        work: &Work<'_>,
    ) -> Result<Option<Started>, StageFault> {
        let element = self.job.element_size(from);
        let is_operand =
            self.job.reduction.is_some() && matches!(from, Place::Input | Place::Partial);
        let usage = if is_operand { Usage::Reduce } else { Usage::Store };
        let payload =
            Payload { start: self.address(from, work.at), len: work.len * element, element, usage };
        let Stage { queues, outbound, ipc, .. } = &mut *self.stage;
        let exported =
            self.exchange.on(to, |link| Ok(ipc.exported_to(link)))?.filter(|_| self.job.may_lend);
        let lane = self.schedule.peers().partition_point(|&peer| peer < to);
        // SAFETY: `resume`'s caller vouches for the memory, and the schedule keeps writers off it
        // until the ticket is done.
        let pushed = unsafe { outbound.push(queues, lane, &payload, exported) }?;
        Ok(pushed.map(|(len, ticket)| Started { len: len / element, ticket }))
    }

    /// Where `source` is, and how many of its elements are there, once any are.
    fn locate(
        &mut self,
        source: Source,
        work: &Work<'_>,
    ) -> Result<Option<(Operand, usize)>, StageFault> {
        let element = self.job.element_size(source.place);
        let operand = |origin| Operand { origin, element, partial: source.place == Place::Partial };
        let Some(peer) = source.peer else {
            return Ok(Some((
                operand(Origin::Local(self.address(source.place, work.at))),
                work.len,
            )));
        };
        let Some(len) = self.exchange.expect(peer, work.left * element, element)? else {
            return Ok(None);
        };
        let lent =
            self.exchange.on(peer, |link| match self.stage.ipc.incoming_loan(peer, link) {
                // A kernel that got it would spoil the caller's whole context.
                Some(start) if !start.offset.is_multiple_of(element as u64) => {
                    Err(ibcomm_transport::LinkError::Protocol("a misaligned loan"))
                }
                lent => Ok(lent),
            })?;
        let origin = lent.map_or(Origin::Link(peer), |start| Origin::Lent(peer, start));
        Ok(Some((operand(origin), work.len.min(len / element))))
    }

    /// A receive, or a reduction if `reduction` is given.
    fn take_in(
        &mut self,
        sources: &[Source],
        into: Place,
        reduction: Option<(DataType, Op)>,
        work: &Work<'_>,
    ) -> Result<Option<Started>, StageFault> {
        if self.stage.inbound.is_full() {
            return Ok(None);
        }
        let mut count = work.len;
        self.stage.operands.clear();
        for &source in sources {
            let Some((operand, available)) = self.locate(source, work)? else { return Ok(None) };
            self.stage.operands.push(operand);
            count = count.min(available);
        }
        if count == 0 {
            return self.take_empty(sources);
        }
        let (output, ranks) = (self.address(into, work.at), self.exchange.links.len());
        let Stage { queues, inbound, operands, .. } = &mut *self.stage;
        // SAFETY: `resume`'s caller vouches for the call's memory, the schedule keeps other steps
        // off it until the ticket is done, and a loan stays open until it is given back.
        let taken = unsafe {
            if let Some((data_type, op)) = reduction {
                let fold = Fold {
                    data_type,
                    op,
                    sources: &[],
                    output,
                    finish: (into != Place::Partial).then_some(ranks),
                    count,
                };
                inbound.reduce(queues, &mut self.exchange, operands, fold)?
            } else {
                let Operand { origin, element, .. } = operands[0];
                let stored =
                    inbound.store(queues, &mut self.exchange, origin, output, count * element)?;
                stored.map(|(len, ticket)| (len / element, ticket))
            }
        };
        Ok(taken.map(|(len, ticket)| Started { len, ticket }))
    }

    fn take_empty(&mut self, sources: &[Source]) -> Result<Option<Started>, StageFault> {
        let mut peers = sources.iter().filter_map(|source| source.peer);
        for peer in peers.clone() {
            if self.exchange.on(peer, |link| link.view())?.is_none() {
                return Ok(None);
            }
        }
        peers.try_for_each(|peer| self.exchange.on(peer, |link| link.consume(0)))?;
        Ok(Some(Started { len: 0, ticket: 0 }))
    }
}

impl Executor for DeviceCall<'_> {
    type Error = StageFault;

    fn start(&mut self, work: &Work<'_>) -> Result<Option<Started>, StageFault> {
        match *work.action {
            Action::Send { to, from } => self.send(to, from, work),
            Action::Receive { from, into } => {
                self.take_in(&[Source::peer(from, into)], into, None, work)
            }
            Action::Reduce { ref sources, into } => {
                self.take_in(sources, into, self.job.reduction, work)
            }
            Action::Copy { from, into, .. } => self.copy(from, into, work),
        }
    }

    fn is_done(&mut self, lane: Lane, ticket: u64) -> Result<bool, StageFault> {
        Ok(match lane {
            Lane::To(_) => self.stage.queues.has_copied_out(ticket),
            Lane::From(_) | Lane::Local => self.stage.inbound.is_done(ticket),
        })
    }
}
