use std::collections::HashMap;
use std::convert::Infallible;

use ibcomm_collectives::Algorithm;
use ibcomm_collectives::internal::{
    Action, Aliasing, Executor, Lane, Pipeline, Progress, Schedule, Shape, Started, Work,
};

const IN_PLACE: Aliasing = Aliasing { in_place: true, partials_in_output: true };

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
                self.log.extend((self.rank == 0).then_some(work.first));
                (vec![], 0)
            }
            Action::Receive { from, .. } => (vec![*from], work.len.max(1)),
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

/// Runs all ranks but `absent` until nothing moves, and returns how many finished.
fn run(
    algorithm: Algorithm,
    ranks: usize,
    shape: Shape,
    absent: Option<usize>,
    links: &mut Counting,
) -> usize {
    let begin = |rank| {
        let schedule = Schedule::new(&algorithm.allreduce(rank, ranks), IN_PLACE);
        let mut pipeline = Pipeline::default();
        pipeline.begin(&schedule, &shape);
        (rank, schedule, pipeline)
    };
    let mut running: Vec<_> = (0..ranks).filter(|&rank| Some(rank) != absent).map(begin).collect();
    let (present, mut moved) = (running.len(), true);
    while std::mem::take(&mut moved) {
        running.retain_mut(|(rank, schedule, pipeline)| {
            links.rank = *rank;
            let Ok(progress) = pipeline.advance(schedule, &shape, links);
            moved |= progress != Progress::Stalled;
            progress != Progress::Finished
        });
    }
    present - running.len()
}

#[test]
fn nobody_leaves_a_short_or_empty_call_before_everybody_has_come() {
    for &algorithm in Algorithm::ALL {
        for (ranks, count) in (2..=12).flat_map(|ranks| [(ranks, 0), (ranks, 1)]) {
            let shape = Shape { count, window: 64, chunk: 64, open_windows: 2 };
            assert_eq!(run(algorithm, ranks, shape, None, &mut Counting::default()), ranks);
            for absent in 0..ranks {
                let finished = run(algorithm, ranks, shape, Some(absent), &mut Counting::default());
                assert_eq!(finished, 0, "{algorithm}, {ranks} ranks without {absent}");
            }
        }
    }
}

#[test]
fn counts_past_32_bits_are_covered_once_in_order() {
    let shape = Shape { count: (5 << 32) + 3, window: 1 << 32, chunk: 1 << 31, open_windows: 2 };
    let mut links = Counting::default();
    assert_eq!(run(Algorithm::Doubling, 2, shape, None, &mut links), 2);
    assert_eq!(links.log, (0..=10).map(|half| half << 31).collect::<Vec<usize>>());
    assert!(links.waiting.values().all(|&units| units == 0));
}
