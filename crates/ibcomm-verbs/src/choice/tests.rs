use std::ops::Range;

use super::*;

fn gid(index: u8, address: &str, kind: GidKind) -> Gid {
    Gid { index, address: address.parse().unwrap(), kind }
}

fn infiniband(number: usize, bus: u8, node: usize) -> PortInfo {
    PortInfo {
        device: format!("mlx5_{number}"),
        number: 1,
        state: PortState::Active,
        link_layer: LinkLayer::InfiniBand,
        megabits_per_second: 200_000,
        lid: 7,
        gids: vec![gid(0, "fe80::b859:9f03:d4:1", GidKind::InfiniBand)],
        pci_address: Some(format!("0000:{bus:02x}:00.0")),
        numa_node: Some(node),
        ..PortInfo::default()
    }
}

/// A table as the kernel fills it: each address as v1 and as v2, the link-local one first.
fn table(addresses: &[&str]) -> Vec<Gid> {
    let all = ["fe80::ba59:9fff:fed4:1"].iter().chain(addresses);
    let entries = all.flat_map(|address| [(address, GidKind::RoceV1), (address, GidKind::RoceV2)]);
    entries.zip(0..).map(|((address, kind), index)| gid(index, address, kind)).collect()
}

fn roce(number: usize, bus: u8, node: usize) -> PortInfo {
    let gids = table(&["::ffff:192.0.2.1"]);
    PortInfo { link_layer: LinkLayer::Ethernet, lid: 0, gids, ..infiniband(number, bus, node) }
}

/// Two sockets of 64 CPUs, each cut into `nodes_per_socket` NUMA nodes.
fn host(nodes_per_socket: usize, ports: impl IntoIterator<Item = PortInfo>) -> Host {
    let (nodes, cpus) = (2 * nodes_per_socket, 64 / nodes_per_socket);
    let distance = |from: usize, to: usize| match from / nodes_per_socket == to / nodes_per_socket {
        _ if from == to => 10,
        true => 12,
        false => 32,
    };
    let node = |id: usize| NumaNode {
        id,
        cpus: (id * cpus..(id + 1) * cpus).collect(),
        distances: (0..nodes).map(|to| (to, distance(id, to))).collect(),
    };
    let numa_nodes = (0..nodes).map(node).collect();
    Host { ports: ports.into_iter().collect(), numa_nodes, unreadable: vec![] }
}

fn eight_adapters() -> Host {
    host(1, (0..8).map(|number| infiniband(number, 0x10 * number as u8, number / 4)))
}

/// The number of the adapter that each rank, bound to those CPUs, takes.
#[track_caller]
fn check(host: &Host, ranks: impl IntoIterator<Item = Range<usize>>, expected: &[usize]) {
    let local_cpus: Vec<Vec<_>> = ranks.into_iter().map(Vec::from_iter).collect();
    let choose = |local_rank| {
        let wishes = Wishes { local_rank, local_cpus: &local_cpus, ..Wishes::default() };
        host.choose(&wishes).unwrap().port.device["mlx5_".len()..].parse().unwrap()
    };
    assert_eq!((0..local_cpus.len()).map(choose).collect::<Vec<usize>>(), expected);
}

fn blocks(ranks: usize, cpus: usize) -> impl Iterator<Item = Range<usize>> {
    (0..ranks).map(move |rank| rank * cpus..(rank + 1) * cpus)
}

fn unbound(ranks: usize) -> impl Iterator<Item = Range<usize>> {
    (0..ranks).map(|_| 0..128)
}

fn refusal(host: &Host, wishes: &Wishes<'_>) -> String {
    host.choose(wishes).unwrap_err().to_string()
}

#[test]
fn ranks_spread_over_the_adapters_of_their_socket() {
    let host = eight_adapters();
    check(&host, blocks(8, 16), &[0, 1, 2, 3, 4, 5, 6, 7]);
    check(&host, blocks(2, 64), &[0, 4]);
    check(&host, blocks(16, 8), &[0, 1, 2, 3, 0, 1, 2, 3, 4, 5, 6, 7, 4, 5, 6, 7]);
    check(&host, blocks(6, 1), &[0, 1, 2, 3, 0, 1]);
    check(&host, [64..65, 0..1, 65..66, 1..2], &[4, 0, 5, 1]);
}

#[test]
fn unbound_ranks_use_every_adapter_and_give_way_to_bound_ones() {
    let mut host = eight_adapters();
    check(&host, unbound(9), &[0, 1, 2, 3, 4, 5, 6, 7, 0]);
    check(&host, unbound(2).chain(blocks(4, 16)), &[4, 5, 0, 1, 2, 3]);
    host.numa_nodes.clear();
    check(&host, blocks(8, 1), &[0, 1, 2, 3, 4, 5, 6, 7]);
}

#[test]
fn a_node_without_an_adapter_takes_a_spare_one_on_its_socket() {
    let nodes = [3, 3, 1, 1, 7, 7, 5, 5];
    let ports = (0..8).map(|number| infiniband(number, 0x10 * number as u8, nodes[number]));
    check(&host(4, ports), blocks(8, 16), &[1, 2, 3, 0, 5, 6, 7, 4]);
}

#[test]
fn the_order_of_the_device_list_does_not_matter() {
    let mut host = eight_adapters();
    host.ports.reverse();
    check(&host, blocks(8, 16), &[0, 1, 2, 3, 4, 5, 6, 7]);
}

#[test]
fn a_second_adapter_is_used_before_a_second_port() {
    let port = |number: usize| PortInfo {
        pci_address: Some(format!("0000:{}0:00.{}", 1 + number / 2, number % 2)),
        ..infiniband(number, 0, 0)
    };
    check(&host(1, (0..4).map(port)), blocks(4, 1), &[0, 2, 1, 3]);
}

#[test]
fn ports_that_are_down_or_slow_are_passed_over() {
    let mut host = eight_adapters();
    host.ports[1].state = PortState::Down;
    host.ports[2].state = PortState::Initializing;
    host.ports[7].megabits_per_second = 25_000;
    check(&host, blocks(8, 16), &[0, 3, 0, 3, 4, 5, 6, 4]);
    host.ports[..4].iter_mut().for_each(|port| port.state = PortState::Down);
    check(&host, blocks(2, 64), &[4, 5]);
}

#[test]
fn all_ranks_take_the_fabric_with_the_most_bandwidth() {
    check(&host(1, [roce(0, 1, 0), infiniband(1, 2, 1)]), blocks(2, 64), &[1, 1]);
    let mixed = host(1, [roce(0, 1, 0), infiniband(1, 2, 0), roce(2, 3, 1)]);
    check(&mixed, blocks(2, 64), &[0, 2]);

    let mut with_storage = eight_adapters();
    let gids = vec![gid(0, "fec0:0:0:1::9", GidKind::InfiniBand)];
    with_storage.ports.extend([PortInfo { gids, ..infiniband(8, 1, 0) }, roce(9, 2, 0)]);
    check(&with_storage, blocks(8, 16), &[0, 1, 2, 3, 4, 5, 6, 7]);
    let choice = with_storage.choose(&Wishes::default()).unwrap();
    assert_eq!(choice.fabric(), Fabric::InfiniBand(0xfe80 << 48));
    assert_eq!(choice.to_string(), "mlx5_0:1 (InfiniBand, LID 7)");
}

#[test]
fn a_filter_comes_before_nearness_and_speed() {
    let mut host = eight_adapters();
    host.ports.push(PortInfo { megabits_per_second: 25_000, ..roce(8, 0xf0, 1) });
    let local_cpus = [vec![0]];
    let allows = |device: &str, port| (device, port) == ("mlx5_8", 1);
    let wishes = Wishes { allows: &allows, local_cpus: &local_cpus, ..Wishes::default() };
    assert_eq!(host.choose(&wishes).unwrap().to_string(), "mlx5_8:1 (RoCE v2, GID 3)");
}

#[test]
fn roce_takes_a_routable_v2_gid_and_prefers_ipv4() {
    let best = |gids| {
        let choice = host(1, [PortInfo { gids, ..roce(0, 1, 0) }]).choose(&Wishes::default());
        choice.ok().map(|choice| (choice.gid.index, choice.fabric()))
    };
    let (v4, v6, automatic) = ("::ffff:192.0.2.1", "2001:db8::1", "::ffff:169.254.0.9");
    assert_eq!(best(table(&[v6, automatic, v4])), Some((7, Fabric::RoceIpv4)));
    assert_eq!(best(table(&[automatic, v6])), Some((5, Fabric::RoceIpv6)));
    assert_eq!(best(table(&[automatic, "::ffff:127.0.0.1"])), None);

    // A container sees only its own entries, and perhaps not their types.
    let own = table(&["::ffff:192.0.2.9", v4]).split_off(4);
    assert_eq!(best(own.clone()), Some((5, Fabric::RoceIpv4)));
    let untyped = own.into_iter().map(|gid| Gid { kind: GidKind::Unknown, ..gid });
    assert_eq!(best(untyped.collect()), Some((5, Fabric::RoceIpv4)));
}

#[test]
fn a_gid_that_is_named_is_used_or_refused() {
    let host = host(1, [roce(0, 1, 0)]);
    let wishes = |index| Wishes { gid_index: Some(index), ..Wishes::default() };
    assert_eq!(host.choose(&wishes(0)).unwrap().fabric(), Fabric::RoceV1);
    let text = refusal(&host, &wishes(9));
    assert!(text.contains("has no GID 9") && text.contains("GID 3 (192.0.2.1, RoCE v2)"), "{text}");
}

#[test]
fn a_refusal_gives_each_ports_reason_and_remedy() {
    let mut host = host(
        1,
        [
            PortInfo { state: PortState::Down, ..roce(0, 1, 0) },
            PortInfo { state: PortState::Initializing, ..infiniband(1, 2, 0) },
            PortInfo { gids: table(&[]), ..roce(2, 3, 0) },
            PortInfo { link_layer: LinkLayer::Other, ..roce(3, 4, 0) },
            infiniband(4, 5, 0),
        ],
    );
    host.unreadable.push("could not open mlx5_5".into());
    let wishes = Wishes { allows: &|device, _| device != "mlx5_4", ..Wishes::default() };
    let text = refusal(&host, &wishes);
    for part in [
        "mlx5_0:1 is down (check its cable",
        "mlx5_1:1 waits for a subnet manager (start one",
        "mlx5_2:1 has no routable RoCE v2 GID (give its network interface an IP address",
        "mlx5_3:1 is neither InfiniBand nor RoCE",
        "mlx5_4:1 is excluded",
        "could not open mlx5_5",
    ] {
        assert!(text.contains(part), "{text}");
    }
    assert!(refusal(&Host::default(), &wishes).contains("there is no verbs device"));
}
