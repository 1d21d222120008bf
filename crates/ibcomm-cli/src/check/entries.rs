//! The cases of `ibcomm check --matrix`, and their names.

use anyhow::{Result, ensure};
use ibcomm::internal::{DEFAULT_CHUNK_BYTES, EAGER_BYTES};
use ibcomm::{Algorithm, DataType, Op};
use ibcomm_collectives::Collective as Planned;

use crate::case::Case;
use crate::collective::Collective::{self, *};

/// How much data the cases have.
#[derive(Clone, Copy)]
pub struct Scale {
    pub chunk: usize,
    /// The bytes of the longest cases.
    longest: usize,
    /// The types that an allreduce takes at each short length. Ring and direct take all.
    short_types: usize,
    /// The types that it takes at each long one.
    long_types: usize,
}

pub const FULL: Scale = Scale {
    chunk: DEFAULT_CHUNK_BYTES,
    longest: 5_000_000,
    short_types: DataType::ALL.len(),
    long_types: 3,
};
pub const QUICK: Scale = Scale { chunk: 64 << 10, longest: 270_000, short_types: 3, long_types: 1 };

/// What is done with a case.
#[derive(Clone, Copy)]
pub enum Manner {
    Blocking,
    /// Blocking, in the two groups of a split.
    Split,
    /// Messages of its length, received out of order.
    Tags,
    /// Several non-blocking calls of its length.
    Requests,
}

pub struct Entry {
    pub name: String,
    /// `None` is auto.
    pub algorithm: Option<Algorithm>,
    pub manner: Manner,
    pub case: Case,
    /// Its place in the whole matrix, which decides its data and its kinds of memory.
    pub number: usize,
}

struct Matrix {
    scale: Scale,
    ranks: usize,
    entries: Vec<Entry>,
    /// The algorithm of the entries that are being added.
    algorithm: Option<Algorithm>,
    types_taken: usize,
}

/// Entries of one algorithm are next to each other.
pub fn all(scale: Scale, ranks: usize) -> Vec<Entry> {
    let mut matrix = Matrix { scale, ranks, entries: Vec::new(), algorithm: None, types_taken: 0 };
    for &algorithm in Algorithm::ALL {
        matrix.algorithm = Some(algorithm);
        matrix.add_allreduces(algorithm);
        for collective in [Broadcast, Reduce, ReduceScatter, Allgather, Alltoall, Gather, Scatter] {
            matrix.add_collective(algorithm, collective);
        }
    }
    matrix.algorithm = None;
    matrix.add_others();
    matrix.entries
}

impl Matrix {
    fn add_allreduces(&mut self, algorithm: Algorithm) {
        let (Scale { chunk, longest, .. }, ranks) = (self.scale, self.ranks);
        let group = algorithm.to_string();
        let takes_all = matches!(algorithm, Algorithm::Ring | Algorithm::Direct);
        for _ in 0..if takes_all { DataType::ALL.len() } else { self.scale.short_types } {
            let data_type = self.next_type();
            for len in [0, 1, ranks - 1, 61, 1021] {
                self.add(&group, Manner::Blocking, Case::new(Allreduce, ranks, data_type, len));
            }
        }
        for _ in 0..self.scale.long_types {
            let data_type = self.next_type();
            let [chunk, longest] = [chunk.min(longest), longest].map(|it| it / data_type.size());
            for len in [chunk.saturating_sub(1), chunk + 1, longest | 1] {
                self.add(&group, Manner::Blocking, Case::new(Allreduce, ranks, data_type, len));
            }
        }
    }

    fn add_collective(&mut self, algorithm: Algorithm, collective: Collective) {
        let Some(planned) = collective.planned().filter(|&it| algorithm.serves(it)) else { return };
        let has_uneven = match collective {
            Alltoall => algorithm.serves(Planned::UnevenAlltoall),
            _ => algorithm.serves_uneven(planned),
        };
        let (longest, ranks) = (self.scale.longest, self.ranks);
        let longest = if collective.has_parts() { longest / ranks } else { longest / 2 };
        for is_uneven in [false].into_iter().chain(has_uneven.then_some(true)) {
            let group =
                format!("{collective}/{algorithm}{}", if is_uneven { "/uneven" } else { "" });
            // Only a reduction cares about its type.
            let data_type = if collective.reduces() { self.next_type() } else { DataType::U8 };
            for len in [0, 1, 62, (longest / data_type.size()) | 1] {
                let case = Case { is_uneven, ..Case::new(collective, ranks, data_type, len) };
                self.add(&group, Manner::Blocking, case);
            }
            if !collective.reduces() {
                let case = Case::new(collective, ranks, self.next_type(), 61);
                self.add(&group, Manner::Blocking, Case { is_uneven, ..case });
            }
        }
    }

    fn add_others(&mut self) {
        let (longest, ranks) = (self.scale.longest | 1, self.ranks);
        let bytes = |collective, len| Case::new(collective, ranks, DataType::U8, len);
        for len in [0, 1, 61, 1021, EAGER_BYTES, EAGER_BYTES + 1, longest] {
            self.add("sendrecv", Manner::Blocking, bytes(Sendrecv, len));
        }
        self.add("barrier", Manner::Blocking, bytes(Barrier, 0));
        for len in [61, EAGER_BYTES + 1] {
            self.add("tags", Manner::Tags, bytes(Sendrecv, len));
        }
        for len in [61, longest / 2] {
            self.add("nonblocking", Manner::Requests, bytes(Allreduce, len));
        }
        for collective in [Allreduce, Broadcast, Alltoall] {
            self.add(&format!("split/{collective}"), Manner::Split, bytes(collective, 1021));
        }
    }

    /// A stride that shares no factor with twelve goes through all types, and mixes their sizes.
    fn next_type(&mut self) -> DataType {
        self.types_taken += 1;
        DataType::ALL[5 * self.types_taken % DataType::ALL.len()]
    }

    /// Each case takes the next root, and the next operation that its type has.
    fn add(&mut self, group: &str, manner: Manner, mut case: Case) {
        let Case { data_type, len, .. } = case;
        let (name, number) = (format!("{group}/{data_type}/{len}"), self.entries.len());
        let ops: Vec<_> = Op::ALL.into_iter().filter(|op| op.supports(data_type)).collect();
        let turn = self.entries.iter().filter(|entry| entry.case.data_type == data_type).count();
        case.op = case.op.and(Some(ops[turn % ops.len()]));
        case.root = case.root.and(Some(number % self.ranks));
        if self.entries.iter().all(|entry| entry.name != name) {
            self.entries.push(Entry { name, algorithm: self.algorithm, manner, case, number });
        }
    }
}

pub fn select(mut entries: Vec<Entry>, only: &[String]) -> Result<Vec<Entry>> {
    let prefix = |name: &String| format!("{}/", name.trim().trim_end_matches('/').to_lowercase());
    let matches = |entry: &Entry, wanted| prefix(&entry.name).starts_with(&prefix(wanted));
    for wanted in only {
        ensure!(
            entries.iter().any(|entry| matches(entry, wanted)),
            "the matrix has no case {wanted:?}. Its long cases depend on --quick and \
             IBCOMM_CHUNKSIZE; others are like ring/f32/1021, broadcast/direct and split"
        );
    }
    entries.retain(|entry| only.is_empty() || only.iter().any(|wanted| matches(entry, wanted)));
    Ok(entries)
}
