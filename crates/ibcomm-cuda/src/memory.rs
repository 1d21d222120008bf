//! Device memory that the library owns.

use std::sync::Arc;

use ibcomm_staging::DeviceError;
use ibcomm_staging::internal::{Allocation, DevicePtr, ExportHandle};

use crate::context::Context;
use crate::driver::call;
use crate::ipc;

/// CUDA's addresses are flat.
pub(crate) fn device_ptr(address: u64) -> DevicePtr {
    DevicePtr { object: 0, offset: address }
}

#[derive(Debug)]
pub(crate) struct OwnedMemory {
    pub(crate) address: u64,
    pub(crate) len: usize,
    pub(crate) context: Arc<Context>,
}

impl OwnedMemory {
    /// Allocates `len` bytes, at least one, of unspecified content.
    pub(crate) fn new(context: &Arc<Context>, len: usize) -> Result<Self, DeviceError> {
        // The driver calls some impossible sizes invalid, and others too large.
        if context.device.total_memory().is_ok_and(|total| len > total) {
            return Err(DeviceError::OutOfMemory { device: context.name.clone(), bytes: len });
        }
        let _entered = context.enter()?;
        let mut address = 0;
        // SAFETY: a context is current.
        unsafe { call!(cuMemAlloc_v2(&mut address, len)) }
            .map_err(|failure| context.shortage(failure, len))?;
        Ok(Self { address, len, context: context.clone() })
    }
}

impl Allocation for OwnedMemory {
    fn start(&self) -> DevicePtr {
        device_ptr(self.address)
    }

    fn export(&self) -> Result<ExportHandle, DeviceError> {
        ipc::export(self)
    }
}

impl Drop for OwnedMemory {
    fn drop(&mut self) {
        // SAFETY: `new` allocated it, and whoever queued work on it vouched for its lifetime.
        self.context.release(|| unsafe { call!(cuMemFree_v2(self.address)) });
    }
}
