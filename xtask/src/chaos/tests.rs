//! The judge, on made-up reports: it passes the right ones, and finds each kind of wrong.

use std::time::Duration;

use super::execute::Trial;
use super::fault::{Fault, Link, Memory};
use super::judge::judge;
use super::scenario::{Menu, Scenario};
use crate::ranks::protocol::{Entry, Event, Failure, PANIC_MESSAGE, Stage};
use crate::ranks::{Exit, Record};

/// Four ranks, two on each host, with a fault on the last in mid-job.
fn scenario(fault: Fault, shrinks: bool) -> Scenario {
    let (faults, links, memories) = (vec![fault], vec![Link::Hosts], vec![Memory::Host]);
    let menu = Menu { faults, links, memories, is_emulated: false };
    let mut all = (0..).map(|seed| Scenario::new(seed, &menu));
    let suits = |it: &Scenario| it.hosts == [0, 0, 1, 1] && it.victim == 3 && !it.is_at_start_up();
    all.find(|it| suits(it) && it.shrinks() == shrinks && it.second_victim.is_none()).unwrap()
}

fn error(stage: Stage, kind: &str, rank: usize) -> Event {
    let text = format!("ranks 7-9, and rank {rank} (on host1)");
    Event::Failed(Failure { stage, kind: kind.into(), rank: Some(rank), text })
}

/// Each rank's events all come `seconds` after the fault.
fn trial(seconds: u64, ranks: [Vec<Event>; 4]) -> Trial {
    let record = |events: Vec<Event>| {
        let exit = Some(if events.is_empty() { Exit::Signal(9) } else { Exit::Code(0) });
        let entry = |event| Entry { time: Duration::from_secs(seconds), event };
        Record { entries: events.into_iter().map(entry).collect(), remarks: vec![], exit }
    };
    Trial { records: ranks.map(record).into(), injected: Some(Duration::ZERO), ..Trial::default() }
}

#[track_caller]
fn check(scenario: &Scenario, trial: &Trial, problem: &str) {
    let found = judge(scenario, trial).problems.join("\n");
    assert!(found.contains(problem) && found.is_empty() == problem.is_empty(), "{found}");
}

#[test]
fn every_rank_must_name_the_dead_one_in_time() {
    let (kill, right) = (scenario(Fault::Kill, false), error(Stage::Step(1), "PeerFailed", 3));
    let with =
        |seconds, third| trial(seconds, [vec![right.clone()], vec![right.clone()], third, vec![]]);
    let timely = || with(1, vec![right.clone()]);
    check(&kill, &timely(), "");
    assert!(!judge(&kill, &timely()).is_slow());
    assert!(judge(&kill, &with(3, vec![right.clone()])).is_slow());

    check(
        &kill,
        &with(1, vec![error(Stage::Step(1), "PeerFailed", 0)]),
        "rank 2: PeerFailed of [3] was due",
    );
    check(
        &kill,
        &with(1, vec![error(Stage::Step(1), "Timeout", 3)]),
        "rank 2: PeerFailed of [3] was due",
    );
    check(&kill, &with(1, vec![Event::Finished(vec![])]), "rank 2: it got no error");
    check(&kill, &with(1, vec![]), "rank 2: it ended with Signal(9)");
    check(&kill, &with(1, vec![right.clone(), Event::Wrong("7 for 8".into())]), "rank 2: 7 for 8");
    check(&kill, &Trial { has_hung: true, ..timely() }, "the job hung");
    check(&kill, &Trial { leftovers: vec!["a file".into()], ..timely() }, "left over: a file");
    let too_soon = Trial { injected: Some(Duration::from_secs(2)), ..timely() };
    check(&kill, &too_soon, "it failed before the fault");

    let printing = |lines: &[&str]| {
        let mut trial = timely();
        trial.records[1].remarks.extend(lines.iter().map(|&it| (Duration::ZERO, it.to_owned())));
        trial
    };
    let panic = "thread 'ibcomm-control' panicked at src/lib.rs:1:1:";
    check(&kill, &printing(&[panic, PANIC_MESSAGE]), "");
    check(&kill, &printing(&[panic, "overflow"]), "rank 1: a thread panicked");
    check(&kill, &printing(&[r#"{"time":{"secs":1,"nanos":0},"event":{"Wr"#]), "garbled");
}

#[test]
fn just_the_half_with_the_lowest_rank_goes_on() {
    let cut = scenario(Fault::Cut, true);
    let lost = |rank| error(Stage::Step(1), "PeerFailed", rank);
    let goes_on = |blamed, with: &[usize]| {
        vec![lost(blamed), Event::Shrunk(with.into()), Event::Finished(with.into())]
    };
    let stops = |blamed| vec![lost(blamed), error(Stage::Shrink, "NoMajority", blamed)];
    let halves =
        |seconds, low: Vec<_>, high: Vec<_>| trial(seconds, [low.clone(), low, high.clone(), high]);
    check(&cut, &halves(3, goes_on(2, &[0, 1]), stops(0)), "");
    check(&cut, &halves(1, goes_on(2, &[0, 1]), stops(0)), "gave up after 1.0s of 3s");
    check(&cut, &halves(3, goes_on(2, &[0, 1]), goes_on(0, &[2, 3])), "it shrank to [[2, 3]]");
    check(&cut, &halves(3, stops(2), goes_on(0, &[2, 3])), "[0, 1] should have gone on");
    check(&cut, &halves(3, stops(2), stops(0)), "[0, 1] should have gone on");
}
