//! Which hosts and rails the algorithms' traffic takes.

use std::collections::HashSet;

use ibcomm_collectives::Collective::{self, Allreduce};
use ibcomm_collectives::{Algorithm, Layout};
use proptest::prelude::*;

use crate::support::{places, plans, seeded, sends};

type Places = [(usize, usize)];

/// Ranks dealt out to the hosts in turn, with the rails in another order on each host.
fn dealt(hosts: usize, seats: usize, rails: usize) -> Vec<(usize, usize)> {
    (0..hosts * seats).map(|rank| (rank % hosts, (rank / hosts + rank % hosts) % rails)).collect()
}

/// Each send between hosts: its sender, its receiver, and its share of the array.
fn crossings(
    collective: Collective,
    algorithm: Algorithm,
    places: &Places,
) -> Vec<(usize, usize, f64)> {
    let plans = plans(collective, algorithm, &Layout::new(places.iter().copied()));
    let all = plans.iter().enumerate().flat_map(|(from, plan)| {
        sends(plan, false).map(move |(to, len)| (from, to, len as f64 / plan.blocks() as f64))
    });
    all.filter(|&(from, to, _)| places[from].0 != places[to].0).collect()
}

/// How many links between hosts are used, and how many of them change rails.
fn links(collective: Collective, algorithm: Algorithm, places: &Places) -> (usize, usize) {
    let crossings = crossings(collective, algorithm, places);
    let links: HashSet<_> = crossings.into_iter().map(|(from, to, _)| (from, to)).collect();
    (links.len(), links.iter().filter(|&&(from, to)| places[from].1 != places[to].1).count())
}

/// The fewest changes of rail of any ring that takes `hosts`, which list their rails, in order.
fn fewest_changes(hosts: &[Vec<usize>], first_and_last: Option<(usize, usize)>) -> usize {
    let Some((rails, rest)) = hosts.split_first() else {
        return first_and_last.map_or(0, |(first, last)| usize::from(first != last));
    };
    let pairs = (0..rails.len()).flat_map(|entry| (0..rails.len()).map(move |exit| (entry, exit)));
    let changes = |(entry, exit): (usize, usize)| {
        let (first, last) = first_and_last.unwrap_or((rails[entry], rails[entry]));
        usize::from(last != rails[entry]) + fewest_changes(rest, Some((first, rails[exit])))
    };
    pairs.filter(|(entry, exit)| entry != exit || rails.len() == 1).map(changes).min().unwrap()
}

proptest! {
    #![proptest_config(seeded(300))]

    #[test]
    fn a_ring_leaves_each_host_once_and_changes_rails_as_seldom_as_can_be(places in places(11)) {
        let mut names: Vec<usize> = Vec::new();
        for &(host, _) in &places {
            names.extend((!names.contains(&host)).then_some(host));
        }
        let rails_of = |&host| places.iter().filter(|it| it.0 == host).map(|it| it.1).collect();
        let hosts: Vec<Vec<usize>> = names.iter().map(rails_of).collect();
        let expected = match hosts.len() {
            1 => (0, 0),
            links => (links, fewest_changes(&hosts, None)),
        };
        for collective in [Allreduce, Collective::ReduceScatter, Collective::Allgather] {
            prop_assert_eq!(links(collective, Algorithm::Ring, &places), expected);
        }
    }

    #[test]
    fn all_ranks_of_a_hierarchy_share_what_a_ring_of_hosts_would_send(places in places(24)) {
        let hosts = Layout::new(places.iter().copied()).hosts() as f64;
        let crossings = crossings(Allreduce, Algorithm::Hierarchical, &places);
        for (rank, place) in places.iter().enumerate() {
            let of_host = crossings.iter().filter(|crossing| places[crossing.0].0 == place.0);
            let sent: f64 = of_host.map(|crossing| crossing.2).sum();
            prop_assert!((sent - 2.0 * (hosts - 1.0) / hosts).abs() < 1e-9, "{}", sent);
            prop_assert!(hosts == 1.0 || crossings.iter().any(|crossing| crossing.0 == rank));
        }
    }
}

#[test]
fn traffic_between_like_hosts_stays_on_its_rail() {
    for hosts in 2..=9 {
        let places = dealt(hosts, 4, 4);
        for algorithm in [Algorithm::Ring, Algorithm::Tree, Algorithm::Hierarchical] {
            assert_eq!(links(Allreduce, algorithm, &places).1, 0, "{algorithm} on {hosts} hosts");
        }
        for algorithm in [Algorithm::Ring, Algorithm::Doubling, Algorithm::Tree] {
            for collective in [Collective::Broadcast(5), Collective::Reduce(2)] {
                assert_eq!(
                    links(collective, algorithm, &places).1,
                    0,
                    "{algorithm} on {hosts} hosts"
                );
            }
        }
    }
    for algorithm in [Algorithm::Doubling, Algorithm::Rabenseifner] {
        assert_eq!(links(Allreduce, algorithm, &dealt(4, 4, 4)), (16 * 2, 0), "{algorithm}");
    }
}

#[test]
fn trees_enter_each_host_once() {
    let places = dealt(7, 4, 2);
    for (algorithm, trees) in [(Algorithm::Doubling, 1), (Algorithm::Tree, 2)] {
        assert_eq!(crossings(Collective::Broadcast(9), algorithm, &places).len(), 6 * trees);
    }
    assert_eq!(crossings(Collective::Gather(9), Algorithm::Doubling, &places).len(), 6);
}

#[test]
fn no_rank_has_children_in_both_trees() {
    for ranks in 2..=70 {
        for plan in plans(Collective::Broadcast(1), Algorithm::Tree, &Layout::one_host(ranks)) {
            assert!(sends(&plan, false).count() <= 2, "{ranks} ranks");
        }
    }
}
