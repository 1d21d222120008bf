//! Holds what the ranks reported against what the library promises.

use std::time::Duration;

use super::execute::Trial;
use super::fault::Fault;
use super::recovery;
use super::scenario::Scenario;
use crate::ranks::protocol::{Event, Failure, Stage};
use crate::ranks::{Exit, Record};

/// How long news of a failure may take, and so by how much any limit may be overrun.
pub const PROMPTLY: Duration = Duration::from_secs(2);

/// When an error is due.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Promise {
    /// By the next barrier or allreduce, which each rank checks for itself.
    NextMeeting,
    Promptly,
    Liveness(Duration),
    Timeout(Duration),
}

impl Promise {
    pub fn bound(self) -> Option<Duration> {
        match self {
            Self::NextMeeting => None,
            Self::Promptly => Some(PROMPTLY),
            Self::Liveness(limit) | Self::Timeout(limit) => Some(limit + PROMPTLY),
        }
    }
}

#[derive(Default)]
pub struct Verdict {
    pub problems: Vec<String>,
    /// The last rank's error: what was promised, and how long after the fault it came.
    pub detection: Option<(Promise, Duration)>,
    /// From the first error of the slowest survivor to its last shrink.
    pub recovery: Option<Duration>,
}

impl Verdict {
    pub fn is_slow(&self) -> bool {
        self.detection
            .is_some_and(|(promise, time)| promise.bound().is_some_and(|bound| time > bound))
    }
}

pub fn judge(scenario: &Scenario, trial: &Trial) -> Verdict {
    let mut verdict = Verdict::default();
    verdict.problems.extend(trial.leftovers.iter().map(|what| format!("left over: {what}")));
    for (rank, record) in trial.records.iter().enumerate() {
        let mut problems = record.complaints(&scenario.links(rank));
        problems.extend(judge_exit(scenario, rank, record));
        match judge_first_error(scenario, trial, rank) {
            Ok(Some(detection)) if verdict.detection.is_none_or(|last| last.1 < detection.1) => {
                verdict.detection = Some(detection);
            }
            Ok(_) => {}
            Err(problem) => problems.push(problem),
        }
        verdict.problems.extend(problems.iter().map(|problem| format!("rank {rank}: {problem}")));
    }
    if trial.has_hung {
        verdict.problems.insert(0, format!("the job hung for {:?}", scenario.hang_limit));
    } else if trial.injected.is_none() && scenario.fault != Fault::Calm {
        verdict.problems.push("the job ended before its fault".to_owned());
    } else if scenario.shrinks() {
        verdict.problems.extend(recovery::judge(scenario, &trial.records));
        verdict.recovery = recovery::time(&trial.records);
    }
    verdict
}

fn judge_exit(scenario: &Scenario, rank: usize, record: &Record) -> Option<String> {
    const KILLED: Exit = Exit::Signal(9);
    let expected = match scenario.fault {
        Fault::Kill | Fault::Orphan if rank == scenario.victim => KILLED,
        Fault::Panic if rank == scenario.victim => Exit::Code(101),
        _ if record.exit == Some(KILLED) && record.time_of(&Event::Dying).is_some() => KILLED,
        _ => Exit::Code(0),
    };
    match record.exit {
        Some(exit) => (exit != expected).then(|| format!("it ended with {exit:?}")),
        None => record.time_of(&Event::Done).is_none().then(|| "it never got done".to_owned()),
    }
}

fn judge_first_error(
    scenario: &Scenario,
    trial: &Trial,
    rank: usize,
) -> Result<Option<(Promise, Duration)>, String> {
    let (record, is_victim) = (&trial.records[rank], rank == scenario.victim);
    if is_victim && scenario.fault.ends_the_victim() {
        return Ok(None);
    }
    let Some((time, failure)) = record.failures().next() else {
        let is_well = scenario.fault.is_harmless() && record.has_finished();
        return if is_well || trial.has_hung { Ok(None) } else { Err("it got no error".into()) };
    };
    if is_victim && matches!(scenario.fault, Fault::Stop | Fault::Overdue) {
        // It slept through the cause, and may see any of its effects first.
        let is_about_peers =
            ["PeerFailed", "PeerClosed", "Timeout", "VotedOut"].contains(&&*failure.kind);
        return if is_about_peers { Ok(None) } else { Err(format!("it woke to {}", failure.kind)) };
    }
    if recovery::blames_second_victim(scenario, &trial.records, time, failure) {
        return Ok(None);
    }

    let accepted = accepted(scenario, trial, rank, failure.stage);
    let fits = |(kind, culprits, _): &&Accepted| *kind == failure.kind && blames(failure, culprits);
    let Some(&(_, _, promise)) = accepted.iter().find(fits) else {
        let due = accepted.iter().map(|(kind, culprits, _)| format!("{kind} of {culprits:?}"));
        let due = due.reduce(|a, b| format!("{a} or {b}")).unwrap_or("no error".into());
        return Err(format!("{due} was due, not {}", Event::Failed(failure.clone())));
    };
    let waited = trial.injected.and_then(|injected| time.checked_sub(injected));
    let waited = waited.ok_or("it failed before the fault")?;
    match promise {
        Promise::Liveness(limit) | Promise::Timeout(limit)
            if waited < limit / 2 && !scenario.is_at_start_up() =>
        {
            Err(format!("it gave up after {waited:.1?} of {limit:?}"))
        }
        _ => Ok(Some((promise, waited))),
    }
}

/// A kind of error, the ranks of which it must name one, and when it is due.
type Accepted = (&'static str, Vec<usize>, Promise);

fn accepted(scenario: &Scenario, trial: &Trial, rank: usize, stage: Stage) -> Vec<Accepted> {
    use Fault::*;
    let Scenario { fault, victim, claimed, .. } = *scenario;
    let (timeout, liveness) =
        (Promise::Timeout(scenario.timeout), Promise::Liveness(scenario.liveness));
    let culprits = match fault {
        Cut => scenario.side(!scenario.side(true).contains(&rank)),
        _ => vec![victim],
    };
    let error = |kind, promise| (kind, culprits.clone(), promise);
    let has_joined = trial.records[victim].events().any(|event| matches!(event, Event::Joined(_)));
    let never_arrived = error("Timeout", timeout);
    match fault {
        _ if fault.is_harmless() => vec![],
        Leave => vec![error("PeerClosed", Promise::Promptly)],
        Abort => vec![error("Aborted", Promise::Promptly)],
        Exit | Kill | Panic | Orphan if stage == Stage::StartUp && !has_joined => {
            vec![error("PeerFailed", Promise::Promptly), never_arrived]
        }
        Exit | Kill | Panic | Orphan => vec![error("PeerFailed", Promise::Promptly)],
        // Both limits are short then, and either may run out first.
        Stop | Cut if scenario.is_at_start_up() => {
            vec![error("PeerFailed", liveness), never_arrived]
        }
        Stop | Cut => vec![error("PeerFailed", liveness)],
        Overdue | Absent => vec![never_arrived],
        // A rank 0 that is not on the root's host fails alone, unless the real one is there first.
        Twin if claimed == 0 && scenario.hosts[victim] != 0 && rank != victim => {
            vec![("InvalidArgument", vec![claimed], Promise::Promptly), never_arrived]
        }
        Twin => vec![("InvalidArgument", vec![claimed], Promise::Promptly)],
        _ => vec![error("Mismatch", Promise::NextMeeting)],
    }
}

/// A mismatch is between two ranks, and an error of start-up may name its ranks only in words.
fn blames(failure: &Failure, culprits: &[usize]) -> bool {
    let is_named = named_ranks(&failure.text).any(|rank| culprits.contains(&rank));
    match failure.rank {
        _ if failure.kind == "Mismatch" => is_named,
        Some(rank) => is_named && culprits.contains(&rank),
        None => is_named && failure.stage == Stage::StartUp,
    }
}

/// From "rank 3" and "ranks 1, 4-7".
fn named_ranks(text: &str) -> impl Iterator<Item = usize> {
    text.split("rank")
        .skip(1)
        .flat_map(|rest| {
            let list = rest
                .trim_start_matches('s')
                .split(|c: char| !c.is_ascii_digit() && !" ,-".contains(c));
            list.take(1).flat_map(|list| list.split(',')).filter_map(|run| {
                let (first, last) = run.split_once('-').unwrap_or((run, run));
                Some(first.trim().parse().ok()?..=last.trim().parse().ok()?)
            })
        })
        .flatten()
}
