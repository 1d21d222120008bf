//! The vocabulary of steps.

use std::ops::Range;

/// One of a rank's three copies of a block. A transfer is marked by the place that it comes from.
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
    /// The places on this rank that the step reads.
    pub(crate) fn reads(&self) -> Vec<Place> {
        match &self.action {
            Action::Send { from, .. } => vec![*from],
            Action::Receive { .. } => Vec::new(),
            Action::Reduce { sources, .. } => {
                sources.iter().filter(|s| s.peer.is_none()).map(|s| s.place).collect()
            }
        }
    }

    pub(crate) fn writes(&self) -> Option<Place> {
        match self.action {
            Action::Send { .. } => None,
            Action::Receive { into, .. } | Action::Reduce { into, .. } => Some(into),
        }
    }
}

/// One rank's part in a collective.
///
/// The data is cut into equal blocks. The steps mean what they would if they ran one after the
/// other over links that buffer everything. The engine overlaps them wherever that changes nothing.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Plan {
    pub(crate) blocks: usize,
    pub(crate) steps: Vec<Step>,
}

impl Plan {
    /// An empty plan over `blocks` blocks, which must be the same on every rank.
    pub fn new(blocks: usize) -> Self {
        Self { blocks, steps: Vec::new() }
    }

    /// Sends blocks to rank `to`.
    pub fn send(&mut self, to: usize, blocks: Range<usize>, from: Place) {
        self.steps.push(Step { blocks, action: Action::Send { to, from } });
    }

    /// Stores the blocks that rank `from` sends next, in the place that they came from.
    pub fn receive(&mut self, from: usize, blocks: Range<usize>, into: Place) {
        self.steps.push(Step { blocks, action: Action::Receive { from, into } });
    }

    /// Folds `sources` from the left, in one pass. A fold into [`Place::Output`] is final: it is
    /// rounded, and divided for an average.
    pub fn reduce(
        &mut self,
        blocks: Range<usize>,
        sources: impl IntoIterator<Item = Source>,
        into: Place,
    ) {
        let sources = sources.into_iter().collect();
        self.steps.push(Step { blocks, action: Action::Reduce { sources, into } });
    }

    /// The number of blocks and the steps.
    #[doc(hidden)]
    pub fn parts(&self) -> (usize, &[Step]) {
        (self.blocks, &self.steps)
    }
}
