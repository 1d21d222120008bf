//! `cargo xtask bench-peers`: each installed MPI, paired with ibcomm in one process.

mod cases;
mod chart;
pub mod peers;
mod report;

use std::ffi::OsString;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use clap::{ValueEnum, value_parser};

use self::cases::{Case, START_UP_RANKS};
use self::peers::{Name, Peer};
use self::report::{Report, Row, Samples};
use crate::process::{self, Job};
use crate::{drop_in, folders, interrupt};

/// The table in `docs/performance.md` lies between these.
const MARKS: [&str; 2] = ["<!-- bench-peers -->\n", "<!-- /bench-peers -->"];

#[derive(clap::Args)]
pub struct Args {
    /// The peers to meet [default: all that are installed]
    #[arg(long, short, value_delimiter = ',', ignore_case = true)]
    peer: Vec<Name>,
    /// What to measure [default: everything but the drop-in]
    #[arg(long, short, value_delimiter = ',', ignore_case = true)]
    case: Vec<Case>,
    /// How many times to start the ranks. Each figure is the median over these
    #[arg(long, short, default_value_t = 5, value_parser = value_parser!(u16).range(1..=1000))]
    runs: u16,
    /// Put the table and the chart into docs/performance.md
    #[arg(long, conflicts_with_all = ["peer", "case", "runs", "sizes"])]
    docs: bool,
    /// Show each command that starts ranks
    #[arg(long, short)]
    verbose: bool,
    /// The bytes of each call's larger buffer
    #[arg(value_delimiter = ',', value_parser = parse_size)]
    #[arg(default_value = "8,1K,16K,256K,1M,4M,32M,256M")]
    sizes: Vec<u64>,
}

fn parse_size(text: &str) -> Result<u64> {
    let bytes = parse_size::Config::new().with_binary().parse_size(text.trim())?;
    ensure!((4..=1 << 32).contains(&bytes) && bytes % 4 == 0, "expected a multiple of 4, up to 4G");
    Ok(bytes)
}

/// One case against one peer.
struct Pairing<'a> {
    case: Case,
    peer: &'a Peer,
    samples: Samples,
}

pub fn run(args: &Args) -> Result<()> {
    let peers = peers::choose(&args.peer)?;
    let is_chosen =
        |case: &Case| (args.case.is_empty() && *case != Case::DropIn) || args.case.contains(case);
    let mut pairings = Vec::new();
    for case in Case::value_variants().iter().copied().filter(is_chosen) {
        let rivals = peers.iter().filter(|peer| case.applies_to(peer.name));
        let rivals = rivals.take(if case.is_against_f32() { 1 } else { usize::MAX });
        pairings.extend(rivals.map(|peer| Pairing { case, peer, samples: Samples::default() }));
    }
    let times_start_up = is_chosen(&Case::StartUp);
    ensure!(times_start_up || !pairings.is_empty(), "these cases are against Open MPI only");

    let folder = folders::output("peers")?;
    let program = build(&peers, &folder)?;
    for Pairing { peer, .. } in pairings.iter().filter(|pairing| pairing.case == Case::DropIn) {
        fs::copy(drop_in::build(&peer.variables, false)?, drop_in_library(&folder, peer))?;
    }
    let _deferred = interrupt::defer();
    let scratch = tempfile::tempdir()?;
    let (mut start_ups, mut failures, started) = (Vec::new(), 0, Instant::now());
    // The runs of one case lie far apart, so that no busy minute decides its median.
    for run in 1..=args.runs {
        println!("Run {run} of {}, after {} s", args.runs, started.elapsed().as_secs());
        pairings.retain_mut(|pairing| {
            let command = pairing.command(&program, &folder, scratch.path(), &args.sizes);
            let result = interrupt::check().and_then(|()| pairing.measure(command, args.verbose));
            if let (Err(error), Ok(())) = (&result, interrupt::check()) {
                eprintln!("error: {:?} against {}: {error:#}", pairing.case, pairing.peer.label);
                failures += 1;
            }
            result.is_ok()
        });
        interrupt::check()?;
        start_ups.extend(times_start_up.then(|| time_start_up(&program)).transpose()?);
    }

    let mut rows = Vec::new();
    for pairings in pairings.chunk_by(|a, b| a.case == b.case) {
        for way in 0..pairings[0].case.ways().len() {
            for pairing in pairings {
                rows.push(pairing.row(way, &args.sizes).context("a figure is missing")?);
            }
        }
    }
    let report =
        Report { sizes: args.sizes.clone(), rows, start_up_seconds: report::median(start_ups) };
    let (tables, chart) = (report.times() + &report.gains(), chart::svg(&report));
    fs::write(folder.join("peers.md"), &tables)?;
    fs::write(folder.join("peers.svg"), &chart)?;
    println!("\n{tables}\nThe tables and a chart are in {}.", folder.display());
    ensure!(failures == 0, "{failures} of the cases failed, and are left out");
    if args.docs { write_docs(&report.gains(), &chart) } else { Ok(()) }
}

/// Compiles the ranks' program, which it returns, and each peer's shim.
fn build(peers: &[Peer], folder: &Path) -> Result<PathBuf> {
    process::run(&mut process::cargo(&["build", "--release", "-p", "ibcomm-versus"]))?;
    for peer in peers {
        let mut mpicc = peer.compiler("mpicc");
        mpicc.args(["-O2", "-shared", "-fPIC", "-o"]).arg(shim(folder, peer));
        process::read(mpicc.arg(folders::workspace().join("crates/ibcomm-versus/shim.c")))?;
    }
    // A copy, so that another build can't change it between runs.
    let (built, copy) = (folder.join("../../release/ibcomm-versus"), folder.join("ibcomm-versus"));
    let _ = fs::remove_file(&copy);
    fs::copy(&built, &copy).with_context(|| format!("copying {}", built.display()))?;
    Ok(copy)
}

fn shim(folder: &Path, peer: &Peer) -> PathBuf {
    folder.join(peer.name.as_str()).with_extension("so")
}

fn drop_in_library(folder: &Path, peer: &Peer) -> PathBuf {
    folder.join(format!("drop-in-{}.so", peer.name.as_str()))
}

impl Pairing<'_> {
    fn command(&self, program: &Path, folder: &Path, scratch: &Path, sizes: &[u64]) -> Command {
        let Self { case, peer, .. } = *self;
        let mut ways = vec![if case.is_against_f32() { "slices" } else { "peer" }];
        ways.extend(case.ways().iter().map(|way| way.name));
        let mut mpirun = peer.launcher(case.ranks(), scratch);
        if case == Case::DropIn {
            let mut preload = OsString::from("LD_PRELOAD=");
            preload.push(drop_in_library(folder, peer));
            mpirun.arg("env").arg(preload).arg("IBCOMM_LOG=ibcomm_pmpi=info");
        }
        mpirun.arg(program).args(["time", "--shim"]).arg(shim(folder, peer));
        mpirun.args(["--vendor", peer.mpi.vendor().unwrap_or_default()]);
        mpirun.args((peer.name == Name::Ucc).then_some("--ucc"));
        if case == Case::Tcp {
            mpirun.env("OMPI_MCA_btl", "self,tcp").arg("--tcp");
        }
        mpirun.args(["--collective", case.collective(), "--ways", &ways.join(",")]);
        mpirun.args(sizes.iter().map(u64::to_string));
        mpirun
    }

    fn measure(&mut self, command: Command, is_verbose: bool) -> Result<()> {
        let (line, started) = (process::shell_line(&command), Instant::now());
        let mut is_served = false;
        let status = process::stream(command, |line| {
            if line.contains("and passed 0 to the MPI") {
                is_served = !line.contains("served 0 calls");
            } else if self.samples.add(&line).is_none() {
                eprintln!("{line}");
            }
        })?;
        if is_verbose {
            println!("$ {line}\n  took {:.1} s", started.elapsed().as_secs_f64());
        }
        ensure!(status.success(), "`{line}` failed ({status})");
        ensure!(is_served == (self.case == Case::DropIn), "the drop-in did not serve every call");
        Ok(())
    }

    fn row(&self, index: usize, sizes: &[u64]) -> Option<Row> {
        let way = self.case.ways().into_iter().nth(index)?;
        let rival = if self.case.is_against_f32() { "ibcomm's f32" } else { &self.peer.label };
        let (rival_seconds, _) = self.samples.medians(sizes, 0)?;
        let (seconds, gains) = self.samples.medians(sizes, 1 + index)?;
        let (title, target) = (way.title, way.target);
        Some(Row { title, rival: rival.to_owned(), target, rival_seconds, seconds, gains })
    }
}

/// The seconds from the first rank's launch until all have the result of a first call.
fn time_start_up(program: &Path) -> Result<f64> {
    let (output, writer) = std::io::pipe()?;
    let token = format!("bench-peers-{}-{:?}", std::process::id(), Instant::now());
    let launch = |rank: usize| {
        let mut command = Command::new(program);
        command.arg("start").env("IBCOMM_TOKEN", &token).env_remove("IBCOMM_ROOT");
        command.env("IBCOMM_RANK", rank.to_string()).env("IBCOMM_SIZE", START_UP_RANKS.to_string());
        Job::spawn_into(command, writer.try_clone()?.into())
    };
    let started = Instant::now();
    let _ranks = (0..START_UP_RANKS).map(launch).collect::<Result<Vec<_>>>()?;
    drop(writer);
    let (mut ready, mut seconds) = (0, 0.0);
    for line in process::lines(output) {
        ensure!(line == "ready", "a rank could not start: {line}");
        (ready, seconds) = (ready + 1, started.elapsed().as_secs_f64());
    }
    ensure!(ready == START_UP_RANKS, "only {ready} ranks started");
    Ok(seconds)
}

fn write_docs(table: &str, chart: &str) -> Result<()> {
    let docs = folders::workspace().join("docs");
    let page = docs.join("performance.md");
    let text = fs::read_to_string(&page)?;
    let missing = |mark: &str| format!("{} has no line {}", page.display(), mark.trim());
    let [begin, end] = MARKS;
    let (before, rest) = text.split_once(begin).with_context(|| missing(begin))?;
    let (_, after) = rest.split_once(end).with_context(|| missing(end))?;
    let image = "![How many times as fast ibcomm is, by case, size and peer](peers.svg)";
    fs::write(&page, format!("{before}{begin}\n{image}\n\n{table}\n{end}{after}"))?;
    Ok(fs::write(docs.join("peers.svg"), chart)?)
}
