//! What the merged traces show, in words.

use std::cmp::max_by_key;
use std::collections::{BTreeMap, HashMap};
use std::ops::Range;
use std::path::Path;
use std::time::Duration;

use super::calls::{Call, Membership};
use super::merge::{Merged, Rank};
use crate::output::list;

/// Of a rank's outstanding messages.
const MESSAGES_SHOWN: usize = 3;

/// What is missing from the traces.
pub fn gaps(merged: &Merged) -> Vec<String> {
    let size = merged.ranks[0].trace.header.size;
    let present = || merged.ranks.iter().map(|rank| rank.trace.header.rank);
    let starts = [0].into_iter().chain(present().map(|rank| rank.saturating_add(1)));
    let holes = starts.zip(present().chain([size])).map(|(start, end)| start..end);
    let holes: Vec<_> = holes.filter(|hole| !hole.is_empty()).collect();
    let missing = (!holes.is_empty()).then(|| {
        format!("there is no trace of {}, of {size}: others may be blamed instead", ranks(&holes))
    });
    let damaged = merged.ranks.iter().filter_map(|Rank { trace, ending, .. }| {
        let (damage, name) = (ending.damage.as_ref()?, trace.path.display());
        Some(match damage.is_eof() {
            true => format!("{name} is cut short at line {}: merging that much", damage.line()),
            false => format!("{name} is damaged: {damage}; merging what comes before"),
        })
    });
    missing.into_iter().chain(damaged).collect()
}

pub fn report(merged: &Merged, path: &Path) -> String {
    let events: u64 = merged.ranks.iter().map(|rank| rank.ending.events).sum();
    let (traced, size) = (merged.ranks.len(), merged.ranks[0].trace.header.size);
    let mut summary = vec![format!(
        "Wrote {}: {traced} of {size} ranks, {events} events. Open it at https://ui.perfetto.dev",
        path.display()
    )];
    summary.extend(clocks(merged));
    let parts = [summary, lateness(merged), endings(merged), failures(merged)];
    let parts = parts.iter().filter(|lines| !lines.is_empty()).map(|lines| lines.join("\n"));
    // The files' text is anyone's, and must not command a terminal.
    Vec::from_iter(parts).join("\n\n").replace(|c: char| c.is_control() && c != '\n', "\u{fffd}")
}

fn clocks(merged: &Merged) -> impl Iterator<Item = String> {
    merged.hosts[1..].iter().map(|host| {
        let name = &merged.ranks[host.ranks[0]].trace.header.host;
        let whose = ranks(&runs(host.ranks.iter().map(|&index| &merged.ranks[index])));
        match host.clock.calls {
            0 => format!("{name} ({whose}): aligned by its wall clock, for lack of calls to go by"),
            calls => format!(
                "{name} ({whose}): aligned by {calls} calls; its wall clock was {:+.3} ms off, and \
                 it drifts {:+.1} ppm",
                (host.by_wall_clock - host.clock.offset(0.0)) / 1e3,
                0.0 - host.clock.drift * 1e6,
            ),
        }
    })
}

/// The traced ranks of each communicator.
fn communicators(merged: &Merged) -> HashMap<u64, Vec<(&Rank, &Membership)>> {
    let mut members = HashMap::<_, Vec<_>>::new();
    for rank in &merged.ranks {
        for membership in rank.ending.communicators.values() {
            members.entry(membership.id).or_default().push((rank, membership));
        }
    }
    members
}

#[derive(Clone, Default)]
struct Tally {
    times_last: u64,
    waited: f64,
    /// The longest wait, and its communicator and call.
    worst: (f64, (u64, u64)),
}

fn lateness(merged: &Merged) -> Vec<String> {
    let members = communicators(merged);
    let mut tallies = vec![Tally::default(); merged.ranks.len()];
    for (&call, meeting) in &merged.meetings {
        // Where a rank never came, the last of the others was not what they waited for.
        if meeting.arrivals > 1 && members.get(&call.0).map(Vec::len) == Some(meeting.arrivals) {
            let tally = &mut tallies[meeting.last];
            tally.times_last += 1;
            tally.waited += meeting.waited;
            if (meeting.waited, call) > tally.worst {
                tally.worst = (meeting.waited, call);
            }
        }
    }
    let calls: u64 = tallies.iter().map(|tally| tally.times_last).sum();
    if calls == 0 {
        return Vec::new();
    }
    let mut rows: Vec<_> = merged.ranks.iter().zip(tallies).collect();
    rows.sort_by(|a, b| b.1.waited.total_cmp(&a.1.waited));
    let hosts = merged.ranks.iter().map(|rank| rank.trace.header.host.chars().count());
    let width = hosts.fold("host".len(), usize::max).min(255);
    let mut lines = vec![
        format!("Who was late, in {calls} collectives:"),
        format!("  rank  {:width$}  times last  kept waiting  longest", "host"),
    ];
    for (Rank { trace, ending, .. }, Tally { times_last, waited, worst: (worst, call) }) in rows {
        let membership = ending.communicators.values().find(|it| it.id == call.0);
        let worst = membership.filter(|_| worst > 0.0).map_or(String::new(), |membership| {
            format!("  {} at {}", duration(worst), call_name(call.1, membership))
        });
        let (rank, host, waited) = (trace.header.rank, &trace.header.host, duration(waited));
        lines.push(format!("{rank:6}  {host:width$}  {times_last:10}  {waited:>12}{worst}"));
    }
    lines
}

/// Who never arrived at a communicator's last call, and who was in a call when its trace ended.
fn endings(merged: &Merged) -> Vec<String> {
    let mut last_calls = HashMap::<u64, &Call>::new();
    for Membership { id, latest, .. } in
        merged.ranks.iter().flat_map(|it| it.ending.communicators.values())
    {
        if let Some(call) = latest {
            let last = last_calls.entry(*id).or_insert(call);
            *last = max_by_key(*last, call, |call| (call.number, call.has_succeeded));
        }
    }
    let (mut lines, mut stuck) = (Vec::new(), Vec::new());
    for rank in &merged.ranks {
        let Rank { trace, ending, .. } = rank;
        let who = format!("rank {} (on {})", trace.header.rank, trace.header.host);
        if trace.job.is_none() {
            lines.push(format!("{who} did not finish starting"));
        }
        for membership in ending.communicators.values() {
            let describe =
                |call: &Call| format!("{}, {}", call_name(call.number, membership), call.what);
            let (latest, last) = (membership.latest.as_ref(), last_calls.get(&membership.id));
            match last.filter(|last| latest.is_none_or(|latest| latest.number < last.number)) {
                // Only a trace that has lost its end can lack a call that ended for having met all.
                Some(last) if last.synchronizes && last.has_succeeded => {
                    lines
                        .push(format!("{who} made {}, but its trace ends earlier", describe(last)));
                }
                Some(last) => {
                    let since = latest.map_or("it made no call".to_owned(), |latest| {
                        let verb = match latest.end {
                            Some(_) if latest.has_succeeded => "its trace ends after",
                            Some(_) => "it failed in",
                            None => "its trace ends in",
                        };
                        format!("{verb} {}", describe(latest))
                    });
                    lines.push(format!("{who} never arrived at {}; {since}", describe(last)));
                }
                None => stuck
                    .extend(latest.filter(|it| it.end.is_none()).map(|it| (describe(it), rank))),
            }
        }
        stuck
            .extend(ending.messages.values().take(MESSAGES_SHOWN).map(|what| (what.clone(), rank)));
    }
    lines.extend(grouped(stuck).map(|(who, what)| format!("{who}: still in {what}")));
    lines
}

fn failures(merged: &Merged) -> Vec<String> {
    let errors = merged
        .ranks
        .iter()
        .flat_map(|rank| rank.ending.failures.iter().map(move |error| (error.clone(), rank)));
    let describe =
        |(who, error): (_, String)| format!("{who} failed: {}", error.replace('\n', "\n  "));
    grouped(errors.collect()).map(describe).collect()
}

/// Each text once, after the ranks that have it, lowest rank first.
fn grouped(texts: Vec<(String, &Rank)>) -> impl Iterator<Item = (String, String)> {
    let mut groups = BTreeMap::<_, Vec<_>>::new();
    texts.into_iter().for_each(|(text, rank)| groups.entry(text).or_default().push(rank));
    let mut groups = Vec::from_iter(groups);
    groups.sort_by_key(|(_, members)| members[0].trace.header.rank);
    groups.into_iter().map(|(text, members)| (ranks(&runs(members.into_iter())), text))
}

/// The numbers of `members`, which are in order.
fn runs<'a>(members: impl Iterator<Item = &'a Rank>) -> Vec<Range<usize>> {
    let mut runs = Vec::<Range<usize>>::new();
    for rank in members.map(|member| member.trace.header.rank) {
        match runs.last_mut().filter(|run| run.end >= rank) {
            Some(run) => run.end = rank.saturating_add(1),
            None => runs.push(rank..rank.saturating_add(1)),
        }
    }
    runs
}

/// Such as `ranks 0-3, 7`.
fn ranks(runs: &[Range<usize>]) -> String {
    let words = runs.iter().map(|run| match run.len() {
        0 | 1 => run.start.to_string(),
        _ => format!("{}-{}", run.start, run.end - 1),
    });
    let is_one = matches!(runs, [run] if run.len() == 1);
    format!("{} {}", if is_one { "rank" } else { "ranks" }, list(words))
}

fn call_name(number: u64, communicator: &Membership) -> String {
    match communicator.number {
        0 => format!("call {number}"),
        later => format!("call {number} of communicator {later}"),
    }
}

fn duration(microseconds: f64) -> String {
    format!("{:.1?}", Duration::try_from_secs_f64(microseconds / 1e6).unwrap_or_default())
}
