//! The sizes, types, operations and roots that a benchmark goes through.

use std::iter;
use std::str::FromStr;

use anyhow::{Result, ensure};
use clap::value_parser;
use ibcomm::internal::parse_size;
use ibcomm::{DataType, Op};

use crate::case::Case;
use crate::collective::Collective;

const DEFAULT_SMALLEST: usize = 8;
const DEFAULT_LARGEST: usize = 64 << 20;
const DEFAULT_STEP: usize = 1 << 20;
/// nccl-tests rounds each rank's part down to a multiple of this many bytes.
const PART_ALIGNMENT: usize = 16;
const MOST_SIZES: usize = 100_000;

#[derive(clap::Args)]
#[group(id = "sweep")]
#[command(next_help_heading = "Sweep")]
pub struct Args {
    /// The first size, in bytes or as 4k, 1.5G and so on [default: 8]
    #[arg(short = 'b', long, value_name = "SIZE", value_parser = parse_size)]
    minbytes: Option<usize>,
    /// The size to end at [default: 64M]
    #[arg(short = 'e', long, value_name = "SIZE", value_parser = parse_size)]
    maxbytes: Option<usize>,
    /// Multiply the size by this at each step [default: 2]
    #[arg(short = 'f', long, value_name = "N", value_parser = value_parser!(u32).range(1..))]
    stepfactor: Option<u32>,
    /// Add this to the size at each step, in place of multiplying
    #[arg(short = 'i', long, value_name = "SIZE", value_parser = parse_size)]
    stepbytes: Option<usize>,
    /// i8 to i64, u8 to u64, f16, bf16, f32, f64, NCCL's names for them, or all
    #[arg(short, long, value_name = "TYPE", default_value = "f32")]
    datatype: OneOrAll<DataType>,
    /// sum, prod, min, max, avg, and, or, xor, or all that the type has
    #[arg(short, long, default_value = "sum")]
    op: OneOrAll<Op>,
    /// The root, where the collective has one, or all
    #[arg(short, long, value_name = "RANK", default_value = "0")]
    root: OneOrAll<usize>,
}

#[derive(Clone, Copy)]
struct OneOrAll<T>(Option<T>);

impl<T: FromStr> FromStr for OneOrAll<T> {
    type Err = T::Err;

    fn from_str(text: &str) -> Result<Self, T::Err> {
        let text = text.trim();
        (!text.eq_ignore_ascii_case("all")).then(|| text.parse()).transpose().map(Self)
    }
}

impl<T> OneOrAll<T> {
    fn among(self, all: impl IntoIterator<Item = T>) -> Vec<T> {
        self.0.map_or_else(|| all.into_iter().collect(), |one| vec![one])
    }

    /// The values of an argument that the collective may not have.
    fn among_if(self, applies: bool, all: impl IntoIterator<Item = T>) -> Vec<Option<T>> {
        if applies { self.among(all).into_iter().map(Some).collect() } else { vec![None] }
    }
}

pub struct Sweep {
    /// Each of these is run at every size.
    series: Vec<Case>,
    sizes: Vec<usize>,
}

impl Args {
    pub fn resolve(&self, collective: Collective, ranks: usize) -> Result<Sweep> {
        let roots = self.root.among_if(collective.has_root(), 0..ranks);
        if let [Some(root)] = roots[..] {
            ensure!(root < ranks, "the root is {root}, but the ranks are 0 to {}", ranks - 1);
        }
        let mut series = Vec::new();
        for data_type in self.datatype.among(DataType::ALL) {
            let ops = self.op.among_if(collective.reduces(), Op::ALL);
            for op in ops.into_iter().filter(|op| op.is_none_or(|op| op.supports(data_type))) {
                let case = |&root| Case { op, root, ..Case::new(collective, ranks, data_type, 0) };
                series.extend(roots.iter().map(case));
            }
        }
        if let (Some(op), Some(data_type), true) = (self.op.0, self.datatype.0, series.is_empty()) {
            crate::element::require_support(op, data_type)?;
        }
        let sizes = if collective.has_data() { self.sizes()? } else { vec![0] };
        Ok(Sweep { series, sizes })
    }

    fn sizes(&self) -> Result<Vec<usize>> {
        let first = self.minbytes.unwrap_or(self.maxbytes.unwrap_or(!0).min(DEFAULT_SMALLEST));
        let last = self.maxbytes.unwrap_or(first.max(DEFAULT_LARGEST));
        ensure!(first <= last, "-b is {first} bytes, which is more than -e, {last}");
        // As in nccl-tests, a factor of 1 means steps of a fixed size.
        let factor = self.stepfactor.unwrap_or(if self.stepbytes.is_some() { 1 } else { 2 });
        ensure!(factor == 1 || self.stepbytes.is_none(), "give either -f or -i, not both");
        let step = self.stepbytes.unwrap_or(DEFAULT_STEP);
        ensure!(step > 0, "-i must not be zero");

        let next = |&size: &usize| match factor {
            1 => size.checked_add(step),
            _ if size == 0 => Some(DEFAULT_SMALLEST),
            _ => size.checked_mul(factor as usize),
        };
        let sizes = iter::successors(Some(first), next).take_while(|&size| size <= last);
        let sizes: Vec<_> = sizes.take(MOST_SIZES + 1).collect();
        ensure!(sizes.len() <= MOST_SIZES, "-i is so small that it gives over {MOST_SIZES} sizes");
        Ok(sizes)
    }
}

impl Sweep {
    pub fn largest(&self) -> usize {
        self.sizes.last().copied().unwrap_or(0)
    }

    /// A size that is no whole number of elements, or of aligned parts, is rounded down.
    pub fn cases(&self) -> impl Iterator<Item = Case> {
        self.series.iter().flat_map(|&case| {
            self.sizes.iter().map(move |&size| {
                let part = size / case.ranks / PART_ALIGNMENT * PART_ALIGNMENT;
                let bytes = if case.collective.has_parts() { part } else { size };
                Case { len: bytes / case.data_type.size(), ..case }
            })
        })
    }
}
