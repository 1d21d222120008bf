//! The choice of a port and a GID: a pure function of a description of the host.

#[cfg(test)]
mod tests;

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::fmt;
use std::net::IpAddr;
use std::path::Path;

use crate::{Device, Gid, GidKind, LinkLayer, PortInfo, PortState, VerbsError, sysfs};

/// A host's ports, and where they are.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Host {
    /// Every port, up or not.
    pub ports: Vec<PortInfo>,
    /// The NUMA nodes. With none, every port is equally near.
    pub numa_nodes: Vec<NumaNode>,
    /// Why each device that could not be queried could not.
    pub unreadable: Vec<String>,
}

/// A NUMA node.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct NumaNode {
    /// Its number.
    pub id: usize,
    /// Its CPUs.
    pub cpus: Vec<usize>,
    /// The firmware's distance to each node.
    pub distances: BTreeMap<usize, u32>,
}

/// What narrows a choice. The default suits a lone process.
#[derive(Clone, Copy)]
#[non_exhaustive]
pub struct Wishes<'a> {
    /// Whether the port with this device name and number may be used.
    pub allows: &'a dyn Fn(&str, u8) -> bool,
    /// The entry of the GID table to use, instead of the best.
    pub gid_index: Option<u8>,
    /// This process's place in `local_cpus`.
    pub local_rank: usize,
    /// The CPUs that each process that shares the host's ports may run on.
    pub local_cpus: &'a [Vec<usize>],
}

impl Default for Wishes<'_> {
    fn default() -> Self {
        Self { allows: &|_, _| true, gid_index: None, local_rank: 0, local_cpus: &[] }
    }
}

/// A port, and the GID to use on it. It displays as `mlx5_0:1 (RoCE v2, GID 3)`.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Choice {
    /// The port.
    pub port: PortInfo,
    /// An entry of its table.
    pub gid: Gid,
}

/// A kind of network. Ports on different ones cannot talk. The best comes first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Fabric {
    /// The InfiniBand subnet with this prefix.
    InfiniBand(u64),
    /// RoCE v2 over IPv4.
    RoceIpv4,
    /// RoCE v2 over IPv6.
    RoceIpv6,
    /// RoCE v1.
    RoceV1,
}

impl Choice {
    /// The network that it is on.
    pub fn fabric(&self) -> Fabric {
        match (self.gid.kind, self.gid.address.to_canonical()) {
            (GidKind::InfiniBand, _) => {
                Fabric::InfiniBand((self.gid.address.to_bits() >> 64) as u64)
            }
            (GidKind::RoceV1, _) => Fabric::RoceV1,
            (_, IpAddr::V4(_)) => Fabric::RoceIpv4,
            (_, IpAddr::V6(_)) => Fabric::RoceIpv6,
        }
    }

    /// Names the PCIe slot, whose bandwidth the ports of one adapter share.
    fn slot(&self) -> &str {
        let function = self.port.pci_address.as_deref().and_then(|pci| pci.rsplit_once('.'));
        function.map_or(&self.port.device, |(slot, _)| slot)
    }
}

impl fmt::Display for Choice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.gid.kind {
            GidKind::InfiniBand => {
                write!(f, "{} (InfiniBand, LID {})", self.port.name(), self.port.lid)
            }
            kind => write!(f, "{} ({kind}, GID {})", self.port.name(), self.gid.index),
        }
    }
}

impl PortInfo {
    /// The GID at `gid_index`, or else the port's best one.
    ///
    /// The error says why the port cannot be used, and what to do about it.
    #[doc(hidden)]
    pub fn choose_gid(&self, gid_index: Option<u8>) -> Result<Gid, String> {
        let name = self.name();
        match (self.link_layer, self.state) {
            (LinkLayer::Other, _) => return Err(format!("{name} is {}", self.link_layer)),
            (_, PortState::Active) => {}
            (LinkLayer::InfiniBand, PortState::Initializing) => {
                return Err(format!(
                    "{name} waits for a subnet manager (start one, such as opensm)"
                ));
            }
            _ => return Err(format!("{name} is down (check its cable, switch and interface)")),
        }
        let gid = match gid_index {
            Some(index) => self.gids.iter().find(|gid| gid.index == index).ok_or_else(|| {
                let known: Vec<_> = self.gids.iter().map(Gid::to_string).collect();
                format!("{name} has no GID {index}, only [{}]", known.join(", "))
            }),
            None => {
                let ranked = self.gids.iter().filter_map(|gid| Some((preference(gid)?, gid)));
                let best = ranked.min_by_key(|&(preference, _)| preference).map(|(_, gid)| gid);
                best.ok_or_else(|| {
                    format!(
                        "{name} has no routable RoCE v2 GID (give its network interface an IP \
                         address, or name a GID index)"
                    )
                })
            }
        };
        gid.copied()
    }
}

/// Lower is better, and `None` is never chosen unasked.
fn preference(gid: &Gid) -> Option<(bool, bool, i16)> {
    let address = gid.address.to_canonical();
    let link_local = match address {
        IpAddr::V4(address) => address.is_link_local(),
        IpAddr::V6(address) => address.is_unicast_link_local(),
    };
    let index = i16::from(gid.index);
    match gid.kind {
        GidKind::InfiniBand => Some((false, false, index)),
        _ if link_local || address.is_loopback() => None,
        GidKind::RoceV1 => None,
        GidKind::RoceV2 => Some((false, address.is_ipv6(), index)),
        // The kernel adds each address as v1 and then as v2.
        GidKind::Unknown => Some((true, address.is_ipv6(), -index)),
    }
}

impl Host {
    /// Describes this host. A device that cannot be queried does not hide the others.
    pub fn survey() -> Result<Self, VerbsError> {
        let numa_nodes = sysfs::numa_nodes(Path::new("/sys/devices/system/node"));
        let mut host = Self { numa_nodes, ..Self::default() };
        for device in Device::list()? {
            match device.open().and_then(|context| context.ports()) {
                Ok(ports) => host.ports.extend(ports),
                Err(error) => host.unreadable.push(error.to_string()),
            }
        }
        Ok(host)
    }

    /// Chooses a port for one process, such that all that ask with the same wishes share well.
    ///
    /// Only the fastest ports of the fabric with the most bandwidth are used. Each process gets
    /// the least used of those that are nearest to its CPUs.
    pub fn choose(&self, wishes: &Wishes<'_>) -> Result<Choice, VerbsError> {
        if self.ports.is_empty() && self.unreadable.is_empty() {
            return Err(VerbsError::NoDevice);
        }
        let (mut usable, mut reasons) = (Vec::new(), self.unreadable.clone());
        for port in &self.ports {
            match port.choose_gid(wishes.gid_index) {
                _ if !(wishes.allows)(&port.device, port.number) => {
                    reasons.push(format!("{} is excluded", port.name()));
                }
                Ok(gid) => usable.push(Choice { port: port.clone(), gid }),
                Err(reason) => reasons.push(reason),
            }
        }
        self.share(&best_of(usable), wishes).cloned().ok_or(VerbsError::NoPort(reasons))
    }

    /// Deals out `ports` to all the processes, until it is this one's turn.
    fn share<'a>(&self, ports: &'a [Choice], wishes: &Wishes<'_>) -> Option<&'a Choice> {
        let ranks = wishes.local_cpus.len().max(wishes.local_rank.saturating_add(1));
        let cpus = |rank| wishes.local_cpus.get(rank).map_or(&[][..], Vec::as_slice);
        let mut turns: Vec<_> =
            (0..ranks).map(|rank| (rank, self.nearest(ports, cpus(rank)))).collect();
        // Those with the fewest options go first, and the others fill the gaps.
        turns.sort_by_key(|(_, nearest)| nearest.len());
        let mut users = vec![0_usize; ports.len()];
        let mut slot_users = BTreeMap::<&str, usize>::new();
        for (rank, nearest) in turns {
            let load =
                |&index: &usize| (users[index], slot_users.get(ports[index].slot()).copied());
            let index = nearest.into_iter().min_by_key(load)?;
            if rank == wishes.local_rank {
                return Some(&ports[index]);
            }
            users[index] += 1;
            *slot_users.entry(ports[index].slot()).or_default() += 1;
        }
        None
    }

    /// The indices of the ports that are nearest to any of `cpus`.
    fn nearest(&self, ports: &[Choice], cpus: &[usize]) -> Vec<usize> {
        let is_home = |node: &&NumaNode| cpus.iter().any(|cpu| node.cpus.contains(cpu));
        let homes: Vec<_> = self.numa_nodes.iter().filter(is_home).collect();
        let distance = |choice: &Choice| {
            let to_port = |home: &&NumaNode| home.distances.get(&choice.port.numa_node?).copied();
            homes.iter().filter_map(to_port).min().unwrap_or(u32::MAX)
        };
        let least = ports.iter().map(distance).min();
        (0..ports.len()).filter(|&index| Some(distance(&ports[index])) == least).collect()
    }
}

/// Keeps one fabric, so that all ranks can talk, and its fastest ports, so that no rank holds up
/// the rest. They are put in PCI order, which is the same on hosts of one kind.
fn best_of(mut ports: Vec<Choice>) -> Vec<Choice> {
    let mut bandwidth = BTreeMap::<Fabric, u64>::new();
    for choice in &ports {
        *bandwidth.entry(choice.fabric()).or_default() +=
            u64::from(choice.port.megabits_per_second);
    }
    let best = bandwidth.into_iter().min_by_key(|&(fabric, total)| (Reverse(total), fabric));
    ports.retain(|choice| best.is_some_and(|(fabric, _)| fabric == choice.fabric()));
    let fastest = ports.iter().map(|choice| choice.port.megabits_per_second).max();
    ports.retain(|choice| Some(choice.port.megabits_per_second) == fastest);
    ports.sort_by_key(|Choice { port, .. }| (port.pci_address.clone(), port.name()));
    ports
}
