//! Which cases a fabric gets.

use std::path::Path;

use anyhow::{Result, ensure};
use clap::ValueEnum;

use super::cases::{self, Case, Workload};
use super::fabric::{Fabric, Site, made_up_hosts};
use super::hostfile::Host;
use super::launchers::Mpirun;
use super::{Args, random_text};
use crate::machine::{Feature, Machine};
use crate::softroce::Guests;

/// PoCL compiles each type's kernel on first use, which under emulation takes most of a minute.
const EMULATED_OPENCL: &str = "ring/f32,direct/f32,broadcast,sendrecv";

/// The user's values for these describe the real hosts' network.
const SITE_SETTINGS: [&str; 3] = ["IBCOMM_INTERFACE", "IBCOMM_HCA", "IBCOMM_GID_INDEX"];

/// Everything that decides about the cases.
pub struct Planner<'a> {
    pub args: &'a Args,
    pub machine: &'a Machine,
    pub site: &'a Site,
    pub features: &'a [Feature],
}

impl Planner<'_> {
    pub fn hosts(&self, fabric: Fabric) -> Result<Vec<Host>> {
        let wanted = self.args.hosts.map(usize::from);
        if let Some(mut hosts) = self.site.hosts(fabric) {
            let (has, wanted) = (hosts.len(), wanted.unwrap_or(hosts.len()));
            ensure!(wanted <= has, "--hosts asks for {wanted}, but the {fabric} fabric has {has}");
            hosts.truncate(wanted);
            return Ok(hosts);
        }
        let (count, most) = match fabric {
            Fabric::Local | Fabric::Slurm => (1, 1),
            Fabric::Netns | Fabric::Hostfile => (wanted.unwrap_or(3), 64),
            Fabric::Softroce => (wanted.unwrap_or(2), Guests::MOST_HOSTS.into()),
        };
        ensure!(count <= most, "the {fabric} fabric has at most {most} hosts");
        Ok(made_up_hosts(count, 2))
    }

    /// The matrix runs with each of them, and all else with the first.
    fn rank_counts(&self, fabric: Fabric, hosts: &[Host]) -> Vec<usize> {
        let (count, slots) = (hosts.len(), hosts.iter().map(|host| host.slots.min(8)).sum());
        let mut counts = match fabric {
            _ if !self.args.ranks.is_empty() => self.args.ranks.iter().map(|&n| n.into()).collect(),
            _ if self.site.hosts(fabric).is_some() => vec![count.max(2), count.max(2).max(slots)],
            Fabric::Local => vec![3, 1, 2, 4, 8],
            Fabric::Netns => vec![2 * count, 2 * count + 1],
            Fabric::Softroce => vec![count.max(2), count + 1],
            Fabric::Hostfile => vec![count + 2],
            Fabric::Slurm => vec![3],
        };
        counts.dedup();
        counts
    }

    /// Those named, or else those that tell something new on this fabric.
    pub fn workloads(&self, fabric: Fabric) -> Vec<Workload> {
        let is_rehearsal =
            matches!(fabric, Fabric::Hostfile | Fabric::Slurm) && self.site.hosts(fabric).is_none();
        let is_wanted = |workload: &Workload| match (fabric, workload.feature()) {
            _ if !self.args.case.is_empty() => self.args.case.contains(workload),
            _ if workload.forces_tcp() => fabric == Fabric::Local,
            (Fabric::Softroce, Some(Feature::Mpi | Feature::Cuda)) => false,
            (_, Some(Feature::Opencl | Feature::Cuda)) => !is_rehearsal,
            _ => true,
        };
        Workload::value_variants().iter().copied().filter(is_wanted).collect()
    }

    /// Why a workload can't run on a fabric, if it can't.
    pub fn obstacle(&self, fabric: Fabric, workload: Workload) -> Option<String> {
        let feature = workload.feature()?;
        // Real hosts may have devices that this one lacks, so naming the case is enough.
        let is_trusted = self.site.hosts(fabric).is_some() && !self.args.case.is_empty();
        let missing = workload.missing_device(self.machine).filter(|_| !is_trusted);
        let in_guest = fabric == Fabric::Softroce && feature != Feature::Opencl;
        let lacks_mpirun = || Mpirun::find(self.machine).err().map(|why| why.to_string());
        missing
            .or(in_guest.then(|| format!("the guests have no {feature}")))
            .or((!self.features.contains(&feature)).then(|| format!("the build has no {feature}")))
            .or_else(|| lacks_mpirun().filter(|_| feature == Feature::Mpi))
    }

    /// A workload's cases. Its programs are in `folder/bin`, and it runs in `folder`.
    pub fn cases(&self, fabric: Fabric, workload: Workload, folder: &Path) -> Result<Vec<Case>> {
        let hosts = self.hosts(fabric)?;
        let mut counts = self.rank_counts(fabric, &hosts);
        let is_emulated_opencl =
            fabric == Fabric::Softroce && workload.feature() == Some(Feature::Opencl);
        if is_emulated_opencl && self.args.ranks.is_empty() {
            counts = vec![2];
        }
        counts.truncate(if workload == Workload::Matrix { counts.len() } else { 1 });

        let is_real = self.site.hosts(fabric).is_some();
        let case = |ranks| {
            let mut command = workload.command(&folder.join("bin"), folder, ranks)?;
            command.current_dir(folder).env("IBCOMM_TOKEN", random_text()?);
            if workload.matrix_device().is_some() {
                let quick = self.args.quick || fabric == Fabric::Softroce;
                let default = is_emulated_opencl.then_some(EMULATED_OPENCL);
                let only = self.args.only.as_deref().or(default);
                command.args(quick.then_some("--quick"));
                command.args(only.map(|only| format!("--only={only}")));
            }
            let links = if is_real {
                self.machine.env.variable("IBCOMM_TRANSPORT")
            } else {
                command.envs(SITE_SETTINGS.map(|name| (name, "")));
                let loader_path = self.machine.loader_path(self.features)?;
                command.envs(loader_path.map(|path| ("LD_LIBRARY_PATH", path)));
                // Whatever the user has set, and though a namespace may see this host's adapter.
                Some(if fabric == Fabric::Softroce { "" } else { "shm,tcp" }.as_ref())
            };
            let links = links.filter(|_| !workload.forces_tcp());
            command.envs(links.map(|links| ("IBCOMM_TRANSPORT", links)));
            let layout = cases::layout(&hosts, ranks);
            Ok(Case { workload, layout, command, network: self.network(fabric) })
        };
        counts.into_iter().map(case).collect()
    }

    fn network(&self, fabric: Fabric) -> Option<&'static str> {
        if self.site.hosts(fabric).is_none() {
            return Some(if fabric == Fabric::Softroce { "verbs" } else { "tcp" });
        }
        // Where this host has an adapter, a silent fall back to TCP is the fault to catch.
        let has_adapter =
            self.features.contains(&Feature::Verbs) && self.machine.has_verbs_device();
        (has_adapter && self.machine.env.variable("IBCOMM_TRANSPORT").is_none()).then_some("verbs")
    }
}

#[cfg(test)]
mod tests {
    use clap::Parser;
    use ibcomm_probe::Environment;

    use super::*;
    use crate::Task;
    use crate::cluster::cases::Outcome;

    /// In an allocation of two nodes, on a machine with nothing installed.
    fn with_planner(flags: &str, links: &str, test: impl Fn(&Planner, &Path)) {
        let line = ["xtask", "test-cluster"].into_iter().chain(flags.split(' '));
        let Task::TestCluster(args) = Task::parse_from(line) else { unreachable!() };
        let root = tempfile::tempdir().unwrap();
        let env = Environment::rooted(root.path()).with("IBCOMM_TRANSPORT", links);
        let (machine, site) = (Machine::probe(env), Site { hostfile: None, allocation: Some(2) });
        let features = &[Feature::Mpi];
        test(&Planner { args: &args, machine: &machine, site: &site, features }, root.path());
    }

    #[test]
    fn real_hosts_are_held_to_the_links_that_the_user_allows() {
        for (allowed, used, passes) in [
            ("tcp", "tcp", true),
            ("verbs", "verbs", true),
            ("verbs", "shm, verbs", false),
            ("SHM, tcp", "shm, tcp", true),
            ("Auto", "shm, tcp", true),
            ("", "tcp", false),
        ] {
            with_planner("--ranks 4", allowed, |planner, folder| {
                let cases = planner.cases(Fabric::Slurm, Workload::Matrix, folder).unwrap();
                let output = vec!["# ranks: 4".into(), format!("# links: {used}"), "ok a".into()];
                let verdict = cases[0].judge(&Outcome { output, failure: None }, folder);
                assert_eq!(verdict.is_ok(), passes, "{allowed:?}: {verdict:?}");
            });
        }
    }

    #[test]
    fn the_users_network_settings_reach_only_real_hosts() {
        with_planner("--ranks 2", "", |planner, folder| {
            for (fabric, expected) in
                [(Fabric::Netns, true), (Fabric::Softroce, true), (Fabric::Slurm, false)]
            {
                let cases = planner.cases(fabric, Workload::Halo, folder).unwrap();
                let line = crate::process::shell_line(&cases[0].command);
                for name in ["IBCOMM_INTERFACE", "IBCOMM_HCA", "IBCOMM_GID_INDEX"] {
                    assert_eq!(line.contains(&format!("{name}='' ")), expected, "{line}");
                }
            }
        });
    }

    #[test]
    fn only_the_mpi_example_needs_mpirun_in_an_allocation() {
        with_planner("--case allreduce,halo", "", |planner, _| {
            assert_eq!(planner.obstacle(Fabric::Slurm, Workload::Halo), None);
            let why = planner.obstacle(Fabric::Slurm, Workload::Allreduce);
            assert_eq!(why.as_deref(), Some("found no MPI"));
        });
    }
}
