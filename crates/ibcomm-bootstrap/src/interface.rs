//! This host's network interfaces, and which of them a job should use.

use std::cmp::Reverse;
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use if_addrs::IfAddr;
use serde::{Deserialize, Serialize};

/// One address of a network interface.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Interface {
    /// Such as `eth0`.
    pub name: String,
    /// The host's address on it.
    pub address: IpAddr,
    /// How many leading bits of the address name the subnet.
    pub prefix_len: u8,
}

impl Interface {
    fn subnet(&self) -> (IpAddr, u8) {
        let bits = u32::from(self.prefix_len);
        let network = match self.address {
            IpAddr::V4(address) => {
                Ipv4Addr::from_bits(address.to_bits() & !u32::MAX.unbounded_shr(bits)).into()
            }
            IpAddr::V6(address) => {
                Ipv6Addr::from_bits(address.to_bits() & !u128::MAX.unbounded_shr(bits)).into()
            }
        };
        (network, self.prefix_len)
    }

    /// Whether its name or address says that it probably leads to no other host of a job.
    fn looks_private(&self) -> bool {
        const BRIDGES: [&str; 8] =
            ["docker", "br-", "virbr", "lxcbr", "lxdbr", "podman", "cni", "veth"];
        BRIDGES.iter().any(|prefix| self.name.starts_with(prefix))
            || matches!(self.address, IpAddr::V4(address) if address.is_link_local())
    }
}

/// The addresses of the interfaces that are up, with loopback and without IPv6 link-local ones.
pub fn interfaces() -> io::Result<Vec<Interface>> {
    let usable = |found: &if_addrs::Interface| {
        found.is_oper_up() && !(found.ip().is_ipv6() && found.is_link_local())
    };
    let describe = |found: if_addrs::Interface| Interface {
        address: found.ip(),
        prefix_len: match &found.addr {
            IfAddr::V4(address) => address.prefixlen,
            IfAddr::V6(address) => address.prefixlen,
        },
        name: found.name,
    };
    Ok(if_addrs::get_if_addrs()?.into_iter().filter(usable).map(describe).collect())
}

/// The address of this host that the other hosts are most likely to reach.
///
/// The order of preference depends only on the set of all hosts' lists, so all pick the same
/// network: a subnet that all are on, then routed networks, then loopback. An address that
/// another host has too is never chosen, since it can't lead here. With no other host, loopback
/// comes first.
pub fn choose_address(mine: &[Interface], others: &[&[Interface]]) -> Option<IpAddr> {
    let loopback = mine.iter().map(|own| own.address).filter(IpAddr::is_loopback).min();
    if others.is_empty() && loopback.is_some() {
        return loopback;
    }
    let hosts_with = |wanted: &dyn Fn(&Interface) -> bool| {
        let has = |host: &[Interface]| host.iter().any(|i| !i.address.is_loopback() && wanted(i));
        others.iter().filter(|host| has(host)).count()
    };
    let preference = |own: &&Interface| {
        let everywhere = |wanted: &dyn Fn(&Interface) -> bool| hosts_with(wanted) == others.len();
        (
            own.looks_private(),
            !everywhere(&|other| other.subnet() == own.subnet()),
            !everywhere(&|other| other.address.is_ipv4() == own.address.is_ipv4()),
            // Between routed networks, the same name on each host hints at the same network.
            !everywhere(&|other| other.subnet() == own.subnet() || other.name == own.name),
            own.address.is_ipv6(),
            // InfiniBand is faster than the management network beside it.
            Reverse(own.name.starts_with("ib")),
            own.address,
        )
    };
    mine.iter()
        .filter(|own| !own.address.is_loopback())
        .filter(|own| hosts_with(&|other| other.address == own.address) == 0)
        .min_by_key(preference)
        .map(|own| own.address)
        .or(loopback)
}
