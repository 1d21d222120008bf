//! What runs on a fabric.

use std::fmt;
use std::path::Path;
use std::process::Command;

use anyhow::{Result, ensure};
use clap::ValueEnum;

use super::hostfile::Host;
use super::weights;
use crate::machine::{Feature, Machine};

const LOADER_ERROR: &str = "error while loading shared libraries: ";

/// A part of the matrix, or an example.
#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Workload {
    Matrix,
    MatrixTcp,
    MatrixOpencl,
    MatrixOpenclTcp,
    MatrixCuda,
    Sendrecv,
    Halo,
    #[value(alias = "average_weights")]
    AverageWeights,
    Allreduce,
    #[value(alias = "allreduce_cuda")]
    AllreduceCuda,
}

impl Workload {
    pub fn feature(self) -> Option<Feature> {
        match self {
            Self::MatrixOpencl | Self::MatrixOpenclTcp => Some(Feature::Opencl),
            Self::MatrixCuda | Self::AllreduceCuda => Some(Feature::Cuda),
            Self::Allreduce => Some(Feature::Mpi),
            Self::Matrix | Self::MatrixTcp | Self::Sendrecv | Self::Halo | Self::AverageWeights => {
                None
            }
        }
    }

    pub fn forces_tcp(self) -> bool {
        matches!(self, Self::MatrixTcp | Self::MatrixOpenclTcp)
    }

    /// The device that it runs the matrix on, unless it is an example.
    pub fn matrix_device(self) -> Option<&'static str> {
        match self {
            Self::Matrix | Self::MatrixTcp => Some("cpu"),
            Self::MatrixOpencl | Self::MatrixOpenclTcp => Some("opencl"),
            Self::MatrixCuda => Some("cuda"),
            _ => None,
        }
    }

    /// Why this machine lacks its device, if it does.
    pub fn missing_device(self, machine: &Machine) -> Option<String> {
        match self.feature()? {
            Feature::Cuda if !machine.has_gpu() => Some("no GPU".to_owned()),
            feature => machine.runs(feature).err().map(|obstacle| obstacle.summary()),
        }
    }

    /// The program under `bin` and its arguments. Writes its inputs to `folder`, where it runs.
    pub fn command(self, bin: &Path, folder: &Path, ranks: usize) -> Result<Command> {
        let Some(device) = self.matrix_device() else {
            let mut example = Command::new(bin.join(self.to_string().replace('-', "_")));
            match self {
                Self::AverageWeights => example.args(weights::prepare(folder, ranks)?),
                Self::Allreduce | Self::AllreduceCuda => example.arg("4M"),
                _ => &mut example,
            };
            return Ok(example);
        };
        let mut check = Command::new(bin.join("ibcomm"));
        check.args(["check", "--matrix", "--device", device]);
        check.envs(self.forces_tcp().then_some(("IBCOMM_TRANSPORT", "tcp")));
        Ok(check)
    }
}

impl fmt::Display for Workload {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.to_possible_value().ok_or(fmt::Error)?.get_name())
    }
}

/// One start of the ranks.
pub struct Case {
    pub workload: Workload,
    /// How many ranks each host has.
    pub layout: Vec<usize>,
    /// What every rank runs.
    pub command: Command,
    /// The link that hosts must use between them, if it is known.
    pub network: Option<&'static str>,
}

/// How a case's processes ended.
#[derive(Default)]
pub struct Outcome {
    pub output: Vec<String>,
    /// The first failure among them.
    pub failure: Option<String>,
}

impl Case {
    pub fn ranks(&self) -> usize {
        self.layout.iter().sum()
    }

    /// What the case showed, or why it failed. `folder` is where it ran.
    pub fn judge(&self, outcome: &Outcome, folder: &Path) -> Result<String> {
        let lines = |prefix| outcome.output.iter().filter_map(move |l| l.strip_prefix(prefix));
        let unloadable = outcome.output.iter().find_map(|line| line.split_once(LOADER_ERROR));
        if let Some((_, why)) = unloadable {
            anyhow::bail!("a host lacks a library (see --without): {why}");
        }
        if let Some(why) = lines("FAILED ").next().or(outcome.failure.as_deref()) {
            anyhow::bail!("{why}");
        }
        if self.workload == Workload::AverageWeights {
            weights::verify(folder, self.ranks())?;
        }
        if self.workload.matrix_device().is_none() {
            return Ok(String::new());
        }
        // Under the wrong launcher, each process passes as a world of one.
        let (ranks, wanted) = (lines("# ranks: ").collect::<Vec<_>>(), self.ranks().to_string());
        ensure!(ranks == [&wanted], "not one job of {wanted} ranks, but of {ranks:?}");
        let links = lines("# links: ").next().unwrap_or_default();
        let used: Vec<_> = links.split(", ").filter(|_| self.ranks() > 1).collect();
        self.check_links(&used)?;
        let passed = lines("ok ").count();
        ensure!(passed > 0, "the matrix ran nothing");
        Ok(format!("{passed} checks; links: {links}"))
    }

    fn check_links(&self, used: &[&str]) -> Result<()> {
        let mut expected = Vec::new();
        let shares_memory = self.allows_shm() && self.layout.iter().any(|&ranks| ranks > 1);
        expected.extend(shares_memory.then_some("shm"));
        if self.layout.len() > 1 || (self.ranks() > 1 && !shares_memory) {
            let known = self.workload.forces_tcp().then_some("tcp").or(self.network);
            let found = used.iter().copied().find(|&link| link != "shm");
            expected.push(known.or(found).unwrap_or("tcp"));
        }
        let same = used.len() == expected.len() && expected.iter().all(|link| used.contains(link));
        ensure!(same, "it used {}, not {}", used.join(" and "), expected.join(" and "));
        Ok(())
    }

    fn allows_shm(&self) -> bool {
        let setting = self.command.get_envs().find(|(name, _)| *name == "IBCOMM_TRANSPORT");
        let links = setting.and_then(|(_, links)| links).unwrap_or_default();
        let links = links.to_string_lossy().to_lowercase();
        links.is_empty() || links == "auto" || links.contains("shm")
    }
}

impl Outcome {
    /// The first check of the matrix that failed.
    pub fn failed_check(&self) -> Option<&str> {
        self.output.iter().find_map(|line| Some(line.strip_prefix("FAILED ")?.split_once(':')?.0))
    }
}

/// Deals ranks out to the hosts in turn, beyond a host's slots only once all are full.
pub fn layout(hosts: &[Host], ranks: usize) -> Vec<usize> {
    let mut layout = vec![0_usize; hosts.len().min(ranks)];
    for _ in 0..ranks {
        let load =
            |&host: &usize| ((layout[host] + 1).saturating_sub(hosts[host].slots), layout[host]);
        if let Some(host) = (0..layout.len()).min_by_key(load) {
            layout[host] += 1;
        }
    }
    layout
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ranks_spread_evenly_within_slots() {
        let hosts = [1, 4, 2].map(|slots| Host { name: String::new(), slots });
        assert_eq!(layout(&hosts, 2), [1, 1]);
        assert_eq!(layout(&hosts, 5), [1, 2, 2]);
        assert_eq!(layout(&hosts, 7), [1, 4, 2]);
        assert_eq!(layout(&hosts, 10), [2, 5, 3]);
    }

    fn judge(layout: &[usize], network: Option<&'static str>, output: &str) -> String {
        let (workload, command) = (Workload::Matrix, Command::new("ibcomm"));
        let case = Case { workload, layout: layout.to_vec(), command, network };
        let outcome =
            Outcome { output: output.split('|').map(Into::into).collect(), failure: None };
        case.judge(&outcome, Path::new("")).unwrap_or_else(|error| error.to_string())
    }

    #[test]
    fn a_matrix_passes_only_as_one_job_on_the_expected_links() {
        let mixed = "# ranks: 3|# links: shm, tcp|ok a|ok b";
        assert_eq!(judge(&[2, 1], Some("tcp"), mixed), "2 checks; links: shm, tcp");
        assert_eq!(judge(&[2, 1], None, mixed), "2 checks; links: shm, tcp");
        assert_eq!(judge(&[2, 1], Some("verbs"), mixed), "it used shm and tcp, not shm and verbs");
        assert_eq!(judge(&[3], None, mixed), "it used shm and tcp, not shm");
        assert_eq!(judge(&[1, 1], None, "# ranks: 2|# links: shm|ok a"), "it used shm, not tcp");
        assert_eq!(judge(&[1], None, "# ranks: 1|# links: none"), "the matrix ran nothing");
        assert_eq!(judge(&[1], None, "# ranks: 1|ok a|FAILED b: wrong"), "b: wrong");
        assert!(judge(&[2], None, &format!("a: {LOADER_ERROR}libx.so")).ends_with("): libx.so"));
        assert!(judge(&[2], None, "# ranks: 1|# ranks: 1|ok a").starts_with("not one job"));
    }
}
