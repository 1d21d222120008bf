//! From a call to a cached schedule and its shape. All of it is a pure function of the call, the
//! roster and the shared settings, apart from where this rank keeps things.

use std::collections::HashMap;

use ibcomm_collectives::internal::{Aliasing, CostModel, Schedule, Shape};
use ibcomm_collectives::{Algorithm, Place, Plan};
use ibcomm_reduce::internal::Kernel;
use ibcomm_reduce::{DataType, Op};

use crate::call::{Call, Operation};
use crate::control::Channel;
use crate::startup::Job;
use crate::{Error, Result};

const DEFAULT_CHUNK_BYTES: usize = 512 << 10;
/// Enough for a step to overlap the next, and few enough for a block to stay in the cache.
const CHUNKS_PER_BLOCK: usize = 8;
/// Bounds a window's partial results, and so the scratch memory.
const LARGEST_WINDOW_BYTES: usize = 16 << 20;
/// The next window fills the links while the last one drains.
const HOST_OPEN_WINDOWS: usize = 2;
/// A point-to-point message up to this size is copied, so its sender need not wait.
const BUFFERED_MESSAGE_BYTES: usize = 32 << 10;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Pattern {
    Allreduce(Algorithm),
    Broadcast(Algorithm, usize),
    Send(usize),
    Receive(usize),
}

pub(super) struct Cached {
    pub(super) schedule: Schedule,
    /// Whether the links that it needs are open.
    pub(super) is_linked: bool,
}

/// A call that has been checked, with all that is needed to run it.
#[derive(Clone, Copy)]
pub(super) struct Route {
    pub(super) call: Call,
    pub(super) code: u64,
    pub(super) channel: Channel,
    pub(super) shape: Shape,
    pub(super) reduction: Option<(DataType, Op, Kernel)>,
    pub(super) may_lend: bool,
    in_place: bool,
    schedule: usize,
}

impl Route {
    /// The bytes of one element of the input, and of a partial result. Data that is only moved is
    /// moved as bytes.
    #[inline]
    pub(super) fn element_sizes(&self) -> (usize, usize) {
        self.reduction
            .map_or((1, 1), |(data_type, ..)| (data_type.size(), data_type.partial_size()))
    }
}

pub(crate) struct Planner {
    rank: usize,
    model: CostModel,
    forced: Option<Algorithm>,
    reproducible: bool,
    chunk_size: Option<usize>,
    schedules: Vec<Cached>,
    indices: HashMap<(Pattern, Aliasing), usize>,
    /// Loops repeat a few calls, so these spare most calls the cost model.
    recent: [Option<Route>; 4],
    oldest: usize,
}

impl Planner {
    pub(super) fn new(job: &Job) -> Self {
        Self {
            rank: job.rank,
            model: CostModel { ranks: job.size(), network: job.roster.network },
            forced: job.settings.algorithm,
            reproducible: job.settings.reproducible,
            chunk_size: job.settings.chunk_size,
            schedules: Vec::new(),
            indices: HashMap::new(),
            recent: [None; 4],
            oldest: 0,
        }
    }

    pub(crate) fn allreduce_algorithm(&self, bytes: usize, data_type: DataType) -> Algorithm {
        let allowed = |algorithm: Algorithm| {
            !self.reproducible || algorithm.folds_in_rank_order(self.model.ranks)
        };
        let widens = data_type.partial_size() > data_type.size();
        self.forced.unwrap_or_else(|| self.model.allreduce(bytes, widens, allowed))
    }

    /// The call's route and schedule, or why the call is refused.
    #[inline]
    pub(super) fn route(&mut self, call: Call, in_place: bool) -> Result<(&Route, &mut Cached)> {
        let is_it = |route: &Option<Route>| {
            route.as_ref().is_some_and(|r| r.call == call && r.in_place == in_place)
        };
        let index = match self.recent.iter().position(is_it) {
            Some(index) => index,
            None => {
                let index = self.oldest;
                self.recent[index] = Some(self.work_out(call, in_place)?);
                self.oldest = (index + 1) % self.recent.len();
                index
            }
        };
        let route = self.recent[index].as_ref().expect("it was just found or stored");
        Ok((route, &mut self.schedules[route.schedule]))
    }

    fn work_out(&mut self, call: Call, in_place: bool) -> Result<Route> {
        let chunk_bytes = self.chunk_size.unwrap_or(DEFAULT_CHUNK_BYTES);
        if let Some(data_type) =
            call.data_type.filter(|data_type| !chunk_bytes.is_multiple_of(data_type.size()))
        {
            let message = format!(
                "IBCOMM_CHUNKSIZE={chunk_bytes} is not a multiple of the size of {data_type}"
            );
            return Err(Error::invalid(message));
        }
        let reduction = match (call.operation, call.data_type) {
            (Operation::Allreduce(op), Some(data_type)) => {
                Some((data_type, op, Kernel::new(data_type, op).map_err(Error::invalid)?))
            }
            _ => None,
        };
        let (size, partial_size) = reduction
            .map_or((1, 1), |(data_type, ..)| (data_type.size(), data_type.partial_size()));
        let pattern = self.pattern(call, chunk_bytes)?;
        let schedule =
            self.schedule(pattern, Aliasing { in_place, partials_in_output: size == partial_size });
        let (blocks, chunk) = (self.schedules[schedule].schedule.blocks(), chunk_bytes / size);
        let window = chunk
            .saturating_mul(CHUNKS_PER_BLOCK * blocks)
            .min(LARGEST_WINDOW_BYTES / partial_size);
        let is_collective = call.operation.is_collective();
        Ok(Route {
            call,
            code: call.code(),
            channel: if is_collective { Channel::Collective } else { Channel::PointToPoint },
            shape: Shape {
                count: call.bytes / size,
                window,
                chunk,
                open_windows: HOST_OPEN_WINDOWS,
            },
            reduction,
            may_lend: is_collective || call.bytes > BUFFERED_MESSAGE_BYTES,
            in_place,
            schedule,
        })
    }

    fn pattern(&self, call: Call, chunk_bytes: usize) -> Result<Pattern> {
        let size = self.model.ranks;
        match call.operation {
            Operation::Broadcast { root: rank }
            | Operation::Send { to: rank }
            | Operation::Receive { from: rank }
                if rank >= size =>
            {
                Err(Error::invalid(format_args!("there is no rank {rank}: the job has {size}")))
            }
            Operation::Send { to: peer } | Operation::Receive { from: peer }
                if peer == self.rank =>
            {
                Err(Error::invalid(format_args!(
                    "rank {peer} cannot send to or receive from itself"
                )))
            }
            Operation::Send { to } => Ok(Pattern::Send(to)),
            Operation::Receive { from } => Ok(Pattern::Receive(from)),
            Operation::Broadcast { root } => {
                let forced = self.forced.filter(|algorithm| algorithm.broadcast(0, 1, 0).is_some());
                Ok(Pattern::Broadcast(
                    forced.unwrap_or_else(|| self.model.broadcast(call.bytes, chunk_bytes)),
                    root,
                ))
            }
            // An empty allreduce is a barrier: nobody leaves it before all have come.
            _ => Ok(Pattern::Allreduce(
                self.allreduce_algorithm(call.bytes, call.data_type.unwrap_or(DataType::U8)),
            )),
        }
    }

    fn schedule(&mut self, pattern: Pattern, aliasing: Aliasing) -> usize {
        *self.indices.entry((pattern, aliasing)).or_insert_with(|| {
            let (rank, ranks) = (self.rank, self.model.ranks);
            let mut plan = Plan::new(1);
            match pattern {
                Pattern::Allreduce(algorithm) => plan = algorithm.allreduce(rank, ranks),
                Pattern::Broadcast(algorithm, root) => {
                    plan = algorithm
                        .broadcast(rank, ranks, root)
                        .expect("it was chosen for having one")
                }
                Pattern::Send(to) => plan.send(to, 0..1, Place::Output),
                Pattern::Receive(from) => plan.receive(from, 0..1, Place::Output),
            }
            self.schedules
                .push(Cached { schedule: Schedule::new(&plan, aliasing), is_linked: false });
            self.schedules.len() - 1
        })
    }
}
