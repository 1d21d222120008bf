//! Where blocks lie in the open windows of a call.
//!
//! A window's blocks are laid end to end, and a *position* counts elements along them. Scratch
//! memory holds them just so. The caller's memory does too, unless the plan has parts.

use std::ops::Range;

use crate::schedule::Schedule;
use crate::shape::{Extent, Shape, share_len};

#[derive(Clone, Copy)]
struct Slot {
    len: usize,
    block_len: usize,
}

/// Consecutive blocks that are contiguous in the caller's memory.
#[derive(Clone, Copy, Default)]
pub(crate) struct Run {
    /// The position that it ends at.
    pub(crate) end: usize,
    /// The same end, in the packed array.
    pub(crate) packed_end: usize,
    /// The block that follows it.
    pub(crate) next_block: usize,
}

#[derive(Default)]
pub(crate) struct Windows {
    slots: Vec<Slot>,
    /// Only for uneven parts: by slot, the position of each block and then the end of the last.
    table: Vec<usize>,
    table_width: usize,
    /// What the windows must cover.
    longest: usize,
    /// The length of the first window, which no later one exceeds.
    pub(crate) scratch_stride: usize,
}

impl Windows {
    #[inline]
    pub(crate) fn begin(&mut self, shape: &Shape) {
        self.slots.clear();
        self.table.clear();
        self.longest = shape.extent.longest();
    }

    /// Whether the call reaches into `window`, which is not the first.
    #[inline]
    pub(crate) fn reach(&self, shape: &Shape, window: usize) -> bool {
        window * shape.window < self.longest
    }

    /// Lays `window` out in `slot`, which is in use or the next unused one.
    #[inline(always)]
    pub(crate) fn open(&mut self, schedule: &Schedule, shape: &Shape, window: usize, slot: usize) {
        let covered = shape.window.min(self.longest - window * shape.window);
        let (len, block_len) = match shape.extent {
            Extent::Whole(_) => (covered, share_len(covered, schedule.blocks)),
            Extent::Even(_) => (covered * schedule.blocks, covered),
            Extent::Uneven(_) => (self.tabulate(schedule, shape, window, slot), 0),
        };
        if window == 0 {
            self.scratch_stride = len;
        }
        match self.slots.get_mut(slot) {
            Some(used) => *used = Slot { len, block_len },
            None => self.slots.push(Slot { len, block_len }),
        }
    }

    fn tabulate(
        &mut self,
        schedule: &Schedule,
        shape: &Shape,
        window: usize,
        slot: usize,
    ) -> usize {
        self.table_width = schedule.blocks + 1;
        self.table.resize(self.table.len().max((slot + 1) * self.table_width), 0);
        let mut position = 0;
        for (end, &part) in
            self.table[slot * self.table_width + 1..].iter_mut().zip(&schedule.parts)
        {
            position += shape.stretch(part, window).len();
            *end = position;
        }
        position
    }

    /// The positions of `blocks`.
    #[inline]
    pub(crate) fn span(&self, slot: usize, blocks: &Range<usize>) -> Range<usize> {
        if self.table.is_empty() {
            let Slot { len, block_len } = self.slots[slot];
            len.min(blocks.start * block_len)..len.min(blocks.end * block_len)
        } else {
            let row = &self.table[slot * self.table_width..];
            row[blocks.start]..row[blocks.end]
        }
    }

    /// The longest run at the start of `blocks`, of a plan with parts. Empty blocks break no run.
    pub(crate) fn run(
        &self,
        schedule: &Schedule,
        shape: &Shape,
        window: usize,
        blocks: Range<usize>,
    ) -> Run {
        let mut packed = shape.stretch(schedule.parts[blocks.start], window);
        let mut next_block = blocks.start + 1;
        for &part in &schedule.parts[next_block..blocks.end] {
            match shape.stretch(part, window) {
                next if next.is_empty() => {}
                next if packed.is_empty() || next.start == packed.end => packed = next,
                _ => break,
            }
            next_block += 1;
        }
        let slot = window & (shape.open_windows - 1);
        let end = self.span(slot, &(blocks.start..next_block)).end;
        Run { end, packed_end: packed.end, next_block }
    }
}
