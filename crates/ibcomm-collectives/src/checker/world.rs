//! All ranks of one call, on links that hold one chunk.

use super::CheckError;
use super::links::{LARGEST_CHUNK, Links, Message};
use super::memory::{Memory, Stage, Word};
use super::symbols::Symbols;
use crate::pipeline::{Executor, Offsets, Pipeline, Progress, Started, Work};
use crate::plan::Action;
use crate::schedule::{Lane, Schedule};
use crate::shape::Shape;
use crate::{Collective, Place, Source};

pub(super) struct World<'a> {
    schedules: &'a [Schedule],
    shapes: &'a [Shape],
    lends: bool,
    symbols: Symbols,
    memory: Memory<'a>,
    links: &'a mut Links,
    /// By rank, whether any of its links has changed since its last turn.
    has_news: Vec<bool>,
    /// The rank whose turn it is.
    rank: usize,
}

fn advanced(at: Offsets, elements: usize) -> Offsets {
    Offsets { first: at.first + elements, scratch: at.scratch + elements }
}

impl<'a> World<'a> {
    pub(super) fn new(
        collective: Collective,
        schedules: &'a [Schedule],
        shapes: &'a [Shape],
        links: &'a mut Links,
        lends: bool,
    ) -> Self {
        Self {
            schedules,
            shapes,
            lends,
            symbols: Symbols::new(schedules.len()),
            memory: Memory::new(collective, schedules, shapes),
            links,
            has_news: vec![true; schedules.len()],
            rank: 0,
        }
    }

    pub(super) fn run(mut self) -> Result<(), CheckError> {
        let (schedules, shapes) = (self.schedules, self.shapes);
        let mut running = Vec::new();
        for (rank, schedule) in schedules.iter().enumerate() {
            let mut pipeline = Pipeline::default();
            pipeline.begin(schedule, &shapes[rank]);
            running.push((rank, Some(pipeline)));
        }
        while !running.is_empty() {
            let mut moved = false;
            for (rank, state) in &mut running {
                if !std::mem::take(&mut self.has_news[*rank]) {
                    continue;
                }
                self.rank = *rank;
                self.links.turn_to(*rank);
                while let Some(pipeline) = state {
                    match pipeline.advance(&schedules[*rank], &shapes[*rank], &mut self)? {
                        Progress::Stalled => break,
                        Progress::Moved => {}
                        Progress::Finished => *state = None,
                    }
                    moved = true;
                }
            }
            running.retain(|(_, state)| state.is_some());
            if !moved {
                let ranks = running.iter().map(|(rank, _)| *rank).collect();
                return Err(CheckError::Deadlock { ranks });
            }
        }
        if let Some(link) = self.links.unread() {
            return Err(CheckError::WrongMessage { from: link.from, to: link.to });
        }
        self.memory.check_results(&self.symbols)
    }

    fn send(
        &mut self,
        to: usize,
        place: Place,
        work: &Work<'_>,
    ) -> Result<Option<Started>, CheckError> {
        if self.links.outgoing(to).message.is_some() {
            return Ok(None);
        }
        let (lent, mut copied) = (self.lends && work.may_lend, [None; LARGEST_CHUNK]);
        for index in 0..work.len {
            let word = self.memory.read(self.rank, place, advanced(work.at, index))?;
            copied[work.len - 1 - index] = (!lent).then_some(word);
        }
        let message = Message { place, next: work.at, len: work.len, left: work.left, copied };
        self.has_news[to] = true;
        let link = self.links.outgoing(to);
        (link.message, link.sent) = (Some(message), link.sent + 1);
        Ok(Some(Started { len: work.len, ticket: if lent { link.sent } else { 0 } }))
    }

    /// Takes one element of the waiting message, or all of an empty one, if its place `fits`.
    fn take(
        &mut self,
        from: usize,
        work: &Work<'_>,
        fits: impl Fn(Place) -> bool,
    ) -> Result<Option<Word>, CheckError> {
        let to = self.rank;
        let waiting = self.links.incoming(from);
        let message = waiting.take().filter(|m| fits(m.place) && m.left == work.left);
        let message = message.ok_or(CheckError::WrongMessage { from, to })?;
        self.has_news[from] |= message.len <= 1;
        let Some(len) = message.len.checked_sub(1) else { return Ok(None) };
        let rest = Message { next: advanced(message.next, 1), len, left: work.left - 1, ..message };
        *waiting = (len > 0).then_some(rest);
        let lent = || self.memory.read(from, message.place, message.next);
        message.copied[len].map_or_else(lent, Ok).map(Some)
    }

    /// One element of this rank's, unless the step is empty.
    fn local(&self, place: Place, work: &Work<'_>) -> Result<Option<Word>, CheckError> {
        (work.len > 0).then(|| self.memory.read(self.rank, place, work.source)).transpose()
    }

    fn fold(
        &mut self,
        sources: &[Source],
        into: Place,
        work: &Work<'_>,
    ) -> Result<Option<Word>, CheckError> {
        let stage = if into == Place::Partial { Stage::Partial } else { Stage::Final };
        let mut result: Option<Word> = None;
        for source in sources {
            let operand = match source.peer {
                Some(peer) => self.take(peer, work, |place| place == source.place)?,
                None => self.local(source.place, work)?,
            };
            let Some(Word { element, mut symbol, .. }) = operand else { continue };
            if let Some(left) = result {
                if left.element != element {
                    return Err(CheckError::WrongElement { rank: self.rank });
                }
                symbol = self.symbols.combine(left.symbol, symbol);
            }
            result = Some(Word { stage, element, symbol });
        }
        Ok(result)
    }
}

impl Executor for World<'_> {
    type Error = CheckError;

    fn start(&mut self, work: &Work<'_>) -> Result<Option<Started>, CheckError> {
        let (word, into) = match *work.action {
            Action::Send { to, from } => return self.send(to, from, work),
            Action::Receive { from, .. } if self.links.incoming(from).is_none() => return Ok(None),
            Action::Receive { from, into } => {
                let is_as_wide = |place| (place == Place::Partial) == (into == Place::Partial);
                (self.take(from, work, is_as_wide)?, into)
            }
            Action::Reduce { ref sources, into } => {
                let mut peers = sources.iter().filter_map(|source| source.peer);
                if !peers.all(|peer| self.links.incoming(peer).is_some()) {
                    return Ok(None);
                }
                (self.fold(sources, into, work)?, into)
            }
            Action::Copy { from, into, .. } => (self.local(from, work)?, into),
        };
        if let Some(word) = word {
            self.memory.write(self.rank, into, work.at, word);
        }
        Ok(Some(Started { len: work.len.min(1), ticket: 0 }))
    }

    fn is_done(&mut self, lane: Lane, ticket: u64) -> Result<bool, CheckError> {
        let Lane::To(peer) = lane else { return Ok(true) };
        let link = self.links.outgoing(peer);
        Ok(link.sent > ticket || link.message.is_none())
    }
}
