//! The processes of one job of `chaos` or `soak`, and all that they have said.

mod program;
#[path = "../../../crates/ibcomm-chaos/src/protocol.rs"]
pub mod protocol;

use std::io::{self, Write};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{self, Receiver, Sender};
use std::time::Duration;
use std::{fmt, thread};

use anyhow::{Context, Result};
use rustix::process::{
    Pid, Signal, WaitId, WaitIdOptions, kill_process, kill_process_group,
    set_parent_process_death_signal, waitid,
};

use crate::{interrupt, process};
pub use program::{BuildFlags, Program};
use protocol::{Entry, Event, Failure};

const POLL: Duration = Duration::from_millis(10);
const ENTRY_START: &str = r#"{"time":"#;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Exit {
    Code(i32),
    Signal(i32),
}

/// What is known of one rank.
#[derive(Default)]
pub struct Record {
    pub entries: Vec<Entry>,
    /// All else that it printed, with when that arrived.
    pub remarks: Vec<(Duration, String)>,
    pub exit: Option<Exit>,
}

impl Record {
    pub fn events(&self) -> impl DoubleEndedIterator<Item = &Event> {
        self.entries.iter().map(|entry| &entry.event)
    }

    pub fn time_of(&self, event: &Event) -> Option<Duration> {
        self.entries.iter().find(|entry| entry.event == *event).map(|entry| entry.time)
    }

    pub fn failures(&self) -> impl Iterator<Item = (Duration, &Failure)> {
        self.entries.iter().filter_map(|entry| match &entry.event {
            Event::Failed(failure) => Some((entry.time, failure)),
            _ => None,
        })
    }

    /// The survivors of each shrink.
    pub fn shrinks(&self) -> impl Iterator<Item = (Duration, &Vec<usize>)> {
        self.entries.iter().filter_map(|entry| match &entry.event {
            Event::Shrunk(survivors) => Some((entry.time, survivors)),
            _ => None,
        })
    }

    pub fn has_finished(&self) -> bool {
        self.events().any(|event| matches!(event, Event::Finished(_)))
    }

    /// The broken promises that it saw itself, a job on other links than `links`, and what else it
    /// printed that may hide one.
    pub fn complaints(&self, links: &[&str]) -> Vec<String> {
        let complaint = |event: &Event| match event {
            Event::Wrong(what) => Some(what.clone()),
            Event::Joined(found) if found != links => Some(format!("its links are {found:?}")),
            _ => None,
        };
        let count = |words| self.remarks.iter().filter(|(_, text)| text.contains(words)).count();
        // A helper thread's panic changes no exit code.
        let has_panicked = count("panicked at") > count(protocol::PANIC_MESSAGE);
        let suspicions =
            [(has_panicked, "a thread panicked"), (count(ENTRY_START) > 0, "a report is garbled")];
        let suspicions = suspicions.into_iter().filter(|it| it.0).map(|it| it.1.to_owned());
        self.events().filter_map(complaint).chain(suspicions).collect()
    }
}

/// All ranks' lines in order of time.
pub fn log(records: &[Record]) -> Vec<String> {
    let mut lines = Vec::new();
    for (rank, record) in records.iter().enumerate() {
        let entries = record.entries.iter().map(|entry| (entry.time, entry.event.to_string()));
        lines.extend(entries.chain(record.remarks.clone()).map(|(time, text)| (time, rank, text)));
    }
    lines.sort_by_key(|line| line.0);
    let start = lines.first().map_or(Duration::ZERO, |line| line.0);
    let show = |(time, rank, text): (Duration, _, _)| {
        format!("{:8.3} [{rank}] {text}", (time - start).as_secs_f64())
    };
    lines.into_iter().map(show).collect()
}

impl fmt::Display for Event {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self::Failed(Failure { stage, kind, rank, text }) = self else {
            return write!(f, "{self:?}");
        };
        let blamed = rank.map(|rank| format!(" of {rank}")).unwrap_or_default();
        write!(f, "{stage:?}: {kind}{blamed}: {text}")
    }
}

/// Dropping this kills them and their children, and so does the end of the thread that made it.
pub struct Ranks {
    pub records: Vec<Record>,
    /// Each leads a process group. None is reaped before the drop, so their ids stay theirs.
    children: Vec<Option<Child>>,
    /// A rank's next line, or none at the end of its output.
    lines: Receiver<(usize, Option<String>)>,
    open_outputs: usize,
}

impl Ranks {
    /// A rank with no command counts as having exited.
    pub fn spawn(commands: Vec<Option<Command>>) -> Result<Self> {
        let (sender, lines) = mpsc::channel();
        let mut ranks = Self { records: Vec::new(), children: Vec::new(), lines, open_outputs: 0 };
        for (rank, command) in commands.into_iter().enumerate() {
            let child = command.map(|command| spawn(command, rank, sender.clone())).transpose()?;
            let exit = child.is_none().then_some(Exit::Code(0));
            ranks.open_outputs += usize::from(child.is_some());
            ranks.records.push(Record { exit, ..Record::default() });
            ranks.children.push(child);
        }
        Ok(ranks)
    }

    /// Waits a moment for news, and records it.
    pub fn listen(&mut self) -> Result<()> {
        let first = self.lines.recv_timeout(POLL);
        if first == Err(mpsc::RecvTimeoutError::Disconnected) {
            thread::sleep(POLL / 10);
        }
        for (rank, line) in first.into_iter().chain(self.lines.try_iter()) {
            let Some(line) = line else {
                self.open_outputs -= 1;
                continue;
            };
            // A panic's message may have begun the line.
            let (remark, json) = line.split_at(line.find(ENTRY_START).unwrap_or(0));
            let entry = serde_json::from_str(json).ok();
            let remark = if entry.is_some() { remark } else { &line };
            let record = &mut self.records[rank];
            record.remarks.extend((!remark.is_empty()).then(|| (protocol::now(), remark.into())));
            record.entries.extend(entry);
        }
        for (record, child) in self.records.iter_mut().zip(&self.children) {
            let (None, Some(child)) = (record.exit, child) else { continue };
            let only_look = WaitIdOptions::EXITED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
            if let Some(status) = waitid(WaitId::Pid(Pid::from_child(child)), only_look)? {
                let signal = status.terminating_signal().map(Exit::Signal);
                record.exit = signal.or(status.exit_status().map(Exit::Code));
                record
                    .remarks
                    .extend(record.exit.map(|exit| (protocol::now(), format!("ended: {exit:?}"))));
            }
        }
        interrupt::check()
    }

    /// Whether all have exited, and nothing more can come from them or their children.
    pub fn have_ended(&self) -> bool {
        self.open_outputs == 0 && self.records.iter().all(|record| record.exit.is_some())
    }

    pub fn cue(&mut self, rank: usize) {
        if let Some(input) = self.children[rank].as_mut().and_then(|child| child.stdin.as_mut()) {
            // If it has died, its record will show that.
            let _ = input.write_all(b"\n");
        }
    }

    pub fn release(&mut self, rank: usize) {
        self.children[rank].iter_mut().for_each(|child| child.stdin = None);
    }

    pub fn resume(&self, rank: usize) {
        if let Some(child) = &self.children[rank] {
            let _ = kill_process(Pid::from_child(child), Signal::CONT);
        }
    }

    pub fn groups(&self) -> Vec<u32> {
        self.children.iter().flatten().map(Child::id).collect()
    }
}

fn spawn(
    mut command: Command,
    rank: usize,
    lines: Sender<(usize, Option<String>)>,
) -> Result<Child> {
    let (reader, writer) = io::pipe()?;
    command.stdin(Stdio::piped()).stdout(writer.try_clone()?).stderr(writer).process_group(0);
    // SAFETY: the closure makes one system call, and neither allocates nor locks.
    unsafe { command.pre_exec(|| Ok(set_parent_process_death_signal(Some(Signal::KILL))?)) };
    let child = command.spawn();
    thread::spawn(move || {
        process::lines(reader).map(Some).chain([None]).try_for_each(|line| lines.send((rank, line)))
    });
    child.with_context(|| format!("can't start {}", command.get_program().display()))
}

impl Drop for Ranks {
    fn drop(&mut self) {
        for child in self.children.iter_mut().flatten() {
            let _ = kill_process_group(Pid::from_child(child), Signal::KILL);
            let _ = child.wait();
        }
    }
}
