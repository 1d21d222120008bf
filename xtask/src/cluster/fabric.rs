//! The kinds of cluster: which hosts each has, and how ranks start there.

use std::fmt;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, anyhow};
use clap::ValueEnum;

use super::bridge::{self, Bridge};
use super::cases::{Case, Workload};
use super::hostfile::{self, Host};
use super::launchers::{self, Mpirun};
use super::namespace::Namespace;
use super::slurm::OneNodeSlurm;
use crate::machine::{Feature, Machine};
use crate::softroce::Guests;

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Fabric {
    /// This host, under mpirun
    Local,
    /// Network namespaces on a bridge
    Netns,
    /// QEMU guests with verbs between them
    #[value(alias = "soft-roce")]
    Softroce,
    /// The hostfile's hosts under mpirun; with no hostfile, network namespaces
    Hostfile,
    /// The allocation's nodes under srun; outside one, a one-node Slurm of its own
    Slurm,
}

impl fmt::Display for Fabric {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.to_possible_value().ok_or(fmt::Error)?.get_name())
    }
}

/// The real hosts that the user has.
pub struct Site {
    pub hostfile: Option<Vec<Host>>,
    /// The number of nodes in the Slurm allocation that this runs in.
    pub allocation: Option<usize>,
}

impl Site {
    /// Those of `fabric`, if it is a real one.
    pub fn hosts(&self, fabric: Fabric) -> Option<Vec<Host>> {
        match fabric {
            Fabric::Hostfile => self.hostfile.clone(),
            // Slurm knows their names.
            Fabric::Slurm => Some(vec![Host { name: String::new(), slots: 2 }; self.allocation?]),
            Fabric::Local | Fabric::Netns | Fabric::Softroce => None,
        }
    }
}

/// The hosts of a private network.
pub fn made_up_hosts(count: usize, slots: usize) -> Vec<Host> {
    (0..count).map(|index| Host { name: bridge::address(index), slots }).collect()
}

impl Fabric {
    pub fn available(self, machine: &Machine, site: &Site, features: &[Feature]) -> Result<()> {
        let obstacle = |obstacle: crate::machine::Obstacle| anyhow!(obstacle.summary());
        let namespaces = || Namespace::available(&machine.env).map_err(obstacle);
        match (self, site.hostfile.is_some(), site.allocation.is_some()) {
            (Self::Slurm, _, true) | (Self::Hostfile, true, true) => {
                machine.env.program("srun").map(drop).context("srun is not on PATH")
            }
            (Self::Local, ..) | (Self::Hostfile, true, false) => Mpirun::find(machine).map(drop),
            (Self::Hostfile, false, _) => Mpirun::find(machine).and_then(|_| namespaces()),
            (Self::Netns, ..) => namespaces(),
            (Self::Slurm, _, false) => OneNodeSlurm::available(&machine.env).map_err(obstacle),
            (Self::Softroce, ..) => {
                anyhow::ensure!(features.contains(&Feature::Verbs), "the build has no verbs");
                Guests::available(&machine.env).map_err(obstacle)
            }
        }
    }
}

/// A fabric that is up, other than the guests.
pub enum Cluster {
    Local,
    Namespaces(Bridge),
    /// `mpirun` is not on the first of them, which must still get rank 0.
    NamespacesByHostfile(Bridge, Vec<Host>),
    OwnSlurm(OneNodeSlurm),
    /// The hosts, or none for any of the allocation's.
    Allocation(Vec<Host>),
    Hosts(Vec<Host>),
}

impl Cluster {
    /// `hosts` and `rate` are for namespaces. `scratch` is a folder with a short and plain path.
    pub fn start(
        fabric: Fabric,
        site: &Site,
        hosts: usize,
        rate: Option<u64>,
        scratch: &Path,
    ) -> Result<Self> {
        let bridge = || {
            let bridge = Bridge::new(hosts, rate)?;
            bridge.write_remote_shell(&scratch.join("rsh")).map(|()| bridge)
        };
        Ok(match (fabric, &site.hostfile, site.allocation) {
            (Fabric::Netns, ..) => Self::Namespaces(bridge()?),
            (Fabric::Hostfile, None, _) => {
                let lines = (0..hosts).map(|host| format!("{} slots=2\r\n", bridge::address(host)));
                std::fs::write(scratch.join("hostfile"), lines.collect::<String>())?;
                Self::NamespacesByHostfile(bridge()?, hostfile::read(&scratch.join("hostfile"))?)
            }
            (Fabric::Hostfile, Some(hosts), None) => Self::Hosts(hosts.clone()),
            (Fabric::Hostfile, Some(hosts), Some(_)) => Self::Allocation(hosts.clone()),
            (Fabric::Slurm, _, Some(_)) => Self::Allocation(Vec::new()),
            (Fabric::Slurm, _, None) => Self::OwnSlurm(OneNodeSlurm::start()?),
            (Fabric::Local | Fabric::Softroce, ..) => Self::Local,
        })
    }

    /// The processes that make up a case.
    pub fn commands(&self, case: &Case, machine: &Machine, scratch: &Path) -> Result<Vec<Command>> {
        let mpirun =
            |hosts: &[Host]| Mpirun::find(machine)?.command(&case.command, &case.layout, hosts);
        let confined = |mut command: Command, interface| {
            launchers::confine_mpi(&mut command, scratch, interface);
            command
        };
        let over = |bridge: &Bridge, hosts: &[Host]| -> Result<Command> {
            let mut mpirun = confined(mpirun(hosts)?, "eth0");
            launchers::use_remote_shell(&mut mpirun, &scratch.join("rsh"));
            Ok(launchers::wrap(bridge.hosts[case.layout.len() - 1].command("env"), &mpirun))
        };
        // How srun starts an MPI program differs from site to site, but mpirun knows Slurm.
        let needs_mpi = case.workload == Workload::Allreduce;
        let in_allocation =
            |hosts| if needs_mpi { mpirun(hosts) } else { Ok(launchers::srun(case, hosts)) };

        Ok(vec![match self {
            Self::Local => {
                confined(Mpirun::find(machine)?.on_this_host(&case.command, case.ranks())?, "lo")
            }
            Self::Namespaces(bridge) if needs_mpi => {
                over(bridge, &made_up_hosts(bridge.hosts.len(), 2))?
            }
            Self::Namespaces(bridge) => {
                return Ok(launchers::on_bridge(bridge, &case.command, &case.layout));
            }
            Self::NamespacesByHostfile(bridge, hosts) => over(bridge, hosts)?,
            Self::OwnSlurm(slurm) => {
                launchers::wrap(slurm.salloc(), &confined(in_allocation(&[])?, "lo"))
            }
            Self::Allocation(hosts) => in_allocation(hosts)?,
            Self::Hosts(hosts) => mpirun(hosts)?,
        }])
    }
}
