//! A rank's file: a JSON array with an event on each line, which is whole after every write.

use std::collections::BTreeMap;
use std::fs::{File, TryLockError};
use std::io;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use rustix::process::{Resource, getrlimit};
use serde::Serialize;

use super::event::Event;
use crate::sync::lock;

/// The next write goes over it.
const TRAILER: &[u8] = b"\n]\n";

/// Under each prefix, this process's first rank and how many names it has tried. Its rank in a
/// later group may be another process's in another.
static NAMES_TRIED: Mutex<BTreeMap<PathBuf, (usize, usize)>> = Mutex::new(BTreeMap::new());

pub(super) struct TraceFile {
    file: File,
    pub(super) path: PathBuf,
    /// Viewers take process zero for the kernel, so this is one more than the rank.
    pid: usize,
    /// Without the trailer.
    len: u64,
    text: Vec<u8>,
}

impl TraceFile {
    /// Replaces an earlier run's file, but neither one that this process has written nor one that
    /// another is writing.
    pub(super) fn create(prefix: &Path, rank: usize) -> io::Result<Self> {
        loop {
            let (first_rank, turn) = *lock(&NAMES_TRIED)
                .entry(prefix.into())
                .and_modify(|it| it.1 += 1)
                .or_insert((rank, 1));
            let mut path = prefix.to_owned();
            path.as_mut_os_string().push(match turn {
                1 => format!(".{rank}.json"),
                _ => format!(".{first_rank}-{turn}.json"),
            });
            let naming = |why: io::Error| io::Error::other(format!("{}: {why}", path.display()));
            // Without `read`, opening a named pipe would wait for its reader.
            let file =
                File::options().read(true).write(true).create(true).truncate(false).open(&path);
            let file = file.map_err(naming)?;
            // Some file systems have no locks, and there the name has to do.
            if !matches!(file.try_lock(), Err(TryLockError::WouldBlock)) {
                file.set_len(0).map_err(naming)?;
                return Ok(Self { file, path, pid: rank + 1, len: 0, text: Vec::new() });
            }
        }
    }

    /// Adds all of `events`, or none.
    pub(super) fn append(&mut self, events: &[Event]) -> io::Result<()> {
        #[derive(Serialize)]
        struct Line<'a> {
            #[serde(flatten)]
            event: &'a Event,
            pid: usize,
        }

        self.text.clear();
        for event in events {
            let is_first = self.len == 0 && self.text.is_empty();
            self.text.extend(if is_first { b"[\n" } else { b",\n" });
            serde_json::to_writer(&mut self.text, &Line { event, pid: self.pid })?;
        }
        let len = self.len + self.text.len() as u64;
        self.text.extend(TRAILER);
        // A write beyond this limit would end the process with SIGXFSZ.
        if getrlimit(Resource::Fsize).current.is_some_and(|most| len + TRAILER.len() as u64 > most)
        {
            return Err(io::Error::other("it would pass the limit on file size (ulimit -f)"));
        }
        self.file.write_all_at(&self.text, self.len).inspect_err(|_| {
            let _ = self.file.set_len(self.len + TRAILER.len() as u64);
            let _ = self.file.write_all_at(TRAILER, self.len);
        })?;
        self.len = len;
        Ok(())
    }

    /// A forked child would otherwise keep the lock for as long as it lives.
    pub(super) fn release(&self) {
        let _ = self.file.unlock();
    }
}

#[test]
fn later_groups_are_named_after_the_first_rank() {
    let folder = tempfile::tempdir().unwrap();
    let path = |rank| TraceFile::create(&folder.path().join("job"), rank).unwrap().path;
    assert_eq!(
        [2, 0].map(path),
        ["job.2.json", "job.2-2.json"].map(|name| folder.path().join(name))
    );
}
