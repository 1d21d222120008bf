//! Reads a trace an event at a time, as far as it is whole.

use std::fmt;
use std::fs::File;
use std::io::BufReader;
use std::marker::PhantomData;
use std::ops::ControlFlow;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use serde::de::{DeserializeOwned, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer, Serialize};
use serde_json::Value;
use serde_json::value::RawValue;

/// The latest version of the format that this program reads.
pub const VERSION: u64 = 1;
/// What a merged file's first event is called.
pub const MERGED: &str = "ibcomm_merged";
/// How far two hosts' wall clocks are taken to be apart at most, where nothing better is known.
const WALL_CLOCK_DOUBT_NS: u64 = 10_000_000_000;

/// Times are in microseconds.
#[derive(Deserialize, Serialize)]
pub struct Event {
    pub ph: char,
    pub cat: String,
    pub name: String,
    pid: u64,
    pub tid: u64,
    pub ts: f64,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub dur: Option<f64>,
    args: Box<RawValue>,
}

impl Event {
    pub fn args<T: DeserializeOwned>(&self) -> Result<T> {
        let Self { name, ts, args, .. } = self;
        serde_json::from_str(args.get()).with_context(|| format!("the event {name:?} at {ts} µs"))
    }
}

#[derive(Deserialize)]
pub struct Header {
    pub rank: usize,
    pub size: usize,
    pub host: String,
    /// Equal for ranks that read the same monotonic clock.
    pub clock: Option<String>,
    /// What the two clocks read at the file's time zero.
    pub monotonic_ns: u64,
    pub wall_ns: u64,
}

/// One rank's file.
pub struct Trace {
    pub path: PathBuf,
    pub header: Header,
    /// The id of its first communicator, unless it never got one.
    pub job: Option<String>,
    /// What its monotonic clock read when it got that.
    joined_ns: Option<u64>,
}

impl Trace {
    /// Whether this file was certainly opened after the job of `other` had started. A rank opens
    /// its file before it meets the others, so it was then no rank of that job.
    pub fn is_later_than(&self, other: &Trace) -> bool {
        let (own, theirs) = (&self.header, &other.header);
        let Some(joined_ns) = other.joined_ns else { return false };
        if own.clock.is_some() && own.clock == theirs.clock {
            return own.monotonic_ns > joined_ns;
        }
        let start_up_ns = joined_ns.saturating_sub(theirs.monotonic_ns);
        own.wall_ns.saturating_sub(theirs.wall_ns) > start_up_ns.saturating_add(WALL_CLOCK_DOUBT_NS)
    }
}

pub enum Contents {
    Trace(Trace),
    Merged,
    /// It ends before its first event does.
    Nothing,
}

/// Looks at a file's first events.
pub fn identify(path: &Path) -> Result<Contents> {
    let (mut first, mut job, mut joined_ns) = (None, None, None);
    let damage = each_event(path, |event: Value| {
        if event["name"] == "ibcomm_communicator" {
            job = event["args"]["id"].as_str().map(str::to_owned);
            joined_ns = event["args"]["monotonic_ns"].as_u64();
        }
        let is_enough = job.is_some() || event["ph"] != "M";
        first.get_or_insert(event);
        if is_enough { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
    })?;
    let (name, path) = (path.display(), path.to_owned());
    let first = match (first, damage) {
        (None, Some(damage)) if damage.is_eof() => return Ok(Contents::Nothing),
        (Some(first), _) if first["name"] == MERGED => return Ok(Contents::Merged),
        (Some(first), _) if first["name"] == "ibcomm" => first,
        _ => bail!("{name} is not a trace that IBCOMM_TRACE_FILE gave"),
    };
    let version = &first["args"]["version"];
    if version != VERSION {
        bail!(
            "{name} is in version {version} of the trace format, but ibcomm {} reads version \
             {VERSION}: merge it with the release that wrote it",
            env!("CARGO_PKG_VERSION")
        );
    }
    let header = Header::deserialize(&first["args"]).with_context(|| format!("{name}'s header"))?;
    Ok(Contents::Trace(Trace { path, header, job, joined_ns }))
}

/// Returns what was wrong with the file where the events ended, if they ended early.
pub fn each_event<T: DeserializeOwned>(
    path: &Path,
    take: impl FnMut(T) -> ControlFlow<()>,
) -> Result<Option<serde_json::Error>> {
    struct Events<T, F>(F, PhantomData<T>);

    impl<'de, T: Deserialize<'de>, F: FnMut(T) -> ControlFlow<()>> Visitor<'de> for Events<T, F> {
        type Value = ();

        fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
            f.write_str("an array of events")
        }

        fn visit_seq<A: SeqAccess<'de>>(mut self, mut events: A) -> Result<(), A::Error> {
            while events.next_element()?.is_some_and(|event| self.0(event).is_continue()) {}
            Ok(())
        }
    }

    let naming = || format!("cannot read {}", path.display());
    let file = BufReader::with_capacity(1 << 16, File::open(path).with_context(naming)?);
    match serde_json::Deserializer::from_reader(file).deserialize_seq(Events(take, PhantomData)) {
        Err(error) if error.is_io() => Err(error).with_context(naming),
        outcome => Ok(outcome.err()),
    }
}
