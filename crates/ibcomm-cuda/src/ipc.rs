//! Reading another process's device memory, through CUDA IPC.

use std::hash::{BuildHasher, RandomState};
use std::sync::{Arc, LazyLock};

use bytemuck::{Pod, Zeroable};
use cust::device::Device;
use ibcomm_staging::DeviceError;
use ibcomm_staging::internal::{Allocation, DevicePtr, ExportHandle};

use crate::context::{Context, uuid};
use crate::driver::{call, failed, sys};
use crate::memory::{OwnedMemory, device_ptr};

/// Names the kind of device, and the version of [`Export`].
const TAG: [u8; 4] = *b"CUD1";

/// What an [`ExportHandle`] holds. It never leaves the host, so its byte order is the host's.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Export {
    tag: [u8; 4],
    process: u32,
    len: u64,
    gpu: [u8; 16],
    handle: [u8; 64],
}

/// Tells this process from others, even from one with the same id in another container.
fn this_process() -> u32 {
    static KEYS: LazyLock<RandomState> = LazyLock::new(RandomState::new);
    KEYS.hash_one(std::process::id()) as u32
}

pub(crate) fn export(memory: &OwnedMemory) -> Result<ExportHandle, DeviceError> {
    let context = &memory.context;
    let _entered = context.enter()?;
    let mut handle = sys::CUipcMemHandle::default();
    // SAFETY: the address is the start of a live allocation.
    unsafe { call!(cuIpcGetMemHandle(&mut handle, memory.address)) }?;
    Ok(bytemuck::cast(Export {
        tag: TAG,
        process: this_process(),
        len: memory.len as u64,
        gpu: uuid(context.device)?,
        handle: bytemuck::cast(handle.reserved),
    }))
}

pub(crate) fn import(
    context: &Arc<Context>,
    handle: &ExportHandle,
    len: usize,
) -> Result<ImportedMemory, DeviceError> {
    let export: Export = bytemuck::cast(*handle);
    if export.tag != TAG {
        return Err(DeviceError::Unsupported("the peer's memory is not CUDA memory".into()));
    }
    if export.process == this_process() {
        return Err(DeviceError::Unsupported("CUDA IPC does not work within one process".into()));
    }
    if len as u64 > export.len {
        let why = format!("{len} bytes were asked for, and the peer shared {}", export.len);
        return Err(DeviceError::InvalidArgument(why));
    }
    check_peer_access(context, export.gpu)?;

    let _entered = context.enter()?;
    let handle = sys::CUipcMemHandle { reserved: bytemuck::cast(export.handle) };
    let (mut address, flags) = (0, sys::CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS);
    // SAFETY: a context is current, and the driver checks the handle.
    unsafe { call!(cuIpcOpenMemHandle_v2(&mut address, handle, flags)) }?;
    Ok(ImportedMemory { address, context: context.clone() })
}

/// A GPU that is hidden from this process may still be within reach, so the driver judges those.
fn check_peer_access(context: &Context, owner: [u8; 16]) -> Result<(), DeviceError> {
    for peer in Device::devices().map_err(failed("cuDeviceGetCount"))? {
        let peer = peer.map_err(failed("cuDeviceGet"))?;
        if peer == context.device || uuid(peer)? != owner {
            continue;
        }
        let (mut reachable, peer) = (0, peer.as_raw());
        // SAFETY: both devices are ones that the driver gave.
        unsafe { call!(cuDeviceCanAccessPeer(&mut reachable, context.device.as_raw(), peer)) }?;
        if reachable == 0 {
            let why = format!("{} has no peer access to cuda:{peer}", context.name);
            return Err(DeviceError::Unsupported(why));
        }
    }
    Ok(())
}

pub(crate) struct ImportedMemory {
    address: u64,
    context: Arc<Context>,
}

impl Allocation for ImportedMemory {
    fn start(&self) -> DevicePtr {
        device_ptr(self.address)
    }

    fn export(&self) -> Result<ExportHandle, DeviceError> {
        Err(DeviceError::Unsupported("only its owner can share device memory".into()))
    }
}

impl Drop for ImportedMemory {
    fn drop(&mut self) {
        // SAFETY: `import` opened it, and whoever queued work on it vouched for its lifetime.
        self.context.release(|| unsafe { call!(cuIpcCloseMemHandle(self.address)) });
    }
}
