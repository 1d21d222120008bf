//! Seeded calls with real bytes on an erratic network, and the timing of a quiet one.

mod case;

use fastrand::Rng;
use ibcomm_collectives::Algorithm;
use ibcomm_collectives::internal::Network;

use self::case::Case;
use super::{Cluster, Stop, Sweep, collectives};
use crate::call::Operation;
use crate::{DataType, Op};

/// Calls `test` on every collective, by each of its algorithms and by `auto`.
fn for_every_form(seed: u64, test: impl Fn(&Case)) {
    let mut random = Rng::with_seed(seed);
    let cluster = Cluster::random(1..=12, &mut random);
    for (operation, collective) in collectives(Op::Sum, random.usize(..cluster.ranks())) {
        let algorithms = Algorithm::ALL.iter().filter(|algorithm| algorithm.serves(collective));
        for forced in algorithms.copied().map(Some).chain([None]) {
            test(&Case::random(&cluster, operation, forced, random.u64(..)));
        }
    }
}

#[test]
fn every_algorithm_agrees_with_a_plain_model_and_uses_each_link_that_it_opens() {
    (0..16).for_each(|seed| for_every_form(seed, |case| drop(case.check())));
}

#[test]
fn a_seed_fixes_every_time() {
    for_every_form(41, |case| assert_eq!(case.check().ends, case.check().ends, "{case}"));
    let cluster = Cluster::uniform(2, 2, 1, false);
    let ends = |seed| Case::plain(&cluster, Operation::Allgather, None, 10, seed).check().ends;
    assert_ne!(ends(1), ends(2));
}

#[test]
fn a_thousand_ranks_on_eight_rails_allreduce_with_few_links_each() {
    let (cluster, sum) = (Cluster::uniform(128, 8, 8, false), Operation::Allreduce(Op::Sum));
    let run = Case::plain(&cluster, sum, Some(Algorithm::Hierarchical), 1500, 1).check();
    for (rank, peers) in run.peers.iter().enumerate() {
        assert_eq!(peers.len(), 7 + 13, "rank {rank} has links with {peers:?}");
        let (host, rail) = cluster.places[rank];
        let is_near =
            |&peer: &usize| cluster.places[peer].0 == host || cluster.places[peer].1 == rail;
        assert!(peers.iter().all(is_near), "rank {rank} leaves its rail for one of {peers:?}");
    }
}

#[test]
fn a_deadlock_is_reported_with_its_ranks_and_its_seed() {
    let cluster = Cluster::uniform(3, 1, 1, false);
    let mut case = Case::plain(&cluster, Operation::Broadcast(0), Some(Algorithm::Ring), 1, 77);
    // Each of these waits for the rank before it.
    (0..3).for_each(|rank| case.set_operation(rank, Operation::Broadcast((rank + 1) % 3)));
    let report = case.run().err().expect("nobody sends");
    assert!(report.ends_with(&format!("seed 77: {:?}", Stop::Deadlock(vec![0, 1, 2]))), "{report}");
}

/// The time of a broadcast from rank 0 straight to each other rank.
fn star(places: &[(usize, usize)], bytes: usize) -> f64 {
    let cluster = Cluster::new(places.into(), Network::Verbs);
    let mut sweep = Sweep::new(&cluster, "broadcast", DataType::U8, 1).unwrap();
    sweep.time(Algorithm::Direct, bytes, f64::INFINITY).unwrap().unwrap()
}

#[test]
fn the_network_charges_for_latency_bandwidth_and_changing_rails() {
    let (prices, bytes) = (Network::Verbs.prices(), 64 << 20);
    let is_about = |time: f64, expected: f64| (1.0..1.05).contains(&(time / expected));
    let one_way = star(&[(0, 0), (1, 0)], 1);
    assert!(is_about(one_way, prices.round + prices.message), "{one_way}");
    assert!(star(&[(0, 0), (1, 1)], 1) > one_way + 500.0);
    let twice = star(&[(0, 0), (1, 0), (2, 0)], bytes);
    assert!(is_about(twice, 2.0 * bytes as f64 * prices.byte), "{twice}");
}

#[test]
fn ranks_share_their_rail() {
    let time = |rails| {
        let cluster = Cluster::uniform(8, 2, rails, false);
        let mut sweep = Sweep::new(&cluster, "alltoall", DataType::U8, 1).unwrap();
        sweep.time(Algorithm::Direct, 64 << 20, f64::INFINITY).unwrap().unwrap()
    };
    let ratio = time(1) / time(2);
    assert!((1.8..2.1).contains(&ratio), "{ratio}");
}

#[test]
fn auto_is_within_a_tenth_of_the_best() {
    for cluster in [Cluster::uniform(8, 4, 4, false), Cluster::uniform(4, 1, 1, true)] {
        for (operation, _) in collectives(Op::Sum, 0) {
            let name = Operation::NAMES[operation.index()];
            let mut sweep = Sweep::new(&cluster, name, DataType::F32, 1).unwrap();
            for bytes in [256, 64 << 10, 16 << 20] {
                let row = sweep.measure(bytes).unwrap().expect("each rank has an element");
                assert!(row.ratio <= 1.1, "{name} on {} ranks: {row:?}", cluster.ranks());
            }
        }
    }
}

#[test]
fn auto_allreduces_within_a_tenth_of_the_best_where_algorithms_are_close() {
    // Over TCP a host's ranks take turns on its adapter. On verbs, short messages are copied.
    for (hosts, seats, is_tcp) in [(4, 4, true), (5, 2, true), (16, 4, false), (1, 8, false)] {
        let cluster = Cluster::uniform(hosts, seats, seats, is_tcp);
        let mut sweep = Sweep::new(&cluster, "allreduce", DataType::F32, 1).unwrap();
        for bytes in [1 << 10, 32 << 10, 64 << 10, 256 << 10, 1 << 20] {
            let row = sweep.measure(bytes).unwrap().expect("the array is not empty");
            assert!(row.ratio <= 1.1, "on {hosts} × {seats}: {row:?}");
        }
    }
}
