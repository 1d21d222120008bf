use ibcomm_collectives::internal::{Action, CostModel, Network, allreduce_traffic};
use ibcomm_collectives::{Algorithm, Place};

fn chosen(network: Network, ranks: usize, bytes: usize) -> Algorithm {
    CostModel { ranks, network }.allreduce(bytes, false, |_| true)
}

#[test]
fn the_formulas_count_what_the_plans_send() {
    for &algorithm in Algorithm::ALL {
        for (ranks, widens) in [(2, false), (2, true), (8, false), (8, true), (64, true)] {
            let plan = algorithm.allreduce(0, ranks);
            let (blocks, steps) = plan.parts();
            let sends = steps.iter().filter_map(|step| match step.action {
                Action::Send { from, .. } => {
                    Some(step.blocks.len() << u32::from(widens && from == Place::Partial))
                }
                _ => None,
            });
            let traffic = allreduce_traffic(algorithm, ranks, widens);
            assert_eq!(traffic.messages, sends.clone().count(), "{algorithm} {ranks}");
            assert_eq!(
                traffic.transferred,
                sends.sum::<usize>() as f64 / blocks as f64,
                "{algorithm} {ranks}"
            );
        }
    }
}

#[test]
fn small_calls_take_few_rounds_and_large_ones_few_bytes() {
    for network in [Network::SharedMemory, Network::Verbs, Network::Tcp] {
        assert_eq!(chosen(network, 64, 8), Algorithm::Doubling);
    }
    assert_eq!(chosen(Network::SharedMemory, 8, 64 << 20), Algorithm::Direct);
    assert_eq!(chosen(Network::Verbs, 256, 1 << 20), Algorithm::Rabenseifner);
    assert_eq!(chosen(Network::Tcp, 12, 256 << 20), Algorithm::Ring);
}

#[test]
fn only_an_allowed_algorithm_is_chosen() {
    let model = CostModel { ranks: 64, network: Network::Tcp };
    assert_eq!(
        model.allreduce(8, false, |algorithm| algorithm.folds_in_rank_order(64)),
        Algorithm::Direct
    );
}

#[test]
fn long_broadcasts_go_down_a_chain() {
    let model = CostModel { ranks: 16, network: Network::Verbs };
    assert_eq!(model.broadcast(0, 1 << 19), Algorithm::Doubling);
    assert_eq!(model.broadcast(4096, 1 << 19), Algorithm::Doubling);
    assert_eq!(model.broadcast(256 << 20, 1 << 19), Algorithm::Ring);
}
