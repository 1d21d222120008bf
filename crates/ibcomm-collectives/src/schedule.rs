//! A plan with the order that its steps really need.

use std::collections::HashMap;

use crate::plan::{Action, Step};
use crate::{Place, Plan};

/// Which places share memory on this rank. Other ranks may differ.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Aliasing {
    /// The input is the output.
    pub in_place: bool,
    /// Partial results are kept in the output, which takes elements of the same width.
    pub partials_in_output: bool,
}

impl Aliasing {
    /// The place whose memory holds `place`.
    #[inline]
    pub fn memory_of(self, place: Place) -> Place {
        match place {
            Place::Input if self.in_place => Place::Output,
            Place::Partial if self.partials_in_output => Place::Output,
            _ => place,
        }
    }
}

/// Something that steps must take turns on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Lane {
    /// The link to a rank.
    To(usize),
    /// The link from a rank.
    From(usize),
    /// Work that needs no link.
    Local,
}

#[derive(Debug)]
pub(crate) struct Node {
    pub(crate) step: Step,
    /// Its lanes, each with its turn there. The first lane starts it and tracks its work.
    pub(crate) turns: Vec<(usize, usize)>,
    /// Earlier steps that must be done with an element before this one touches it.
    pub(crate) after: Vec<usize>,
    pub(crate) may_lend: bool,
    pub(crate) is_read_later: bool,
}

/// A plan, ready to run.
#[derive(Debug)]
pub struct Schedule {
    pub(crate) blocks: usize,
    pub(crate) nodes: Vec<Node>,
    /// Each lane with its steps, in order.
    pub(crate) lanes: Vec<(Lane, Vec<usize>)>,
    peers: Vec<usize>,
    aliasing: Aliasing,
    needs_scratch: bool,
}

/// Who has used one block of one memory.
#[derive(Default)]
struct History {
    writer: Option<usize>,
    readers: Vec<usize>,
}

impl Schedule {
    /// Works out what each step of a well-formed plan must wait for.
    pub fn new(plan: &Plan, aliasing: Aliasing) -> Self {
        let mut schedule = Self {
            blocks: plan.blocks,
            nodes: Vec::with_capacity(plan.steps.len()),
            lanes: Vec::new(),
            peers: Vec::new(),
            aliasing,
            needs_scratch: false,
        };
        let (mut lane_indices, mut histories) = (HashMap::new(), HashMap::new());
        for step in &plan.steps {
            let turns = schedule.take_turns(step, &mut lane_indices);
            let after = schedule.find_hazards(step, &mut histories);
            let step = step.clone();
            schedule.nodes.push(Node { step, turns, after, may_lend: true, is_read_later: false });
        }
        schedule.peers.sort_unstable();
        schedule.peers.dedup();
        schedule
    }

    fn take_turns(
        &mut self,
        step: &Step,
        indices: &mut HashMap<Lane, usize>,
    ) -> Vec<(usize, usize)> {
        let mut lanes = match &step.action {
            Action::Send { to, .. } => vec![Lane::To(*to)],
            Action::Receive { from, .. } => vec![Lane::From(*from)],
            Action::Reduce { sources, .. } => {
                sources.iter().filter_map(|s| s.peer).map(Lane::From).collect()
            }
        };
        if lanes.is_empty() {
            lanes.push(Lane::Local);
        }
        let take_turn = |lane| {
            let index = *indices.entry(lane).or_insert_with(|| {
                self.lanes.push((lane, Vec::new()));
                if let Lane::To(peer) | Lane::From(peer) = lane {
                    self.peers.push(peer);
                }
                self.lanes.len() - 1
            });
            let steps = &mut self.lanes[index].1;
            steps.push(self.nodes.len());
            (index, steps.len() - 1)
        };
        lanes.into_iter().map(take_turn).collect()
    }

    fn find_hazards(
        &mut self,
        step: &Step,
        histories: &mut HashMap<(Place, usize), History>,
    ) -> Vec<usize> {
        let this = self.nodes.len();
        let mut after = Vec::new();
        for memory in step.reads().into_iter().map(|place| self.aliasing.memory_of(place)) {
            for block in step.blocks.clone() {
                let history = histories.entry((memory, block)).or_default();
                history.readers.push(this);
                if let Some(writer) = history.writer {
                    self.nodes[writer].is_read_later = true;
                    after.push(writer);
                }
            }
        }
        if let Some(memory) = step.writes().map(|place| self.aliasing.memory_of(place)) {
            self.needs_scratch |= memory == Place::Partial;
            for block in step.blocks.clone() {
                let history = histories.entry((memory, block)).or_default();
                after.extend(history.writer.replace(this));
                for reader in history.readers.drain(..).filter(|&reader| reader != this) {
                    // Two ranks that each reduce into what they lent the other would wait for ever.
                    self.nodes[reader].may_lend &= !matches!(step.action, Action::Reduce { .. });
                    after.push(reader);
                }
            }
        }
        after.sort_unstable();
        after.dedup();
        after
    }

    /// The number of blocks.
    pub fn blocks(&self) -> usize {
        self.blocks
    }

    /// The ranks that this one talks to.
    #[inline]
    pub fn peers(&self) -> &[usize] {
        &self.peers
    }

    /// The aliasing that it was made for.
    #[inline]
    pub fn aliasing(&self) -> Aliasing {
        self.aliasing
    }

    /// Whether partial results need memory of their own.
    #[inline]
    pub fn needs_scratch(&self) -> bool {
        self.needs_scratch
    }
}
