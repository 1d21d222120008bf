use ibcomm_collectives::internal::Action;
use ibcomm_collectives::{Algorithm, Collective, Layout, Place, Plan};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

pub fn seeded(cases: u32) -> ProptestConfig {
    let rng_seed = RngSeed::Fixed(1);
    ProptestConfig { cases, rng_seed, failure_persistence: None, ..ProptestConfig::default() }
}

/// Every collective, with each algorithm that serves it.
pub fn forms(root: usize) -> Vec<(Collective, Algorithm)> {
    use Collective::*;
    let rooted = [Broadcast, Reduce, Gather, Scatter].map(|collective| collective(root));
    let all =
        [Allreduce, ReduceScatter, Allgather, Alltoall, UnevenAlltoall].into_iter().chain(rooted);
    let pairs = all.flat_map(|collective| Algorithm::ALL.iter().map(move |&it| (collective, it)));
    pairs.filter(|&(collective, algorithm)| algorithm.serves(collective)).collect()
}

pub fn plans(collective: Collective, algorithm: Algorithm, layout: &Layout) -> Vec<Plan> {
    (0..layout.ranks()).map(|rank| algorithm.plan(collective, rank, layout).unwrap()).collect()
}

/// Each rank's host and rail: unequal hosts, in any order.
pub fn places(most_ranks: usize) -> impl Strategy<Value = Vec<(usize, usize)>> {
    (1..9usize, 1..4usize).prop_flat_map(move |(hosts, rails)| {
        prop::collection::vec((0..hosts, 0..rails), 1..=most_ranks)
    })
}

/// A form with its layout and root.
pub fn jobs(most_ranks: usize) -> impl Strategy<Value = (Collective, Algorithm, Layout)> {
    (places(most_ranks), any::<(prop::sample::Index, prop::sample::Index)>()).prop_map(
        |(places, (root, form))| {
            let (collective, algorithm) = *form.get(&forms(root.index(places.len())));
            (collective, algorithm, Layout::new(places))
        },
    )
}

/// Each send of `plan`: its receiver, and its length in blocks of elements.
pub fn sends(plan: &Plan, widens: bool) -> impl Iterator<Item = (usize, usize)> {
    plan.steps().iter().filter_map(move |step| match step.action {
        Action::Send { to, from } => {
            Some((to, step.blocks.len() << u32::from(widens && from == Place::Partial)))
        }
        _ => None,
    })
}
