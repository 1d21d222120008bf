//! What is measured, and the target of each.

use clap::ValueEnum;

use super::peers::Name;

/// The most seconds that eight ranks on one host may take to start.
pub const START_UP_TARGET: f64 = 0.1;
pub const START_UP_RANKS: usize = 8;

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Case {
    /// Allreduce on 2 ranks and shared memory: slices and Buffers
    Shm,
    /// Allreduce on 2 ranks and TCP, against Open MPI's TCP
    Tcp,
    /// Allreduce on 3 ranks and 2 cores, against Open MPI
    Ranks3,
    Ranks4,
    Ranks8,
    Broadcast,
    #[value(alias = "reduce_scatter")]
    ReduceScatter,
    Allgather,
    Alltoall,
    /// bf16 and f16 allreduce on 2 ranks, against ibcomm's f32
    Halves2,
    Halves4,
    /// MPI_Allreduce on 2 ranks, with the drop-in and without. Only when it is named
    DropIn,
    /// 8 ranks, from the first one's launch to the end of a first allreduce
    StartUp,
}

/// The least that a way's gains must be: their geometric mean, and each size's.
#[derive(Clone, Copy)]
pub struct Target {
    pub mean: Option<f64>,
    pub each: Option<f64>,
}

/// One of ibcomm's ways to make a case's call.
pub struct Way {
    /// As `ibcomm-versus` takes it.
    pub name: &'static str,
    pub title: String,
    pub target: Target,
}

impl Case {
    pub fn ranks(self) -> usize {
        match self {
            Self::Ranks3 => 3,
            Self::Ranks4 | Self::Halves4 => 4,
            Self::Ranks8 => 8,
            Self::StartUp => START_UP_RANKS,
            _ => 2,
        }
    }

    pub fn collective(self) -> &'static str {
        match self {
            Self::Broadcast => "broadcast",
            Self::ReduceScatter => "reduce-scatter",
            Self::Allgather => "allgather",
            Self::Alltoall => "alltoall",
            _ => "allreduce",
        }
    }

    /// Whether it compares with ibcomm's own f32, so that an MPI only starts the ranks.
    pub fn is_against_f32(self) -> bool {
        matches!(self, Self::Halves2 | Self::Halves4)
    }

    pub fn applies_to(self, peer: Name) -> bool {
        let is_open_mpi_only =
            matches!(self, Self::Tcp | Self::Ranks3 | Self::Ranks4 | Self::Ranks8);
        self != Self::StartUp
            && (self, peer) != (Self::DropIn, Name::Ucc)
            && (!is_open_mpi_only || matches!(peer, Name::Openmpi4 | Name::Openmpi5))
    }

    pub fn ways(self) -> Vec<Way> {
        let way = |name, what: &str, mean, each| Way {
            name,
            title: format!("{what}, {} ranks", self.ranks()),
            target: Target { mean, each },
        };
        match self {
            Self::Shm => vec![
                way("slices", "allreduce of slices", Some(1.5), Some(0.9)),
                way("buffers", "allreduce of Buffers", Some(2.0), Some(1.1)),
            ],
            Self::DropIn => vec![way("drop-in", "the drop-in", Some(1.5), Some(0.9))],
            Self::Tcp => vec![way("slices", "allreduce over TCP", Some(1.25), None)],
            Self::Ranks3 | Self::Ranks4 | Self::Ranks8 => {
                vec![way("slices", "allreduce on 2 cores", Some(1.5), None)]
            }
            Self::Broadcast | Self::ReduceScatter | Self::Allgather | Self::Alltoall => {
                vec![way("slices", self.collective(), Some(1.2), None)]
            }
            // At most 1.25 times as long.
            Self::Halves2 | Self::Halves4 => vec![
                way("bf16", "bf16 allreduce", None, Some(0.8)),
                way("f16", "f16 allreduce", None, Some(0.8)),
            ],
            Self::StartUp => Vec::new(),
        }
    }
}
