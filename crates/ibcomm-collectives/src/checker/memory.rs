//! The memory of all ranks, which holds symbols.

use super::symbols::{Symbol, Symbols};
use super::{CheckError, goal};
use crate::pipeline::Offsets;
use crate::schedule::{Aliasing, Schedule};
use crate::shape::Shape;
use crate::{Collective, Place};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Stage {
    Given,
    Partial,
    Final,
}

/// What a word of memory holds.
#[derive(Clone, Copy)]
pub(super) struct Word {
    pub(super) stage: Stage,
    /// The index of the inputs' element that it was made from.
    pub(super) element: usize,
    pub(super) symbol: Symbol,
}

pub(super) struct Memory<'a> {
    collective: Collective,
    shapes: &'a [Shape],
    /// By rank, then by place. The input and the output have room for all parts.
    words: Vec<(Aliasing, [Vec<Option<Word>>; 4])>,
}

impl<'a> Memory<'a> {
    /// The memory at the start of a call.
    pub(super) fn new(collective: Collective, schedules: &[Schedule], shapes: &'a [Shape]) -> Self {
        let mut memory = Self { collective, shapes, words: Vec::new() };
        for (rank, (schedule, shape)) in schedules.iter().zip(shapes).enumerate() {
            let packed = shape.extent.part(memory.parts() - 1).end;
            let scratch =
                |place| usize::from(schedule.uses_scratch(place)) * shape.scratch_len(schedule);
            let lens = [packed, scratch(Place::Partial), packed, scratch(Place::Transit)];
            memory.words.push((schedule.aliasing(), lens.map(|len| vec![None; len])));
            for part in 0..memory.parts() {
                let Some(place) = goal::start(collective, rank, shapes.len(), part) else {
                    continue;
                };
                for element in shape.extent.part(part) {
                    let word = Word { stage: Stage::Given, element, symbol: rank };
                    memory.write(rank, place, Offsets { first: element, scratch: 0 }, word);
                }
            }
        }
        memory
    }

    fn parts(&self) -> usize {
        goal::parts(self.collective, self.shapes.len()).max(1)
    }

    fn index(&self, rank: usize, place: Place, at: Offsets) -> (usize, usize) {
        match self.words[rank].0.memory_of(place) {
            memory @ (Place::Partial | Place::Transit) => (memory as usize, at.scratch),
            memory => (memory as usize, at.first),
        }
    }

    pub(super) fn read(&self, rank: usize, place: Place, at: Offsets) -> Result<Word, CheckError> {
        let (memory, index) = self.index(rank, place, at);
        let belongs = |word: &Word| match place {
            Place::Input => word.stage == Stage::Given,
            _ => (word.stage == Stage::Partial) == (place == Place::Partial),
        };
        let word = self.words[rank].1[memory].get(index).copied().flatten();
        word.filter(belongs).ok_or(CheckError::StaleRead { rank, place })
    }

    pub(super) fn write(&mut self, rank: usize, place: Place, at: Offsets, word: Word) {
        let (memory, index) = self.index(rank, place, at);
        self.words[rank].1[memory][index] = Some(word);
    }

    /// Checks every output at the end of a call.
    pub(super) fn check_results(&self, symbols: &Symbols) -> Result<(), CheckError> {
        let (collective, ranks) = (self.collective, self.shapes.len());
        // By element, the first reduction that passed.
        let mut passed = vec![None; self.words.first().map_or(0, |(_, words)| words[0].len())];
        let outputs = (0..ranks).flat_map(|rank| (0..self.parts()).map(move |part| (rank, part)));
        for (rank, part) in outputs {
            if !goal::has(collective, rank, ranks, Place::Output, part) {
                continue;
            }
            let (giver, given) = goal::origin(collective, rank, ranks, part);
            let elements = self.shapes[giver.unwrap_or(rank)].extent.part(given);
            for (first, element) in self.shapes[rank].extent.part(part).zip(elements) {
                let word = self.read(rank, Place::Output, Offsets { first, scratch: 0 })?;
                if word.element != element || giver.is_some_and(|giver| giver != word.symbol) {
                    return Err(CheckError::WrongElement { rank });
                } else if giver.is_some() {
                    continue;
                } else if word.stage != Stage::Final {
                    return Err(CheckError::StaleRead { rank, place: Place::Output });
                } else if passed[element] == Some(word.symbol) {
                    continue;
                }
                let mut counts = symbols.contributions(word.symbol).into_iter().enumerate();
                if let Some((contributor, times)) = counts.find(|&(_, times)| times != 1) {
                    return Err(CheckError::Contribution { rank, contributor, times });
                } else if passed[element].replace(word.symbol).is_some() {
                    return Err(CheckError::Association { rank });
                }
            }
        }
        Ok(())
    }
}
