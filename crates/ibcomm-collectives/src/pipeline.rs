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

/// Large blocks start at a multiple of this many elements, which is a whole number of cache lines.
const BLOCK_ALIGNMENT: usize = 64;

/// How a call is cut up, in elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Shape {
    /// The length of the call.
    pub count: usize,
    /// The length of a window, which is not zero. It decides block boundaries and the order of
    /// messages, so all ranks must agree on it.
    pub window: usize,
    /// The most that one piece of work may cover, which is not zero. Ranks may differ.
    pub chunk: usize,
    /// How many windows may be open at once: a power of two. Ranks may differ.
    pub open_windows: usize,
}

impl Shape {
    /// How many partial results the scratch memory must hold.
    pub fn scratch_len(&self) -> usize {
        self.count.min(self.window * self.open_windows)
    }
}

/// Elements of one step that may be worked on.
#[derive(Clone, Copy, Debug)]
pub struct Work<'a> {
    /// What to do.
    pub action: &'a Action,
    /// The first element's index in the call.
    pub first: usize,
    /// Its index in the scratch memory.
    pub scratch: usize,
    /// How many are ready. Zero only if the step is empty, which still takes one empty message.
    pub len: usize,
    /// How many the step has left in this window, ready or not.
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

#[derive(Clone, Copy, Default)]
struct Window {
    len: usize,
    block_len: usize,
    incomplete_steps: usize,
}

impl Window {
    #[inline]
    fn elements(&self, node: &Node) -> Range<usize> {
        let boundary = |block: usize| self.len.min(block * self.block_len);
        boundary(node.step.blocks.start)..boundary(node.step.blocks.end)
    }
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
    unfinished: VecDeque<Unfinished>,
}

/// The state of one call. It is reused, so a warm call allocates nothing.
#[derive(Default)]
pub struct Pipeline {
    /// The open windows by slot, and for each slot one cursor per step.
    windows: Vec<Window>,
    cursors: Vec<Cursor>,
    lanes: Vec<LaneState>,
    open: Range<usize>,
}

impl Pipeline {
    /// Starts a call. The other methods must be given the same schedule and shape.
    #[inline]
    pub fn begin(&mut self, schedule: &Schedule, shape: &Shape) {
        if self.lanes.len() < schedule.lanes.len() {
            self.lanes.resize_with(schedule.lanes.len(), LaneState::default);
        }
        for lane in &mut self.lanes[..schedule.lanes.len()] {
            (lane.window, lane.turn) = (0, 0);
            lane.unfinished.clear();
        }
        self.windows.clear();
        self.cursors.clear();
        self.open = 0..0;
        self.open_window(schedule, shape);
        self.slide(schedule, shape);
    }

    #[inline]
    fn open_window(&mut self, schedule: &Schedule, shape: &Shape) {
        let len = shape.window.min(shape.count - self.open.end * shape.window);
        let mut block_len = if schedule.blocks == 1 { len } else { len.div_ceil(schedule.blocks) };
        if block_len >= 16 * BLOCK_ALIGNMENT {
            block_len = block_len.next_multiple_of(BLOCK_ALIGNMENT);
        }
        let (slot, steps) = (self.open.end & (shape.open_windows - 1), schedule.nodes.len());
        let window = Window { len, block_len, incomplete_steps: steps };
        if slot == self.windows.len() {
            self.windows.push(window);
            self.cursors.resize((slot + 1) * steps, Cursor::default());
        } else {
            self.windows[slot] = window;
            self.cursors[slot * steps..][..steps].fill(Cursor::default());
        }
        self.open.end += 1;
    }

    /// Closes the windows that are complete, and opens as many as may be open.
    #[inline]
    fn slide(&mut self, schedule: &Schedule, shape: &Shape) {
        loop {
            let oldest = self.open.start & (shape.open_windows - 1);
            if self.open.len() < shape.open_windows && self.open.end * shape.window < shape.count {
                self.open_window(schedule, shape);
            } else if !self.open.is_empty() && self.windows[oldest].incomplete_steps == 0 {
                self.open.start += 1;
            } else {
                return;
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
            moved |= self.start_next(schedule, shape, index, executor)?;
            while let Some(&oldest) = self.lanes[index].unfinished.front()
                && (oldest.ticket == 0 || executor.is_done(lane, oldest.ticket)?)
            {
                self.lanes[index].unfinished.pop_front();
                self.finish(schedule, oldest);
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

    #[inline]
    fn start_next<E: Executor>(
        &mut self,
        schedule: &Schedule,
        shape: &Shape,
        lane: usize,
        executor: &mut E,
    ) -> Result<bool, E::Error> {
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
            return Ok(false);
        }
        let slot = window & (shape.open_windows - 1);
        let cursor = slot * schedule.nodes.len() + index;
        let elements = self.windows[slot].elements(node);
        let next = elements.start + self.cursors[cursor].started;
        let ready_end = match self.held_at(schedule, slot, node) {
            Some(limit) if limit <= next || elements.is_empty() => return Ok(false),
            Some(limit) => limit.min(elements.end),
            None => elements.end,
        };
        let work = Work {
            action: &node.step.action,
            first: window * shape.window + next,
            scratch: slot * shape.window + next,
            len: shape.chunk.min(ready_end - next),
            left: elements.end - next,
            may_lend: node.may_lend,
            is_read_later: node.is_read_later,
        };
        let Some(Started { len, ticket }) = executor.start(&work)? else { return Ok(false) };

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
                (state.window, state.turn) =
                    if wraps { (window + 1, 0) } else { (window, turn + 1) };
            }
        }
        Ok(true)
    }

    /// The element of the window that earlier steps keep `node` from passing, if there is one.
    #[inline]
    fn held_at(&self, schedule: &Schedule, slot: usize, node: &Node) -> Option<usize> {
        let window = &self.windows[slot];
        let limit = |&earlier: &usize| {
            let cursor = &self.cursors[slot * schedule.nodes.len() + earlier];
            if cursor.complete {
                return None;
            }
            let theirs = window.elements(&schedule.nodes[earlier]);
            let reached = theirs.start + cursor.done;
            // An empty step has passed nothing until its message has come or gone.
            (theirs.is_empty() || reached < window.elements(node).end).then_some(reached)
        };
        node.after.iter().filter_map(limit).min()
    }

    #[inline]
    fn finish(&mut self, schedule: &Schedule, work: Unfinished) {
        let cursor = &mut self.cursors[work.slot * schedule.nodes.len() + work.node];
        (cursor.done, cursor.complete) = (work.end, work.is_last);
        self.windows[work.slot].incomplete_steps -= usize::from(work.is_last);
    }
}
