//! One call with real bytes, and what a plain model says that it must leave.

use std::fmt;
use std::sync::Arc;

use fastrand::Rng;
use ibcomm_collectives::Algorithm;
use ibcomm_pool::Pool;
use ibcomm_reduce::internal::reference;
use ibcomm_staging::internal::StageOptions;
use ibcomm_transport::GRAIN;
use ibcomm_transport::internal::{Conditions, Fabric};

use crate::call::{Content, Operation};
use crate::engine::fault::Fault;
use crate::engine::peers::Slot;
use crate::engine::planner::Route;
use crate::engine::simulation::{Actor, Cluster, exchange, has_parts, run};
use crate::engine::track::{Pass, Track};
use crate::engine::workshop::{Admitted, Workshop};
use crate::order::{Counts, ElementType, Memory, Operands};
use crate::{DataType, Op, bf16, f16};

const NO_DEVICE: StageOptions =
    StageOptions { work_bytes: 0, streams: 0, ipc: false, keeps_chunk: false };

pub(super) struct Case<'a> {
    cluster: &'a Cluster,
    /// By rank.
    pub(super) operations: Vec<Operation>,
    forced: Option<Algorithm>,
    data_type: DataType,
    chunk_size: Option<usize>,
    /// The elements of each part of each rank's whole array. Only an alltoall's ranks differ.
    counts: Vec<Vec<usize>>,
    is_even: bool,
    /// By rank.
    in_place: Vec<bool>,
    seed: u64,
}

/// What a call left, by rank.
pub(super) struct Run {
    pub(super) ends: Vec<f64>,
    pub(super) peers: Vec<Vec<usize>>,
    /// How many messages it sent to each rank.
    messages: Vec<Vec<u64>>,
    buffers: Vec<[Vec<u8>; 2]>,
}

struct Rank {
    route: Arc<Route>,
    workshop: Workshop,
    track: Track,
}

impl Actor for Rank {
    fn route(&self) -> &Route {
        &self.route
    }

    fn advance(&mut self, links: &mut [Slot]) -> Result<Pass, Fault> {
        self.track.advance(&mut self.workshop, &self.route.program, exchange(&self.route, links))
    }
}

impl<'a> Case<'a> {
    /// Out of place, on `len` of `f32` in the array or in each part.
    pub(super) fn plain(
        cluster: &'a Cluster,
        operation: Operation,
        forced: Option<Algorithm>,
        len: usize,
        seed: u64,
    ) -> Self {
        let ranks = cluster.ranks();
        Self {
            cluster,
            operations: vec![operation; ranks],
            forced,
            data_type: DataType::F32,
            chunk_size: None,
            counts: vec![vec![len; if has_parts(operation) { ranks } else { 1 }]; ranks],
            is_even: true,
            in_place: vec![matches!(operation, Operation::Broadcast(_)); ranks],
            seed,
        }
    }

    pub(super) fn random(
        cluster: &'a Cluster,
        operation: Operation,
        forced: Option<Algorithm>,
        seed: u64,
    ) -> Self {
        let mut random = Rng::with_seed(seed);
        let longest = if has_parts(operation) { 40 } else { 600 } >> random.u8(..5);
        let mut case = Self::plain(cluster, operation, forced, random.usize(..=longest), seed);
        case.data_type = random.choice(DataType::ALL).unwrap();
        case.chunk_size = random.choice([1, 3, 16].map(|it| it * case.data_type.size()));
        case.chunk_size.take_if(|_| random.u8(..4) == 0);
        case.is_even = !has_parts(operation) || random.bool();
        if !case.is_even {
            let mut count = || random.usize(..=longest).saturating_sub(longest / 4);
            case.counts.iter_mut().flatten().for_each(|it| *it = count());
            if operation != Operation::Alltoall {
                case.counts = vec![case.counts[0].clone(); cluster.ranks()];
            }
        }
        if case.is_even || operation != Operation::Alltoall {
            case.in_place.iter_mut().for_each(|it| *it |= random.bool());
        }
        case
    }

    /// The bytes of each part of the whole array that `rank` starts with. Floats are small whole
    /// numbers, whose sum is the same in any order.
    fn parts(&self, rank: usize) -> Vec<Vec<u8>> {
        let mut random = Rng::with_seed(self.seed.wrapping_add(rank as u64 + 1));
        let mut element = |bytes: &mut Vec<u8>| {
            let value = f32::from(random.i8(..));
            match self.data_type {
                DataType::F16 => bytes.extend(f16::from_f32(value).to_ne_bytes()),
                DataType::Bf16 => bytes.extend(bf16::from_f32(value).to_ne_bytes()),
                DataType::F32 => bytes.extend(value.to_ne_bytes()),
                DataType::F64 => bytes.extend(f64::from(value).to_ne_bytes()),
                integer => bytes.extend(&random.u64(..).to_ne_bytes()[..integer.size()]),
            }
        };
        let part = |&len: &usize| {
            let mut bytes = Vec::new();
            (0..len).for_each(|_| element(&mut bytes));
            bytes
        };
        self.counts[rank].iter().map(part).collect()
    }

    /// What `rank` passes to a call in place.
    fn data(&self, rank: usize) -> Vec<u8> {
        let mut parts = self.parts(rank);
        match self.operations[rank] {
            Operation::Gather(root) | Operation::Scatter(root) if rank != root => {
                parts.swap_remove(rank)
            }
            _ => parts.concat(),
        }
    }

    /// Each rank's input, and its output if it gets one.
    fn model(&self) -> Vec<(Vec<u8>, Option<Vec<u8>>)> {
        let all: Vec<_> = (0..self.cluster.ranks()).map(|rank| self.parts(rank)).collect();
        let column = |part: usize| all.iter().map(|parts| &parts[part][..]).collect::<Vec<_>>();
        let sum = |part| reference::reduce(self.data_type, Op::Sum, &column(part));
        let diagonal = || all.iter().enumerate().flat_map(|(r, parts)| parts[r].clone()).collect();
        let total = (!has_parts(self.operations[0])).then(|| sum(0));
        let of = |(rank, own): (usize, &Vec<Vec<u8>>)| match self.operations[rank] {
            Operation::Allreduce(_) => (own.concat(), total.clone()),
            Operation::Reduce(_, root) => (own.concat(), total.clone().filter(|_| rank == root)),
            Operation::Broadcast(root) => (own.concat(), Some(all[root].concat())),
            Operation::ReduceScatter(_) => (own.concat(), Some(sum(rank))),
            Operation::Allgather => (own[rank].clone(), Some(diagonal())),
            Operation::Gather(root) => (own[rank].clone(), (rank == root).then(diagonal)),
            Operation::Scatter(root) => (own.concat(), Some(all[root][rank].clone())),
            _ => (own.concat(), Some(column(rank).concat())),
        };
        all.iter().enumerate().map(of).collect()
    }

    /// Few slots and short messages, so that flow control is always at work.
    fn conditions(&self) -> Conditions {
        let mut random = Rng::with_seed(!self.seed);
        let mut conditions = self.cluster.conditions();
        for medium in [&mut conditions.local, &mut conditions.remote] {
            (medium.slots, medium.room) = (random.usize(1..=4), random.usize(1..2000));
            medium.longest = [(); 2].map(|()| GRAIN << random.u8(1..8));
            medium.lends_from = random.choice([1, 64, usize::MAX]).unwrap();
        }
        Conditions { is_erratic: true, carries_bytes: true, ..conditions }
    }

    /// Runs the call. An error names the case.
    pub(super) fn run(&self) -> Result<Run, String> {
        let ranks = self.cluster.ranks();
        let buffers = |(rank, (input, output)): (usize, (_, Option<Vec<u8>>))| {
            let untouched = vec![0xa5; output.map_or(0, |output| output.len())];
            [if self.in_place[rank] { self.data(rank) } else { input }, untouched]
        };
        let mut buffers: Vec<_> = self.model().into_iter().enumerate().map(buffers).collect();
        let mut planners = self.cluster.planners(self.forced, self.chunk_size);
        let pool = Pool::builder().build().unwrap();
        let enter = |rank: usize| {
            let (operation, in_place) = (self.operations[rank], self.in_place[rank]);
            let used = [0, usize::from(!in_place)];
            let starts = used.map(|which| buffers[rank][which].as_mut_ptr());
            let bytes = used.map(|which| buffers[rank][which].len());
            let (content, size) = (Content(Some(self.data_type)), self.data_type.size());
            let element = ElementType { content, size };
            let operands = Operands { memory: Memory::Host(starts), bytes, element, in_place };
            let received: Vec<_> =
                self.counts.iter().filter_map(|it| it.get(rank).copied()).collect();
            let counts = match operation {
                _ if self.is_even => Counts::Even,
                Operation::Alltoall => Counts::Pairs(&self.counts[rank], &received),
                _ => Counts::Uneven(&self.counts[rank]),
            };
            let route = planners[rank].route(operation, counts, &operands);
            let route = route.unwrap_or_else(|refusal| panic!("{self}: {refusal}"));
            let (mut workshop, mut track) =
                (Workshop::new(pool.clone(), NO_DEVICE), Track::default());
            let memory = Admitted::Host { starts, bytes };
            // SAFETY: the buffers are left alone until the run, and so every link's work, has ended.
            unsafe { track.begin(&mut workshop, &route.program, memory) }.unwrap();
            Rank { route, workshop, track }
        };
        let fabric = Fabric::new(&self.cluster.places, self.conditions(), self.seed);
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
        for (rank, (input, output)) in self.model().into_iter().enumerate() {
            let [first, second] = &run.buffers[rank];
            let (found, expected) = match (self.in_place[rank], self.operations[rank], output) {
                (false, _, output) => {
                    assert!(*first == input, "{self}: rank {rank}'s input has changed");
                    (&second[..], output.unwrap_or_default())
                }
                (true, _, None) => (&first[..], self.data(rank)),
                (true, Operation::ReduceScatter(_) | Operation::Scatter(_), Some(own))
                    if first.len() > own.len() =>
                {
                    let before = self.counts[rank][..rank].iter().sum::<usize>();
                    (&first[before * self.data_type.size()..][..own.len()], own)
                }
                (true, _, Some(whole)) => (&first[..], whole),
            };
            assert_eq!(found, expected, "{self}: rank {rank}");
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
        let Self { operations, forced, data_type, cluster, seed, .. } = self;
        let (operation, ranks) = (operations[0], cluster.ranks());
        write!(f, "{operation:?} of {data_type} by {forced:?} on {ranks} ranks, seed {seed}")
    }
}
