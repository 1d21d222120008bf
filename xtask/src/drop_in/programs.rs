//! Unchanged MPI programs, whose results must be the same with the drop-in as without it.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use ibcomm_probe::Environment;

use crate::cluster::peer_bench::peers::Peer;
use crate::process;

/// Sums in another order differ in their last bits, and a simulation lets that grow.
const TOLERANCE: f64 = 1e-6;

pub struct Program {
    pub name: &'static str,
    ranks: usize,
    /// The least calls that each rank must see served.
    least_served: u64,
    /// Writes its input to a folder, and returns its command line. `None` if this MPI lacks it.
    prepare: fn(&Peer, &Path) -> Result<Option<Command>>,
    /// The lines of results, without timings, from its output and its folder.
    results: fn(&str, &Path) -> Result<Vec<String>>,
}

pub const ALL: [Program; 4] = [
    Program { name: "Fortran", ranks: 3, least_served: 15, prepare: fortran, results: marked },
    Program { name: "IMB-MPI1", ranks: 2, least_served: 1000, prepare: imb, results: imb_rows },
    Program { name: "LAMMPS", ranks: 4, least_served: 100, prepare: lammps, results: marked },
    Program { name: "HPCC", ranks: 4, least_served: 100, prepare: hpcc, results: hpcc_summary },
];

impl Program {
    /// Runs it both ways, and says how that went.
    pub fn compare(&self, peer: &Peer, library: &Path, scratch: &Path) -> Result<String> {
        let Some((usual, _)) = self.run(peer, None, scratch)? else {
            return Ok("skipped: not installed for this MPI".to_owned());
        };
        let (ours, output) = self.run(peer, Some(library), scratch)?.context("it has gone")?;
        ensure!(!usual.is_empty(), "{} printed no result", self.name);
        let is_same =
            usual.len() == ours.len() && usual.iter().zip(&ours).all(|(a, b)| agree(a, b));
        ensure!(is_same, "expected\n{}\nbut got\n{}", usual.join("\n"), ours.join("\n"));

        let count = |line: &str| line.split_once(" served ")?.1.split(' ').next()?.parse().ok();
        let served: Vec<u64> = output.lines().filter_map(count).collect();
        let least = served.iter().copied().min().unwrap_or(0);
        let is_enough = served.len() == self.ranks && least >= self.least_served;
        ensure!(is_enough, "too few calls were served: {served:?}");
        Ok(format!("ok: {} lines agree; each rank had at least {least} calls served", ours.len()))
    }

    /// Its results, and all that it printed.
    fn run(
        &self,
        peer: &Peer,
        library: Option<&Path>,
        scratch: &Path,
    ) -> Result<Option<(Vec<String>, String)>> {
        let folder = tempfile::tempdir_in(scratch)?;
        let Some(program) = (self.prepare)(peer, folder.path())? else { return Ok(None) };
        let mut mpirun = peer.launcher(self.ranks, scratch);
        mpirun.current_dir(&folder).args(["env", "IBCOMM_LOG=info", "OMP_NUM_THREADS=1"]);
        mpirun.args(library.map(|library| format!("LD_PRELOAD={}", library.display())));
        mpirun.arg(program.get_program()).args(program.get_args());
        println!("$ {}", process::shell_line(&mpirun));
        let mut output = String::new();
        let status = process::stream(mpirun, |line| output += &(line + "\n"))?;
        ensure!(status.success(), "{} failed ({status}):\n{output}", self.name);
        Ok(Some(((self.results)(&output, folder.path())?, output)))
    }
}

/// Whether two lines have the same words, and nearly the same numbers.
fn agree(a: &str, b: &str) -> bool {
    let [a, b] = [a, b].map(|line| line.split_whitespace().collect::<Vec<_>>());
    let is_close = |(a, b): (&&str, &&str)| match (a.parse::<f64>(), b.parse::<f64>()) {
        (Ok(a), Ok(b)) => (a - b).abs() <= TOLERANCE * a.abs(),
        _ => a == b,
    };
    a.len() == b.len() && a.iter().zip(&b).all(is_close)
}

/// A program in the folder of the MPI's wrapper, where packages that use that MPI put theirs.
fn beside_wrapper(peer: &Peer, name: &str) -> Option<PathBuf> {
    Some(peer.mpi.wrapper()?.with_file_name(name)).filter(|path| path.exists())
}

fn marked(output: &str, _: &Path) -> Result<Vec<String>> {
    Ok(output.lines().filter(|line| line.starts_with("result ")).map(str::to_owned).collect())
}

fn fortran(peer: &Peer, folder: &Path) -> Result<Option<Command>> {
    let mpif90 = || {
        let mut mpif90 = peer.compiler("mpif90");
        mpif90.current_dir(folder).args(["-ffree-line-length-none", "sums.F90", "-o", "sums"]);
        mpif90
    };
    let has_compiler = Environment::current().program("gfortran").is_some();
    if !has_compiler || !Path::new(mpif90().get_program()).exists() {
        return Ok(None);
    }
    fs::write(folder.join("sums.F90"), include_str!("sums.F90"))?;
    if !mpif90().output()?.status.success() {
        println!("Only mpif.h is tried: this gfortran can't use the modules of {}.", peer.label);
        process::read(mpif90().arg("-DNO_MODULES"))?;
    }
    Ok(Some(Command::new(folder.join("sums"))))
}

fn imb(peer: &Peer, _: &Path) -> Result<Option<Command>> {
    Ok(beside_wrapper(peer, "IMB-MPI1").map(|path| {
        let mut imb = Command::new(path);
        imb.args("-msglog 2:20 -iter 20 -iter_policy off".split(' '));
        imb.args(["Allreduce", "Reduce", "Reduce_scatter", "Reduce_scatter_block", "Barrier"]);
        imb
    }))
}

/// Intel's build checks no result, so these are the benchmarks and sizes that it got through. A
/// build that checks ends each row with its defects, and then says how all went.
fn imb_rows(output: &str, _: &Path) -> Result<Vec<String>> {
    let row = |line: &str| {
        if line.starts_with("# Benchmarking") || line.contains("!!!!") {
            return Some(line.to_owned());
        }
        let first = line.split_whitespace().next()?;
        first.parse::<u64>().is_ok().then(|| first.to_owned())
    };
    Ok(output.lines().filter_map(row).collect())
}

fn lammps(peer: &Peer, folder: &Path) -> Result<Option<Command>> {
    fs::write(folder.join("in.melt"), include_str!("melt.lammps"))?;
    Ok(beside_wrapper(peer, "lmp").map(|path| {
        let mut lmp = Command::new(path);
        lmp.args(["-in", "in.melt"]);
        lmp
    }))
}

fn hpcc(peer: &Peer, folder: &Path) -> Result<Option<Command>> {
    const INPUT: &str = "/usr/share/doc/hpcc/examples/_hpccinf.txt";
    let Some(path) = beside_wrapper(peer, "hpcc") else { return Ok(None) };
    fs::copy(INPUT, folder.join("hpccinf.txt")).context(INPUT)?;
    Ok(Some(Command::new(path)))
}

/// Its own verdict, and the norms and error counts that don't depend on its random seeds.
fn hpcc_summary(_: &str, folder: &Path) -> Result<Vec<String>> {
    const KEYS: [&str; 8] = [
        "Success",
        "HPL_Anorm1",
        "HPL_AnormI",
        "HPL_Xnorm1",
        "HPL_XnormI",
        "PTRANS_residual",
        "MPIRandomAccess_Errors",
        "MPIRandomAccess_LCG_Errors",
    ];
    let report = fs::read_to_string(folder.join("hpccoutf.txt"))?;
    let is_right = report.lines().any(|line| line == "Success=1") && !report.contains("FAILED");
    ensure!(is_right, "HPCC's own checks failed:\n{report}");
    let pairs = report.lines().filter_map(|line| line.split_once('='));
    Ok(pairs
        .filter(|(key, _)| KEYS.contains(key))
        .map(|(key, value)| format!("{key} {value}"))
        .collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lines_may_differ_only_in_the_last_digits() {
        assert!(agree("result 1.00000001 0", "result  1 0"));
        for other in ["result 1.001 0", "result 1 1e-9", "result NaN 0", "other 1 0", "result 1"] {
            assert!(!agree("result 1 0", other), "{other}");
        }
    }
}
