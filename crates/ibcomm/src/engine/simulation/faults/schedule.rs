//! What a seed decides before the job starts: the cluster, each rank's program, and the faults.

use std::fmt;
use std::rc::Rc;

use fastrand::Rng;
use ibcomm_collectives::Algorithm;

use super::rank::LIVENESS;
use super::world::between;
use crate::call::Operation;
use crate::engine::simulation::intent::{Intent, has_data, suits};
use crate::engine::simulation::model::Model;
use crate::engine::simulation::{Cluster, collectives, has_parts};
use crate::{DataType, Op};

const MOST_RANKS: usize = 8;

/// Something that happens to a rank.
#[derive(Clone, Copy, Debug)]
pub(super) enum Mishap {
    Dies,
    Aborts,
    /// The whole process, for this long.
    Stops(f64),
    /// The application, for this long, while the control thread answers for it.
    Lags(f64),
    LosesLink {
        is_silent: bool,
    },
    /// It stops waiting for the others to close, and says goodbye.
    Drops,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Strike {
    pub(super) rank: usize,
    /// After this many calls, and this many passes of the next or else its end.
    pub(super) moment: (usize, u32),
    pub(super) mishap: Mishap,
}

#[derive(Clone, Copy)]
enum Kind {
    Suffers(fn(&mut Rng) -> Mishap),
    /// Makes another call of one, if it can.
    Differs(fn(&Intent, &mut Rng) -> Option<Intent>),
    Skips,
    Leaves,
}

const KINDS: [(&str, Kind); 16] = [
    ("dies", Kind::Suffers(|_| Mishap::Dies)),
    ("aborts", Kind::Suffers(|_| Mishap::Aborts)),
    ("stops for long", Kind::Suffers(|random| Mishap::Stops(LIVENESS * (1.01 + random.f64())))),
    ("stops briefly", Kind::Suffers(|random| Mishap::Stops(between(1e3, LIVENESS, random)))),
    ("is late", Kind::Suffers(|random| Mishap::Lags(2.0 * LIVENESS * random.f64()))),
    ("link breaks", Kind::Suffers(|_| Mishap::LosesLink { is_silent: false })),
    ("link is cut", Kind::Suffers(|_| Mishap::LosesLink { is_silent: true })),
    ("count, a little", Kind::Differs(nearby_count)),
    ("count, a lot", Kind::Differs(distant_count)),
    ("type", Kind::Differs(other_type)),
    ("op", Kind::Differs(other_op)),
    ("root", Kind::Differs(other_root)),
    ("collective", Kind::Differs(other_collective)),
    ("refused call", Kind::Differs(|intent, _| Some(bare(Operation::Refused, intent.ranks())))),
    ("skips a call", Kind::Skips),
    ("leaves early", Kind::Leaves),
];

fn bare(operation: Operation, ranks: usize) -> Intent {
    Intent::even(operation, DataType::U8, ranks, 0)
}

fn random_operation(ranks: usize, random: &mut Rng) -> Operation {
    let op = Op::ALL[random.usize(..Op::ALL.len())];
    let all = collectives(op, random.usize(..ranks));
    all.get(random.usize(..=all.len())).map_or(Operation::Barrier, |&(operation, _)| operation)
}

fn random_intent(ranks: usize, random: &mut Rng) -> Intent {
    let operation = random_operation(ranks, random);
    let longest = if has_parts(operation) { 24 } else { 160 } >> random.u8(..5);
    Intent::random(operation, ranks, longest, random)
}

fn nearby_count(intent: &Intent, random: &mut Rng) -> Option<Intent> {
    let (mut other, step) = (intent.clone(), if random.bool() { 1 } else { -1 });
    let (row, part) = (random.usize(..intent.ranks()), random.usize(..intent.counts[0].len()));
    for (sender, counts) in other.counts.iter_mut().enumerate() {
        for (index, count) in counts.iter_mut().enumerate() {
            if intent.is_even || (index == part && (sender == row || !intent.is_pairwise())) {
                *count = count.checked_add_signed(step)?;
            }
        }
    }
    has_data(intent.operation).then_some(other)
}

/// So large that `auto` may choose another algorithm.
fn distant_count(intent: &Intent, random: &mut Rng) -> Option<Intent> {
    let Intent { operation, data_type, ref counts, .. } = *intent;
    let len = random.usize(32 << 10..512 << 10) / data_type.size() / counts[0].len();
    Some(Intent::even(operation, data_type, intent.ranks(), len))
}

fn other_type(intent: &Intent, random: &mut Rng) -> Option<Intent> {
    let data_type = random.choice(DataType::ALL)?;
    let is_as_wide = has_data(intent.operation) && data_type.size() == intent.data_type.size();
    is_as_wide.then(|| Intent { data_type, ..intent.clone() })
}

/// With another operation that is the same collective.
fn varied(intent: &Intent, op: Op, root: usize) -> Option<Intent> {
    let operations = collectives(op, root).map(|(operation, _)| operation);
    let operation = operations.into_iter().find(|it| it.index() == intent.operation.index())?;
    Some(Intent { operation, ..intent.clone() })
}

fn other_op(intent: &Intent, random: &mut Rng) -> Option<Intent> {
    varied(intent, random.choice(Op::ALL)?, intent.operation.root().unwrap_or(0))
}

fn other_root(intent: &Intent, random: &mut Rng) -> Option<Intent> {
    varied(intent, intent.operation.op().unwrap_or(Op::Sum), random.usize(..intent.ranks()))
}

fn other_collective(intent: &Intent, random: &mut Rng) -> Option<Intent> {
    let operation = random_operation(intent.ranks(), random);
    let other = Intent::even(operation, intent.data_type, intent.ranks(), intent.counts[0][0]);
    (operation.index() != intent.operation.index()).then_some(other)
}

/// Puts a call into every program, and into some another call or none.
fn insert_mismatch(
    programs: &mut [Vec<Intent>],
    random: &mut Rng,
    differ: impl Fn(&Intent, &mut Rng) -> Option<Option<Intent>>,
) {
    let ranks = programs.len();
    let (usual, odd) = loop {
        let usual = random_intent(ranks, random);
        let is_valid = |odd: &Intent| *odd != usual && suits(odd.operation, odd.data_type);
        if let Some(odd) = differ(&usual, random).filter(|odd| odd.as_ref().is_none_or(is_valid)) {
            break (usual, odd);
        }
    };
    let (position, first) = (random.usize(..=programs[0].len()), random.usize(..ranks));
    let odd_ranks = if random.u8(..4) == 0 { random.usize(1..ranks) } else { 1 };
    for (rank, program) in programs.iter_mut().enumerate() {
        let is_odd = (first + rank) % ranks < odd_ranks;
        if let Some(intent) = if is_odd { odd.as_ref() } else { Some(&usual) } {
            program.insert(position.min(program.len()), intent.clone());
        }
    }
}

pub(super) struct Schedule {
    pub(super) kind: &'static str,
    pub(super) cluster: Cluster,
    pub(super) forced: Option<Algorithm>,
    pub(super) chunk_size: Option<usize>,
    /// Each rank's calls, and whether they are in place.
    programs: Vec<Vec<(Rc<Model>, bool)>>,
    /// In order of their moments.
    pub(super) strikes: Vec<Strike>,
    /// The index of the first call on which two ranks differ.
    pub(super) first_mismatch: Option<usize>,
    pub(super) seed_of_events: u64,
}

impl Schedule {
    pub(super) fn random(seed: u64) -> Self {
        let random = &mut Rng::with_seed(seed);
        let cluster = Cluster::random(2..=MOST_RANKS, random);
        let count = if random.u8(..4) == 0 { random.usize(2..=3) } else { 1 };
        let kinds: Vec<_> = (0..count).map(|_| KINDS[random.usize(..KINDS.len())]).collect();
        let (programs, strikes) = compose(cluster.ranks(), &kinds, random);
        let mut schedule = Self {
            kind: if count == 1 { kinds[0].0 } else { "several" },
            cluster,
            forced: random.choice(Algorithm::ALL).copied().filter(|_| random.bool()),
            chunk_size: random.choice([24, 64, 256]).filter(|_| random.bool()),
            programs: give_data(programs, random),
            strikes,
            first_mismatch: None,
            seed_of_events: random.u64(..),
        };
        let ranks = 0..schedule.cluster.ranks();
        let all_agree =
            |index| ranks.clone().all(|a| ranks.clone().all(|b| schedule.agree(a, b, index)));
        schedule.first_mismatch = (0..schedule.programs[0].len()).find(|&it| !all_agree(it));
        schedule
    }

    /// A call of `rank`, and whether it is in place.
    pub(super) fn call(&self, rank: usize, index: usize) -> (&Model, bool) {
        let (model, in_place) = &self.programs[rank][index];
        (model, *in_place)
    }

    /// Whether the program of `peer` has the call at `index` that `rank` expects of it.
    pub(super) fn agree(&self, rank: usize, peer: usize, index: usize) -> bool {
        let [mine, theirs] = [rank, peer].map(|rank| self.programs[rank].get(index));
        mine.zip(theirs).is_some_and(|((mine, _), (theirs, _))| {
            Rc::ptr_eq(mine, theirs) || mine.intent.expects(rank, &theirs.intent, peer)
        })
    }
}

/// Programs that end with a barrier and a close, unless a rank leaves early, and their mishaps.
fn compose(
    ranks: usize,
    kinds: &[(&str, Kind)],
    random: &mut Rng,
) -> (Vec<Vec<Intent>>, Vec<Strike>) {
    let common = (0..random.usize(1..=3)).map(|_| random_intent(ranks, random)).collect();
    let mut programs: Vec<Vec<_>> = vec![common; ranks];
    for (_, kind) in kinds {
        match kind {
            Kind::Differs(differ) => {
                insert_mismatch(&mut programs, random, |it, random| differ(it, random).map(Some));
            }
            Kind::Skips => insert_mismatch(&mut programs, random, |_, _| Some(None)),
            Kind::Suffers(_) | Kind::Leaves => {}
        }
    }
    programs.iter_mut().for_each(|program| program.push(bare(Operation::Barrier, ranks)));
    let mut strikes = Vec::new();
    for (_, kind) in kinds {
        let rank = random.usize(..ranks);
        let calls = random.usize(..programs[rank].len().max(1));
        let most_passes = 1 << random.u8(1..6);
        let moment = (calls, random.u32(..most_passes));
        match kind {
            Kind::Suffers(mishap) => strikes.push(Strike { rank, moment, mishap: mishap(random) }),
            Kind::Leaves => {
                programs[rank].truncate(calls);
                let moment = (calls, moment.1 + 1);
                strikes.extend(random.bool().then_some(Strike {
                    rank,
                    moment,
                    mishap: Mishap::Drops,
                }));
            }
            Kind::Differs(_) | Kind::Skips => {}
        }
    }
    programs.iter_mut().for_each(|program| program.push(bare(Operation::Close, ranks)));
    strikes.sort_by_key(|strike| strike.moment);
    (programs, strikes)
}

/// The data goes by a call's number, so a rank that has skipped a call which looks like the next
/// still has a right result.
fn give_data(programs: Vec<Vec<Intent>>, random: &mut Rng) -> Vec<Vec<(Rc<Model>, bool)>> {
    let longest = programs.iter().map(Vec::len).max().unwrap_or(0);
    let mut numbers: Vec<(u64, Vec<Rc<Model>>)> =
        (0..longest).map(|_| (random.u64(..), Vec::new())).collect();
    let mut calls = |program: Vec<Intent>| {
        let call = |(intent, (seed, models)): (Intent, &mut (u64, Vec<Rc<Model>>))| {
            let in_place = intent.is_in_place(random.bool());
            let known = models.iter().position(|model| model.intent == intent);
            let index = known.unwrap_or_else(|| {
                models.push(Rc::new(Model::new(intent, *seed)));
                models.len() - 1
            });
            (models[index].clone(), in_place)
        };
        program.into_iter().zip(&mut numbers).map(call).collect()
    };
    programs.into_iter().map(&mut calls).collect()
}

impl fmt::Display for Schedule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { kind, forced, chunk_size, strikes, .. } = self;
        write!(f, "  {kind}, by {forced:?} in chunks of {chunk_size:?}: {strikes:.0?}")?;
        for (rank, program) in self.programs.iter().enumerate() {
            write!(f, "\n  rank {rank} on host {}:", self.cluster.places[rank].0)?;
            for (model, in_place) in program {
                let is_notable = *in_place && has_data(model.intent.operation);
                write!(f, " {}{};", model.intent, if is_notable { " in place" } else { "" })?;
            }
        }
        Ok(())
    }
}
