//! Builds a plan with only `ibcomm-collectives`, and has it checked.

use ibcomm_collectives::{Collective, Place, Plan, Source, check};

const RANKS: usize = 4;

/// Every rank sends its input to all the others, and adds up those of the first `summed` ranks.
fn all_to_all(rank: usize, summed: usize) -> Plan {
    let mut plan = Plan::new(1);
    for peer in (0..RANKS).filter(|&peer| peer != rank && rank < summed) {
        plan.send(peer, 0..1, Place::Input);
    }
    let source = |owner| match owner == rank {
        true => Source::local(Place::Input),
        false => Source::peer(owner, Place::Input),
    };
    plan.reduce(0..1, (0..summed).map(source), Place::Output);
    plan
}

fn main() {
    let plans = |summed| (0..RANKS).map(|rank| all_to_all(rank, summed)).collect::<Vec<_>>();
    check(Collective::Allreduce, &plans(RANKS)).expect("the whole sum is an allreduce");
    let fault = check(Collective::Allreduce, &plans(RANKS - 1)).expect_err("a rank is left out");
    println!("The checker accepts the plan, and of a broken one says: {fault}");
}
