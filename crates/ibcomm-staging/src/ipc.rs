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

/// A channel and a rank.
pub(crate) type LinkId = (usize, usize);

/// Brings a peer's device memory to the host, for a call that this rank makes on host memory.
struct Fetcher {
    queue: Box<dyn Queue>,
    bounce: Pinned,
}

/// A peer's exported memory. The link owns it, and closes it when it is revoked.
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

struct Export {
    memory: Box<dyn Allocation>,
    offer: Offer,
    fetcher: Arc<Mutex<Fetcher>>,
    device: Arc<dyn Device>,
}

pub(crate) struct Ipc {
    export: Option<Export>,
    /// The links that have had this rank's offer, with the peer's memory if that is open.
    offered: HashMap<LinkId, Option<DevicePtr>>,
    /// Why this rank cannot export, until that has been said.
    refusal: Option<DeviceError>,
}

impl Ipc {
    pub(crate) fn off() -> Self {
        Self { export: None, offered: HashMap::new(), refusal: None }
    }

    pub(crate) fn new(
        device: &Arc<dyn Device>,
        len: usize,
        bounce: Pinned,
    ) -> Result<Self, DeviceError> {
        let memory = device.allocate(len)?;
        let handle = match memory.export() {
            Ok(handle) => handle,
            // This kind of device has no such thing, so staging is no fallback.
            Err(DeviceError::Unsupported(_)) => return Ok(Self::off()),
            Err(refusal) => return Ok(Self { refusal: Some(refusal), ..Self::off() }),
        };
        let fetcher = Arc::new(Mutex::new(Fetcher { queue: device.queue()?, bounce }));
        let export =
            Export { memory, offer: Offer { handle, len }, fetcher, device: device.clone() };
        Ok(Self { export: Some(export), ..Self::off() })
    }

    pub(crate) fn into_export(self) -> Option<Box<dyn Allocation>> {
        self.export.map(|export| export.memory)
    }

    /// Makes this rank's offer on a link, and answers the peer's, if either is still to do.
    pub(crate) fn negotiate(&mut self, id: LinkId, link: &mut dyn Link) {
        let Some(mut loans) = link.device_loans() else { return };
        let Some(export) = &self.export else {
            if let Some(refusal) = self.refusal.take() {
                tracing::warn!(
                    "device memory cannot be shared on this host, so it is staged through host memory: {refusal}"
                );
            }
            return;
        };
        let imported = self.offered.entry(id).or_insert_with(|| {
            loans.offer(&export.offer);
            None
        });
        let Some(offer) = loans.claim_offer() else { return };
        match export.device.import(&offer.handle, offer.len) {
            Ok(memory) => {
                *imported = Some(memory.start());
                loans.accept(
                    Arc::new(Import { memory, fetcher: export.fetcher.clone() }),
                    offer.len,
                );
            }
            Err(refusal) => {
                tracing::warn!(
                    "rank {}'s device memory cannot be opened, so it is staged through host memory: {refusal}",
                    id.1
                );
                loans.close();
            }
        }
    }

    /// This rank's exported memory, if the peer on `link` has it open.
    pub(crate) fn exported_to(&self, link: &mut dyn Link) -> Option<DevicePtr> {
        let export = self.export.as_ref()?;
        (link.device_loans()?.answer() == Answer::Open).then(|| export.memory.start())
    }

    /// Where the rest of the link's next message is, if it is a loan that kernels here can read.
    pub(crate) fn incoming_loan(&self, id: LinkId, link: &mut dyn Link) -> Option<DevicePtr> {
        let offset = link.device_loans()?.incoming_offset()?;
        Some((*self.offered.get(&id)?)?.advanced(offset))
    }
}
