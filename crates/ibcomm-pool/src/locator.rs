//! Recognising pool memory by its address.

use std::ops::Range;

use crate::{Keys, Pool};

/// How others name a byte of pool memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Location {
    /// Its offset in the pool's file.
    pub offset: u64,
    /// The keys of its segment, if the pool is registered.
    pub keys: Option<Keys>,
}

impl Location {
    /// The location `bytes` further on in the same buffer.
    #[inline]
    #[must_use]
    pub fn advanced(self, bytes: usize) -> Self {
        Self { offset: self.offset + bytes as u64, ..self }
    }
}

/// A copy of a pool's table of segments, which takes no lock while the pool does not change.
#[derive(Debug)]
pub struct Locator {
    pool: Pool,
    generation: u64,
    segments: Vec<(Range<usize>, Location)>,
}

impl Locator {
    /// A locator for `pool`.
    pub fn new(pool: Pool) -> Self {
        Self { pool, generation: 0, segments: Vec::new() }
    }

    /// Where the `len` bytes at `start` are, if they lie in one segment of the pool.
    #[inline]
    pub fn locate(&mut self, start: *const u8, len: usize) -> Option<Location> {
        if self.generation != self.pool.generation() {
            self.refresh();
        }
        let start = start.addr();
        let after = self.segments.partition_point(|(range, _)| range.start <= start);
        let (range, location) = self.segments[..after].last()?;
        (start < range.end && len <= range.end - start)
            .then(|| location.advanced(start - range.start))
    }

    #[cold]
    fn refresh(&mut self) {
        (self.generation, self.segments) = self.pool.describe(|segment| {
            let location = Location { offset: segment.file_offset as u64, keys: segment.keys };
            (segment.address()..segment.address() + segment.mapping.size(), location)
        });
        self.segments.sort_unstable_by_key(|(range, _)| range.start);
    }
}
