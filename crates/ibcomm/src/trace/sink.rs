//! The way from events to a rank's file. A thread writes them, so that a rank that hangs outside
//! the library, or is killed there, has still told how far it got.

use std::panic::{self, AssertUnwindSafe};
use std::path::Path;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};
use std::time::{Duration, SystemTime};
use std::{fmt, fs, io, mem, process};

use ibcomm_bootstrap::internal::host_name;
use rustix::time::{ClockId, clock_gettime};
use serde_json::{Value, json};

use super::event::{Args, Category, Event, Phase, Time};
use super::file::TraceFile;
use crate::sync::lock;
use crate::{Error, Result};

/// Of the format. It goes up when an older reader would misread a file.
const VERSION: u32 = 1;
const WRITE_PERIOD: Duration = Duration::from_millis(50);
/// This many events wake the writer early.
const BATCH: usize = 1 << 10;
/// With this many, whoever adds one waits for the disk. No event is dropped.
const MOST_QUEUED: usize = 1 << 13;

/// What the writer thread shares.
struct Spool {
    queue: Mutex<Vec<Event>>,
    /// The file until a write fails, and the last queue's memory.
    output: Mutex<(Option<TraceFile>, Vec<Event>)>,
    is_stopping: AtomicBool,
}

impl Spool {
    fn write_out(&self) {
        let mut output = lock(&self.output);
        let (file, events) = &mut *output;
        mem::swap(events, &mut *lock(&self.queue));
        let written = file.as_mut().filter(|_| !events.is_empty()).map(|file| file.append(events));
        events.clear();
        if let Some(Err(why)) = written
            && let Some(TraceFile { path, .. }) = file.take()
        {
            drop(output);
            let warn = || tracing::warn!("IBCOMM_TRACE_FILE: {} ends here: {why}", path.display());
            // The subscriber is the application's code, and a call may be under way.
            let _ = panic::catch_unwind(AssertUnwindSafe(warn));
        }
    }
}

pub(crate) struct Sink {
    spool: Arc<Spool>,
    writer: Option<JoinHandle<()>>,
    /// The monotonic clock's reading at time zero.
    origin: u64,
    tracks: AtomicU64,
    communicators: AtomicU64,
    process: u32,
}

impl Sink {
    pub(crate) fn open(prefix: &Path, rank: usize, size: usize) -> Result<Arc<Self>> {
        Self::start(prefix, rank, size).map(Arc::new).map_err(|why| {
            Error::invalid(format_args!("IBCOMM_TRACE_FILE={prefix:?}: cannot write {why}"))
        })
    }

    fn start(prefix: &Path, rank: usize, size: usize) -> io::Result<Self> {
        let mut file = TraceFile::create(prefix, rank)?;
        let (origin, wall) = (monotonic(), SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default());
        let (host, process) = (host_name(), process::id());
        let header = json!({
            "version": VERSION, "rank": rank, "size": size, "host": host, "process": process,
            "clock": clock_name(), "monotonic_ns": origin, "wall_ns": wall.as_nanos() as u64,
        });
        let first_lines = [
            metadata("ibcomm", 0, header),
            metadata("process_name", 0, json!({ "name": format!("rank {rank} (on {host})") })),
            metadata("process_sort_index", 0, json!({ "sort_index": rank })),
        ];
        let path = file.path.display().to_string();
        let naming = |why| io::Error::other(format!("{path}: {why}"));
        file.append(&first_lines).map_err(naming)?;

        let (queue, is_stopping, tracks, communicators) = Default::default();
        let output = Mutex::new((Some(file), Vec::new()));
        let spool = Arc::new(Spool { queue, output, is_stopping });
        let shared = spool.clone();
        let writer = thread::Builder::new().name("ibcomm-trace".into()).spawn(move || {
            while !shared.is_stopping.load(Acquire) {
                thread::park_timeout(WRITE_PERIOD);
                shared.write_out();
            }
        });
        let writer = Some(writer.map_err(naming)?);
        Ok(Self { spool, writer, origin, tracks, communicators, process })
    }

    /// Records why the rank has no communicator.
    pub(crate) fn fail_to_start(&self, error: &Error) {
        self.push_failure(self.add_track("start-up"), self.now(), error);
        self.write_out();
    }

    pub(super) fn now(&self) -> Time {
        monotonic().saturating_sub(self.origin)
    }

    /// A forked child must touch neither the file nor the locks, which a lost thread may hold.
    pub(super) fn is_forked(&self) -> bool {
        self.process != process::id()
    }

    /// Numbers a communicator, from zero.
    pub(super) fn add_communicator(&self) -> u64 {
        self.communicators.fetch_add(1, Relaxed)
    }

    pub(super) fn add_track(&self, name: &str) -> u64 {
        let tid = self.tracks.fetch_add(1, Relaxed) + 1;
        self.push(metadata("thread_name", tid, json!({ "name": name })));
        tid
    }

    pub(super) fn push(&self, event: Event) {
        let mut queue = lock(&self.spool.queue);
        queue.push(event);
        let queued = queue.len();
        drop(queue);
        if queued >= MOST_QUEUED {
            self.write_out();
        } else if queued == BATCH {
            self.writer.iter().for_each(|writer| writer.thread().unpark());
        }
    }

    pub(super) fn push_failure(&self, tid: u64, ts: Time, error: &Error) {
        let kind = format!("{:?}", error.kind());
        let args = json!({ "error": error.to_string(), "kind": kind, "rank": error.rank() });
        self.push(instant("failure", tid, ts, args));
    }

    pub(super) fn write_out(&self) {
        if !self.is_forked() {
            self.spool.write_out();
        }
    }
}

impl Drop for Sink {
    fn drop(&mut self) {
        let Some(writer) = self.writer.take() else { return };
        if self.is_forked() {
            return mem::forget(writer);
        }
        self.spool.is_stopping.store(true, Release);
        writer.thread().unpark();
        let _ = writer.join();
        self.spool.write_out();
        lock(&self.spool.output).0.iter().for_each(TraceFile::release);
    }
}

impl fmt::Debug for Sink {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Sink").finish_non_exhaustive()
    }
}

pub(super) fn metadata(name: &'static str, tid: u64, args: Value) -> Event {
    Event { phase: Phase::Metadata, ..instant(name, tid, 0, args) }
}

pub(super) fn instant(name: &'static str, tid: u64, ts: Time, args: Value) -> Event {
    let (phase, cat) = (Phase::Instant, Category::Communicator);
    Event { phase, cat, name, tid, ts, args: Args::Other(args) }
}

pub(super) fn monotonic() -> u64 {
    let time = clock_gettime(ClockId::Monotonic);
    time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64
}

/// Equal for processes that read the same monotonic clock: one kernel's, in one time namespace.
fn clock_name() -> Option<String> {
    let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id").ok()?;
    let namespace = fs::read_link("/proc/self/ns/time").unwrap_or_default();
    Some(format!("{} {}", boot.trim(), namespace.display()))
}
