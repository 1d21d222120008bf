//! This host's network interfaces, and which of them a job should use.

use std::collections::{HashMap, HashSet};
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
/// network: a subnet that all are on, then routed networks, then loopback. A subnet in which
/// two hosts have the same address is never chosen. With no other host, loopback comes first.
pub fn choose_address(mine: &[Interface], others: &[&[Interface]]) -> Option<IpAddr> {
    let loopback = mine.iter().map(|own| own.address).filter(IpAddr::is_loopback).min();
    if others.is_empty() && loopback.is_some() {
        return loopback;
    }
    // A subnet in which two hosts have the same address is a private bridge on each.
    let mut owners = HashMap::new();
    let mut private = HashSet::new();
    for (host, list) in others.iter().chain([&mine]).enumerate() {
        for interface in *list {
            if *owners.entry(interface.address).or_insert(host) != host {
                private.insert(interface.subnet());
            }
        }
    }
    let usable = |i: &&Interface| !i.address.is_loopback() && !private.contains(&i.subnet());
    let everywhere = |wanted: &dyn Fn(&Interface) -> bool| {
        others.iter().all(|host| host.iter().filter(usable).any(wanted))
    };
    let preference = |own: &&Interface| {
        (
            own.looks_private(),
            !everywhere(&|other| other.subnet() == own.subnet()),
            !everywhere(&|other| other.address.is_ipv4() == own.address.is_ipv4()),
            // Between routed networks, the same name on each host hints at the same network.
            !everywhere(&|other| other.subnet() == own.subnet() || other.name == own.name),
            own.address.is_ipv6(),
            // InfiniBand is faster than the management network beside it.
            !own.name.starts_with("ib"),
            own.address,
        )
    };
    mine.iter().filter(usable).min_by_key(preference).map(|own| own.address).or(loopback)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each host is its interfaces beside loopback, and the address that it must choose.
    #[track_caller]
    fn check(hosts: &[(&str, &str)]) {
        let parse = |text: &str| {
            let (name, rest) = text.split_once('=').unwrap();
            let (address, bits) = rest.split_once('/').unwrap();
            let (address, prefix_len) = (address.parse().unwrap(), bits.parse().unwrap());
            Interface { name: name.to_owned(), address, prefix_len }
        };
        let list = |text: &str| text.split(' ').chain(["lo=127.0.0.1/8"]).map(parse).collect();
        let lists: Vec<Vec<_>> = hosts.iter().map(|(text, _)| list(text)).collect();
        for (host, (_, expected)) in hosts.iter().enumerate() {
            let mut others: Vec<_> = lists.iter().map(Vec::as_slice).collect();
            let mine = others.remove(host);
            assert_eq!(choose_address(mine, &others), expected.parse().ok());
        }
    }

    #[test]
    fn a_shared_subnet_comes_first_in_any_order() {
        check(&[
            ("a=10.1.0.1/24 b=10.9.0.1/24 c=10.8.0.1/24", "10.8.0.1"),
            ("x=10.8.0.2/24 y=10.9.0.2/24 a=10.2.0.1/24", "10.8.0.2"),
        ]);
        check(&[
            ("a=10.1.0.1/24 b=fd00::1/64", "fd00::1"),
            ("a=10.2.0.1/24 b=fd00::2/64", "fd00::2"),
        ]);
    }

    #[test]
    fn infiniband_beats_the_management_network() {
        check(&[
            ("eth0=10.0.0.1/24 ib0=10.5.0.1/16", "10.5.0.1"),
            ("eth0=10.0.0.2/24 ib0=10.5.0.2/16", "10.5.0.2"),
        ]);
    }

    #[test]
    fn a_subnet_of_only_some_hosts_splits_no_job() {
        check(&[
            ("ib0=10.0.0.1/24 eth0=10.1.0.1/24", "10.1.0.1"),
            ("ib0=10.0.0.2/24 eth0=10.1.0.2/24", "10.1.0.2"),
            ("eth0=10.2.0.3/32", "10.2.0.3"),
        ]);
    }

    #[test]
    fn bridges_are_avoided() {
        check(&[
            ("br0=10.0.0.1/24 docker0=10.0.1.1/16 eth0=10.1.0.1/24", "10.1.0.1"),
            ("br0=10.0.0.1/24 docker0=10.0.1.2/16 eth1=10.2.0.1/24", "10.2.0.1"),
        ]);
    }

    #[test]
    fn a_bridge_that_two_hosts_repeat_is_avoided_by_the_third() {
        check(&[
            ("br0=10.0.0.1/24 eth0=10.1.0.1/24", "10.1.0.1"),
            ("br0=10.0.0.1/24 eth0=10.1.0.2/24", "10.1.0.2"),
            ("br0=10.0.0.9/24 eth0=10.1.0.3/24", "10.1.0.3"),
        ]);
    }

    #[test]
    fn loopback_is_for_one_host_or_the_last_resort() {
        check(&[("eth0=10.0.0.1/24", "127.0.0.1")]);
        check(&[("eth0=10.0.0.1/24", "127.0.0.1"), ("eth0=10.0.0.1/24", "127.0.0.1")]);
        assert_eq!(choose_address(&[], &[]), None);
    }

    #[test]
    fn this_host_has_loopback() {
        let all = interfaces().unwrap();
        assert!(all.iter().any(|i| i.address == Ipv4Addr::LOCALHOST && i.prefix_len == 8));
    }
}
