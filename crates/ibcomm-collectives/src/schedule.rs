//! A plan with the order that its steps really need.

use std::collections::HashMap;

use crate::plan::{Action, Step};
use crate::{Collective, Place, Plan};

/// A rank fans out if it sends to this many more ranks than it receives from.
const FAN_OUT: usize = 3;

/// Which places share memory on this rank. Other ranks may differ.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Aliasing {
    /// The input is the output, or the smaller of them is this rank's part of the other.
    pub in_place: bool,
    /// Partial results are kept in the output, which takes elements of the same width.
    pub partials_in_output: bool,
}

impl Aliasing {
    /// The aliasing of a call on `rank`. `widens` is for partial results wider than an element.
    pub fn of(collective: Collective, rank: usize, in_place: bool, widens: bool) -> Self {
        let has_whole_result =
            [Collective::Allreduce, Collective::Reduce(rank)].contains(&collective);
        Self {
            in_place: in_place && collective != Collective::UnevenAlltoall,
            partials_in_output: has_whole_result && !widens,
        }
    }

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
    /// Earlier steps that must be complete before this one starts, as one of the two shifts blocks.
    pub(crate) after_all_of: Vec<usize>,
    /// Whether it touches parts in the caller's memory, where they may lie apart.
    pub(crate) touches_parts: bool,
    pub(crate) may_lend: bool,
    pub(crate) is_read_later: bool,
}

/// A plan, ready to run.
#[derive(Debug)]
pub struct Schedule {
    pub(crate) blocks: usize,
    pub(crate) parts: Vec<usize>,
    pub(crate) is_scratch_free: bool,
    pub(crate) nodes: Vec<Node>,
    /// Each lane with its steps, in order.
    pub(crate) lanes: Vec<(Lane, Vec<usize>)>,
    peers: Vec<usize>,
    fans_out: bool,
    aliasing: Aliasing,
    /// By place, whether its own memory is written.
    is_written: [bool; 4],
}

/// Who has used one block of one memory.
#[derive(Clone, Default)]
struct History {
    writer: Option<usize>,
    readers: Vec<usize>,
}

impl Schedule {
    /// Works out what each step of a well-formed plan must wait for.
    pub fn new(plan: &Plan, aliasing: Aliasing) -> Self {
        let mut schedule = Self {
            blocks: plan.blocks,
            parts: plan.parts.clone(),
            is_scratch_free: plan.is_scratch_free,
            nodes: Vec::with_capacity(plan.steps.len()),
            lanes: Vec::new(),
            peers: Vec::new(),
            fans_out: false,
            aliasing,
            is_written: [false; 4],
        };
        let mut lane_indices = HashMap::new();
        let mut histories = vec![<[History; 4]>::default(); plan.blocks];
        for step in plan.steps.iter().filter(|step| !copies_onto_itself(step, aliasing)) {
            let turns = schedule.take_turns(step, &mut lane_indices);
            let hazards = schedule.find_hazards(step, &mut histories);
            let (after_all_of, after) = schedule.split_hazards(step, hazards);
            let mut places = step.reads().into_iter().map(|(place, _)| place).chain(step.writes());
            schedule.nodes.push(Node {
                step: step.clone(),
                turns,
                after,
                after_all_of,
                touches_parts: !plan.parts.is_empty()
                    && places.any(|place| !is_scratch(aliasing.memory_of(place))),
                may_lend: true,
                is_read_later: false,
            });
        }
        schedule.peers.sort_unstable();
        schedule.peers.dedup();
        let count = |is_it: fn(&Lane) -> bool| lane_indices.keys().filter(|it| is_it(it)).count();
        let (to, from) =
            (count(|it| matches!(it, Lane::To(_))), count(|it| matches!(it, Lane::From(_))));
        schedule.fans_out = to >= from + FAN_OUT;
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
            Action::Copy { .. } => Vec::new(),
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

    fn find_hazards(&mut self, step: &Step, histories: &mut [[History; 4]]) -> Vec<usize> {
        let this = self.nodes.len();
        let mut after = Vec::new();
        for (place, blocks) in step.reads() {
            let memory = self.aliasing.memory_of(place) as usize;
            for history in histories[blocks].iter_mut().map(|block| &mut block[memory]) {
                history.readers.push(this);
                if let Some(writer) = history.writer {
                    self.nodes[writer].is_read_later = true;
                    after.push(writer);
                }
            }
        }
        if let Some(memory) = step.writes().map(|place| self.aliasing.memory_of(place)) {
            self.is_written[memory as usize] = true;
            // Two ranks that each wait to overwrite what they lent the other would wait for ever.
            // A share of one array can only come back after the loan of it was read.
            let follows_loans =
                self.parts.is_empty() && matches!(step.action, Action::Receive { .. });
            for block in &mut histories[step.blocks.clone()] {
                let history = &mut block[memory as usize];
                after.extend(history.writer.replace(this));
                for reader in history.readers.drain(..).filter(|&reader| reader != this) {
                    self.nodes[reader].may_lend &= follows_loans;
                    after.push(reader);
                }
            }
        }
        after.sort_unstable();
        after.dedup();
        after
    }

    /// The earlier steps that `step` must wait for as a whole, and those that it can follow.
    fn split_hazards(&self, step: &Step, hazards: Vec<usize>) -> (Vec<usize>, Vec<usize>) {
        let shifts = |step: &Step| step.shifted_source().is_some();
        let (mut whole, followed): (Vec<_>, _) =
            hazards.into_iter().partition(|&node| shifts(step) || shifts(&self.nodes[node].step));
        // A lane completes its steps in order, so a send need only watch its last packing copy.
        whole.reverse();
        whole.dedup_by_key(|&mut node| self.nodes[node].turns[0].0);
        (whole, followed)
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

    /// Whether this rank feeds so many others that they would wait for its copies.
    #[inline]
    pub fn fans_out(&self) -> bool {
        self.fans_out
    }

    /// The aliasing that it was made for.
    #[inline]
    pub fn aliasing(&self) -> Aliasing {
        self.aliasing
    }

    /// Whether `place` needs a region of scratch memory, apart from that of any other place.
    #[inline]
    pub fn uses_scratch(&self, place: Place) -> bool {
        is_scratch(place) && self.is_written[place as usize]
    }
}

#[inline]
fn is_scratch(memory: Place) -> bool {
    matches!(memory, Place::Partial | Place::Transit)
}

fn copies_onto_itself(step: &Step, aliasing: Aliasing) -> bool {
    let Action::Copy { from, block, into } = step.action else { return false };
    block == step.blocks.start && aliasing.memory_of(from) == aliasing.memory_of(into)
}
