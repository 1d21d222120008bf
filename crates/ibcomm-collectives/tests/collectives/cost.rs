use std::collections::{HashMap, VecDeque};
use std::sync::Arc;

use ibcomm_collectives::Collective::{self, *};
use ibcomm_collectives::internal::{Action, Aliasing, CostModel, Demand, Network, Schedule};
use ibcomm_collectives::{Algorithm, Layout, Plan};

use crate::support::{forms, plans, sends};

const NETWORKS: [Network; 3] = [Network::SharedMemory, Network::Verbs, Network::Tcp];

fn demand(collective: Collective, bytes: usize) -> Demand {
    Demand { collective, bytes, widens: false, is_even: true, chunk_bytes: 512 << 10 }
}

fn model(hosts: usize, seats: usize, rails: usize, remote: Network) -> CostModel {
    CostModel::new(Arc::new(Layout::uniform(hosts, seats, rails)), Network::SharedMemory, remote)
}

/// The longest chain of messages, if each rank takes its steps in order. `clock_of` says which of
/// a rank's clocks a block goes by.
fn rounds(plans: &[Plan], clock_of: impl Fn(usize) -> usize) -> usize {
    let mut links: HashMap<(usize, usize), VecDeque<usize>> = HashMap::new();
    let (mut clocks, mut next) =
        (vec![vec![0; plans[0].blocks()]; plans.len()], vec![0; plans.len()]);
    while plans.iter().zip(&next).any(|(plan, &next)| next < plan.steps().len()) {
        for (rank, plan) in plans.iter().enumerate() {
            while let Some(step) = plan.steps().get(next[rank]) {
                let clock = &mut clocks[rank][clock_of(step.blocks.start)];
                let senders = match &step.action {
                    Action::Send { to, .. } => {
                        links.entry((rank, *to)).or_default().push_back(*clock + 1);
                        vec![]
                    }
                    Action::Receive { from, .. } => vec![*from],
                    Action::Reduce { sources, .. } => {
                        sources.iter().filter_map(|s| s.peer).collect()
                    }
                    Action::Copy { .. } => vec![],
                };
                if senders.iter().any(|&from| links.entry((from, rank)).or_default().is_empty()) {
                    break;
                }
                let arrivals =
                    senders.iter().filter_map(|&from| links.get_mut(&(from, rank))?.pop_front());
                *clock = arrivals.fold(*clock, usize::max);
                next[rank] += 1;
            }
        }
    }
    clocks.into_iter().flatten().max().unwrap()
}

/// The rounds, bytes and peers of the plans, and those that the model predicts.
fn counts(
    form: (Collective, Algorithm),
    hosts: usize,
    seats: usize,
    widens: bool,
) -> [[usize; 3]; 2] {
    let ((collective, algorithm), layout) = (form, Layout::uniform(hosts, seats, 2));
    let plans = plans(collective, algorithm, &layout);
    let shares = match collective {
        Allreduce | Broadcast(_) | Reduce(_) => plans[0].blocks(),
        _ => layout.ranks(),
    };
    let sent = |plan| 1000 * sends(plan, widens).map(|(_, len)| len).sum::<usize>();
    let peers =
        |plan| Schedule::new(plan, Aliasing::of(collective, 0, false, widens)).peers().len();
    // Two trees run side by side, as do the blocks that a hierarchy feeds to a ring.
    let is_blockwise = algorithm == Algorithm::Tree
        || (algorithm == Algorithm::Hierarchical && (2..=4).contains(&hosts));
    let rounds = rounds(&plans, |block| if is_blockwise { block } else { 0 });
    let counted =
        [rounds, plans.iter().map(sent).max().unwrap(), plans.iter().map(peers).max().unwrap()];
    let demand = Demand { widens, ..demand(collective, 1000 * shares) };
    let it = model(hosts, seats, 2, Network::Verbs).predict(demand, algorithm).unwrap();
    [counted, [it.rounds, it.bytes_per_rank, it.peers]]
}

#[test]
fn the_formulas_count_what_the_plans_do() {
    let layouts =
        (1..=20).map(|seats| (1, seats)).chain([(2, 1), (2, 3), (4, 2), (5, 1), (7, 3), (8, 4)]);
    for ((hosts, seats), widens) in layouts.flat_map(|layout| [(layout, false), (layout, true)]) {
        for form in forms(hosts * seats / 2) {
            let [counted, predicted] = counts(form, hosts, seats, widens);
            let agree = match form.1 {
                Algorithm::Tree => counted.iter().zip(predicted).all(|(&it, most)| it <= most),
                _ => counted == predicted,
            };
            assert!(agree, "{form:?} on {hosts} × {seats}, {widens}: {counted:?}, {predicted:?}");
        }
    }
}

#[test]
fn the_formulas_are_exact_for_large_trees() {
    for ((hosts, seats), widens) in
        [((1, 40), false), ((1, 40), true), ((20, 8), false), ((20, 8), true)]
    {
        for collective in [Allreduce, Broadcast(3), Reduce(3)] {
            let [counted, predicted] = counts((collective, Algorithm::Tree), hosts, seats, widens);
            assert_eq!(counted, predicted, "{collective:?} on {hosts} × {seats}, {widens}");
        }
    }
}

#[test]
fn every_prediction_is_a_time_that_grows_with_the_size() {
    let layouts = [(1, 2), (1, 7), (2, 1), (3, 5), (128, 8), (2048, 8)];
    for ((hosts, seats), network) in
        layouts.into_iter().flat_map(|it| NETWORKS.map(|net| (it, net)))
    {
        let model = model(hosts, seats, 4, network);
        for (collective, algorithm) in forms(1) {
            let time =
                |bytes| model.predict(demand(collective, bytes), algorithm).unwrap().nanoseconds;
            let times = [0, 8, 1 << 10, 1 << 20, 1 << 30, 1 << 40].map(time);
            let is_sound = times[0] > 0.0 && times.is_sorted() && times[5].is_finite();
            assert!(is_sound, "{collective:?} by {algorithm} on {hosts} × {seats}: {times:?}");
        }
    }
}

#[test]
fn small_calls_take_few_rounds() {
    for network in [Network::Verbs, Network::Tcp] {
        let chosen =
            |collective| model(256, 1, 1, network).choose(demand(collective, 1024), |_| true);
        for collective in [Broadcast(0), Reduce(0), Gather(0), Scatter(0)] {
            assert_eq!(chosen(collective), Algorithm::Doubling, "{collective:?} on {network:?}");
        }
        for collective in [ReduceScatter, Allgather, Alltoall] {
            assert_eq!(chosen(collective), Algorithm::Circulant, "{collective:?} on {network:?}");
        }
        assert_eq!(
            model(64, 1, 1, network).choose(demand(Allreduce, 8), |_| true),
            Algorithm::Doubling
        );
    }
}

#[test]
fn large_calls_take_few_bytes() {
    let chosen =
        |model: CostModel, collective, bytes| model.choose(demand(collective, bytes), |_| true);
    let verbs = |hosts, seats| model(hosts, seats, seats, Network::Verbs);
    assert_eq!(chosen(model(1, 8, 1, Network::Tcp), Allreduce, 64 << 20), Algorithm::Direct);
    assert_eq!(chosen(verbs(256, 1), Allreduce, 64 << 10), Algorithm::Rabenseifner);
    assert_eq!(chosen(verbs(256, 1), Allreduce, 512 << 10), Algorithm::Circulant);
    assert_eq!(chosen(verbs(200, 1), Allreduce, 256 << 10), Algorithm::Circulant);
    assert_eq!(
        chosen(model(100, 8, 2, Network::Verbs), Allreduce, 16 << 20),
        Algorithm::Hierarchical
    );
    assert_eq!(chosen(verbs(4, 4), Broadcast(0), 16 << 20), Algorithm::Tree);
    assert_eq!(chosen(verbs(512, 1), Broadcast(0), 32 << 20), Algorithm::Tree);
    assert_eq!(chosen(verbs(16, 4), Alltoall, 64 << 20), Algorithm::Direct);
}

#[test]
fn slow_links_between_few_hosts_get_a_ring_however_many_ranks_share_them() {
    let chosen =
        |seats| model(4, seats, 1, Network::Tcp).choose(demand(Allreduce, 64 << 20), |_| true);
    assert_eq!([1, 2].map(chosen), [Algorithm::Ring, Algorithm::Hierarchical]);
}

#[test]
fn only_an_allowed_form_is_chosen() {
    let (model, layout) = (model(64, 1, 1, Network::Tcp), Layout::uniform(64, 1, 1));
    let in_order = |algorithm: Algorithm| algorithm.folds_in_rank_order(Allreduce, &layout);
    assert_eq!(model.choose(demand(Allreduce, 8), in_order), Algorithm::Direct);
    let uneven = Demand { is_even: false, ..demand(Alltoall, 64) };
    assert_eq!(model.predict(uneven, Algorithm::Circulant), None);
    assert_eq!(model.predict(demand(Allgather, 64), Algorithm::Tree), None);
}
