//! The two passes over a job's traces. All times are in microseconds.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::fs::File;
use std::io::{BufWriter, Write};
use std::path::Path;

use anyhow::{Context, Result};
use serde_json::json;

use super::calls::{Call, Ending, follow};
use super::clock::{Clock, Span};
use super::read::{Event, MERGED, Trace, VERSION};

/// A collective, over the ranks that have been read.
pub struct Meeting {
    span: Span,
    /// The index of the rank that came last.
    pub last: usize,
    pub arrivals: usize,
    /// The longest that another rank was in the call before that.
    pub waited: f64,
}

/// By communicator and number.
type Meetings = HashMap<(u64, u64), Meeting>;

fn attend(meetings: &mut Meetings, call: (u64, u64), more: Meeting) {
    match meetings.entry(call) {
        Entry::Vacant(entry) => drop(entry.insert(more)),
        Entry::Occupied(entry) => {
            let meeting = entry.into_mut();
            if more.span.last_begin > meeting.span.last_begin {
                (meeting.span.last_begin, meeting.last) = (more.span.last_begin, more.last);
            }
            meeting.span.first_end = meeting.span.first_end.min(more.span.first_end);
            meeting.arrivals += more.arrivals;
        }
    }
}

pub struct Rank {
    pub trace: Trace,
    pub ending: Ending,
    host: usize,
    /// Its time zero, on its host's clock.
    origin: f64,
}

/// The ranks that read one clock. Its zero is that of the first of them.
pub struct Host {
    /// Their indices.
    pub ranks: Vec<usize>,
    pub clock: Clock,
    /// The offset that the wall clocks gave.
    pub by_wall_clock: f64,
}

pub struct Merged {
    /// In order.
    pub ranks: Vec<Rank>,
    /// The first is the one whose clock all are put on.
    pub hosts: Vec<Host>,
    pub meetings: Meetings,
}

fn microseconds_between(earlier_ns: u64, later_ns: u64) -> f64 {
    (i128::from(later_ns) - i128::from(earlier_ns)) as f64 / 1e3
}

impl Merged {
    /// Fits each clock to all those before it, so a host need not share a call with the first.
    pub fn align(traces: Vec<Trace>) -> Result<Self> {
        let (mut ranks, mut groups) = (Vec::<Rank>::new(), Vec::<Vec<usize>>::new());
        let mut known = HashMap::new();
        for trace in traces {
            let name = trace.header.clock.clone().ok_or(trace.header.rank);
            let host = *known.entry(name).or_insert(groups.len());
            groups.resize_with(known.len(), Vec::new);
            groups[host].push(ranks.len());
            let first = ranks.get(groups[host][0]).map_or(&trace, |rank| &rank.trace);
            let origin = microseconds_between(first.header.monotonic_ns, trace.header.monotonic_ns);
            ranks.push(Rank { trace, ending: Ending::default(), host, origin });
        }
        let mut merged = Self { ranks, hosts: Vec::new(), meetings: Meetings::new() };
        groups.into_iter().try_for_each(|group| merged.add_host(group))?;
        Ok(merged)
    }

    fn add_host(&mut self, ranks: Vec<usize>) -> Result<()> {
        let mut own = Meetings::new();
        for &index in &ranks {
            let Rank { trace, ending, origin, .. } = &mut self.ranks[index];
            let on_call = |communicator, call: &Call| {
                let end = call.end.filter(|_| call.synchronizes && call.has_succeeded);
                let [last_begin, first_end] =
                    [call.begin, end.unwrap_or(f64::INFINITY)].map(|time| *origin + time);
                let span = Span { last_begin, first_end };
                let meeting = Meeting { span, last: index, arrivals: 1, waited: 0.0 };
                attend(&mut own, (communicator, call.number), meeting);
            };
            *ending = follow(trace, u64::MAX, on_call, |_| Ok(()))?;
        }
        let both =
            own.iter().filter_map(|(call, it)| Some((it.span, self.meetings.get(call)?.span)));
        let [first, this] = [0, ranks[0]].map(|index| self.ranks[index].trace.header.wall_ns);
        let by_wall_clock = microseconds_between(first, this);
        let clock = Clock::fit(&Vec::from_iter(both), by_wall_clock);
        for (call, meeting) in own {
            let [last_begin, first_end] =
                [meeting.span.last_begin, meeting.span.first_end].map(|time| clock.convert(time));
            let span = Span { last_begin, first_end };
            attend(&mut self.meetings, call, Meeting { span, ..meeting });
        }
        self.hosts.push(Host { ranks, clock, by_wall_clock });
        Ok(())
    }

    /// Writes the file, and finds how long ranks waited.
    pub fn write(&mut self, path: &Path) -> Result<()> {
        let naming = || format!("cannot write {}", path.display());
        let mut file = BufWriter::with_capacity(1 << 16, File::create(path).with_context(naming)?);
        let args = json!({ "version": VERSION });
        let header =
            json!({ "ph": "M", "name": MERGED, "pid": 1, "tid": 0, "ts": 0, "args": args });
        write!(file, "[\n{header}").with_context(naming)?;

        let Self { ranks, hosts, meetings } = self;
        let convert = |rank: &Rank, time| hosts[rank.host].clock.convert(rank.origin + time);
        // Viewers drop what comes before time zero.
        let zero = ranks.iter().map(|rank| convert(rank, 0.0)).fold(f64::INFINITY, f64::min);
        for rank in &*ranks {
            let on_call = |communicator, call: &Call| {
                if let Some(meeting) = meetings.get_mut(&(communicator, call.number)) {
                    let end = convert(rank, call.end.unwrap_or(f64::INFINITY));
                    let waited = end.min(meeting.span.last_begin) - convert(rank, call.begin);
                    meeting.waited = meeting.waited.max(waited);
                }
            };
            let nanoseconds = |time| ((convert(rank, time) - zero) * 1e3).round();
            let on_event = |mut event: Event| {
                if event.ph != 'M' {
                    let begin = nanoseconds(event.ts);
                    event.dur = event.dur.map(|dur| (nanoseconds(event.ts + dur) - begin) / 1e3);
                    event.ts = begin / 1e3;
                } else if event.name == "ibcomm" {
                    // Its clocks' readings are no longer those of time zero.
                    return Ok(());
                }
                file.write_all(b",\n").with_context(naming)?;
                serde_json::to_writer(&mut file, &event).with_context(naming)
            };
            follow(&rank.trace, rank.ending.events, on_call, on_event)?;
        }
        file.write_all(b"\n]\n").and_then(|()| file.flush()).with_context(naming)
    }
}
