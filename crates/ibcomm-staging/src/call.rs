//! Does a plan's work on device memory.

use ibcomm_collectives::internal::{Action, Executor, Lane, Schedule, Started, Work};
use ibcomm_collectives::{Place, Source};
use ibcomm_reduce::{DataType, Op};
use ibcomm_transport::Usage;
use ibcomm_transport::internal::{Exchange, PeerFault};

use crate::DeviceError;
use crate::device::{DevicePtr, Fold, StreamHandle};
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

/// The caller's side of a call.
#[derive(Clone, Copy, Debug)]
pub struct Buffers {
    /// The stream whose queued work comes first.
    pub stream: StreamHandle,
    /// The input, which is the output or does not overlap it.
    pub input: DevicePtr,
    /// The output.
    pub output: DevicePtr,
}

/// A call that is about to run.
#[derive(Clone, Copy, Debug)]
pub struct DeviceJob {
    /// Its memory.
    pub buffers: Buffers,
    /// The length of each buffer.
    pub bytes: usize,
    /// Its type and operation, unless it only moves bytes.
    pub reduction: Option<(DataType, Op)>,
    /// Tells this call's links from others to the same ranks.
    pub channel: usize,
    /// Whether sends may wait for their receivers.
    pub may_lend: bool,
}

/// One call on device memory, from [`Stage::begin`].
pub struct DeviceCall<'a> {
    /// The call's links.
    pub exchange: Exchange<'a>,
    stage: &'a mut Stage,
    job: DeviceJob,
    schedule: &'a Schedule,
}

impl<'a> DeviceCall<'a> {
    pub(crate) fn new(
        stage: &'a mut Stage,
        job: DeviceJob,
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
                self.stage.ipc.negotiate((self.job.channel, peer), link);
            }
        }
    }

    /// Moves every chunk that is under way on to its next stage, and says whether any moved.
    pub fn pump(&mut self) -> Result<bool, StageFault> {
        self.negotiate();
        let Stage { queues, outbound, inbound, .. } = &mut *self.stage;
        let (stamp, mut moved) = (self.exchange.stamp, queues.poll()?);
        for (lane, &peer) in self.schedule.peers().iter().enumerate() {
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

    /// Waits until the device is done with the call's memory. The stage is no use afterwards.
    pub fn abandon(&mut self) {
        self.stage.queues.drain();
    }

    fn element_size(&self, place: Place) -> usize {
        let size = if place == Place::Partial { DataType::partial_size } else { DataType::size };
        self.job.reduction.map_or(1, |(data_type, _)| size(data_type))
    }

    /// Where `work` starts in `place`.
    fn address(&self, place: Place, work: &Work<'_>) -> DevicePtr {
        let (start, index) = match self.schedule.aliasing().memory_of(place) {
            Place::Input => (self.job.buffers.input, work.first),
            Place::Partial => (self.stage.scratch.start(), work.scratch),
            _ => (self.job.buffers.output, work.first),
        };
        start.advanced(index * self.element_size(place))
    }

    fn send(
        &mut self,
        to: usize,
        from: Place,
        work: &Work<'_>,
    ) -> Result<Option<Started>, StageFault> {
        let element = self.element_size(from);
        let usage = if from == Place::Output { Usage::Store } else { Usage::Reduce };
        let payload =
            Payload { start: self.address(from, work), len: work.len * element, element, usage };
        let Stage { queues, outbound, ipc, .. } = &mut *self.stage;
        let exported =
            self.exchange.on(to, |link| Ok(ipc.exported_to(link)))?.filter(|_| self.job.may_lend);
        let lane = self.schedule.peers().partition_point(|&peer| peer < to);
        // SAFETY: `begin`'s caller vouches for the memory, and the schedule keeps writers off it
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
        let element = self.element_size(source.place);
        let operand = |origin| Operand { origin, element, partial: source.place == Place::Partial };
        let Some(peer) = source.peer else {
            return Ok(Some((operand(Origin::Local(self.address(source.place, work))), work.len)));
        };
        let Some(len) = self.exchange.expect(peer, work.left * element, element)? else {
            return Ok(None);
        };
        let lent = self
            .exchange
            .on(peer, |link| Ok(self.stage.ipc.incoming_loan((self.job.channel, peer), link)))?;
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
        let (output, ranks) = (self.address(into, work), self.exchange.links.len());
        let Stage { queues, inbound, operands, .. } = &mut *self.stage;
        // SAFETY: `begin`'s caller vouches for the call's memory, the schedule keeps other steps
        // off it until the ticket is done, and a loan stays open until it is given back.
        let taken = unsafe {
            if let Some((data_type, op)) = reduction {
                let fold = Fold {
                    data_type,
                    op,
                    sources: &[],
                    output,
                    finish: (into == Place::Output).then_some(ranks),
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
        }
    }

    fn is_done(&mut self, lane: Lane, ticket: u64) -> Result<bool, StageFault> {
        Ok(match lane {
            Lane::To(_) => self.stage.queues.has_copied_out(ticket),
            Lane::From(_) | Lane::Local => self.stage.inbound.is_done(ticket),
        })
    }
}
