//! One mapped and registered part of the pool's file.

use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;

use rustix::fs::{FallocateFlags, fallocate};

use crate::mapping::Mapping;
use crate::{Keys, MemoryKind, PoolError, Region, Registrar, Registration};

pub(crate) struct Segment {
    registration: Option<Box<dyn Registration>>,
    pub(crate) keys: Option<Keys>,
    pub(crate) mapping: Mapping,
    pub(crate) file_offset: usize,
    file: Arc<OwnedFd>,
    owner: u32,
}

impl Segment {
    pub(crate) fn new(
        file: &Arc<OwnedFd>,
        file_offset: usize,
        bytes: usize,
        registrar: Option<&dyn Registrar>,
    ) -> Result<Self, PoolError> {
        let mapping = Mapping::writable(file.as_fd(), file_offset as u64, bytes)
            .map_err(|cause| PoolError::System { bytes, cause })?;
        let region = Region { start: mapping.start(), len: bytes, kind: MemoryKind::Host };
        let mut segment = Self {
            registration: None,
            keys: None,
            mapping,
            file_offset,
            file: file.clone(),
            owner: std::process::id(),
        };
        if let Some(registrar) = registrar {
            // SAFETY: `drop` ends the registration before the mapping goes.
            let registration =
                unsafe { registrar.register(region) }.map_err(PoolError::Registration)?;
            segment.keys = Some(registration.keys());
            segment.registration = Some(registration);
        }
        Ok(segment)
    }

    #[inline]
    pub(crate) fn address(&self) -> usize {
        self.mapping.start().as_ptr().addr()
    }
}

impl Drop for Segment {
    fn drop(&mut self) {
        self.registration = None;
        // A forked child shares the file, and must not wipe its parent's pages.
        if self.owner == std::process::id() {
            let punch = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
            let (offset, len) = (self.file_offset as u64, self.mapping.size() as u64);
            let _ = fallocate(&self.file, punch, offset, len);
        }
    }
}
