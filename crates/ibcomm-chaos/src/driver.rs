//! Talking to xtask. No lock is taken, so a forked child may talk too.

use std::fmt::Display;

use rustix::io::{read, retry_on_intr, write};
use std::os::fd::BorrowedFd;

use crate::protocol::{self, Entry, Event};

// SAFETY: this program never closes its standard streams.
const STREAMS: [BorrowedFd; 2] = unsafe { [BorrowedFd::borrow_raw(0), BorrowedFd::borrow_raw(1)] };

pub fn report(event: Event) {
    let entry = Entry { time: protocol::now(), event };
    let line = serde_json::to_string(&entry).expect("an entry is plain data") + "\n";
    // If xtask has gone, this process is about to be killed.
    let _ = retry_on_intr(|| write(STREAMS[1], line.as_bytes()));
}

pub fn report_wrong(what: impl Display) {
    report(Event::Wrong(what.to_string()));
}

/// Waits for the next empty line. False at the end of the input.
pub fn await_cue() -> bool {
    retry_on_intr(|| read(STREAMS[0], &mut [0_u8])) == Ok(1)
}

pub fn await_release() {
    while await_cue() {}
}
