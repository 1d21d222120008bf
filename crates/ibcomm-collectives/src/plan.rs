//! The vocabulary of steps.

use std::ops::Range;

/// One of a rank's four copies of a block. A transfer is marked by the place that it comes from.
///
/// The engine may keep several places in the same memory, so a plan must not read a block from
/// one place after it has written that block to a later one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Place {
    /// The caller's contribution. Never written.
    Input,
    /// A reduction over some of the ranks. For 16-bit floats it is twice as wide as the others.
    Partial,
    /// The result.
    Output,
    /// Scratch memory with the width of an element: blocks on their way through this rank, and
    /// results that it has no output for. It never shares memory with another place.
    Transit,
}

/// One operand of a reduction.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Source {
    /// The rank that sends it, unless it is this rank's own.
    pub peer: Option<usize>,
    /// Where that rank has it.
    pub place: Place,
}

impl Source {
    /// This rank's own blocks.
    pub fn local(place: Place) -> Self {
        Self { peer: None, place }
    }

    /// The blocks that `rank` sends next.
    pub fn peer(rank: usize, place: Place) -> Self {
        Self { peer: Some(rank), place }
    }
}

/// What a [`Step`] does.
#[derive(Clone, Debug, PartialEq, Eq)]
#[expect(missing_docs, reason = "described at the methods of `Plan`")]
pub enum Action {
    Send { to: usize, from: Place },
    Receive { from: usize, into: Place },
    Reduce { sources: Vec<Source>, into: Place },
    Copy { from: Place, block: usize, into: Place },
}

/// An action on consecutive blocks.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Step {
    /// Which blocks.
    pub blocks: Range<usize>,
    /// What is done to them.
    pub action: Action,
}

impl Step {
    /// What the step reads on this rank.
    pub(crate) fn reads(&self) -> Vec<(Place, Range<usize>)> {
        match self.action {
            Action::Send { from, .. } => vec![(from, self.blocks.clone())],
            Action::Receive { .. } => Vec::new(),
            Action::Reduce { ref sources, .. } => {
                let local = sources.iter().filter(|source| source.peer.is_none());
                local.map(|source| (source.place, self.blocks.clone())).collect()
            }
            Action::Copy { from, block, .. } => vec![(from, block..block.saturating_add(1))],
        }
    }

    /// The block that it copies from, if that is not the one that it copies to.
    #[inline]
    pub(crate) fn shifted_source(&self) -> Option<usize> {
        match self.action {
            Action::Copy { block, .. } if block != self.blocks.start => Some(block),
            _ => None,
        }
    }

    pub(crate) fn writes(&self) -> Option<Place> {
        match self.action {
            Action::Send { .. } => None,
            Action::Receive { into, .. }
            | Action::Reduce { into, .. }
            | Action::Copy { into, .. } => Some(into),
        }
    }
}

/// One rank's part in a collective.
///
/// The steps mean what they would if they ran one after the other over links that buffer
/// everything. The engine overlaps them wherever that changes nothing. Each send must be as long as
/// the step that takes it in.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Plan {
    pub(crate) blocks: usize,
    /// The part that each block stands for, or nothing if the blocks are shares of one array.
    pub(crate) parts: Vec<usize>,
    pub(crate) steps: Vec<Step>,
    /// Whether it is known that no rank's plan has partial results or blocks in transit.
    pub(crate) is_scratch_free: bool,
}

impl Plan {
    /// An empty plan that cuts one array into `blocks` equal blocks, as many on every rank.
    pub fn new(blocks: usize) -> Self {
        Self { blocks, parts: Vec::new(), steps: Vec::new(), is_scratch_free: false }
    }

    /// An empty plan for a [`Collective`](crate::Collective) with parts, from the part that each
    /// block stands for. Ranks may order them differently, but must have as many.
    ///
    /// Where several blocks name one part, only the first is that part of the input and the output.
    /// The others are room of its length in scratch memory.
    pub fn over_parts(parts: impl IntoIterator<Item = usize>) -> Self {
        let parts: Vec<usize> = parts.into_iter().collect();
        Self { blocks: parts.len(), parts, ..Self::new(0) }
    }

    /// Sends blocks to rank `to`.
    pub fn send(&mut self, to: usize, blocks: Range<usize>, from: Place) {
        self.steps.push(Step { blocks, action: Action::Send { to, from } });
    }

    /// Stores the blocks that rank `from` sends next. They must be partial results on both ranks,
    /// or on neither.
    pub fn receive(&mut self, from: usize, blocks: Range<usize>, into: Place) {
        self.steps.push(Step { blocks, action: Action::Receive { from, into } });
    }

    /// Folds `sources` from the left, in one pass. A fold into any place but [`Place::Partial`] is
    /// final: it is rounded, and divided for an average.
    pub fn reduce(
        &mut self,
        blocks: Range<usize>,
        sources: impl IntoIterator<Item = Source>,
        into: Place,
    ) {
        let sources = sources.into_iter().collect();
        self.steps.push(Step { blocks, action: Action::Reduce { sources, into } });
    }

    /// Copies block `source` of `from` to block `target` of `into`, which must be as long. Neither
    /// may be a partial result.
    pub fn copy(&mut self, source: usize, from: Place, target: usize, into: Place) {
        let action = Action::Copy { from, block: source, into };
        self.steps.push(Step { blocks: target..target.saturating_add(1), action });
    }

    /// The number of blocks.
    #[doc(hidden)]
    pub fn blocks(&self) -> usize {
        self.blocks
    }

    /// The steps.
    #[doc(hidden)]
    pub fn steps(&self) -> &[Step] {
        &self.steps
    }

    /// The steps, for tests that break them.
    #[doc(hidden)]
    pub fn steps_mut(&mut self) -> &mut Vec<Step> {
        &mut self.steps
    }
}
