//! The real pipeline on numbers, against a plain model. Buffers are exactly as long as a caller's.

use std::collections::{HashMap, VecDeque};
use std::convert::Infallible;
use std::ops::Range;

use ibcomm_collectives::Collective::{self, *};
use ibcomm_collectives::internal::{
    Action, Aliasing, Executor, Extent, Lane, Offsets, Pipeline, Progress, Schedule, Shape,
    Started, Widths, Work,
};
use ibcomm_collectives::{Algorithm, Layout, Place, Source};
use proptest::prelude::*;

use crate::support::{jobs, seeded};

type Fold = fn(u64, u64) -> u64;

/// Commutes but does not associate, as the sum of floats does.
fn rounding_sum(a: u64, b: u64) -> u64 {
    (a.wrapping_add(b) ^ (a & b).rotate_left(17)).wrapping_mul(0x9e37_79b9_7f4a_7c15)
}

/// What only a final reduction does to its result.
fn finish(sum: u64) -> u64 {
    !sum.rotate_left(1)
}

fn given(rank: usize, index: usize) -> u64 {
    rounding_sum((rank as u64 + 1) << 32, index as u64)
}

/// A call, as the plain model sees it.
struct Call {
    collective: Collective,
    ranks: usize,
    /// By rank, the offsets of its parts. One whole array is one part.
    offsets: Vec<Vec<usize>>,
    is_even: bool,
    fold: Fold,
}

impl Call {
    fn new(
        collective: Collective,
        ranks: usize,
        lens: &[usize],
        is_even: bool,
        fold: Fold,
    ) -> Self {
        let len = |index: usize| lens[if is_even { 0 } else { index % lens.len() }];
        let offsets_of = |rank: usize| {
            let lens: Vec<usize> = match collective {
                Allreduce | Broadcast(_) | Reduce(_) => vec![lens.iter().sum()],
                UnevenAlltoall => {
                    let sent = (0..ranks).map(|to| len(rank * ranks + to));
                    sent.chain((0..ranks).map(|from| len(from * ranks + rank))).collect()
                }
                _ => (0..ranks).map(len).collect(),
            };
            (0..=lens.len()).map(|part| lens[..part].iter().sum()).collect()
        };
        Self { collective, ranks, offsets: (0..ranks).map(offsets_of).collect(), is_even, fold }
    }

    fn parts(&self, rank: usize, parts: Range<usize>) -> Range<usize> {
        self.offsets[rank][parts.start]..self.offsets[rank][parts.end]
    }

    fn extent(&self, rank: usize) -> Extent {
        match self.collective {
            Allreduce | Broadcast(_) | Reduce(_) => Extent::Whole(self.offsets[rank][1]),
            _ if self.is_even => Extent::Even(self.offsets[rank][1]),
            _ => Extent::Uneven(self.offsets[rank].clone().into()),
        }
    }

    /// What the input and the output of `rank` hold of the packed array.
    fn buffers(&self, rank: usize) -> [Range<usize>; 2] {
        let (all, own) = (0..self.offsets[rank].len() - 1, rank..rank + 1);
        let on = |root| if rank == root { all.clone() } else { 0..0 };
        let parts = match self.collective {
            Broadcast(_) => [0..0, all],
            Reduce(root) => [all.clone(), on(root)],
            ReduceScatter => [all, own],
            Allgather => [own, all],
            UnevenAlltoall => [0..self.ranks, self.ranks..all.end],
            Gather(root) => [own, on(root)],
            Scatter(root) => [on(root), own],
            _ => [all.clone(), all],
        };
        parts.map(|parts| self.parts(rank, parts))
    }

    fn expected(&self, rank: usize) -> Vec<u64> {
        let [_, output] = self.buffers(rank);
        let part =
            |of: usize, part: usize| self.parts(of, part..part + 1).map(move |i| given(of, i));
        let sum = |index| (0..self.ranks).map(|of| given(of, index)).reduce(self.fold).unwrap();
        match self.collective {
            Gather(root) if rank != root => Vec::new(),
            Broadcast(root) | Scatter(root) => output.map(|index| given(root, index)).collect(),
            Allgather | Gather(_) => (0..self.ranks).flat_map(|of| part(of, of)).collect(),
            Alltoall | UnevenAlltoall => (0..self.ranks).flat_map(|of| part(of, rank)).collect(),
            _ => output.map(|index| finish(sum(index))).collect(),
        }
    }
}

/// One rank's memory.
struct Memory {
    aliasing: Aliasing,
    /// By place: the offsets that it holds, and their values. In place, the output holds both.
    held: [Range<usize>; 4],
    values: [Vec<u64>; 4],
}

impl Memory {
    fn new(call: &Call, rank: usize, schedule: &Schedule, shape: &Shape) -> Self {
        let scratch =
            |place| 0..usize::from(schedule.uses_scratch(place)) * shape.scratch_len(schedule);
        let [input, output] = call.buffers(rank);
        let held = [input.clone(), scratch(Place::Partial), output, scratch(Place::Transit)];
        let values = held.clone().map(|held| vec![0; held.end.max(input.end)]);
        let mut memory = Self { aliasing: schedule.aliasing(), held, values };
        let place = if call.collective == Broadcast(rank) { Place::Output } else { Place::Input };
        for (index, value) in memory.whole(place) {
            *value = given(rank, index);
        }
        memory
    }

    fn slice(&mut self, place: Place, at: Offsets, len: usize) -> &mut [u64] {
        let memory = self.aliasing.memory_of(place);
        let start =
            if matches!(memory, Place::Input | Place::Output) { at.first } else { at.scratch };
        let held = &self.held[if place == Place::Input { place } else { memory } as usize];
        assert!(held.start <= start && start + len <= held.end, "{place:?} has no {start}+{len}");
        &mut self.values[memory as usize][start..start + len]
    }

    fn whole(&mut self, place: Place) -> impl Iterator<Item = (usize, &mut u64)> {
        let held = self.held[place as usize].clone();
        held.clone().zip(self.slice(place, Offsets { first: held.start, scratch: 0 }, held.len()))
    }
}

/// The messages that a link holds, and how many it has delivered.
type Link = (VecDeque<Vec<u64>>, usize);

/// All ranks, on links that hold two messages. A send is done once it has been taken, if it may be.
struct World {
    fold: Fold,
    memories: Vec<Memory>,
    links: HashMap<(usize, usize), Link>,
    rank: usize,
}

impl World {
    fn take_in(&mut self, sources: &[Source], work: &Work<'_>) -> Option<Vec<u64>> {
        let mut len = work.len;
        for peer in sources.iter().filter_map(|source| source.peer) {
            let message = self.links.get(&(peer, self.rank))?.0.front()?;
            assert!((work.left.min(1)..=work.left).contains(&message.len()));
            len = len.min(message.len());
        }
        let operand = |source: &Source| match source.peer {
            None => self.memories[self.rank].slice(source.place, work.source, len).to_vec(),
            Some(peer) => {
                let (messages, delivered) = self.links.get_mut(&(peer, self.rank)).unwrap();
                let taken = messages[0].drain(..len).collect();
                *delivered += messages.pop_front_if(|rest| rest.is_empty()).iter().count();
                taken
            }
        };
        let fold = self.fold;
        sources
            .iter()
            .map(operand)
            .reduce(|a, b| a.iter().zip(b).map(|(&a, b)| fold(a, b)).collect())
    }
}

impl Executor for World {
    type Error = Infallible;

    fn start(&mut self, work: &Work<'_>) -> Result<Option<Started>, Infallible> {
        let (values, into) = match *work.action {
            Action::Send { to, from } => {
                let (messages, delivered) = self.links.entry((self.rank, to)).or_default();
                return Ok((messages.len() < 2).then(|| {
                    messages
                        .push_back(self.memories[self.rank].slice(from, work.at, work.len).into());
                    let ticket = if work.may_lend { *delivered + messages.len() } else { 0 };
                    Started { len: work.len, ticket: ticket as u64 }
                }));
            }
            Action::Receive { from, into } => {
                (self.take_in(&[Source::peer(from, into)], work), into)
            }
            Action::Copy { from, into, .. } => (self.take_in(&[Source::local(from)], work), into),
            Action::Reduce { ref sources, into: Place::Partial } => {
                (self.take_in(sources, work), Place::Partial)
            }
            Action::Reduce { ref sources, into } => (
                self.take_in(sources, work).map(|sums| sums.into_iter().map(finish).collect()),
                into,
            ),
        };
        Ok(values.map(|values| {
            self.memories[self.rank].slice(into, work.at, values.len()).copy_from_slice(&values);
            Started { len: values.len(), ticket: 0 }
        }))
    }

    fn is_done(&mut self, lane: Lane, ticket: u64) -> Result<bool, Infallible> {
        let Lane::To(peer) = lane else { unreachable!("only sends have tickets") };
        Ok(self.links[&(self.rank, peer)].1 as u64 >= ticket)
    }
}

/// What one rank does its own way: in place, its chunk, and its open windows as a power of two.
type Habits = (bool, usize, u32);

/// Runs `call` on `pipelines`, with chunks of `agreed_chunk` elements deciding the windows.
fn run(
    call: &Call,
    (algorithm, layout): (Algorithm, &Layout),
    (widens, agreed_chunk): (bool, usize),
    habits: &[Habits],
    pipelines: &mut [Pipeline],
) {
    let mut world = World { fold: call.fold, memories: Vec::new(), links: HashMap::new(), rank: 0 };
    let mut running = Vec::new();
    for (rank, pipeline) in pipelines.iter_mut().enumerate() {
        let (in_place, chunk, open) = habits[rank];
        let plan = algorithm.plan(call.collective, rank, layout).unwrap();
        let schedule = Schedule::new(&plan, Aliasing::of(call.collective, rank, in_place, widens));
        let widths = Widths { element: 1, partial: 1 + usize::from(widens) };
        let agreed =
            Shape::new(call.collective, &schedule, call.extent(rank), widths, agreed_chunk);
        let shape = Shape { chunk, open_windows: 1 << open, ..agreed };
        world.memories.push(Memory::new(call, rank, &schedule, &shape));
        pipeline.begin(&schedule, &shape);
        running.push((rank, schedule, shape, pipeline));
    }
    while !running.is_empty() {
        let mut moved = false;
        running.retain_mut(|(rank, schedule, shape, pipeline)| {
            world.rank = *rank;
            let Ok(progress) = pipeline.advance(schedule, shape, &mut world);
            moved |= progress != Progress::Stalled;
            progress != Progress::Finished
        });
        assert!(moved, "the ranks wait for ever");
    }
    assert!(world.links.values().all(|(messages, _)| messages.is_empty()));
    for (rank, memory) in world.memories.iter_mut().enumerate() {
        let output: Vec<u64> = memory.whole(Place::Output).map(|(_, value)| *value).collect();
        assert_eq!(output, call.expected(rank), "rank {rank}");
        let overwritten =
            if memory.aliasing.in_place { call.buffers(rank)[1].clone() } else { 0..0 };
        let mut kept = memory.whole(Place::Input).filter(|(index, _)| !overwritten.contains(index));
        assert!(kept.all(|(index, value)| *value == given(rank, index)), "rank {rank}'s input");
    }
}

const MOST_RANKS: usize = 11;

/// Lengths to take the parts' from, many of them zero, and whether to take only the first.
fn lengths() -> impl Strategy<Value = (Vec<usize>, bool)> {
    let len = prop_oneof![Just(0), 0..4usize, 0..60usize];
    (prop::collection::vec(len, 1..14), any::<bool>())
}

fn habits() -> impl Strategy<Value = Habits> {
    (any::<bool>(), prop_oneof![1..9usize, Just(999)], 0..3u32)
}

proptest! {
    #![proptest_config(seeded(2000))]

    #[test]
    fn every_form_computes_what_the_model_does(
        (collective, algorithm, layout) in jobs(MOST_RANKS),
        calls in [lengths(), lengths()],
        agreed in (any::<bool>(), 1..4usize),
        habits in prop::collection::vec(habits(), MOST_RANKS),
    ) {
        let ranks = layout.ranks();
        let is_in_order = algorithm.folds_in_rank_order(collective, &layout);
        let fold: Fold = if is_in_order { rounding_sum } else { u64::wrapping_add };
        // The second call finds the pipelines as the first left them.
        let mut pipelines: Vec<Pipeline> = (0..ranks).map(|_| Pipeline::default()).collect();
        for (lens, is_even) in calls {
            let is_even = is_even && collective != UnevenAlltoall;
            let is_even = is_even || !algorithm.serves_uneven(collective);
            let call = Call::new(collective, ranks, &lens, is_even, fold);
            run(&call, (algorithm, &layout), agreed, &habits, &mut pipelines);
        }
    }
}
