//! `ibcomm check --matrix`: many cases in one start of the ranks.

use anyhow::{Context, Result};
use ibcomm::internal::parse_size;
use ibcomm::{Algorithm, Builder, Communicator};
use ibcomm_bootstrap::internal::variable;

use super::entries::{self, Entry, FULL, Manner, QUICK};
use super::overlap;
use crate::case::Case;
use crate::element::Differences;
use crate::memory::Memory;
use crate::rank::{self, Job, Rank};
use crate::{failure, output};

pub fn run(job: &Job, is_quick: bool, only: &[String]) -> Result<u8> {
    let mut scale = if is_quick { QUICK } else { FULL };
    // The library refuses a bad value, in its own words.
    let chunk = variable("IBCOMM_CHUNKSIZE")?.map(|text| parse_size(&text).unwrap_or(0));
    let own_chunk = chunk.is_none().then_some(scale.chunk);
    scale.chunk = chunk.unwrap_or(scale.chunk);

    let entries = entries::select(entries::all(scale, job.ranks), only)?;
    let builder = |algorithm: Option<Algorithm>| {
        let mut builder = Communicator::builder().algorithm(algorithm);
        if let Some(bytes) = own_chunk {
            builder = builder.chunk_size(bytes);
        }
        // The others do not reduce in rank order on every layout.
        if algorithm.is_some_and(|forced| forced != Algorithm::Direct) {
            builder = builder.reproducible(false);
        }
        builder
    };
    job.run(builder(None), |rank| check_all(rank, &entries, &builder))
}

fn check_all(
    rank: &mut Rank,
    entries: &[Entry],
    builder: &dyn Fn(Option<Algorithm>) -> Builder,
) -> Result<()> {
    let (ranks, links) = (rank.comm.size(), output::list(rank.links()?));
    rank.print(format!("# ranks: {ranks}\n# links: {links}\n# device: {}", rank.place.name()))?;

    let is_first = rank.comm.rank() == 0;
    let print = |line: String| if is_first { output::print(line) } else { Ok(true) };
    let mut failed = 0;
    for entries in entries.chunk_by(|a, b| a.algorithm == b.algorithm) {
        // A communicator's algorithm is fixed. Verdicts travel on the rank's own, which is quicker
        // and is not the one on trial.
        let mut comm = builder(entries[0].algorithm).build()?;
        for entry @ Entry { name, .. } in entries {
            let Err(error) = check(rank, &mut comm, entry) else {
                print(format!("ok {name}"))?;
                continue;
            };
            print(format!("FAILED {name}: {error:#}"))?;
            failed += 1;
            if failure::code(&error) != failure::WRONG_RESULT {
                return Err(error).with_context(|| format!("case {name}"));
            }
        }
        comm.close()?;
    }
    let total = format!("{} cases, {failed} failed", entries.len());
    rank.print(format_args!("# {total}"))?;
    if failed == 0 { Ok(()) } else { Err(failure::shared(failure::WRONG_RESULT, total)) }
}

fn check(rank: &mut Rank, comm: &mut Communicator, entry: &Entry) -> Result<()> {
    let &Entry { manner, case, number, .. } = entry;
    let differences = match manner {
        Manner::Blocking => return check_blocking(rank, comm, case, number),
        Manner::Split => return check_split(rank, comm, case, number),
        Manner::Tags => overlap::tags(comm, case.len, number as u64)?,
        Manner::Requests => overlap::requests(comm, case.len, number as u64)?,
    };
    rank::agree(&mut rank.comm, judge(&differences, "on the host"))
}

/// Runs a case out of place and in place.
fn check_blocking(
    rank: &mut Rank,
    comm: &mut Communicator,
    case: Case,
    number: usize,
) -> Result<()> {
    let mut verdict = Ok(());
    let placements = [(false, "out of place"), (true, "in place")];
    for (in_place, placement) in
        placements.into_iter().take(1 + usize::from(case.has_form_in_place()))
    {
        let turn = number + usize::from(in_place);
        // All ranks have slices, or all have buffers, or they differ.
        let memory = [Memory::Slice, Memory::Buffer][[0, 1, comm.rank() % 2][turn % 3]];
        let role = case.role(comm.rank(), in_place);
        let mut arrays = rank::agree(&mut rank.comm, rank.place.alloc(comm, role.shape(memory)))?;

        let differences = role.verify(comm, &mut *arrays, (number + turn) as u64)?;
        let (op, root) = (output::list(case.op), output::list(case.root));
        let setting = format!("{placement}, op {op}, root {root}, {memory:?}");
        verdict = verdict.and(judge(&differences, &setting));
    }
    rank::agree(&mut rank.comm, verdict)
}

/// Runs a case among the even ranks and among the odd ones, each in reverse order.
fn check_split(rank: &mut Rank, comm: &mut Communicator, case: Case, number: usize) -> Result<()> {
    let (me, ranks) = (comm.rank(), comm.size());
    let color = me % 2;
    let mut group = comm.split(color, ranks - me)?;
    let found = (group.rank(), group.size());
    let expected = ((ranks - 1 - me) / 2, (ranks - color).div_ceil(2));
    let why = format!("its rank and size in its group are {found:?}, expected {expected:?}");
    let placed = (found == expected).then_some(());
    rank::agree(&mut rank.comm, placed.ok_or(failure::with_code(failure::WRONG_RESULT, why)))?;

    let case = Case { ranks: group.size(), root: case.root.map(|it| it % group.size()), ..case };
    // Each group has its own data, so that a message from the other one shows.
    check_blocking(rank, &mut group, case, number + color)?;
    Ok(group.close()?)
}

fn judge(Differences { count, first }: &Differences, setting: &str) -> Result<()> {
    first.first().map_or(Ok(()), |first| {
        let why = format!("{count} wrong ({setting}); {first}");
        Err(failure::with_code(failure::WRONG_RESULT, why))
    })
}
