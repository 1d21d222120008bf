//! All ranks of one call, with symbols for memory.

use super::symbols::{Symbol, Symbols};
use super::{CheckError, Collective};
use crate::Place;
use crate::pipeline::{Executor, Pipeline, Progress, Shape, Started, Work};
use crate::plan::Action;
use crate::schedule::{Lane, Schedule};

const OPEN_WINDOWS: usize = 2;

#[derive(Clone, Copy)]
pub(super) struct Conditions {
    pub(super) count: usize,
    pub(super) window: usize,
    pub(super) lend: bool,
}

/// What a word of memory holds, and which element of which place that is meant to be.
#[derive(Clone, Copy)]
struct Word {
    place: Place,
    element: usize,
    symbol: Symbol,
}

#[derive(Clone, Copy)]
struct Position {
    element: usize,
    scratch: usize,
}

/// The one message that a link holds. A loan is read only when it is received.
#[derive(Clone, Copy)]
struct Message {
    place: Place,
    next: Position,
    len: usize,
    /// The symbols still to come, last first, unless they are lent.
    copied: Option<[Symbol; 2]>,
}

#[derive(Clone, Copy, Default)]
struct Link {
    message: Option<Message>,
    sent: u64,
}

pub(super) struct World<'a> {
    collective: Collective,
    schedules: &'a [Schedule],
    conditions: Conditions,
    symbols: Symbols,
    /// By rank, then by place.
    memory: Vec<[Vec<Option<Word>>; 3]>,
    /// By sender, then by the receiver's index among its peers.
    links: Vec<Vec<Link>>,
    /// The rank whose turn it is.
    rank: usize,
}

impl<'a> World<'a> {
    pub(super) fn new(
        collective: Collective,
        schedules: &'a [Schedule],
        conditions: Conditions,
    ) -> Self {
        let empty = || std::array::from_fn(|_| vec![None; conditions.count]);
        let mut world = Self {
            collective,
            schedules,
            conditions,
            symbols: Symbols::new(schedules.len()),
            memory: schedules.iter().map(|_| empty()).collect(),
            links: schedules.iter().map(|s| vec![Link::default(); s.peers().len()]).collect(),
            rank: 0,
        };
        let (contributors, place) = match collective {
            Collective::Allreduce => (0..schedules.len(), Place::Input),
            Collective::Broadcast(root) => (root..root + 1, Place::Output),
        };
        for rank in contributors {
            for element in 0..conditions.count {
                world.write(rank, place, Position { element, scratch: 0 }, rank);
            }
        }
        world
    }

    pub(super) fn run(mut self) -> Result<(), CheckError> {
        let Conditions { count, window, .. } = self.conditions;
        // Ranks differ in the size of their chunks, as they do on mixed links.
        let shape = |rank: usize| Shape {
            count,
            window,
            chunk: 1 + rank % 3 / 2,
            open_windows: OPEN_WINDOWS,
        };
        let mut running = Vec::new();
        for (rank, schedule) in self.schedules.iter().enumerate() {
            let mut pipeline = Pipeline::default();
            pipeline.begin(schedule, &shape(rank));
            running.push((rank, Some(pipeline)));
        }
        while !running.is_empty() {
            let mut moved = false;
            for (rank, state) in &mut running {
                self.rank = *rank;
                while let Some(pipeline) = state {
                    match pipeline.advance(&self.schedules[*rank], &shape(*rank), &mut self)? {
                        Progress::Stalled => break,
                        Progress::Moved => {}
                        Progress::Finished => *state = None,
                    }
                    moved = true;
                }
            }
            running.retain(|(_, state)| state.is_some());
            if !moved {
                return Err(CheckError::Deadlock {
                    ranks: running.iter().map(|(rank, _)| *rank).collect(),
                });
            }
        }
        (0..count).try_for_each(|element| self.check_result(Position { element, scratch: 0 }))
    }

    fn check_result(&mut self, at: Position) -> Result<(), CheckError> {
        let mut first = None;
        for rank in 0..self.schedules.len() {
            let result = self.read(rank, Place::Output, at)?;
            if first == Some(result) {
                continue;
            }
            for (contributor, times) in self.symbols.contributions(result).into_iter().enumerate() {
                let is_due = [Collective::Allreduce, Collective::Broadcast(contributor)]
                    .contains(&self.collective);
                if times != usize::from(is_due) {
                    return Err(CheckError::Contribution { rank, contributor, times });
                }
            }
            if first.replace(result).is_some() {
                return Err(CheckError::Association { rank });
            }
        }
        Ok(())
    }

    fn word(&mut self, rank: usize, place: Place, at: Position) -> &mut Option<Word> {
        let memory = self.schedules[rank].aliasing().memory_of(place);
        let index = if memory == Place::Partial { at.scratch } else { at.element };
        &mut self.memory[rank][memory as usize][index]
    }

    fn read(&mut self, rank: usize, place: Place, at: Position) -> Result<Symbol, CheckError> {
        let word = self
            .word(rank, place, at)
            .filter(|word| (word.place, word.element) == (place, at.element));
        word.map(|word| word.symbol).ok_or(CheckError::StaleRead { rank, place })
    }

    fn write(&mut self, rank: usize, place: Place, at: Position, symbol: Symbol) {
        *self.word(rank, place, at) = Some(Word { place, element: at.element, symbol });
    }

    fn link(&mut self, from: usize, to: usize) -> Option<&mut Link> {
        let index = self.schedules[from].peers().binary_search(&to).ok()?;
        Some(&mut self.links[from][index])
    }

    fn has_message(&mut self, from: usize, to: usize) -> bool {
        self.link(from, to).is_some_and(|link| link.message.is_some())
    }

    fn send(
        &mut self,
        to: usize,
        place: Place,
        work: &Work<'_>,
    ) -> Result<Option<Started>, CheckError> {
        if self.has_message(self.rank, to) {
            return Ok(None);
        }
        let at = |offset| Position { element: work.first + offset, scratch: work.scratch + offset };
        let mut symbols = [0; 2];
        for offset in 0..work.len {
            symbols[work.len - 1 - offset] = self.read(self.rank, place, at(offset))?;
        }
        let lent = self.conditions.lend && work.may_lend;
        let message =
            Message { place, next: at(0), len: work.len, copied: (!lent).then_some(symbols) };
        Ok(self.link(self.rank, to).map(|link| {
            *link = Link { message: Some(message), sent: link.sent + 1 };
            Started { len: work.len, ticket: if lent { link.sent } else { 0 } }
        }))
    }

    /// Takes one element of the waiting message, or all of an empty one.
    fn take(
        &mut self,
        from: usize,
        place: Place,
        work: &Work<'_>,
    ) -> Result<Option<Symbol>, CheckError> {
        let fits = |message: &Message| {
            (message.place, message.next.element) == (place, work.first)
                && (work.left.min(1)..=work.left).contains(&message.len)
        };
        let to = self.rank;
        let Some(link) = self.link(from, to) else { return Ok(None) };
        let message =
            link.message.take().filter(fits).ok_or(CheckError::WrongMessage { from, to })?;
        let Some(len) = message.len.checked_sub(1) else { return Ok(None) };
        let next =
            Position { element: message.next.element + 1, scratch: message.next.scratch + 1 };
        link.message = (len > 0).then_some(Message { next, len, ..message });
        match message.copied {
            Some(symbols) => Ok(Some(symbols[len])),
            None => self.read(from, place, message.next).map(Some),
        }
    }
}

impl Executor for World<'_> {
    type Error = CheckError;

    fn start(&mut self, work: &Work<'_>) -> Result<Option<Started>, CheckError> {
        let received;
        let (sources, into) = match *work.action {
            Action::Send { to, from } => return self.send(to, from, work),
            Action::Receive { from, into } => {
                received = [crate::Source::peer(from, into)];
                (&received[..], into)
            }
            Action::Reduce { ref sources, into } => (&sources[..], into),
        };
        if !sources
            .iter()
            .filter_map(|source| source.peer)
            .all(|peer| self.has_message(peer, self.rank))
        {
            return Ok(None);
        }
        let at = Position { element: work.first, scratch: work.scratch };
        let mut result = None;
        for source in sources {
            let operand = match source.peer {
                Some(peer) => self.take(peer, source.place, work)?,
                None if work.len == 0 => None,
                None => Some(self.read(self.rank, source.place, at)?),
            };
            result = result.into_iter().chain(operand).reduce(|a, b| self.symbols.combine(a, b));
        }
        if let Some(symbol) = result {
            self.write(self.rank, into, at, symbol);
        }
        Ok(Some(Started { len: work.len.min(1), ticket: 0 }))
    }

    fn is_done(&mut self, lane: Lane, ticket: u64) -> Result<bool, CheckError> {
        let Lane::To(peer) = lane else { return Ok(true) };
        Ok(self
            .link(self.rank, peer)
            .is_none_or(|link| link.sent > ticket || link.message.is_none()))
    }
}
