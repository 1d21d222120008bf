//! The collectives that `bench` and `check --matrix` run: each one's calls, and its right result.

use std::fmt;

use anyhow::Result;
use ibcomm::{Algorithm, Communicator, DataType, Op};
use serde::Serialize;

use crate::element::{Differences, with_element};
use crate::memory::{Array, Arrays, Call};
use crate::pattern::Pattern;

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Collective {
    #[value(alias = "all_reduce")]
    Allreduce,
    #[value(alias = "bcast")]
    Broadcast,
    Sendrecv,
    Barrier,
}

impl Collective {
    pub fn reduces(self) -> bool {
        self == Self::Allreduce
    }

    pub fn has_root(self) -> bool {
        self == Self::Broadcast
    }

    pub fn has_data(self) -> bool {
        self != Self::Barrier
    }

    pub fn fewest_ranks(self) -> usize {
        if self == Self::Sendrecv { 2 } else { 1 }
    }

    /// Bus bandwidth over algorithm bandwidth, as nccl-tests defines it.
    pub fn bus_factor(self, ranks: usize) -> f64 {
        match self {
            Self::Allreduce => 2.0 * (ranks - 1) as f64 / ranks as f64,
            Self::Broadcast | Self::Sendrecv | Self::Barrier => 1.0,
        }
    }
}

impl fmt::Display for Collective {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

/// One collective with its arguments.
#[derive(Clone, Copy, Debug)]
pub struct Case {
    pub collective: Collective,
    pub data_type: DataType,
    pub len: usize,
    pub op: Option<Op>,
    pub root: Option<usize>,
}

/// One rank's part in a case.
pub struct Part {
    pub calls: Vec<Call>,
    /// Where the result is afterwards.
    result: Array,
    /// The rank whose contribution is the result, unless that is the reduction of all.
    source: Option<usize>,
}

impl Case {
    pub fn bytes(&self) -> usize {
        self.len * self.data_type.size()
    }

    /// The algorithm that the library takes, where it tells.
    pub fn algorithm(&self, comm: &Communicator) -> Option<Algorithm> {
        (self.collective == Collective::Allreduce)
            .then(|| with_element!(self.data_type, T => comm.allreduce_algorithm::<T>(self.len)))
    }

    pub fn part(&self, comm: &Communicator, in_place: bool) -> Part {
        let (rank, ranks) = (comm.rank(), comm.size());
        let (op, root) = (self.op.unwrap_or(Op::Sum), self.root.unwrap_or(0));
        let result = if in_place { Array::Input } else { Array::Output };
        match self.collective {
            Collective::Allreduce => {
                Part { calls: vec![Call::Allreduce { op, into: result }], result, source: None }
            }
            Collective::Broadcast => {
                let array = if rank == root { Array::Input } else { result };
                let calls = vec![Call::Broadcast { root, array }];
                Part { calls, result: array, source: Some(root) }
            }
            // Each rank sends to the next. Sends may block, so odd ranks receive first; in place,
            // they then pass on what they received.
            Collective::Sendrecv => {
                let (to, from) = ((rank + 1) % ranks, (rank + ranks - 1) % ranks);
                let mut calls = vec![Call::Send { to }, Call::Recv { from, into: result }];
                calls.rotate_left(rank % 2);
                let source = if in_place { from - from % 2 } else { from };
                Part { calls, result, source: Some(source) }
            }
            Collective::Barrier => Part { calls: vec![Call::Barrier], result, source: Some(rank) },
        }
    }

    pub fn pattern(&self, comm: &Communicator, seed: u64) -> Pattern {
        let Self { data_type, len, op, .. } = *self;
        Pattern { data_type, op: op.unwrap_or(Op::Sum), ranks: comm.size(), len, seed }
    }
}

impl Part {
    /// Makes the calls once on fresh data. An input that changed counts as wrong too.
    pub fn verify(
        &self,
        comm: &mut Communicator,
        arrays: &mut dyn Arrays,
        pattern: Pattern,
    ) -> Result<Differences> {
        let input = pattern.contribution(comm.rank());
        let expected = self.source.map_or_else(|| pattern.reduction(), |r| pattern.contribution(r));
        arrays.write(Array::Input, &mut |bytes| input.write(bytes))?;
        if self.result == Array::Output {
            arrays.write(Array::Output, &mut |bytes| expected.inverted().write(bytes))?;
        }

        arrays.repeat(comm, &self.calls, 1)?;

        let mut differences = Differences::default();
        expected.compare(arrays.read(self.result)?, &mut differences);
        if self.result == Array::Output {
            let mut changes = Differences::default();
            input.compare(arrays.read(Array::Input)?, &mut changes);
            differences.count += changes.count;
            differences.first.extend(changes.first.iter().map(|change| format!("input {change}")));
        }
        Ok(differences)
    }
}
