//! Another process's pool, mapped for reading.

use std::io;
use std::os::fd::{AsFd, OwnedFd};

use crate::mapping::{Mapping, sealed_len};

/// Maps a peer's pool on first use, and again, twice as large, when it has grown.
#[derive(Debug)]
pub struct PeerPool {
    file: OwnedFd,
    known_len: u64,
    mapping: Option<Mapping>,
}

impl PeerPool {
    /// Takes the file that the peer's `Pool::file` gave.
    pub fn new(file: OwnedFd) -> Self {
        Self { file, known_len: 0, mapping: None }
    }

    /// The address of `len` bytes at `offset`, good until the next call. The peer may write to
    /// them at any time, so they must never be put behind a reference.
    #[inline]
    pub fn resolve(&mut self, offset: u64, len: usize) -> io::Result<*const u8> {
        let end = offset.saturating_add(len as u64);
        let mapping = match &self.mapping {
            Some(mapping) if end <= self.known_len => mapping,
            _ => self.extend(end)?,
        };
        Ok(mapping.start().as_ptr().wrapping_add(offset as usize))
    }

    #[cold]
    fn extend(&mut self, end: u64) -> io::Result<&Mapping> {
        let len = sealed_len(self.file.as_fd())?;
        if end > len {
            return Err(io::Error::other("the range lies outside the peer's pool"));
        }
        let mapping = match self.mapping.take() {
            Some(mapping) if mapping.size() as u64 >= len => mapping,
            _ => Mapping::read_only(self.file.as_fd(), len.next_power_of_two() as usize)?,
        };
        self.known_len = len;
        Ok(self.mapping.insert(mapping))
    }
}
