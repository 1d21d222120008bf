use ibcomm_collectives::Place::{Input, Output, Partial, Transit};
use ibcomm_collectives::internal::Action;
use ibcomm_collectives::{CheckError, Collective, Plan, Source, check};
use proptest::prelude::*;

use crate::support::{jobs, plans, seeded};

/// Checks a one-block allreduce of two ranks. `build` gets the plan, the rank and its peer.
fn check_pair(build: impl Fn(&mut Plan, usize, usize)) -> Result<(), CheckError> {
    let plans = [0, 1].map(|rank| {
        let mut plan = Plan::new(1);
        build(&mut plan, rank, 1 - rank);
        plan
    });
    check(Collective::Allreduce, &plans)
}

/// The same for any collective, with a block for each of `parts`.
fn check_parts(
    collective: Collective,
    parts: &[usize],
    build: impl Fn(&mut Plan, usize, usize),
) -> Result<(), CheckError> {
    let plans = [0, 1].map(|rank| {
        let mut plan = Plan::over_parts(parts.iter().copied());
        build(&mut plan, rank, 1 - rank);
        plan
    });
    check(collective, &plans)
}

/// Swaps the peer's part for this rank's.
fn swap(plan: &mut Plan, peer: usize) {
    plan.send(peer, peer..peer + 1, Input);
    plan.receive(peer, peer..peer + 1, Output);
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
    let steps: [fn(&mut Plan); 9] = [
        |plan| plan.reduce(0..1, [Source::local(Transit)], Output),
        |plan| plan.copy(1, Input, 0, Output),
        |plan| plan.copy(0, Input, 0, Partial),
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

#[test]
fn a_part_that_a_rank_forgets_to_keep() {
    let result = check_parts(Collective::Alltoall, &[0, 1], |plan, _, peer| swap(plan, peer));
    assert_eq!(result, Err(CheckError::StaleRead { rank: 0, place: Output }));
}

#[test]
fn a_part_that_ends_in_the_wrong_place() {
    let result = check_parts(Collective::Alltoall, &[0, 1], |plan, rank, peer| {
        swap(plan, peer);
        plan.copy(peer, Input, rank, Output);
    });
    assert_eq!(result, Err(CheckError::WrongElement { rank: 0 }));
}

#[test]
fn a_part_that_is_sent_after_it_is_overwritten_in_place() {
    let run = |is_late: bool| {
        check_parts(Collective::Alltoall, &[0, 1], |plan, rank, peer| {
            swap(plan, peer);
            if is_late && rank == 1 {
                plan.steps_mut().reverse();
            }
            plan.copy(rank, Input, rank, Output);
        })
    };
    assert_eq!(run(false), Ok(()));
    assert_eq!(run(true), Err(CheckError::WrongElement { rank: 0 }));
}

#[test]
fn different_parts_that_are_reduced_together() {
    let result = check_parts(Collective::ReduceScatter, &[0, 1], |plan, rank, peer| {
        plan.send(peer, rank..rank + 1, Input);
        plan.reduce(rank..rank + 1, in_rank_order(rank), Output);
    });
    assert_eq!(result, Err(CheckError::WrongElement { rank: 1 }));
}

#[test]
fn a_detour_through_another_part_that_only_even_counts_allow() {
    let result = check_parts(Collective::Allgather, &[0, 1], |plan, rank, peer| {
        plan.copy(rank, Input, rank, Output);
        plan.send(peer, rank..rank + 1, Input);
        plan.receive(peer, rank..rank + 1, Transit);
        plan.copy(rank, Transit, peer, Output);
    });
    assert_eq!(result, Err(CheckError::WrongMessage { from: 0, to: 1 }));
}

#[test]
fn a_partial_result_that_is_stored_as_a_final_one() {
    let result = check_pair(|plan, rank, peer| {
        plan.send(peer, 0..1, Input);
        plan.reduce(0..1, in_rank_order(rank), Partial);
        plan.send(peer, 0..1, Partial);
        plan.receive(peer, 0..1, Output);
    });
    assert!(matches!(result, Err(CheckError::WrongMessage { .. })), "{result:?}");
}

#[test]
fn a_result_that_no_reduction_finished() {
    let mut plan = Plan::new(1);
    plan.copy(0, Input, 0, Output);
    let result = check(Collective::Allreduce, &[plan]);
    assert_eq!(result, Err(CheckError::StaleRead { rank: 0, place: Output }));
}

#[test]
fn memory_that_a_rank_does_not_have() {
    use Collective::*;
    let cases: [(Collective, &[usize], usize, _); 9] = [
        (Gather(1), &[0, 1], 0, Output),
        (Gather(0), &[0, 1], 1, Input),
        (Scatter(1), &[0, 1], 0, Input),
        (Scatter(0), &[0, 1], 1, Output),
        (Allgather, &[0, 1], 1, Input),
        (Allgather, &[0, 1], 0, Partial),
        (ReduceScatter, &[0, 1], 1, Output),
        (Alltoall, &[0, 1, 0], 2, Input),
        (UnevenAlltoall, &[0, 1, 2, 3], 1, Output),
    ];
    for (collective, parts, block, place) in cases {
        let result = check_parts(collective, parts, |plan, _, peer| {
            plan.send(peer, block..block + 1, place)
        });
        assert!(matches!(result, Err(CheckError::Malformed { rank: 0, .. })), "{collective:?}");
    }
    let mut everywhere = [Plan::new(1), Plan::new(1)];
    everywhere.iter_mut().for_each(|plan| plan.reduce(0..1, [Source::local(Input)], Output));
    assert!(matches!(check(Reduce(0), &everywhere), Err(CheckError::Malformed { rank: 1, .. })));
}

#[test]
fn parts_that_are_not_the_collectives() {
    for (collective, parts) in [(Collective::Allgather, [0, 0]), (Collective::Allreduce, [0, 1])] {
        let result = check_parts(collective, &parts, |_, _, _| {});
        assert!(matches!(result, Err(CheckError::Malformed { rank: 0, .. })), "{collective:?}");
    }
}

proptest! {
    #![proptest_config(seeded(1000))]

    #[test]
    fn any_dropped_repeated_or_shifted_step_is_caught(
        (collective, algorithm, layout) in jobs(9),
        (rank, step) in any::<(prop::sample::Index, prop::sample::Index)>(),
        damage in 0..3,
    ) {
        let mut plans = plans(collective, algorithm, &layout);
        let steps = plans[rank.index(layout.ranks())].steps_mut();
        prop_assume!(!steps.is_empty());
        let index = step.index(steps.len());
        // Copying twice does no harm, nor does reducing a rank's own input twice.
        let is_local = match &steps[index].action {
            Action::Reduce { sources, .. } => sources.iter().all(|source| source.peer.is_none()),
            action => matches!(action, Action::Copy { .. }),
        };
        match damage {
            0 => drop(steps.remove(index)),
            1 if !is_local => steps.insert(index, steps[index].clone()),
            _ => steps[index].blocks = steps[index].blocks.start + 1..steps[index].blocks.end + 1,
        }
        prop_assert!(check(collective, &plans).is_err());
    }
}
