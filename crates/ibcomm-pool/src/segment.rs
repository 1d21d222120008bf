//! One mapped and registered part of the pool's file.

use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;

use crate::fork::PrivateInChildren;
use crate::mapping::{Mapping, release};
use crate::{Keys, MemoryKind, PoolError, Region, Registrar, Registration};

pub(crate) struct Segment {
    registration: Option<Box<dyn Registration>>,
    pub(crate) keys: Option<Keys>,
    /// Dropped before the mapping and the file.
    _private: PrivateInChildren,
    pub(crate) mapping: Mapping,
    pub(crate) file_offset: usize,
    file: Arc<OwnedFd>,
}

impl Segment {
    pub(crate) fn new(
        file: &Arc<OwnedFd>,
        file_offset: usize,
        bytes: usize,
        registrar: Option<&dyn Registrar>,
    ) -> Result<Self, PoolError> {
        let mapping = Mapping::writable(file.as_fd(), file_offset as u64, bytes)
            .inspect_err(|_| release(file.as_fd(), file_offset as u64, bytes))
            .map_err(|cause| PoolError::System { bytes, cause })?;
        let region = Region { start: mapping.start(), len: bytes, kind: MemoryKind::Host };
        let mut segment = Self {
            registration: None,
            keys: None,
            // SAFETY: that is how it was mapped, and the segment keeps both for longer.
            _private: unsafe { PrivateInChildren::new(&mapping, file.as_fd(), file_offset as u64) },
            mapping,
            file_offset,
            file: file.clone(),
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
        release(self.file.as_fd(), self.file_offset as u64, self.mapping.size());
    }
}
