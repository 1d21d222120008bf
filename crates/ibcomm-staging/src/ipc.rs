//! Trading device memory with the ranks on this host.
//!
//! Only memory that the library owns is exported. Until a peer has opened it, and for good if the
//! peer cannot, chunks for that peer are staged through the host.

use std::collections::HashMap;
use std::error::Error;
use std::sync::{Arc, Mutex, PoisonError};

use ibcomm_transport::Link;
use ibcomm_transport::internal::{Answer, DeviceReader, Offer};

use crate::DeviceError;
use crate::device::{Allocation, Device, DevicePtr, Queue};
use crate::stage::Pinned;

/// Brings a peer's device memory to the host, for a call that this rank makes on host memory.
struct Fetcher {
    queue: Box<dyn Queue>,
    bounce: Pinned,
}

/// A peer's exported memory. The link owns it, and closes it when the stage retires.
struct Import {
    memory: Box<dyn Allocation>,
    fetcher: Arc<Mutex<Fetcher>>,
}

impl DeviceReader for Import {
    unsafe fn read(
        &self,
        offset: usize,
        to: *mut u8,
        len: usize,
    ) -> Result<(), Box<dyn Error + Send + Sync>> {
        let Fetcher { queue, bounce } =
            &mut *self.fetcher.lock().unwrap_or_else(PoisonError::into_inner);
        for done in (0..len).step_by(bounce.buffer.len()) {
            let (from, piece) =
                (self.memory.start().advanced(offset + done), bounce.buffer.len().min(len - done));
            // SAFETY: the caller vouches for the source, and the queue is drained at once.
            let queued = unsafe { queue.download(from, bounce.start.as_ptr(), piece) };
            queue.drain().and(queued)?;
            // SAFETY: the caller vouches for `to`, and the device is done with the bounce buffer.
            unsafe { bounce.start.as_ptr().copy_to_nonoverlapping(to.add(done), piece) };
        }
        Ok(())
    }
}

/// What a stage needs in order to open its peers' memory.
struct Importer {
    fetcher: Arc<Mutex<Fetcher>>,
    device: Arc<dyn Device>,
}

#[derive(Default)]
pub(crate) struct Ipc {
    export: Option<(Box<dyn Allocation>, Offer)>,
    importer: Option<Importer>,
    /// The peers that have had this rank's offer, if it makes one, with their memory if that is open.
    met: HashMap<usize, Option<DevicePtr>>,
    /// Why this rank cannot export, until that has been said.
    refusal: Option<DeviceError>,
}

impl Ipc {
    /// Exports `len` bytes unless that is zero, and imports if it is given a bounce buffer.
    pub(crate) fn new(
        device: &Arc<dyn Device>,
        len: usize,
        bounce: Option<Pinned>,
    ) -> Result<Self, DeviceError> {
        let mut ipc = Self::default();
        if len > 0 {
            let memory = device.allocate(len)?;
            match memory.export() {
                Ok(handle) => ipc.export = Some((memory, Offer { handle, len })),
                Err(refusal) => ipc.refusal = Some(refusal),
            }
        }
        if let Some(bounce) = bounce {
            let fetcher = Arc::new(Mutex::new(Fetcher { queue: device.queue()?, bounce }));
            ipc.importer = Some(Importer { fetcher, device: device.clone() });
        }
        Ok(ipc)
    }

    pub(crate) fn into_export(self) -> Option<Box<dyn Allocation>> {
        self.export.map(|(memory, _)| memory)
    }

    /// Makes this rank's offer on a link, and answers the peer's, if either is still to do.
    pub(crate) fn negotiate(&mut self, peer: usize, link: &mut dyn Link) {
        if self.export.is_none() && self.importer.is_none() && self.refusal.is_none() {
            return;
        }
        let Some(mut loans) = link.device_loans() else { return };
        if let Some(refusal) = self.refusal.take() {
            tracing::warn!(
                "device memory cannot be shared on this host, so it is staged through host memory: {refusal}"
            );
        }
        let imported = self.met.entry(peer).or_insert_with(|| {
            self.export.iter().for_each(|(_, offer)| loans.offer(offer));
            None
        });
        let Some(Importer { fetcher, device }) = &self.importer else { return };
        let Some(offer) = loans.claim_offer() else { return };
        match device.import(&offer.handle, offer.len) {
            Ok(memory) => {
                *imported = Some(memory.start());
                loans.accept(Arc::new(Import { memory, fetcher: fetcher.clone() }), offer.len);
            }
            Err(refusal) => {
                tracing::warn!(
                    "a peer's device memory cannot be opened, so it is staged through host memory: {refusal}"
                );
                loans.close();
            }
        }
    }

    /// This rank's exported memory, if the peer on `link` has it open.
    pub(crate) fn exported_to(&self, link: &mut dyn Link) -> Option<DevicePtr> {
        let (memory, _) = self.export.as_ref()?;
        (link.device_loans()?.answer() == Answer::Open).then(|| memory.start())
    }

    /// Where the rest of the link's next message is, if it is a loan that kernels here can read.
    pub(crate) fn incoming_loan(&self, peer: usize, link: &mut dyn Link) -> Option<DevicePtr> {
        let offset = link.device_loans()?.incoming_offset()?;
        Some((*self.met.get(&peer)?)?.advanced(offset))
    }
}
