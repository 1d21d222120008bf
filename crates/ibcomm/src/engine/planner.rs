//! From a call to a cached schedule and its shape. All of it is a pure function of the call, the
//! layout and the shared settings, apart from where this rank keeps things.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use ibcomm_collectives::internal::{Aliasing, CostModel, Demand, Extent, Schedule, Shape, Widths};
use ibcomm_collectives::{Algorithm, Collective, Layout, Place, Plan};
use ibcomm_reduce::internal::{Kernel, in_standard_float_mode};
use ibcomm_reduce::{DataType, Op};
use ibcomm_transport::Stamp;

use crate::call::{Call, Content, Operation};
use crate::geometry::{Arguments, Geometry};
use crate::order::{Counts, ElementType, Operands};
use crate::{Error, Result};

/// The chunk, unless `IBCOMM_CHUNKSIZE` is set.
pub const DEFAULT_CHUNK_BYTES: usize = 512 << 10;
/// Bounds what a program that never repeats a call makes the caches hold, in words of counts.
const MOST_CACHED_WORDS: usize = 1 << 18;
const WORDS_PER_ROUTE: usize = 64;
const MOST_SCHEDULES: usize = 256;

/// The settings that shape plans. All ranks have the same.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct PlanOptions {
    pub(crate) forced: Option<Algorithm>,
    pub(crate) reproducible: bool,
    pub(crate) chunk_size: Option<usize>,
}

pub(super) struct Cached {
    pub(super) schedule: Schedule,
    /// Whether the links that a collective needs for it are open.
    pub(super) is_linked: AtomicBool,
}

/// All that is needed to run a plan, but for memory and links.
pub(super) struct Program {
    pub(super) cached: Arc<Cached>,
    pub(super) shape: Shape,
    pub(super) reduction: Option<(DataType, Op, Kernel)>,
    pub(super) widths: Widths,
    /// The elements of the whole array at which the input and the output start.
    pub(super) origins: [usize; 2],
    pub(super) may_lend: bool,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Key {
    operation: Operation,
    element: ElementType,
    bytes: [usize; 2],
    in_place: bool,
}

/// A collective that has been checked.
pub(super) struct Route {
    key: Key,
    /// Empty where they are even.
    counts: [Vec<usize>; 2],
    pub(super) call: Call,
    /// The call's stamp, but for its number.
    pub(super) stamp: Stamp,
    pub(super) algorithm: Algorithm,
    pub(super) program: Program,
    /// For an uneven alltoall, the offsets of the parts to send and then of those to receive.
    pub(super) pair_offsets: Option<Arc<[usize]>>,
}

impl Route {
    #[inline]
    fn is_for(&self, key: &Key, counts: Counts<'_>) -> bool {
        let [first, second] = &self.counts;
        self.key == *key
            && match counts {
                Counts::Even => first.is_empty(),
                Counts::Uneven(counts) => !first.is_empty() && first == counts,
                Counts::Pairs(sent, received) => {
                    !first.is_empty() && first == sent && second == received
                }
            }
    }
}

pub(super) struct Planner {
    rank: usize,
    layout: Arc<Layout>,
    model: CostModel,
    options: PlanOptions,
    schedules: HashMap<(Collective, Algorithm, Aliasing), Arc<Cached>>,
    /// A message's two ends. Their only peer is number zero.
    messages: [Arc<Cached>; 2],
    routes: HashMap<Key, Arc<Route>>,
    cached_words: usize,
    /// Loops repeat a few calls, so these spare most calls the hashing. A call takes its route out
    /// and brings it back, since counting references would wait for the links' stores.
    recent: [Option<Arc<Route>>; 4],
    oldest: usize,
}

fn cache(plan: &Plan, aliasing: Aliasing) -> Arc<Cached> {
    Arc::new(Cached { schedule: Schedule::new(plan, aliasing), is_linked: AtomicBool::new(false) })
}

impl Planner {
    pub(super) fn new(
        rank: usize,
        layout: Arc<Layout>,
        model: CostModel,
        options: PlanOptions,
    ) -> Self {
        let messages = [Plan::send, Plan::receive].map(|step| {
            let mut plan = Plan::new(1);
            step(&mut plan, 0, 0..1, Place::Output);
            cache(&plan, Aliasing { in_place: true, partials_in_output: false })
        });
        Self {
            rank,
            layout,
            model,
            options,
            schedules: HashMap::new(),
            messages,
            routes: HashMap::new(),
            cached_words: 0,
            recent: Default::default(),
            oldest: 0,
        }
    }

    /// The program that sends or receives one message.
    pub(super) fn message(&self, is_send: bool, bytes: usize, may_lend: bool) -> Program {
        let (window, chunk) = (bytes.max(1), self.chunk_bytes());
        Program {
            cached: self.messages[usize::from(!is_send)].clone(),
            shape: Shape { extent: Extent::Whole(bytes), window, chunk, open_windows: 1 },
            reduction: None,
            widths: Widths { element: 1, partial: 1 },
            origins: [0; 2],
            may_lend,
        }
    }

    /// The collective's route, or why it is refused.
    #[inline]
    pub(super) fn route(
        &mut self,
        operation: Operation,
        counts: Counts<'_>,
        operands: &Operands,
    ) -> Result<Arc<Route>> {
        let Operands { element, bytes, in_place, .. } = *operands;
        let key = Key { operation, element, bytes, in_place };
        match self.recent.iter_mut().find_map(|it| it.take_if(|route| route.is_for(&key, counts))) {
            Some(route) => Ok(route),
            None => self.look_up(key, counts, operands),
        }
    }

    /// Keeps the route of a call that has ended at hand.
    #[inline]
    pub(super) fn take_back(&mut self, route: Arc<Route>) {
        let free = self.recent.iter().position(Option::is_none).unwrap_or_else(|| {
            self.oldest = (self.oldest + 1) % self.recent.len();
            self.oldest
        });
        self.recent[free] = Some(route);
    }

    #[inline(never)]
    fn look_up(&mut self, key: Key, counts: Counts<'_>, operands: &Operands) -> Result<Arc<Route>> {
        Ok(match self.routes.get(&key).filter(|route| route.is_for(&key, counts)) {
            Some(route) => route.clone(),
            None => {
                let route = Arc::new(self.work_out(key, counts, operands)?);
                if self.cached_words > MOST_CACHED_WORDS || self.schedules.len() > MOST_SCHEDULES {
                    self.cached_words = 0;
                    self.routes.clear();
                    self.schedules.retain(|_, cached| Arc::strong_count(cached) > 1);
                }
                self.cached_words += WORDS_PER_ROUTE + 4 * route.counts[0].len();
                self.routes.insert(key, route.clone());
                route
            }
        })
    }

    fn chunk_bytes(&self) -> usize {
        self.options.chunk_size.unwrap_or(DEFAULT_CHUNK_BYTES)
    }

    /// Refuses elements that chunks would cut through.
    #[inline]
    pub(super) fn check_chunk(&self, content: Content) -> Result<()> {
        match (self.options.chunk_size, content.0) {
            (Some(chunk), Some(known)) if !chunk.is_multiple_of(known.size()) => {
                Err(Error::invalid(format_args!(
                    "IBCOMM_CHUNKSIZE={chunk} is not a multiple of the size of {known}"
                )))
            }
            _ => Ok(()),
        }
    }

    fn work_out(&mut self, key: Key, counts: Counts<'_>, operands: &Operands) -> Result<Route> {
        let (Key { operation, in_place, .. }, content) = (key, key.element.content);
        let (rank, ranks) = (self.rank, self.layout.ranks());
        self.check_chunk(content)?;
        let Geometry { collective, extent, origins, size, total_bytes } =
            Arguments { operation, counts, operands, rank, ranks }.geometry()?;
        let reduction = match operation.op().zip(content.0) {
            Some((op, known)) => Some((known, op, Kernel::new(known, op).map_err(Error::invalid)?)),
            None => None,
        };
        let widths = reduction.map_or(Widths { element: 1, partial: 1 }, |(known, ..)| Widths {
            element: known.size(),
            partial: known.partial_size(),
        });
        let demand = Demand {
            collective,
            bytes: total_bytes,
            widens: widths.partial > widths.element,
            is_even: counts == Counts::Even,
            chunk_bytes: self.chunk_bytes(),
        };
        let algorithm = self.choose(demand, reduction.is_some())?;
        let aliasing = Aliasing::of(collective, rank, in_place, demand.widens);
        let cached = self.schedules.entry((collective, algorithm, aliasing)).or_insert_with(|| {
            let plan = algorithm.plan(collective, rank, &self.layout);
            cache(&plan.expect("it was chosen for serving the collective"), aliasing)
        });
        let pair_offsets = match (&extent, counts) {
            (Extent::Uneven(offsets), Counts::Pairs(..)) => Some(offsets.clone()),
            _ => None,
        };
        let shape = Shape::new(collective, &cached.schedule, extent, widths, demand.chunk_bytes);
        let call = Call { operation, content, size };
        Ok(Route {
            key,
            counts: match counts {
                Counts::Even => Default::default(),
                Counts::Uneven(counts) => [counts.into(), Vec::new()],
                Counts::Pairs(sent, received) => [sent.into(), received.into()],
            },
            call,
            stamp: call.stamp(0),
            algorithm,
            program: Program {
                cached: cached.clone(),
                shape,
                reduction,
                widths,
                origins,
                may_lend: true,
            },
            pair_offsets,
        })
    }

    fn choose(&self, demand: Demand, reduces: bool) -> Result<Algorithm> {
        let Demand { collective, is_even, .. } = demand;
        let serves = |algorithm: &Algorithm| {
            algorithm.serves(collective) && (is_even || algorithm.serves_uneven(collective))
        };
        let keeps_order = |algorithm: Algorithm| {
            !(reduces && self.options.reproducible)
                || algorithm.folds_in_rank_order(collective, &self.layout)
        };
        match self.options.forced.filter(serves) {
            Some(forced) if keeps_order(forced) => Ok(forced),
            Some(forced) => Err(out_of_order(forced)),
            None => Ok(in_standard_float_mode(|| self.model.choose(demand, keeps_order))),
        }
    }
}

pub(crate) fn out_of_order(forced: Algorithm) -> Error {
    Error::invalid(format_args!(
        "IBCOMM_ALGORITHM={forced} does not reduce in rank order, as IBCOMM_REPRODUCIBLE=1 needs"
    ))
}
