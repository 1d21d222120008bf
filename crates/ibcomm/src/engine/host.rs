//! Does a plan's work on host memory.

use std::ptr;

use ibcomm_collectives::internal::{Action, Executor, Lane, Offsets, Started, Work};
use ibcomm_collectives::{Place, Source};
use ibcomm_pool::internal::Location;
use ibcomm_reduce::internal::{self as reduce, Kernel, copy_streaming};
use ibcomm_transport::internal::{Exchange, PeerFault};
use ibcomm_transport::{Moved, Outgoing, Target, Usage};

/// The memory of one [`Place`].
#[derive(Clone, Copy)]
pub(super) struct Region {
    pub(super) start: *mut u8,
    pub(super) pooled: Option<Location>,
    /// The element of the whole array that is at `start`.
    pub(super) origin: usize,
    /// The bytes of an element, as a power of two.
    pub(super) shift: u32,
    pub(super) is_scratch: bool,
}

impl Region {
    pub(super) const NONE: Self =
        Self { start: ptr::dangling_mut(), pooled: None, origin: 0, shift: 0, is_scratch: true };

    #[inline]
    fn at(&self, at: Offsets) -> (*mut u8, Option<Location>) {
        let offset =
            (if self.is_scratch { at.scratch } else { at.first - self.origin }) << self.shift;
        (self.start.wrapping_add(offset), self.pooled.map(|location| location.advanced(offset)))
    }

    #[inline]
    fn started(&self, moved: Moved) -> Started {
        Started { len: moved.len >> self.shift, ticket: moved.ticket }
    }
}

/// The operands of one fold, kept between calls so that a warm one allocates nothing.
#[derive(Default)]
pub(super) struct Sources(Vec<reduce::Source>);

// SAFETY: the pointers are only used within the fold that wrote them.
unsafe impl Send for Sources {}

/// One call on host memory.
///
/// Whoever makes one vouches that the regions are valid for the whole of the call's shape, until
/// the call is complete or its links are revoked. The schedule rules out every conflicting access.
pub(super) struct HostCall<'a> {
    pub(super) exchange: Exchange<'a>,
    /// By place.
    pub(super) regions: &'a [Region; 4],
    pub(super) kernel: Option<&'a Kernel>,
    pub(super) sources: &'a mut Sources,
    pub(super) may_lend: bool,
    pub(super) fans_out: bool,
    /// Whether the output is too large for the caches to be of any use.
    pub(super) is_streaming: bool,
}

impl HostCall<'_> {
    #[inline]
    fn streams(&self, into: Place, work: &Work<'_>) -> bool {
        self.is_streaming && into == Place::Output && !work.is_read_later
    }

    fn copy(&self, from: Place, into: Place, work: &Work<'_>) -> Started {
        let (source, target) = (self.regions[from as usize], self.regions[into as usize]);
        let (from, to) = (source.at(work.source).0, target.at(work.at).0);
        let bytes = work.len << target.shift;
        // SAFETY: see the type. Two blocks are the same or do not overlap.
        unsafe {
            match self.streams(into, work) {
                _ if from == to => {}
                true => copy_streaming(from, to, bytes),
                false => ptr::copy_nonoverlapping(from, to, bytes),
            }
        }
        Started { len: work.len, ticket: 0 }
    }

    #[inline]
    fn send(
        &mut self,
        to: usize,
        from: Place,
        work: &Work<'_>,
    ) -> Result<Option<Started>, PeerFault> {
        let region = self.regions[from as usize];
        let (start, pooled) = region.at(work.at);
        let mut message =
            Outgoing::new(self.exchange.stamp_to(to), start, work.len << region.shift);
        (message.pooled, message.may_lend) = (pooled, self.may_lend && work.may_lend);
        message.usage = if self.kernel.is_some() && matches!(from, Place::Input | Place::Partial) {
            Usage::Reduce
        } else if self.fans_out {
            Usage::FanOut
        } else {
            Usage::Store
        };
        // SAFETY: see the type. Nothing writes to these bytes before the ticket is done.
        let moved = self.exchange.on(to, |link| unsafe { link.send(&message) })?;
        Ok(moved.map(|moved| region.started(moved)))
    }

    #[inline]
    fn receive(
        &mut self,
        from: usize,
        into: Place,
        work: &Work<'_>,
    ) -> Result<Option<Started>, PeerFault> {
        let region = self.regions[into as usize];
        if self.exchange.expect(from, work.left << region.shift, 1 << region.shift)?.is_none() {
            return Ok(None);
        }
        let (start, pooled) = region.at(work.at);
        let mut target = Target::at(start, work.len << region.shift);
        (target.pooled, target.is_streaming) = (pooled, self.streams(into, work));
        // SAFETY: see the type. Nothing touches these bytes before the ticket is done.
        let moved = self.exchange.on(from, |link| unsafe { link.read(&target) })?;
        Ok(moved.map(|moved| region.started(moved)))
    }

    #[inline]
    fn reduce(
        &mut self,
        sources: &[Source],
        into: Place,
        work: &Work<'_>,
    ) -> Result<Option<Started>, PeerFault> {
        let mut len = work.len;
        self.sources.0.clear();
        for source in sources {
            let region = &self.regions[source.place as usize];
            let start = match source.peer {
                None => region.at(work.at).0.cast_const(),
                Some(peer) => {
                    let incoming =
                        self.exchange.expect(peer, work.left << region.shift, 1 << region.shift)?;
                    let view = incoming.map(|_| self.exchange.on(peer, |link| link.view()));
                    let Some(bytes) = view.transpose()?.flatten() else { return Ok(None) };
                    len = len.min(bytes.len() >> region.shift);
                    bytes.cast()
                }
            };
            self.sources.0.push(reduce::Source { start, partial: source.place == Place::Partial });
        }
        if let Some(kernel) = self.kernel {
            let output = reduce::Output {
                start: self.regions[into as usize].at(work.at).0,
                finish: (into != Place::Partial).then_some(self.exchange.links.len()),
                streaming: self.streams(into, work),
            };
            // SAFETY: see the type. Each view holds `len` elements and is its link's latest. The
            // output is either apart from a local source or exactly that source.
            unsafe { kernel.fold(&self.sources.0, output, len) };
        }
        for source in sources {
            if let Some(peer) = source.peer {
                let bytes = len << self.regions[source.place as usize].shift;
                self.exchange.on(peer, |link| link.consume(bytes))?;
            }
        }
        Ok(Some(Started { len, ticket: 0 }))
    }
}

impl Executor for HostCall<'_> {
    type Error = PeerFault;

    #[inline]
    fn start(&mut self, work: &Work<'_>) -> Result<Option<Started>, PeerFault> {
        match *work.action {
            Action::Send { to, from } => self.send(to, from, work),
            Action::Receive { from, into } => self.receive(from, into, work),
            Action::Reduce { ref sources, into } => self.reduce(sources, into, work),
            Action::Copy { from, into, .. } => Ok(Some(self.copy(from, into, work))),
        }
    }

    #[inline]
    fn is_done(&mut self, lane: Lane, ticket: u64) -> Result<bool, PeerFault> {
        match lane {
            Lane::To(peer) => self.exchange.on(peer, |link| link.send_is_done(ticket)),
            Lane::From(peer) => self.exchange.on(peer, |link| link.read_is_done(ticket)),
            Lane::Local => Ok(true),
        }
    }
}
