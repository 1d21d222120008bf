//! Judges a shrink: who must go on, who must not, and that they agree.

use std::time::Duration;

use super::fault::Fault;
use super::scenario::{Return, Scenario};
use crate::ranks::Record;
use crate::ranks::protocol::{Event, Failure, Stage};

pub fn judge(scenario: &Scenario, records: &[Record]) -> Vec<String> {
    let is_dead = |rank| {
        scenario.second_victim == Some(rank)
            || (rank == scenario.victim && scenario.fault.ends_the_victim())
    };
    let living = || records.iter().enumerate().filter(|&(rank, _)| !is_dead(rank));
    let history = |record: &Record| Vec::from_iter(record.shrinks().map(|(_, it)| it.clone()));
    let agreed = living().map(|(_, record)| history(record)).find(|it| !it.is_empty());
    let survivors = agreed.as_ref().and_then(|it| it.last().cloned()).unwrap_or_default();

    let mut problems = Vec::new();
    for (rank, record) in living() {
        let mut complain = |what: String| problems.push(format!("rank {rank}: {what}"));
        let own = history(record);
        let refusal = record.failures().find(|(_, failure)| failure.stage == Stage::Shrink);
        if !own.is_empty() && agreed.as_ref() != Some(&own) {
            complain(format!(
                "it shrank to {own:?}, but another to {:?}",
                agreed.iter().flatten().collect::<Vec<_>>()
            ));
        } else if survivors.contains(&rank) != record.has_finished() {
            complain(format!(
                "the survivors are {survivors:?}, but it ended with {:?}",
                record.events().nth_back(1)
            ));
        } else if own.is_empty() && refusal.is_none() {
            complain("its shrink neither failed nor succeeded".to_owned());
        }
        for (time, failure) in record.failures().skip(1) {
            let is_fair = match failure.stage {
                Stage::Shrink => ["VotedOut", "NoMajority"].contains(&&*failure.kind),
                _ => blames_second_victim(scenario, records, time, failure),
            };
            if !is_fair {
                complain(format!("after the first error came {}", Event::Failed(failure.clone())));
            }
        }
    }

    if let Some(majority) = majority(scenario) {
        // A rank that comes back while they shrink may be in time.
        let may_rejoin = |&rank: &usize| {
            rank == scenario.victim && scenario.comeback == Return::OnceOthersFailed
        };
        let for_certain: Vec<_> =
            survivors.iter().copied().filter(|rank| !may_rejoin(rank)).collect();
        if for_certain != majority {
            problems.push(format!("{majority:?} should have gone on, but {survivors:?} did"));
        }
    } else if scenario.second_victim.is_none()
        && scenario.comeback != Return::OnceOthersFailed
        && survivors.iter().any(|&rank| rank != scenario.victim)
    {
        problems.push(format!("{survivors:?} went on without a majority"));
    }
    problems
}

/// The ranks that can reach each other to the end, and are enough.
fn majority(scenario: &Scenario) -> Option<Vec<usize>> {
    let everyone = Vec::from_iter(0..scenario.size());
    let (sides, exited) = match scenario.fault {
        Fault::Cut => (vec![scenario.side(true), scenario.side(false)], None),
        Fault::Stop | Fault::Overdue => (vec![scenario.side(false)], None),
        fault => (vec![everyone.clone()], fault.ends_the_victim().then_some(scenario.victim)),
    };
    sides.into_iter().find_map(|mut side| {
        // A side can't know of a death on the other.
        let known = [exited, scenario.second_victim.filter(|second| side.contains(second))];
        let mut voters = everyone.clone();
        voters.retain(|&rank| !known.contains(&Some(rank)));
        side.retain(|rank| voters.contains(rank));
        let has_lowest = side.first() == voters.first();
        (2 * side.len() + usize::from(has_lowest) > voters.len()).then_some(side)
    })
}

/// Whether this is the news of the death in the shrink, which may overtake the first fault's.
pub fn blames_second_victim(
    scenario: &Scenario,
    records: &[Record],
    time: Duration,
    failure: &Failure,
) -> bool {
    let death = scenario.second_victim.and_then(|rank| records[rank].time_of(&Event::Dying));
    death.is_some_and(|death| death <= time)
        && failure.kind == "PeerFailed"
        && failure.rank == scenario.second_victim
}

pub fn time(records: &[Record]) -> Option<Duration> {
    let time =
        |record: &Record| record.shrinks().last()?.0.checked_sub(record.failures().next()?.0);
    records.iter().filter_map(time).max()
}
