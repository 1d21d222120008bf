//! `ibcomm check --matrix`: many cases in one start of the ranks.

use anyhow::{Context, Result, ensure};
use ibcomm::internal::parse_size;
use ibcomm::{Algorithm, Builder, Communicator, DataType, Op};
use ibcomm_bootstrap::internal::variable;

use crate::collective::{Case, Collective};
use crate::memory::{Memory, Shape};
use crate::rank::{self, Job, Rank};
use crate::{failure, output};

/// Up to this many bytes, a send does not wait for its receive.
const EAGER_BYTES: usize = 32 << 10;

/// How much data the cases have.
#[derive(Clone, Copy)]
struct Scale {
    chunk: usize,
    /// The bytes of the longest cases.
    longest: usize,
    /// The types that each of an algorithm's long lengths takes. Short ones take all.
    long_types: usize,
}

const FULL: Scale = Scale { chunk: 512 << 10, longest: 5_000_000, long_types: 3 };
const QUICK: Scale = Scale { chunk: 64 << 10, longest: 270_000, long_types: 1 };

struct Entry {
    name: String,
    algorithm: Algorithm,
    case: Case,
    /// Its place in the whole matrix, which decides its data and its kinds of memory.
    number: usize,
}

pub fn run(job: &Job, is_quick: bool, only: &[String]) -> Result<u8> {
    let mut scale = if is_quick { QUICK } else { FULL };
    // The library refuses a bad value, in its own words.
    let chunk = variable("IBCOMM_CHUNKSIZE")?.map(|text| parse_size(&text).unwrap_or(0));
    let own_chunk = chunk.is_none().then_some(scale.chunk);
    scale.chunk = chunk.unwrap_or(scale.chunk);

    let entries = select(matrix(scale, job.ranks), only)?;
    let builder = |algorithm: Algorithm| {
        let mut builder = Communicator::builder().algorithm(algorithm);
        if let Some(bytes) = own_chunk {
            builder = builder.chunk_size(bytes);
        }
        if !algorithm.folds_in_rank_order(job.ranks) {
            builder = builder.reproducible(false);
        }
        builder
    };
    job.run(builder(entries[0].algorithm), |rank| check_all(rank, &entries, &builder))
}

fn matrix(scale: Scale, ranks: usize) -> Vec<Entry> {
    let mut entries: Vec<Entry> = Vec::new();
    let mut add = |group: &str, algorithm, collective: Collective, data_type: DataType, len| {
        let (name, number) = (format!("{group}/{data_type}/{len}"), entries.len());
        // Each case takes the next operation that its type has.
        let ops: Vec<_> = Op::ALL.into_iter().filter(|op| op.supports(data_type)).collect();
        let turn = entries.iter().filter(|entry| entry.case.data_type == data_type).count();
        let op = collective.reduces().then(|| ops[turn % ops.len()]);
        let root = collective.has_root().then_some(number % ranks);
        if entries.iter().all(|entry| entry.name != name) {
            let case = Case { collective, data_type, len, op, root };
            entries.push(Entry { name, algorithm, case, number });
        }
    };
    let short = [0, 1, ranks - 1, 61, 1021];
    // A stride that shares no factor with twelve goes through all types, and mixes their sizes.
    let mut long_types = DataType::ALL.into_iter().rev().cycle().step_by(5);
    let chunk = scale.chunk.min(scale.longest);

    for &algorithm in Algorithm::ALL {
        let mut allreduce = |data_type, len| {
            add(&algorithm.to_string(), algorithm, Collective::Allreduce, data_type, len)
        };
        for data_type in DataType::ALL {
            short.into_iter().for_each(|len| allreduce(data_type, len));
        }
        for data_type in long_types.by_ref().take(scale.long_types) {
            let chunk = chunk / data_type.size();
            let longest = (scale.longest / data_type.size()) | 1;
            for len in [chunk.saturating_sub(1), chunk + 1, longest] {
                allreduce(data_type, len);
            }
        }
        if algorithm.broadcast(0, ranks, 0).is_some() {
            for len in short.into_iter().chain([chunk + 1, (scale.longest / 2) | 1]) {
                let group = format!("broadcast/{algorithm}");
                add(&group, algorithm, Collective::Broadcast, DataType::U8, len);
            }
        }
    }
    if let (Some(&algorithm), true) = (Algorithm::ALL.last(), ranks > 1) {
        for len in short.into_iter().chain([EAGER_BYTES, EAGER_BYTES + 1, scale.longest | 1]) {
            add("sendrecv", algorithm, Collective::Sendrecv, DataType::U8, len);
        }
    }
    entries
}

fn select(mut entries: Vec<Entry>, only: &[String]) -> Result<Vec<Entry>> {
    let prefix = |name: &String| format!("{}/", name.trim().trim_end_matches('/').to_lowercase());
    let matches = |entry: &Entry, wanted| prefix(&entry.name).starts_with(&prefix(wanted));
    for wanted in only {
        ensure!(
            entries.iter().any(|entry| matches(entry, wanted)),
            "the matrix has no case {wanted:?}. Its long cases depend on --quick and \
             IBCOMM_CHUNKSIZE; others are like ring/f32/1021, broadcast/direct and sendrecv"
        );
    }
    entries.retain(|entry| only.is_empty() || only.iter().any(|wanted| matches(entry, wanted)));
    Ok(entries)
}

fn check_all(
    rank: &mut Rank,
    entries: &[Entry],
    builder: &dyn Fn(Algorithm) -> Builder,
) -> Result<()> {
    let (ranks, links) = (rank.comm.size(), output::list(rank.links()?));
    rank.print(format!("# ranks: {ranks}\n# links: {links}\n# device: {}", rank.place.name()))?;

    let is_first = rank.comm.rank() == 0;
    let print = |line: String| if is_first { output::print(line) } else { Ok(true) };
    let (mut algorithm, mut failed) = (entries[0].algorithm, 0);
    for entry @ Entry { name, .. } in entries {
        // A communicator's algorithm is fixed.
        if entry.algorithm != algorithm {
            algorithm = entry.algorithm;
            std::mem::replace(&mut rank.comm, builder(algorithm).build()?).close()?;
        }
        let Err(error) = check(rank, entry) else {
            print(format!("ok {name}"))?;
            continue;
        };
        print(format!("FAILED {name}: {error:#}"))?;
        failed += 1;
        if failure::code(&error) != failure::WRONG_RESULT {
            return Err(error).with_context(|| format!("case {name}"));
        }
    }
    let total = format!("{} cases, {failed} failed", entries.len());
    rank.print(format_args!("# {total}"))?;
    if failed == 0 { Ok(()) } else { Err(failure::shared(failure::WRONG_RESULT, total)) }
}

/// Runs a case out of place and in place.
fn check(rank: &mut Rank, &Entry { case, number, .. }: &Entry) -> Result<()> {
    let mut verdict = Ok(());
    for (in_place, placement) in [(false, "out of place"), (true, "in place")] {
        let turn = number + usize::from(in_place);
        // All ranks have slices, or all have buffers, or they differ.
        let memory = [Memory::Slice, Memory::Buffer][[0, 1, rank.comm.rank() % 2][turn % 3]];
        let lens = [case.len, if in_place { 0 } else { case.len }];
        let mut arrays = rank.alloc(Shape { data_type: case.data_type, lens, memory })?;

        let comm = &mut rank.comm;
        let pattern = case.pattern(comm, (2 * number + usize::from(in_place)) as u64);
        let differences = case.part(comm, in_place).verify(comm, &mut *arrays, pattern)?;
        if let Some(first) = differences.first.first() {
            let (op, wrong) = (output::list(case.op), differences.count);
            let why = format!("{wrong} wrong ({placement}, op {op}, {memory:?}); {first}");
            verdict = verdict.and(Err(failure::with_code(failure::WRONG_RESULT, why)));
        }
    }
    rank::agree(&mut rank.comm, verdict)
}
