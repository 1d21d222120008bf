//! Chunks on their way from links to the device, to be stored or reduced.
//!
//! A chunk takes a slot only once all its sources have arrived, so it then ends without any help
//! from a peer, and all peers can share one ring of slots. A slot has a pinned half and a device half.

use ibcomm_transport::internal::Exchange;
use ibcomm_transport::{DONE, Target, Ticket};

use crate::DeviceError;
use crate::call::StageFault;
use crate::device::{Allocation, DevicePtr, Fold, FoldSource, MAX_SOURCES, Queue};
use crate::queues::{Point, Queues};
use crate::stage::{Pinned, SLOT_ALIGNMENT, SLOT_SLACK};

const SLOTS: usize = 8;

/// Where one source of a chunk is now.
#[derive(Clone, Copy)]
pub(crate) enum Origin {
    /// On this rank's device.
    Local(DevicePtr),
    /// On this peer's device, which kernels here can read.
    Lent(usize, DevicePtr),
    /// In the link from this peer.
    Link(usize),
}

/// One source of a reduction.
#[derive(Clone, Copy)]
pub(crate) struct Operand {
    pub(crate) origin: Origin,
    /// The bytes of an element.
    pub(crate) element: usize,
    pub(crate) partial: bool,
}

/// A read by the link into a slot's pinned half, which is uploaded once it is done.
struct Arriving {
    peer: usize,
    ticket: Ticket,
    to: DevicePtr,
    len: usize,
}

#[derive(Default)]
struct Slot {
    arriving: Option<Arriving>,
    done_at: Point,
    /// Peers' device memory to give back when the work is done, in bytes.
    borrowed: Vec<(usize, usize)>,
}

pub(crate) struct Inbound {
    pinned: Pinned,
    inbox: Box<dyn Allocation>,
    slots: [Slot; SLOTS],
    slot_bytes: usize,
    /// Chunks ever started and finished. A chunk's ticket is its number, from one.
    started: u64,
    finished: u64,
}

impl Inbound {
    pub(crate) fn new(pinned: Pinned, inbox: Box<dyn Allocation>) -> Self {
        let bytes = pinned.buffer.len();
        Self {
            pinned,
            inbox,
            slots: Default::default(),
            slot_bytes: bytes / SLOTS,
            started: 0,
            finished: 0,
        }
    }

    pub(crate) fn has_room_for(&self, peers: usize) -> bool {
        (peers + 1) * SLOT_ALIGNMENT <= self.slot_bytes
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.finished == self.started
    }

    pub(crate) fn is_full(&self) -> bool {
        self.started - self.finished == SLOTS as u64
    }

    pub(crate) fn is_done(&self, ticket: u64) -> bool {
        self.finished >= ticket
    }

    fn index(number: u64) -> usize {
        number as usize % SLOTS
    }

    /// The pinned and device addresses at `offset` in the slot of chunk `number`.
    fn halves(&self, number: u64, offset: usize) -> (*mut u8, DevicePtr) {
        let offset = Self::index(number) * self.slot_bytes + offset;
        (self.pinned.start.as_ptr().wrapping_add(offset), self.inbox.start().advanced(offset))
    }

    /// Starts storing up to `len` bytes of a message that is not empty. Returns the bytes taken and
    /// the ticket.
    ///
    /// # Safety
    ///
    /// A slot must be free. `to` must be valid for `len` bytes until the ticket is done or the
    /// queues are drained, and a lent origin for the same bytes.
    pub(crate) unsafe fn store(
        &mut self,
        queues: &mut Queues,
        exchange: &mut Exchange<'_>,
        origin: Origin,
        to: DevicePtr,
        len: usize,
    ) -> Result<Option<(usize, u64)>, StageFault> {
        let number = self.started;
        let len = match origin {
            Origin::Local(from) | Origin::Lent(_, from) => {
                // SAFETY: the caller vouches for both ranges.
                let done_at = queues
                    .submit(queues.inbound(number), |queue| unsafe { queue.copy(from, to, len) })?;
                self.slots[Self::index(number)].done_at = done_at;
                self.borrow(exchange, origin, len)?;
                len
            }
            Origin::Link(peer) => {
                let mut target = Target::at(self.halves(number, 0).0, len.min(self.slot_bytes));
                target.pooled = self.pinned.pooled(Self::index(number) * self.slot_bytes);
                // SAFETY: the slot is free, and is not touched before the ticket is done.
                let Some(moved) = exchange.on(peer, |link| unsafe { link.read(&target) })? else {
                    return Ok(None);
                };
                self.slots[Self::index(number)].arriving =
                    Some(Arriving { peer, ticket: moved.ticket, to, len: moved.len });
                moved.len
            }
        };
        self.started += 1;
        Ok(Some((len, self.started)))
    }

    fn borrow(
        &mut self,
        exchange: &mut Exchange<'_>,
        origin: Origin,
        len: usize,
    ) -> Result<(), StageFault> {
        if let Origin::Lent(peer, _) = origin {
            exchange.on(peer, |link| Ok(link.device_loans().map(|mut loans| loans.borrow(len))))?;
            self.slots[Self::index(self.started)].borrowed.push((peer, len));
        }
        Ok(())
    }

    /// Starts `fold` on up to its count of elements, which every operand's message has. Its sources
    /// are ignored. Returns the elements taken and the ticket.
    ///
    /// # Safety
    ///
    /// As for [`store`](Self::store), of the output and of every operand that is on a device.
    pub(crate) unsafe fn reduce(
        &mut self,
        queues: &mut Queues,
        exchange: &mut Exchange<'_>,
        operands: &[Operand],
        mut fold: Fold<'_>,
    ) -> Result<Option<(usize, u64)>, StageFault> {
        let number = self.started;
        let partial_size = fold.data_type.partial_size();
        let output_size = if fold.finish.is_some() { fold.data_type.size() } else { partial_size };
        let staged =
            || operands.iter().filter_map(|operand| Some((operand.in_link()?, operand.element)));

        // Each staged operand gets a share of the slot, and so does the carry of a long fold.
        let is_long = operands.len() > MAX_SOURCES;
        let shares = staged().count() + usize::from(is_long);
        let share = self.slot_bytes / shares.max(1) / SLOT_ALIGNMENT * SLOT_ALIGNMENT;
        let phase = fold.output.offset as usize / output_size % 16;
        let halves =
            |index: usize, element: usize| self.halves(number, index * share + phase * element);
        let room = if phase == 0 { share } else { share - SLOT_SLACK };
        if let Some(widest) =
            staged().map(|(_, element)| element).chain(is_long.then_some(partial_size)).max()
        {
            fold.count = fold.count.min(room / widest);
        }
        for (peer, element) in staged() {
            let Some(view) = exchange.on(peer, |link| link.view())? else { return Ok(None) };
            fold.count = fold.count.min(view.len() / element);
        }
        for (index, (peer, element)) in staged().enumerate() {
            let len = fold.count * element;
            exchange.on(peer, |link| {
                let view = link.view()?.filter(|view| view.len() >= len);
                let view = view.ok_or(ibcomm_transport::LinkError::Protocol("a view shrank"))?;
                // SAFETY: the view holds `len` bytes, and so does this free share of the slot.
                unsafe { halves(index, element).0.copy_from_nonoverlapping(view.cast(), len) };
                link.consume(len)
            })?;
        }

        let work = |queue: &mut dyn Queue| {
            let mut uploads = 0;
            let sources = operands.iter().map(|operand| {
                let start = match operand.origin {
                    Origin::Local(start) | Origin::Lent(_, start) => start,
                    Origin::Link(_) => {
                        uploads += 1;
                        halves(uploads - 1, operand.element).1
                    }
                };
                FoldSource { start, partial: operand.partial }
            });
            for (index, (_, element)) in staged().enumerate() {
                let (host, device) = halves(index, element);
                // SAFETY: both halves of the share are this chunk's until its point is reached.
                unsafe { queue.upload(host, device, fold.count * element) }?;
            }
            // SAFETY: the caller vouches for what is not in the slot.
            unsafe {
                fold_all(queue, fold, sources, halves(shares.saturating_sub(1), partial_size).1)
            }
        };
        let done_at = queues.submit(queues.inbound(number), work)?;
        self.slots[Self::index(number)].done_at = done_at;
        for operand in operands {
            self.borrow(exchange, operand.origin, fold.count * operand.element)?;
        }
        self.started += 1;
        Ok(Some((fold.count, self.started)))
    }

    /// Uploads what has arrived, and finishes the oldest chunks that the device is done with.
    pub(crate) fn pump(
        &mut self,
        queues: &mut Queues,
        exchange: &mut Exchange<'_>,
    ) -> Result<bool, StageFault> {
        let mut moved = false;
        for number in self.finished..self.started {
            let host = self.halves(number, 0).0;
            let slot = &mut self.slots[Self::index(number)];
            if let Some(Arriving { peer, ticket, to, len }) = slot.arriving
                && (ticket == DONE || exchange.on(peer, |link| link.read_is_done(ticket))?)
            {
                // SAFETY: the link has filled the slot, and `store`'s caller vouches for `to`.
                slot.done_at = queues.submit(queues.inbound(number), |queue| unsafe {
                    queue.upload(host, to, len)
                })?;
                slot.arriving = None;
                moved = true;
            }
            if number == self.finished
                && slot.arriving.is_none()
                && queues.has_reached(slot.done_at)
            {
                for (peer, len) in slot.borrowed.drain(..) {
                    exchange.on(peer, |link| {
                        link.device_loans().map_or(Ok(()), |mut loans| loans.give_back(len))
                    })?;
                }
                self.finished += 1;
                moved = true;
            }
        }
        Ok(moved)
    }
}

impl Operand {
    fn in_link(&self) -> Option<usize> {
        if let Origin::Link(peer) = self.origin { Some(peer) } else { None }
    }
}

/// Folds any number of sources from the left. What one kernel cannot take goes on through `carry`.
///
/// # Safety
///
/// As for [`Queue::fold`]. `carry` must hold the fold's count of partial results if it is needed.
unsafe fn fold_all(
    queue: &mut dyn Queue,
    fold: Fold<'_>,
    sources: impl Iterator<Item = FoldSource>,
    carry: DevicePtr,
) -> Result<(), DeviceError> {
    let (mut batch, mut len) = ([FoldSource::default(); MAX_SOURCES], 0);
    for source in sources {
        if len == MAX_SOURCES {
            // SAFETY: the caller vouches for it all.
            unsafe { queue.fold(&Fold { sources: &batch, output: carry, finish: None, ..fold }) }?;
            (batch[0], len) = (FoldSource { start: carry, partial: true }, 1);
        }
        batch[len] = source;
        len += 1;
    }
    // SAFETY: as above.
    unsafe { queue.fold(&Fold { sources: &batch[..len], ..fold }) }
}
