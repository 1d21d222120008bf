//! A link's own registered memory.

use std::os::fd::AsFd;

use ibcomm_pool::internal::{Mapping, create_file};
use ibcomm_verbs::{Access, MemoryRegion, ProtectionDomain, Remote, Span};

use super::adapter;
use super::wire::RING;
use crate::LinkError;

/// Loans that can't be read straight into their target pass through this many slots of this size.
pub(super) const BOUNCE_SLOTS: usize = 4;
pub(super) const BOUNCE_SLOT: usize = 64 << 10;

/// It gives out raw pointers only, since the adapter may write at any time.
pub(super) struct Area {
    // Declared first, so that the registration ends before the mapping.
    region: MemoryRegion,
    mapping: Mapping,
}

impl Area {
    fn new(domain: &ProtectionDomain, len: usize, access: Access) -> Result<Self, LinkError> {
        // Shared pages are not copied on write, so a fork can't part them from the adapter.
        let mapping = create_file("ibcomm-verbs")
            .and_then(|file| Mapping::writable(file.as_fd(), 0, len))
            .map_err(LinkError::system("map a verbs link's slots"))?;
        // SAFETY: the mapping outlives the region, and is never put behind a reference.
        let region = unsafe { domain.register(mapping.start(), len, access) }.map_err(adapter)?;
        Ok(Self { region, mapping })
    }

    #[inline]
    pub fn at(&self, offset: usize) -> *mut u8 {
        self.mapping.start().as_ptr().wrapping_add(offset)
    }

    #[inline]
    pub fn span(&self, offset: usize, len: usize) -> Span {
        Span::new(self.at(offset), len as u32, self.region.local_key())
    }

    pub fn remote(&self) -> Remote {
        Remote { address: self.at(0).addr() as u64, key: self.region.remote_key() }
    }
}

pub(super) struct LinkMemory {
    /// Where the peer's frames arrive: the only memory that it can write.
    pub slots: Area,
    /// A frame waits here at the offset that it will have in the peer's slots, so its credit frees
    /// both places.
    pub staging: Area,
    pub bounce: Area,
}

impl LinkMemory {
    pub fn new(domain: &ProtectionDomain) -> Result<Self, LinkError> {
        Ok(Self {
            slots: Area::new(domain, RING, Access::RemoteWrite)?,
            staging: Area::new(domain, RING, Access::Local)?,
            bounce: Area::new(domain, BOUNCE_SLOTS * BOUNCE_SLOT, Access::Local)?,
        })
    }
}
