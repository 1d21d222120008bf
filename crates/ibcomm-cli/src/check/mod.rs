//! `ibcomm check`.

mod claim;
mod entries;
mod expression;
mod matrix;
mod overlap;

use anyhow::{Result, ensure};
use ibcomm::internal::parse_size;
use ibcomm::{Communicator, DataType, Op};

use crate::case::Case;
use crate::collective::Collective;
use crate::memory::{Array, Memory};
use crate::rank::{self, Choice, JobArgs, Rank};
use crate::{element, failure, output};
use claim::Claim;

const USAGE: &str = "\
ibcomm check [OPTIONS] <ALGORITHM> <SIZE> <INIT> <EXPECT>
       ibcomm check [OPTIONS] --matrix [--quick] [--only <CASE>]";

const EXPRESSIONS: &str = "\
Variables: p (rank), np (ranks), i (index), n (elements), nb (bytes).
Operators: + - * / % ^ abs(x) min(x,y) max(x,y); for integers & | ~ << >> xor(x,y); for floats sqrt(x).

Example: ibcomm check ring 128M 'i*np+p' 'i*np*np+np*(np-1)/2' --ranks 4";

#[derive(clap::Args)]
#[command(override_usage = USAGE, after_help = EXPRESSIONS)]
pub struct Args {
    #[command(flatten)]
    single: Option<Single>,
    /// The type of the elements
    #[arg(short, long, value_name = "TYPE", default_value = "i32", conflicts_with = "matrix")]
    datatype: DataType,
    /// sum, prod, min, max, avg, and, or or xor
    #[arg(short, long, default_value = "sum", conflicts_with = "matrix")]
    op: Op,
    /// Check every collective and algorithm at awkward lengths, with messages and groups
    #[arg(long, conflicts_with_all = ["Single", "memory"])]
    matrix: bool,
    /// Keep the matrix short, for slow links
    #[arg(long, conflicts_with = "Single")]
    quick: bool,
    /// Run only these cases of the matrix: ring/f32/1021, or all of ring/f32 or ring
    #[arg(long, value_name = "CASE", value_delimiter = ',', conflicts_with = "Single")]
    only: Vec<String>,
    #[command(flatten)]
    job: JobArgs,
}

#[derive(clap::Args)]
struct Single {
    /// auto, ring, rabenseifner, doubling, direct, circulant, tree or hierarchical
    #[arg(required = false, required_unless_present = "matrix")]
    algorithm: Choice,
    /// The size of each rank's buffer, in bytes or as 4k, 1.5G and so on
    #[arg(required = false, required_unless_present = "matrix", value_parser = parse_size)]
    size: usize,
    /// Each element before the allreduce
    #[arg(required = false, required_unless_present = "matrix", allow_hyphen_values = true)]
    init: String,
    /// Each element after it
    #[arg(required = false, required_unless_present = "matrix", allow_hyphen_values = true)]
    expect: String,
}

pub fn run(args: &Args) -> Result<u8> {
    let job = args.job.job()?;
    let Some(Single { algorithm, size, init, expect }) = &args.single else {
        return matrix::run(&job, args.quick, &args.only);
    };
    let (data_type, op, element_size) = (args.datatype, args.op, args.datatype.size());
    element::require_support(op, data_type)?;
    ensure!(
        size.is_multiple_of(element_size),
        "{size} bytes are no whole number of {data_type}, which has {element_size}"
    );
    let len = size / element_size;
    let case = Case { op: Some(op), ..Case::new(Collective::Allreduce, job.ranks, data_type, len) };
    let claim =
        claim::parse(claim::Setting { data_type, op, len, ranks: job.ranks }, init, expect)?;
    job.run(Communicator::builder().algorithm(algorithm.0), |rank| {
        check(rank, &case, args.job.memory, &*claim)
    })
}

fn check(rank: &mut Rank, case: &Case, memory: Memory, claim: &dyn Claim) -> Result<()> {
    let role = case.role(rank.comm.rank(), true);
    let mut arrays = rank.alloc(role.shape(memory))?;
    let links = output::list(rank.links()?);
    let (me, comm) = (rank.comm.rank(), &mut rank.comm);

    let mut filled = Ok(());
    let written = arrays.write(Array::Input, &mut |bytes| filled = claim.fill(me, bytes));
    rank::agree(comm, filled.and(written))?;

    arrays.repeat(comm, &role.call, 1)?;
    let algorithm = comm.stats().last_algorithm;

    let verdict = arrays.read(Array::Input).and_then(|result| {
        let differences = claim.compare(me, result)?;
        let (wrong, first) = (differences.count, differences.first.join("\n  "));
        let message = format!("{wrong} of {} elements are wrong:\n  {first}", case.len);
        if wrong == 0 { Ok(()) } else { Err(failure::with_code(failure::WRONG_RESULT, message)) }
    });
    rank::agree(comm, verdict)?;

    let Case { len, data_type, .. } = case;
    let (op, algorithm) = (output::list(case.op), output::list(algorithm));
    let (ranks, device) = (comm.size(), rank.place.name());
    let line = format!(
        "ok: {op} of {len} {data_type} by {algorithm}; ranks: {ranks}; links: {links}; device: {device}"
    );
    rank.print(line).map(drop)
}
