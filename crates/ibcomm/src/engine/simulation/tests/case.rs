//! One call with real bytes, in which nothing fails.

use std::fmt;
use std::rc::Rc;
use std::sync::Arc;

use fastrand::Rng;
use ibcomm_collectives::Algorithm;
use ibcomm_pool::Pool;
use ibcomm_transport::internal::Fabric;

use crate::DataType;
use crate::call::Operation;
use crate::engine::fault::Fault;
use crate::engine::peers::Slot;
use crate::engine::planner::Route;
use crate::engine::simulation::intent::Intent;
use crate::engine::simulation::model::{Buffers, Model};
use crate::engine::simulation::runner::Runner;
use crate::engine::simulation::{Actor, Cluster, has_parts, run};
use crate::engine::track::Pass;

pub(super) struct Case<'a> {
    cluster: &'a Cluster,
    /// By rank.
    models: Vec<Rc<Model>>,
    in_place: Vec<bool>,
    forced: Option<Algorithm>,
    chunk_size: Option<usize>,
    seed: u64,
}

/// What a call left, by rank.
pub(super) struct Run {
    pub(super) ends: Vec<f64>,
    pub(super) peers: Vec<Vec<usize>>,
    /// How many messages it sent to each rank.
    messages: Vec<Vec<u64>>,
    buffers: Vec<Buffers>,
}

struct Rank {
    route: Arc<Route>,
    runner: Runner,
}

impl Actor for Rank {
    fn route(&self) -> &Route {
        &self.route
    }

    fn advance(&mut self, links: &mut [Slot]) -> Result<Pass, Fault> {
        self.runner.advance(&self.route, self.route.stamp, links)
    }
}

impl<'a> Case<'a> {
    fn new(cluster: &'a Cluster, intent: Intent, forced: Option<Algorithm>, seed: u64) -> Self {
        let in_place = vec![intent.is_in_place(false); cluster.ranks()];
        let models = std::iter::repeat_n(Rc::new(Model::new(intent, seed)), cluster.ranks());
        Self { cluster, models: models.collect(), in_place, forced, chunk_size: None, seed }
    }

    /// Out of place, on `len` of `f32` in the array or in each part.
    pub(super) fn plain(
        cluster: &'a Cluster,
        operation: Operation,
        forced: Option<Algorithm>,
        len: usize,
        seed: u64,
    ) -> Self {
        let intent = Intent::even(operation, DataType::F32, cluster.ranks(), len);
        Self::new(cluster, intent, forced, seed)
    }

    pub(super) fn random(
        cluster: &'a Cluster,
        operation: Operation,
        forced: Option<Algorithm>,
        seed: u64,
    ) -> Self {
        let mut random = Rng::with_seed(seed);
        let longest = if has_parts(operation) { 40 } else { 600 } >> random.u8(..5);
        let intent = Intent::random(operation, cluster.ranks(), longest, &mut random);
        let chunk_size = random.choice([1, 3, 16].map(|it| it * intent.data_type.size()));
        Self {
            chunk_size: chunk_size.filter(|_| random.u8(..4) > 0),
            in_place: (0..cluster.ranks()).map(|_| intent.is_in_place(random.bool())).collect(),
            ..Self::new(cluster, intent, forced, seed)
        }
    }

    /// Makes one rank differ from the others.
    pub(super) fn set_operation(&mut self, rank: usize, operation: Operation) {
        let intent = Intent { operation, ..self.models[rank].intent.clone() };
        self.models[rank] = Rc::new(Model::new(intent, self.seed));
    }

    /// Runs the call. An error names the case.
    pub(super) fn run(&self) -> Result<Run, String> {
        let ranks = self.cluster.ranks();
        let mut buffers: Vec<_> =
            (0..ranks).map(|rank| self.models[rank].buffers(rank, self.in_place[rank])).collect();
        let planners = self.cluster.planners(self.forced, self.chunk_size);
        let pool = Pool::builder().build().unwrap();
        let mut runners: Vec<_> =
            planners.into_iter().map(|planner| Some(Runner::new(planner, &pool))).collect();
        let enter = |rank: usize| {
            let (mut runner, intent) = (runners[rank].take().unwrap(), &self.models[rank].intent);
            // SAFETY: the buffers are left alone until the run, and so all links' work, has ended.
            let route =
                unsafe { runner.begin(intent, rank, self.in_place[rank], &mut buffers[rank]) };
            Rank { route: route.unwrap_or_else(|refusal| panic!("{self}: {refusal}")), runner }
        };
        let conditions = self.cluster.erratic_conditions(&mut Rng::with_seed(!self.seed));
        let fabric = Fabric::new(&self.cluster.places, conditions, self.seed);
        let outcome = run(&fabric, ranks, f64::INFINITY, enter);
        let (ends, links): (_, Vec<_>) =
            outcome.map_err(|stop| format!("{self}: {stop:?}"))?.ranks.into_iter().unzip();
        let peers = |links: &Vec<Slot>| (0..ranks).filter(|&peer| links[peer].is_some()).collect();
        let sent = |link: &Slot| link.as_ref().map_or(0, |link| link.counters().messages);
        let messages = links.iter().map(|links| links.iter().map(sent).collect()).collect();
        Ok(Run { ends, peers: links.iter().map(peers).collect(), messages, buffers })
    }

    /// Runs the call, and compares it with the model.
    pub(super) fn check(&self) -> Run {
        let run = self.run().unwrap_or_else(|report| panic!("{report}"));
        for (rank, (model, buffers)) in self.models.iter().zip(&run.buffers).enumerate() {
            let in_place = self.in_place[rank];
            assert!(model.is_input_intact(rank, in_place, buffers), "{self}: rank {rank}'s input");
            assert!(model.is_result_right(rank, in_place, buffers), "{self}: rank {rank}'s result");
            for &peer in &run.peers[rank] {
                let messages = run.messages[rank][peer] + run.messages[peer][rank];
                assert!(messages > 0, "{self}: rank {rank} has an idle link with {peer}");
            }
        }
        run
    }
}

impl fmt::Display for Case<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { models, forced, cluster, seed, .. } = self;
        let (intent, ranks) = (&models[0].intent, cluster.ranks());
        write!(f, "{intent} by {forced:?} on {ranks} ranks, seed {seed}")
    }
}
