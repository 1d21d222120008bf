//! The collectives that the program knows by name.

use std::fmt;

use ibcomm_collectives::Collective as Planned;
use serde::Serialize;

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Collective {
    #[value(aliases = ["all_reduce", "all-reduce"])]
    Allreduce,
    #[value(alias = "bcast")]
    Broadcast,
    Reduce,
    #[value(name = "reduce_scatter", aliases = ["reduce-scatter", "reducescatter"])]
    ReduceScatter,
    #[value(aliases = ["all_gather", "all-gather"])]
    Allgather,
    #[value(aliases = ["all_to_all", "all-to-all"])]
    Alltoall,
    Gather,
    Scatter,
    #[value(aliases = ["send_recv", "send-recv"])]
    Sendrecv,
    Barrier,
}

impl Collective {
    pub fn reduces(self) -> bool {
        matches!(self, Self::Allreduce | Self::Reduce | Self::ReduceScatter)
    }

    pub fn has_root(self) -> bool {
        matches!(self, Self::Broadcast | Self::Reduce | Self::Gather | Self::Scatter)
    }

    pub fn has_data(self) -> bool {
        self != Self::Barrier
    }

    /// Whether its array is one part for each rank.
    pub fn has_parts(self) -> bool {
        use Collective::*;
        matches!(self, ReduceScatter | Allgather | Alltoall | Gather | Scatter)
    }

    /// Bus bandwidth over algorithm bandwidth, as nccl-tests defines it.
    pub fn bus_factor(self, ranks: usize) -> f64 {
        let others = (ranks - 1) as f64 / ranks as f64;
        match self {
            Self::Allreduce => 2.0 * others,
            _ if self.has_parts() => others,
            _ => 1.0,
        }
    }

    /// What the library plans for it, with rank 0 as any root. Messages have no algorithms.
    pub fn planned(self) -> Option<Planned> {
        Some(match self {
            Self::Allreduce | Self::Barrier => Planned::Allreduce,
            Self::Broadcast => Planned::Broadcast(0),
            Self::Reduce => Planned::Reduce(0),
            Self::ReduceScatter => Planned::ReduceScatter,
            Self::Allgather => Planned::Allgather,
            Self::Alltoall => Planned::Alltoall,
            Self::Gather => Planned::Gather(0),
            Self::Scatter => Planned::Scatter(0),
            Self::Sendrecv => return None,
        })
    }
}

impl fmt::Display for Collective {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}
