//! Decides which elements of which step may be worked on now.
//!
//! A call is cut into windows, and the plan runs once on each. Every step advances from its first
//! element to its last, as far as the steps that it depends on have got, so steps overlap chunk by
//! chunk. A link carries windows in order, and within a window the steps in order. The oldest
//! window therefore never waits for a later one, however many are open.

use std::collections::VecDeque;
use std::ops::Range;

use crate::plan::Action;
use crate::schedule::{Lane, Node, Schedule};
use crate::shape::Shape;
use crate::windows::{Run, Windows};

/// A send waits until this many elements are ready, or a chunk, or all that it has left. Otherwise
/// a small step would take a message for each of the steps that feed it.
pub(crate) const SHORTEST_PIECE: usize = 8192;

/// Where an element is. Each offset means something only for the places that the action names.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Offsets {
    /// Its index in the whole array, or in the packed array of all parts.
    pub first: usize,
    /// Its index in either region of scratch memory.
    pub scratch: usize,
}

/// Elements of one step that may be worked on.
#[derive(Clone, Copy, Debug)]
pub struct Work<'a> {
    /// What to do.
    pub action: &'a Action,
    /// Where the first element is.
    pub at: Offsets,
    /// Where a copy takes it from.
    pub source: Offsets,
    /// How many are ready and contiguous: no more may be touched, even by a receive. Zero only if
    /// the step is empty, which still takes one empty message.
    pub len: usize,
    /// How many the step has left in this window, ready or not. No message for it is longer, but
    /// one may be longer than `len`, and is then taken in pieces.
    pub left: usize,
    /// Whether a send may stay unfinished until its receiver has taken the data.
    pub may_lend: bool,
    /// Whether a later step reads what this one writes.
    pub is_read_later: bool,
}

/// The part of some [`Work`] that was taken on.
#[derive(Clone, Copy, Debug)]
pub struct Started {
    /// How many elements, from the first.
    pub len: usize,
    /// What to ask [`Executor::is_done`] about, or zero if it is done already.
    pub ticket: u64,
}

/// Does the work, on some kind of memory. No method blocks.
pub trait Executor {
    /// Why work failed.
    type Error;

    /// Starts on `work`, or returns `None` to be asked again.
    fn start(&mut self, work: &Work<'_>) -> Result<Option<Started>, Self::Error>;

    /// Whether the oldest unfinished work on `lane`, which got `ticket`, is done.
    fn is_done(&mut self, lane: Lane, ticket: u64) -> Result<bool, Self::Error>;
}

/// The outcome of one pass over the lanes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Progress {
    /// The call is complete.
    Finished,
    /// Something started or ended.
    Moved,
    /// Everything is waiting.
    Stalled,
}

/// How far one step has got in one window, in elements from the step's start.
#[derive(Clone, Copy, Default)]
struct Cursor {
    started: usize,
    done: usize,
    complete: bool,
}

#[derive(Clone, Copy)]
struct Unfinished {
    ticket: u64,
    slot: usize,
    node: usize,
    end: usize,
    is_last: bool,
}

#[derive(Default)]
struct LaneState {
    window: usize,
    turn: usize,
    /// The [`Pipeline::epoch`] in which the step was last found to wait for other steps.
    held_in: u64,
    /// With parts, the run that the step is in, so that a stalled step need not find it again.
    run: Option<Run>,
    unfinished: VecDeque<Unfinished>,
}

/// The state of one call. It is reused, so a warm call allocates nothing.
#[derive(Default)]
pub struct Pipeline {
    windows: Windows,
    /// For each window's slot, how many steps are incomplete, and one cursor per step.
    incomplete: Vec<usize>,
    cursors: Vec<Cursor>,
    lanes: Vec<LaneState>,
    open: Range<usize>,
    /// Counts whatever may free a step. A pass spends one comparison on a lane that is still held.
    epoch: u64,
}

impl Pipeline {
    /// Starts a call. The other methods must be given the same schedule and shape.
    #[inline]
    pub fn begin(&mut self, schedule: &Schedule, shape: &Shape) {
        if self.lanes.len() < schedule.lanes.len() {
            self.lanes.resize_with(schedule.lanes.len(), LaneState::default);
        }
        for lane in &mut self.lanes[..schedule.lanes.len()] {
            (lane.window, lane.turn, lane.run) = (0, 0, None);
            lane.unfinished.clear();
        }
        self.windows.begin(shape);
        self.open = 0..0;
        self.open_window(schedule, shape);
        if schedule.nodes.is_empty() {
            self.open.start = 1;
        } else if self.windows.reach(shape, 1) {
            self.open_later_windows(schedule, shape);
        }
    }

    // In `begin` most of it folds away, which a small call notices.
    #[inline(always)]
    fn open_window(&mut self, schedule: &Schedule, shape: &Shape) {
        let (slot, steps) = (self.open.end & (shape.open_windows - 1), schedule.nodes.len());
        self.windows.open(schedule, shape, self.open.end, slot);
        if self.incomplete.len() <= slot || self.cursors.len() < (slot + 1) * steps {
            self.make_room(slot, steps);
        }
        self.incomplete[slot] = steps;
        self.cursors[slot * steps..][..steps].fill(Cursor::default());
        self.open.end += 1;
        self.epoch += 1;
    }

    #[cold]
    fn make_room(&mut self, slot: usize, steps: usize) {
        self.incomplete.resize(self.incomplete.len().max(slot + 1), 0);
        self.cursors.resize(self.cursors.len().max((slot + 1) * steps), Cursor::default());
    }

    /// Opens as many windows as may be open.
    #[inline(never)]
    fn open_later_windows(&mut self, schedule: &Schedule, shape: &Shape) {
        while self.open.len() < shape.open_windows && self.windows.reach(shape, self.open.end) {
            self.open_window(schedule, shape);
        }
    }

    /// Closes the windows that are complete, and opens others in their slots.
    #[inline]
    fn slide(&mut self, schedule: &Schedule, shape: &Shape) {
        while !self.open.is_empty()
            && self.incomplete[self.open.start & (shape.open_windows - 1)] == 0
        {
            self.open.start += 1;
            if self.windows.reach(shape, self.open.end) {
                self.open_later_windows(schedule, shape);
            }
        }
    }

    /// Gives every lane one chance to finish work and to start more.
    #[inline]
    pub fn advance<E: Executor>(
        &mut self,
        schedule: &Schedule,
        shape: &Shape,
        executor: &mut E,
    ) -> Result<Progress, E::Error> {
        let mut moved = false;
        for (index, &(lane, _)) in schedule.lanes.iter().enumerate() {
            // Packing takes many small copies, which must not cost a pass each.
            while self.lanes[index].held_in != self.epoch
                && let Some(is_last) = self.start_next(schedule, shape, index, executor)?
            {
                moved = true;
                if !is_last || lane != Lane::Local {
                    break;
                }
            }
            while let Some(&oldest) = self.lanes[index].unfinished.front()
                && (oldest.ticket == 0 || executor.is_done(lane, oldest.ticket)?)
            {
                self.lanes[index].unfinished.pop_front();
                self.finish(schedule, oldest);
                self.epoch += 1;
                moved = true;
            }
        }
        if moved {
            self.slide(schedule, shape);
        }
        Ok(match moved {
            _ if self.open.is_empty() => Progress::Finished,
            true => Progress::Moved,
            false => Progress::Stalled,
        })
    }

    /// Starts work on `lane` if it can, and says whether that was the last of its step.
    #[inline]
    fn start_next<E: Executor>(
        &mut self,
        schedule: &Schedule,
        shape: &Shape,
        lane: usize,
        executor: &mut E,
    ) -> Result<Option<bool>, E::Error> {
        let LaneState { window, turn, .. } = self.lanes[lane];
        let index = schedule.lanes[lane].1[turn];
        let node = &schedule.nodes[index];
        let is_its_turn = |&(lane, turn): &(usize, usize)| {
            self.lanes[lane].window == window && self.lanes[lane].turn == turn
        };
        if window >= self.open.end
            || node.turns[0].0 != lane
            || !node.turns[1..].iter().all(is_its_turn)
        {
            return Ok(self.hold(lane));
        }
        let slot = window & (shape.open_windows - 1);
        let cursor = slot * schedule.nodes.len() + index;
        let elements = self.windows.span(slot, &node.step.blocks);
        let next = elements.start + self.cursors[cursor].started;
        let fewest = || match node.step.action {
            Action::Send { .. } => SHORTEST_PIECE.min(shape.chunk).min(elements.end - next),
            _ => 1,
        };
        let mut ready_end = match self.held_at(schedule, slot, node, &elements) {
            Some(limit) if elements.is_empty() || limit < next + fewest() => {
                return Ok(self.hold(lane));
            }
            Some(limit) => limit.min(elements.end),
            None => elements.end,
        };
        let scratch = slot * self.windows.scratch_stride + next;
        let mut at = Offsets { first: window * shape.window + next, scratch };
        if node.touches_parts {
            let run = self.run_at(schedule, shape, lane, node, next);
            at.first = run.packed_end - (run.end - next);
            ready_end = ready_end.min(run.end);
        }
        let source = match node.step.shifted_source() {
            Some(block) => self.offsets(schedule, shape, window, block, next - elements.start),
            None => at,
        };
        let work = Work {
            action: &node.step.action,
            at,
            source,
            len: shape.chunk.min(ready_end - next),
            left: elements.end - next,
            may_lend: node.may_lend,
            is_read_later: node.is_read_later,
        };
        let Some(Started { len, ticket }) = executor.start(&work)? else { return Ok(None) };

        self.epoch += 1;
        self.cursors[cursor].started += len;
        let (end, is_last) = (self.cursors[cursor].started, len == work.left);
        let started = Unfinished { ticket, slot, node: index, end, is_last };
        if ticket == 0 && self.lanes[lane].unfinished.is_empty() {
            self.finish(schedule, started);
        } else {
            self.lanes[lane].unfinished.push_back(started);
        }
        if is_last {
            for &(lane, turn) in &node.turns {
                let state = &mut self.lanes[lane];
                let wraps = turn + 1 == schedule.lanes[lane].1.len();
                state.run = None;
                (state.window, state.turn) =
                    if wraps { (window + 1, 0) } else { (window, turn + 1) };
            }
        }
        Ok(Some(is_last))
    }

    /// Starts nothing on `lane` until something else has moved.
    #[inline]
    fn hold(&mut self, lane: usize) -> Option<bool> {
        self.lanes[lane].held_in = self.epoch;
        None
    }

    /// The run that holds `position`, which the step of `lane` has got to.
    fn run_at(
        &mut self,
        schedule: &Schedule,
        shape: &Shape,
        lane: usize,
        node: &Node,
        position: usize,
    ) -> Run {
        let (state, blocks) = (&mut self.lanes[lane], &node.step.blocks);
        let start = match state.run {
            Some(run) if position < run.end || run.next_block == blocks.end => return run,
            Some(run) => run.next_block,
            None => blocks.start,
        };
        *state.run.insert(self.windows.run(schedule, shape, state.window, start..blocks.end))
    }

    /// Where element `index` of `block` is.
    fn offsets(
        &self,
        schedule: &Schedule,
        shape: &Shape,
        window: usize,
        block: usize,
        index: usize,
    ) -> Offsets {
        let slot = window & (shape.open_windows - 1);
        let position = self.windows.span(slot, &(block..block + 1)).start + index;
        let first = match schedule.parts.get(block) {
            Some(&part) => shape.stretch(part, window).start + index,
            None => window * shape.window + position,
        };
        Offsets { first, scratch: slot * self.windows.scratch_stride + position }
    }

    /// The position that earlier steps keep `node`, which spans `elements`, from passing, if any.
    #[inline(always)]
    fn held_at(
        &self,
        schedule: &Schedule,
        slot: usize,
        node: &Node,
        elements: &Range<usize>,
    ) -> Option<usize> {
        if node.after.is_empty() && node.after_all_of.is_empty() {
            return None;
        }
        let cursor = |earlier: usize| &self.cursors[slot * schedule.nodes.len() + earlier];
        if !node.after_all_of.iter().all(|&earlier| cursor(earlier).complete) {
            return Some(0);
        }
        let limit = |&earlier: &usize| {
            let cursor = cursor(earlier);
            if cursor.complete {
                return None;
            }
            let theirs = self.windows.span(slot, &schedule.nodes[earlier].step.blocks);
            let reached = theirs.start + cursor.done;
            // An empty step has passed nothing until its message has come or gone.
            (theirs.is_empty() || reached < elements.end).then_some(reached)
        };
        node.after.iter().filter_map(limit).min()
    }

    #[inline]
    fn finish(&mut self, schedule: &Schedule, work: Unfinished) {
        let cursor = &mut self.cursors[work.slot * schedule.nodes.len() + work.node];
        (cursor.done, cursor.complete) = (work.end, work.is_last);
        self.incomplete[work.slot] -= usize::from(work.is_last);
    }
}
