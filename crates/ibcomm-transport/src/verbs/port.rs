//! The port that a rank uses.

use std::error::Error;
use std::fmt;
use std::sync::Arc;

use ibcomm_pool::{Keys, Region, Registrar, Registration};
use ibcomm_verbs::{
    self as verbs, Access, Context, Device, Host, LinkLayer, MemoryRegion, PortInfo,
    ProtectionDomain, Service, VerbsError, Wishes,
};
use serde::{Deserialize, Serialize};

use super::{PendingLink, adapter};
use crate::LinkError;

/// What decides a rank's port.
#[derive(Clone, Copy)]
pub struct PortRequest<'a> {
    /// Whether the port with this device name and number may be used.
    pub allows: &'a dyn Fn(&str, u8) -> bool,
    /// The entry of the GID table to use, instead of the best.
    pub gid_index: Option<u8>,
    /// On RoCE v2, the IP header's DSCP and ECN bits.
    pub traffic_class: u8,
    /// The service level, from 0 to 15.
    pub service_level: u8,
    /// This rank's place among those on its host.
    pub local_rank: usize,
    /// The CPU affinity of each rank on this host, by local rank.
    pub local_cpus: &'a [Vec<usize>],
}

/// The network that a port is on. Two ports can talk exactly when their fabrics are equal.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Fabric(Network);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
enum Network {
    InfiniBand { subnet: u64 },
    RoceIpv4,
    RoceIpv6,
    RoceV1,
}

impl fmt::Display for Fabric {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0 {
            Network::InfiniBand { subnet } => write!(f, "InfiniBand subnet {subnet:#x}"),
            Network::RoceIpv4 => f.write_str("RoCE v2 over IPv4"),
            Network::RoceIpv6 => f.write_str("RoCE v2 over IPv6"),
            Network::RoceV1 => f.write_str("RoCE v1"),
        }
    }
}

/// An open port. It displays as `mlx5_0:1 (RoCE v2, GID 3)`.
#[derive(Debug)]
pub struct Port {
    pub(super) domain: ProtectionDomain,
    pub(super) choice: verbs::Choice,
    pub(super) service: Service,
}

impl Port {
    /// Opens the nearest port that suits `request`, spreading a host's ranks over its ports.
    pub fn open(request: &PortRequest<'_>) -> Result<Self, LinkError> {
        let mut wishes = Wishes::default();
        wishes.allows = request.allows;
        wishes.gid_index = request.gid_index;
        wishes.local_rank = request.local_rank;
        wishes.local_cpus = request.local_cpus;
        let mut service = Service::default();
        service.traffic_class = request.traffic_class;
        service.service_level = request.service_level;

        let choice = Host::survey().and_then(|host| host.choose(&wishes)).map_err(|error| {
            let settings = "IBCOMM_HCA and IBCOMM_GID_INDEX narrow the choice";
            match error {
                VerbsError::NoPort(_) => LinkError::Adapter(format!("{error}; {settings}").into()),
                _ => adapter(error),
            }
        })?;
        let context = Context::open(&choice.port.device).map_err(adapter)?;
        Ok(Self { domain: context.protection_domain().map_err(adapter)?, choice, service })
    }

    /// Whether this host has any verbs device, usable or not.
    pub fn has_hardware() -> bool {
        Device::list().is_ok_and(|devices| !devices.is_empty())
    }

    /// Lets this port's links, and their peers, read a pool. No peer can write it.
    pub fn registrar(&self) -> Arc<dyn Registrar> {
        Arc::new(PoolRegistrar(self.domain.clone()))
    }

    /// The network that the port is on.
    pub fn fabric(&self) -> Fabric {
        Fabric(match self.choice.fabric() {
            verbs::Fabric::InfiniBand(subnet) => Network::InfiniBand { subnet },
            verbs::Fabric::RoceIpv4 => Network::RoceIpv4,
            verbs::Fabric::RoceIpv6 => Network::RoceIpv6,
            _ => Network::RoceV1,
        })
    }

    /// The adapter and the port's number, such as `mlx5_0:1`.
    pub fn name(&self) -> String {
        self.choice.port.name()
    }

    /// Makes one end of a link, with all the memory that it will need.
    pub fn prepare(&self) -> Result<PendingLink, LinkError> {
        PendingLink::new(self)
    }
}

impl fmt::Display for Port {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.choice.fmt(f)
    }
}

struct PoolRegistrar(ProtectionDomain);

impl Registrar for PoolRegistrar {
    unsafe fn register(
        &self,
        region: Region,
    ) -> Result<Box<dyn Registration>, Box<dyn Error + Send + Sync>> {
        // SAFETY: the caller keeps the region mapped until the registration is dropped.
        let region = unsafe { self.0.register(region.start, region.len, Access::RemoteRead) }?;
        Ok(Box::new(PoolRegistration(region)))
    }
}

struct PoolRegistration(MemoryRegion);

impl Registration for PoolRegistration {
    fn keys(&self) -> Keys {
        Keys { local: self.0.local_key(), remote: self.0.remote_key() }
    }
}

/// One line for each port of this host, and for each device that can't be queried.
/// A host with no device gives the error that says so.
pub fn describe_devices() -> Result<Vec<String>, LinkError> {
    let host = Host::survey().map_err(adapter)?;
    let lines: Vec<_> = host.ports.iter().map(describe).chain(host.unreadable).collect();
    if lines.is_empty() { Err(adapter(VerbsError::NoDevice)) } else { Ok(lines) }
}

fn describe(port: &PortInfo) -> String {
    let PortInfo { state, link_layer, mtu, limits, .. } = port;
    let rate = f64::from(port.megabits_per_second) / 1000.0;
    let node = port.numa_node.map_or("no NUMA node".into(), |node| format!("NUMA node {node}"));
    let address = match port.choose_gid(None) {
        Ok(gid) if *link_layer == LinkLayer::InfiniBand => format!("LID {}, {gid}", port.lid),
        Ok(gid) => gid.to_string(),
        Err(reason) => format!("unusable: {reason}"),
    };
    format!(
        "{} {state}, {link_layer}, {rate} Gbit/s, MTU {mtu}, {node}, {address}; at most {} queue \
         pairs, {} requests to a queue, {} completions, {} reads at once",
        port.name(),
        limits.queue_pairs,
        limits.requests,
        limits.completions,
        limits.reads_issued,
    )
}
