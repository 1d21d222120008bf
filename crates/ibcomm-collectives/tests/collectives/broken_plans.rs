use ibcomm_collectives::Place::{Input, Output, Partial};
use ibcomm_collectives::internal::{Action, Step};
use ibcomm_collectives::{Algorithm, CheckError, Collective, Plan, Source, check};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

/// Checks a one-block allreduce of two ranks. `build` gets the plan, the rank and its peer.
fn check_pair(build: impl Fn(&mut Plan, usize, usize)) -> Result<(), CheckError> {
    let plans = [0, 1].map(|rank| {
        let mut plan = Plan::new(1);
        build(&mut plan, rank, 1 - rank);
        plan
    });
    check(Collective::Allreduce, &plans)
}

fn in_rank_order(rank: usize) -> [Source; 2] {
    [0, 1].map(|from| if from == rank { Source::local(Input) } else { Source::peer(from, Input) })
}

#[test]
fn a_missing_contribution() {
    let result = check_pair(|plan, _, _| plan.reduce(0..1, [Source::local(Input)], Output));
    assert_eq!(result, Err(CheckError::Contribution { rank: 0, contributor: 1, times: 0 }));
}

#[test]
fn a_contribution_counted_twice() {
    let result = check_pair(|plan, rank, peer| {
        plan.send(peer, 0..1, Input);
        plan.reduce(0..1, in_rank_order(rank).into_iter().chain([Source::local(Input)]), Output);
    });
    assert_eq!(result, Err(CheckError::Contribution { rank: 0, contributor: 0, times: 2 }));
}

#[test]
fn ranks_that_add_in_different_orders() {
    let result = check_pair(|plan, _, peer| {
        plan.send(peer, 0..1, Input);
        plan.reduce(0..1, [Source::local(Input), Source::peer(peer, Input)], Output);
    });
    assert_eq!(result, Err(CheckError::Association { rank: 1 }));
}

#[test]
fn a_cycle_of_waits() {
    let result = check_pair(|plan, _, peer| {
        plan.receive(peer, 0..1, Output);
        plan.send(peer, 0..1, Output);
    });
    assert_eq!(result, Err(CheckError::Deadlock { ranks: vec![0, 1] }));
}

#[test]
fn a_send_that_nobody_receives() {
    let (mut first, mut second) = (Plan::new(2), Plan::new(2));
    first.send(1, 0..2, Input);
    first.receive(1, 0..2, Output);
    second.reduce(0..2, [Source::peer(0, Input), Source::local(Input)], Output);
    second.send(0, 0..2, Output);
    assert_eq!(check(Collective::Allreduce, &[first.clone(), second.clone()]), Ok(()));
    first.send(1, 0..2, Output);
    let result = check(Collective::Allreduce, &[first, second]);
    assert_eq!(result, Err(CheckError::WrongMessage { from: 0, to: 1 }));
}

#[test]
fn an_input_that_is_overwritten_only_in_place() {
    let result = check_pair(|plan, rank, peer| {
        if rank == 0 {
            plan.send(peer, 0..1, Input);
        }
        plan.reduce(0..1, in_rank_order(rank), Output);
        if rank == 1 {
            plan.send(peer, 0..1, Input);
        }
    });
    assert_eq!(result, Err(CheckError::StaleRead { rank: 1, place: Input }));
}

#[test]
fn a_transfer_that_is_marked_with_the_wrong_width() {
    let result = check_pair(|plan, _, peer| {
        plan.send(peer, 0..1, Input);
        plan.reduce(0..1, [Source::local(Input), Source::peer(peer, Partial)], Output);
    });
    assert_eq!(result, Err(CheckError::WrongMessage { from: 0, to: 1 }));
}

#[test]
fn malformed_steps() {
    let steps: [fn(&mut Plan); 6] = [
        |plan| plan.send(2, 0..1, Input),
        |plan| plan.send(0, 0..1, Input),
        |plan| plan.send(1, 0..2, Input),
        |plan| plan.receive(1, 0..1, Input),
        |plan| plan.reduce(0..1, [], Output),
        |plan| plan.reduce(0..1, [Source::local(Output)], Output),
    ];
    for step in steps {
        let result = check_pair(|plan, _, _| step(plan));
        assert!(matches!(result, Err(CheckError::Malformed { rank: 0, .. })), "{result:?}");
    }
}

fn rebuild(blocks: usize, steps: Vec<Step>) -> Plan {
    let mut plan = Plan::new(blocks);
    for Step { blocks, action } in steps {
        match action {
            Action::Send { to, from } => plan.send(to, blocks, from),
            Action::Receive { from, into } => plan.receive(from, blocks, into),
            Action::Reduce { sources, into } => plan.reduce(blocks, sources, into),
        }
    }
    plan
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn any_dropped_repeated_or_shifted_step_is_caught(
        algorithm in prop::sample::select(Algorithm::ALL),
        ranks in 2..10usize,
        (rank, step) in any::<(prop::sample::Index, prop::sample::Index)>(),
        damage in 0..3,
    ) {
        let mut plans: Vec<Plan> = (0..ranks).map(|rank| algorithm.allreduce(rank, ranks)).collect();
        let victim = &mut plans[rank.index(ranks)];
        let (blocks, mut steps) = (victim.parts().0, victim.parts().1.to_vec());
        let index = step.index(steps.len());
        match damage {
            0 => drop(steps.remove(index)),
            1 => steps.insert(index, steps[index].clone()),
            _ => steps[index].blocks = steps[index].blocks.start + 1..steps[index].blocks.end + 1,
        }
        *victim = rebuild(blocks, steps);
        prop_assert!(check(Collective::Allreduce, &plans).is_err());
    }
}
