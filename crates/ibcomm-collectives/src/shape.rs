//! How a call is cut into windows and chunks.

use std::ops::Range;
use std::sync::Arc;

use crate::Collective;
use crate::schedule::Schedule;

/// Large blocks start at a multiple of this many elements, which is a whole number of cache lines.
const BLOCK_ALIGNMENT: usize = 64;
/// Blocks shorter than this are not worth aligning.
const LARGE_BLOCK: usize = 16 * BLOCK_ALIGNMENT;
/// Enough for a step to overlap the next, and few enough for a block to stay in the cache.
const CHUNKS_PER_BLOCK: usize = 8;
/// Bounds a window's accumulators, and so the scratch memory.
const LARGEST_WINDOW_BYTES: usize = 16 << 20;
/// The next window fills the links while the last one drains.
pub(crate) const OPEN_WINDOWS: usize = 2;

/// The length of a call, in elements.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Extent {
    /// One array of this length, for a plan without parts.
    Whole(usize),
    /// Parts of this length each.
    Even(usize),
    /// The offset of each part in the packed array, and then the end of the last.
    Uneven(Arc<[usize]>),
}

impl Extent {
    /// The length that the windows must cover.
    #[inline]
    pub(crate) fn longest(&self) -> usize {
        match self {
            Self::Whole(len) | Self::Even(len) => *len,
            Self::Uneven(offsets) => longest_part(offsets),
        }
    }

    /// Where `part` lies in the packed array.
    #[inline]
    pub(crate) fn part(&self, part: usize) -> Range<usize> {
        match self {
            Self::Whole(len) | Self::Even(len) => part * len..(part + 1) * len,
            Self::Uneven(offsets) => offsets[part]..offsets[part + 1],
        }
    }
}

fn longest_part(offsets: &[usize]) -> usize {
    offsets.windows(2).map(|part| part[1] - part[0]).max().unwrap_or(0)
}

/// The bytes of an element and of a partial result. Both are 1 for data that is only moved.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[expect(missing_docs, reason = "described at the type")]
pub struct Widths {
    pub element: usize,
    pub partial: usize,
}

/// How a call is cut up, in elements.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Shape {
    /// The length of the call.
    pub extent: Extent,
    /// How much of the array, or of each part, a window covers, which is not zero. It decides block
    /// boundaries and the order of messages, so all ranks must agree on it.
    pub window: usize,
    /// The most that one piece of work may cover, which is not zero. Ranks may differ.
    pub chunk: usize,
    /// How many windows may be open at once: a power of two. Ranks may differ.
    pub open_windows: usize,
}

impl Shape {
    /// The shape of a call on host memory. Every rank gets the same windows, in place or not.
    pub fn new(
        collective: Collective,
        schedule: &Schedule,
        extent: Extent,
        widths: Widths,
        chunk_bytes: usize,
    ) -> Self {
        let chunk = (chunk_bytes / widths.element).max(1);
        let window = match collective {
            // No rank knows the others' lengths, so none could tell how many windows they have.
            Collective::UnevenAlltoall => extent.longest().max(1),
            _ => window(collective, schedule.blocks, schedule.is_scratch_free, widths, chunk),
        };
        Self { extent, window, chunk, open_windows: OPEN_WINDOWS }
    }

    /// How many elements each region of scratch memory that `schedule` uses must hold.
    #[inline]
    pub fn scratch_len(&self, schedule: &Schedule) -> usize {
        let open = self.window.saturating_mul(self.open_windows);
        match self.extent {
            Extent::Whole(len) => len.min(open),
            Extent::Even(len) => len.min(open) * schedule.blocks,
            Extent::Uneven(_) => {
                let slots = self.extent.longest().min(open).div_ceil(self.window);
                let first = schedule.parts.iter().map(|&part| self.stretch(part, 0).len());
                slots * first.sum::<usize>()
            }
        }
    }

    /// What `window` covers of `part`, in the packed array.
    #[inline]
    pub(crate) fn stretch(&self, part: usize, window: usize) -> Range<usize> {
        let part = self.extent.part(part);
        let start = part.end.min(part.start + window * self.window);
        start..start + self.window.min(part.end - start)
    }
}

/// The window of a plan over `blocks` blocks, from what all ranks agree on.
pub(crate) fn window(
    collective: Collective,
    blocks: usize,
    is_scratch_free: bool,
    widths: Widths,
    chunk: usize,
) -> usize {
    let may_need_scratch = match collective {
        Collective::Allreduce => widths.partial > widths.element,
        Collective::Broadcast(_) | Collective::Allgather => false,
        _ => true,
    };
    let most = match may_need_scratch && !is_scratch_free {
        true => LARGEST_WINDOW_BYTES / widths.partial,
        false => isize::MAX as usize,
    };
    let block = chunk.saturating_mul(CHUNKS_PER_BLOCK);
    if !collective.has_parts() {
        return block.saturating_mul(blocks).min(most);
    }
    let share = (most / blocks).max(1);
    block.min(if share >= LARGE_BLOCK { share - share % BLOCK_ALIGNMENT } else { share })
}

/// The length of each block but the last few, when `len` elements are cut into `blocks`.
#[inline]
pub(crate) fn share_len(len: usize, blocks: usize) -> usize {
    let share = if blocks == 1 { len } else { len.div_ceil(blocks) };
    if share >= LARGE_BLOCK { share.next_multiple_of(BLOCK_ALIGNMENT) } else { share }
}
