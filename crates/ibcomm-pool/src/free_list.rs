//! First-fit allocation of ranges.

use std::ops::Range;

/// Free ranges, sorted, with no two touching.
#[derive(Debug)]
pub(crate) struct FreeList(Vec<Range<usize>>);

impl FreeList {
    pub(crate) fn new(len: usize) -> Self {
        Self(Vec::from_iter(Some(0..len)))
    }

    pub(crate) fn take(&mut self, len: usize) -> Option<Range<usize>> {
        let index = self.0.iter().position(|free| free.len() >= len)?;
        let start = self.0[index].start;
        self.0[index].start += len;
        if self.0[index].is_empty() {
            self.0.remove(index);
        }
        Some(start..start + len)
    }

    pub(crate) fn give_back(&mut self, mut range: Range<usize>) {
        let index = self.0.partition_point(|free| free.start < range.start);
        if self.0.get(index).is_some_and(|next| next.start == range.end) {
            range.end = self.0.remove(index).end;
        }
        match self.0[..index].last_mut() {
            Some(previous) if previous.end == range.start => previous.end = range.end,
            _ => self.0.insert(index, range),
        }
    }

    pub(crate) fn largest(&self) -> usize {
        self.0.iter().map(Range::len).max().unwrap_or(0)
    }
}
