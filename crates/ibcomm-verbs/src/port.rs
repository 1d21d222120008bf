//! Plain descriptions of ports.

use std::fmt;
use std::net::Ipv6Addr;

use crate::Limits;

/// How far a port has come up.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum PortState {
    /// There is no link.
    #[default]
    Down,
    /// There is a link, which no subnet manager has configured.
    Initializing,
    /// It carries traffic.
    Active,
}

/// What a port speaks.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum LinkLayer {
    /// InfiniBand, addressed by LID.
    InfiniBand,
    /// RoCE, addressed by GID.
    Ethernet,
    /// Something else, such as iWARP or EFA, which this crate cannot connect.
    #[default]
    Other,
}

/// The protocol that a GID selects.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum GidKind {
    /// InfiniBand.
    InfiniBand,
    /// RoCE in Ethernet frames, which no router passes.
    RoceV1,
    /// RoCE in UDP.
    RoceV2,
    /// RoCE of a version that could not be read, as happens in some containers.
    Unknown,
}

/// An entry of a port's GID table.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Gid {
    /// Its place in the table.
    pub index: u8,
    /// Its value. On RoCE v2 it is an IP address, with IPv4 mapped into IPv6.
    pub address: Ipv6Addr,
    /// Its protocol.
    pub kind: GidKind,
}

/// A port, as it was when it was queried.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct PortInfo {
    /// Its device's name.
    pub device: String,
    /// Its number on the device, from 1.
    pub number: u8,
    /// Whether it is up.
    pub state: PortState,
    /// What it speaks.
    pub link_layer: LinkLayer,
    /// Its rate, or zero if that is unknown.
    pub megabits_per_second: u32,
    /// The most payload bytes in a packet.
    pub mtu: u32,
    /// The most bytes in a work request.
    pub max_message: u32,
    /// Its InfiniBand address.
    pub lid: u16,
    /// Whether InfiniBand packets need a global header, as on some virtual functions.
    pub needs_global_route: bool,
    /// The entries of its GID table that are set and readable.
    pub gids: Vec<Gid>,
    /// Its device's place, such as `0000:4b:00.0`.
    pub pci_address: Option<String>,
    /// The NUMA node that its device is attached to.
    pub numa_node: Option<usize>,
    /// Its device's limits.
    pub limits: Limits,
}

impl PortInfo {
    /// Its name, such as `mlx5_0:1`.
    pub fn name(&self) -> String {
        format!("{}:{}", self.device, self.number)
    }
}

impl fmt::Display for PortState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Down => "down",
            Self::Initializing => "initializing",
            Self::Active => "active",
        })
    }
}

impl fmt::Display for LinkLayer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::InfiniBand => "InfiniBand",
            Self::Ethernet => "Ethernet",
            Self::Other => "neither InfiniBand nor RoCE",
        })
    }
}

impl fmt::Display for GidKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::InfiniBand => "InfiniBand",
            Self::RoceV1 => "RoCE v1",
            Self::RoceV2 => "RoCE v2",
            Self::Unknown => "RoCE",
        })
    }
}

impl fmt::Display for Gid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "GID {} ({}, {})", self.index, self.address.to_canonical(), self.kind)
    }
}
