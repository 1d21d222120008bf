//! Protection domains and memory regions.

use std::io;
use std::ptr::NonNull;
use std::sync::Arc;

use ibverbs_sys::{self as sys, ibv_access_flags as flags};
use rustix::param::page_size;

use crate::device::Raw;
use crate::{Context, VerbsError};

#[derive(Debug)]
struct Domain {
    raw: Raw<sys::ibv_pd>,
    context: Context,
}

impl Drop for Domain {
    fn drop(&mut self) {
        // SAFETY: every region and queue pair held a handle, so all have gone.
        unsafe { sys::ibv_dealloc_pd(self.raw.get()) };
    }
}

/// A handle to a protection domain: its queue pairs can use its memory regions, and no others.
#[derive(Clone, Debug)]
pub struct ProtectionDomain(Arc<Domain>);

/// What peers may do to a region. This process's own requests may always read and write it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Access {
    /// Nothing.
    Local,
    /// Read it.
    RemoteRead,
    /// Write it.
    RemoteWrite,
}

impl Context {
    /// Makes a protection domain.
    pub fn protection_domain(&self) -> Result<ProtectionDomain, VerbsError> {
        // SAFETY: the context is open.
        let raw = Raw::new(unsafe { sys::ibv_alloc_pd(self.raw()) }).ok_or_else(|| {
            VerbsError::call("make a protection domain", self.name(), io::Error::last_os_error())
        })?;
        Ok(ProtectionDomain(Arc::new(Domain { raw, context: self.clone() })))
    }
}

impl ProtectionDomain {
    /// The device that it belongs to.
    pub fn context(&self) -> &Context {
        &self.0.context
    }

    /// Locks `len` bytes at `start` in memory, and lets the adapter use them.
    ///
    /// The adapter may write them in any order, which some PCIe hosts need for full speed: only
    /// a completion shows that they have arrived.
    ///
    /// # Safety
    ///
    /// The bytes must stay mapped and writable until the region is dropped. With
    /// [`Access::RemoteWrite`] they may change at any time, so they must not be put behind a
    /// reference.
    ///
    /// ```compile_fail,E0133
    /// fn register(domain: &ibcomm_verbs::ProtectionDomain, byte: &mut u8) {
    ///     let _ = domain.register(byte.into(), 1, ibcomm_verbs::Access::RemoteWrite);
    /// }
    /// ```
    pub unsafe fn register(
        &self,
        start: NonNull<u8>,
        len: usize,
        access: Access,
    ) -> Result<MemoryRegion, VerbsError> {
        let remote = match access {
            Access::Local => flags(0),
            Access::RemoteRead => flags::IBV_ACCESS_REMOTE_READ,
            Access::RemoteWrite => flags::IBV_ACCESS_REMOTE_WRITE,
        };
        // A kernel or an adapter without relaxed ordering ignores that flag.
        let access = remote | flags::IBV_ACCESS_LOCAL_WRITE | flags::IBV_ACCESS_RELAXED_ORDERING;
        let (start, address) = (start.as_ptr().cast(), start.addr().get() as u64);
        // SAFETY: the domain is alive, and the caller vouches for the memory.
        let raw = unsafe { sys::ibv_reg_mr_iova2(self.raw(), start, len, address, access.0) };
        let raw = Raw::new(raw).ok_or_else(|| {
            let pages = (start.addr() % page_size()).saturating_add(len).div_ceil(page_size());
            let locked = pages.saturating_mul(page_size());
            VerbsError::locking("register memory", self.context().name(), locked)
        })?;
        // SAFETY: the region has just been made.
        let (local_key, remote_key) = unsafe { ((*raw.get()).lkey, (*raw.get()).rkey) };
        Ok(MemoryRegion { raw, local_key, remote_key, _domain: self.clone() })
    }

    pub(crate) fn raw(&self) -> *mut sys::ibv_pd {
        self.0.raw.get()
    }
}

/// Registered memory. It does not own the bytes, and its keys stop working when it is dropped.
///
/// There is one owner, so that it is clear when that happens:
///
/// ```compile_fail,E0599
/// fn copy(region: ibcomm_verbs::MemoryRegion) {
///     let _ = region.clone();
/// }
/// ```
#[derive(Debug)]
pub struct MemoryRegion {
    raw: Raw<sys::ibv_mr>,
    local_key: u32,
    remote_key: u32,
    _domain: ProtectionDomain,
}

impl MemoryRegion {
    /// The key for a [`Span`](crate::Span).
    #[inline]
    pub fn local_key(&self) -> u32 {
        self.local_key
    }

    /// The key for a peer's [`Remote`](crate::Remote).
    #[inline]
    pub fn remote_key(&self) -> u32 {
        self.remote_key
    }
}

impl Drop for MemoryRegion {
    fn drop(&mut self) {
        // SAFETY: this is the region's only owner.
        unsafe { sys::ibv_dereg_mr(self.raw.get()) };
    }
}
