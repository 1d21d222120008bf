//! Times every algorithm of a collective, and compares the one that `auto` takes with the best.

use ibcomm_collectives::Algorithm;
use ibcomm_transport::internal::Fabric;

use super::weightless::Weightless;
use super::{Cluster, Stop, collectives, has_parts, run};
use crate::call::{Content, Operation};
use crate::engine::planner::Planner;
use crate::order::{Counts, ElementType, Memory, Operands};
use crate::{DataType, Error, Op, Result};

/// An algorithm is abandoned once it has taken this many times as long as the best so far.
const PATIENCE: f64 = 1.25;

/// One collective on one cluster. Calls are out of place, and the root is rank 0.
pub struct Sweep<'a> {
    cluster: &'a Cluster,
    operation: Operation,
    data_type: DataType,
    seed: u64,
    auto: Planner,
    /// Every rank's planner for each algorithm. They keep their plans from one size to the next.
    forced: Vec<(Algorithm, Vec<Planner>)>,
}

/// The times at one size.
#[derive(Debug)]
pub struct Row {
    /// The size of the whole array.
    pub bytes: usize,
    /// What `auto` takes.
    pub chosen: Algorithm,
    /// The chosen algorithm's time over the best one's.
    pub ratio: f64,
    /// Each algorithm's nanoseconds, unless it was abandoned as too slow.
    pub times: Vec<(Algorithm, Option<f64>)>,
}

impl<'a> Sweep<'a> {
    /// A sweep of the collective that has this name in `ibcomm bench`.
    pub fn new(cluster: &'a Cluster, name: &str, data_type: DataType, seed: u64) -> Result<Self> {
        let (operation, collective) = collectives(Op::Sum, 0)
            .into_iter()
            .find(|(operation, _)| Operation::NAMES[operation.index()] == name)
            .ok_or_else(|| Error::invalid(format_args!("no collective is called {name:?}")))?;
        let algorithms = Algorithm::ALL.iter().filter(|algorithm| algorithm.serves(collective));
        let forced = algorithms.map(|&it| (it, cluster.planners(Some(it), None))).collect();
        let auto = cluster.planners(None, None).swap_remove(0);
        Ok(Self { cluster, operation, data_type, seed, auto, forced })
    }

    /// The largest array within `bytes` that has equal parts, and every rank's operands for it.
    fn operands(&self, bytes: usize) -> (usize, Operands) {
        let size = self.data_type.size();
        let parts = if has_parts(self.operation) { self.cluster.ranks() } else { 1 };
        let part = bytes / parts / size * size;
        let whole = part * parts;
        let operands = Operands {
            memory: Memory::Host([std::ptr::null_mut(); 2]),
            bytes: match self.operation {
                Operation::ReduceScatter(_) | Operation::Scatter(_) => [whole, part],
                Operation::Allgather | Operation::Gather(_) => [part, whole],
                _ => [whole; 2],
            },
            element: ElementType { content: Content(Some(self.data_type)), size },
            in_place: matches!(self.operation, Operation::Broadcast(_)),
        };
        (whole, operands)
    }

    /// When the last rank is done, unless that is after `limit`.
    pub(super) fn time(&mut self, by: Algorithm, bytes: usize, limit: f64) -> Result<Option<f64>> {
        let Self { cluster, operation, seed, .. } = *self;
        let (bytes, operands) = self.operands(bytes);
        let found = self.forced.iter_mut().find(|(algorithm, _)| *algorithm == by);
        let (_, planners) = found.expect("the algorithm serves the collective");
        let fabric = Fabric::new(&cluster.places, cluster.conditions(), seed);
        let enter = |rank: usize| {
            let route = planners[rank].route(operation, Counts::Even, &operands);
            Weightless::new(&fabric, route.expect("the operands were made for the call"))
        };
        match run(&fabric, cluster.ranks(), limit, enter) {
            Ok(outcome) => Ok(Some(outcome.nanoseconds)),
            Err(Stop::Abandoned) => Ok(None),
            Err(stop) => Err(Error::transport(format_args!(
                "{operation:?} of {bytes} bytes by {by}, seed {seed}: {stop:?}"
            ))),
        }
    }

    /// The times for an array of at most `bytes`, unless that leaves a rank's part empty.
    pub fn measure(&mut self, bytes: usize) -> Result<Option<Row>> {
        let (bytes, operands) = self.operands(bytes);
        if bytes == 0 {
            return Ok(None);
        }
        // The chosen one goes first, and so sets a tight limit for the others.
        let chosen = self.auto.route(self.operation, Counts::Even, &operands)?.algorithm;
        let taken = self.time(chosen, bytes, f64::INFINITY)?.expect("it had no limit");
        let mut times: Vec<_> = self.forced.iter().map(|&(it, _)| (it, Some(taken))).collect();
        let mut best = taken;
        for (algorithm, time) in times.iter_mut().filter(|(algorithm, _)| *algorithm != chosen) {
            *time = self.time(*algorithm, bytes, best * PATIENCE)?;
            best = time.map_or(best, |time| best.min(time));
        }
        let ratio = if taken > best { taken / best } else { 1.0 };
        Ok(Some(Row { bytes, chosen, ratio, times }))
    }
}
