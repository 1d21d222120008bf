use std::collections::HashMap;
use std::convert::Infallible;

use ibcomm_collectives::internal::{
    Action, Aliasing, Executor, Extent, Lane, Pipeline, Progress, Schedule, Shape, Started, Widths,
    Work,
};
use ibcomm_collectives::{Algorithm, Collective, Layout, Place};

use crate::support::forms;

/// Links that buffer everything, and carry only lengths.
#[derive(Default)]
struct Counting {
    rank: usize,
    waiting: HashMap<(usize, usize), usize>,
    /// The first element of each of rank 0's sends.
    log: Vec<usize>,
}

impl Executor for Counting {
    type Error = Infallible;

    fn start(&mut self, work: &Work<'_>) -> Result<Option<Started>, Infallible> {
        let (senders, units) = match work.action {
            Action::Send { to, .. } => {
                *self.waiting.entry((self.rank, *to)).or_default() += work.len.max(1);
                self.log.extend((self.rank == 0).then_some(work.at.first));
                (vec![], 0)
            }
            Action::Receive { from, .. } => (vec![*from], work.len.max(1)),
            Action::Copy { .. } => (vec![], 0),
            Action::Reduce { sources, .. } => {
                (sources.iter().filter_map(|s| s.peer).collect(), work.len.max(1))
            }
        };
        if senders.iter().any(|&from| *self.waiting.entry((from, self.rank)).or_default() < units) {
            return Ok(None);
        }
        senders
            .iter()
            .for_each(|&from| *self.waiting.entry((from, self.rank)).or_default() -= units);
        Ok(Some(Started { len: work.len, ticket: 0 }))
    }

    fn is_done(&mut self, _: Lane, _: u64) -> Result<bool, Infallible> {
        Ok(true)
    }
}

fn schedule(
    (collective, algorithm): (Collective, Algorithm),
    rank: usize,
    layout: &Layout,
    in_place: bool,
) -> Schedule {
    let plan = algorithm.plan(collective, rank, layout).unwrap();
    Schedule::new(&plan, Aliasing::of(collective, rank, in_place, false))
}

/// Runs all ranks but `absent` until nothing moves, and returns how many finished.
fn run(
    form: (Collective, Algorithm),
    layout: &Layout,
    shape: &Shape,
    absent: Option<usize>,
    links: &mut Counting,
) -> usize {
    let begin = |rank| {
        let schedule = schedule(form, rank, layout, true);
        let mut pipeline = Pipeline::default();
        pipeline.begin(&schedule, shape);
        (rank, schedule, pipeline)
    };
    let mut running: Vec<_> =
        (0..layout.ranks()).filter(|&rank| Some(rank) != absent).map(begin).collect();
    let (present, mut moved) = (running.len(), true);
    while std::mem::take(&mut moved) {
        running.retain_mut(|(rank, schedule, pipeline)| {
            links.rank = *rank;
            let Ok(progress) = pipeline.advance(schedule, shape, links);
            moved |= progress != Progress::Stalled;
            progress != Progress::Finished
        });
    }
    present - running.len()
}

#[test]
fn nobody_leaves_a_short_or_empty_allreduce_before_everybody_has_come() {
    let across = [(2, 2), (3, 3), (5, 2)].map(|(hosts, seats)| Layout::uniform(hosts, seats, 1));
    let unequal = Layout::new([0, 1, 0, 2, 0, 1].map(|host| (host, 0)));
    for layout in (2..=12).map(Layout::one_host).chain(across).chain([unequal]) {
        for (&algorithm, count) in Algorithm::ALL.iter().flat_map(|it| [(it, 0), (it, 1)]) {
            let shape =
                Shape { extent: Extent::Whole(count), window: 64, chunk: 64, open_windows: 2 };
            let form = (Collective::Allreduce, algorithm);
            let finished = |absent| run(form, &layout, &shape, absent, &mut Counting::default());
            assert_eq!(finished(None), layout.ranks());
            for absent in 0..layout.ranks() {
                assert_eq!(finished(Some(absent)), 0, "{algorithm} without {absent} of {layout:?}");
            }
        }
    }
}

#[test]
fn counts_past_32_bits_are_covered_once_in_order() {
    let extent = Extent::Whole((5 << 32) + 3);
    let shape = Shape { extent, window: 1 << 32, chunk: 1 << 31, open_windows: 2 };
    let (form, mut links) = ((Collective::Allreduce, Algorithm::Doubling), Counting::default());
    assert_eq!(run(form, &Layout::one_host(2), &shape, None, &mut links), 2);
    assert_eq!(links.log, (0..=10).map(|half| half << 31).collect::<Vec<usize>>());
    assert!(links.waiting.values().all(|&units| units == 0));
}

#[test]
fn a_round_of_a_small_call_is_one_message() {
    let shape = Shape { extent: Extent::Even(2), window: 64, chunk: 64, open_windows: 2 };
    let circulant = [Collective::ReduceScatter, Collective::Allgather, Collective::Alltoall];
    let forms = circulant.map(|collective| (collective, Algorithm::Circulant));
    for form in forms.into_iter().chain([(Collective::Scatter(0), Algorithm::Doubling)]) {
        let mut links = Counting::default();
        assert_eq!(run(form, &Layout::one_host(13), &shape, None, &mut links), 13);
        assert_eq!(links.log.len(), 4, "{form:?}");
    }
}

#[test]
fn windows_are_the_same_on_every_rank_and_bound_the_scratch_memory() {
    let layout = Layout::uniform(3, 4, 2);
    for form @ (collective, algorithm) in forms(5) {
        let extent = match collective {
            Collective::UnevenAlltoall => continue,
            Collective::Allreduce | Collective::Broadcast(_) | Collective::Reduce(_) => {
                Extent::Whole(1 << 40)
            }
            _ => Extent::Even(1 << 40),
        };
        for (element, partial) in [(4, 4), (2, 4)] {
            let window = |rank: usize| {
                let plan = algorithm.plan(collective, rank, &layout).unwrap();
                let aliasing =
                    Aliasing::of(collective, rank, rank.is_multiple_of(2), element < partial);
                let (schedule, widths) =
                    (Schedule::new(&plan, aliasing), Widths { element, partial });
                let shape = Shape::new(collective, &schedule, extent.clone(), widths, 4 << 20);
                let bytes = shape.scratch_len(&schedule) * partial / shape.open_windows;
                let is_used = [Place::Partial, Place::Transit].map(|it| schedule.uses_scratch(it));
                assert!(bytes <= 16 << 20 || is_used == [false; 2], "{form:?}");
                shape.window
            };
            assert!((0..12).all(|rank| window(rank) == window(0)), "{form:?}");
        }
    }
}

#[test]
fn without_scratch_memory_a_block_is_eight_chunks() {
    let window = |form: (Collective, Algorithm), extent| {
        let schedule = schedule(form, 0, &Layout::one_host(100), true);
        Shape::new(form.0, &schedule, extent, Widths { element: 4, partial: 4 }, 4 << 20).window
    };
    assert_eq!(window((Collective::Allreduce, Algorithm::Ring), Extent::Whole(1)), 800 << 20);
    assert_eq!(window((Collective::Allgather, Algorithm::Ring), Extent::Even(1)), 8 << 20);
    assert_eq!(window((Collective::Alltoall, Algorithm::Direct), Extent::Even(1)), 8 << 20);
}
