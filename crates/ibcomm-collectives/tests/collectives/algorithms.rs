use ibcomm_collectives::{Algorithm, Collective, Layout, check};
use proptest::prelude::*;

use crate::support::{forms, places, plans, seeded};

fn check_on_one_host(algorithm: Algorithm) {
    for ranks in (1..=64).chain([67, 97, 131]) {
        let layout = Layout::one_host(ranks);
        for (collective, _) in forms(ranks * 5 / 7).into_iter().filter(|form| form.1 == algorithm) {
            let result = check(collective, &plans(collective, algorithm, &layout));
            assert_eq!(result, Ok(()), "{collective:?} on {ranks} ranks");
        }
    }
}

#[test]
fn ring() {
    check_on_one_host(Algorithm::Ring);
}

#[test]
fn rabenseifner() {
    check_on_one_host(Algorithm::Rabenseifner);
}

#[test]
fn doubling() {
    check_on_one_host(Algorithm::Doubling);
}

#[test]
fn direct() {
    check_on_one_host(Algorithm::Direct);
}

#[test]
fn circulant() {
    check_on_one_host(Algorithm::Circulant);
}

#[test]
fn tree() {
    check_on_one_host(Algorithm::Tree);
}

#[test]
fn hierarchical() {
    for ranks in 1..=131 {
        let plan = |it: Algorithm| it.plan(Collective::Allreduce, 0, &Layout::one_host(ranks));
        assert_eq!(plan(Algorithm::Hierarchical).unwrap(), plan(Algorithm::Direct).unwrap());
    }
    for (hosts, seats) in (2..=12).flat_map(|hosts| (1..=5).map(move |seats| (hosts, seats))) {
        let plans = plans(
            Collective::Allreduce,
            Algorithm::Hierarchical,
            &Layout::uniform(hosts, seats, 2),
        );
        assert_eq!(check(Collective::Allreduce, &plans), Ok(()), "{hosts} hosts of {seats}");
    }
}

proptest! {
    #![proptest_config(seeded(100))]

    #[test]
    fn every_form_is_right_on_any_layout(places in places(20), root: prop::sample::Index) {
        let layout = Layout::new(places);
        for (collective, algorithm) in forms(root.index(layout.ranks())) {
            let result = check(collective, &plans(collective, algorithm, &layout));
            prop_assert_eq!(result, Ok(()), "{:?} by {}", collective, algorithm);
        }
    }
}

#[test]
fn there_is_no_plan_without_a_form_a_rank_or_a_root() {
    let layout = Layout::one_host(4);
    assert_eq!(Algorithm::Tree.plan(Collective::Alltoall, 0, &layout), None);
    assert_eq!(Algorithm::Ring.plan(Collective::Allreduce, 4, &layout), None);
    assert_eq!(Algorithm::Ring.plan(Collective::Reduce(4), 0, &layout), None);
}

#[test]
fn names_are_read_as_people_type_them() {
    for &algorithm in Algorithm::ALL {
        assert_eq!(format!(" {algorithm} ").to_uppercase().parse(), Ok(algorithm));
    }
    let error = "rign".parse::<Algorithm>().unwrap_err().to_string();
    assert_eq!(
        error,
        "unknown algorithm \"rign\": expected one of ring, rabenseifner, doubling, direct, \
         circulant, tree, hierarchical"
    );
}
