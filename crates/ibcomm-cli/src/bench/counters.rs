//! What one timed call makes the library do.

use std::fmt;

use anyhow::Result;
use ibcomm::{Communicator, Stats};
use serde::Serialize;

use crate::rank;

/// Each is of the rank where it is greatest, and all but the last are means over the calls.
#[derive(Serialize)]
pub struct Counters {
    messages: f64,
    sent_bytes: f64,
    copied_bytes: f64,
    work_requests: f64,
    registrations: f64,
    /// The most work requests that one link has had in flight since the job began.
    most_in_flight: u64,
}

impl Counters {
    /// A collective, on each rank's counters `before` and `after` so many `calls`.
    pub fn per_call(
        comm: &mut Communicator,
        before: &Stats,
        after: &Stats,
        calls: u32,
    ) -> Result<Self> {
        let mut most = |counter: fn(&Stats) -> u64| -> Result<f64> {
            let all = rank::gather(comm, counter(after) - counter(before))?;
            Ok(all.into_iter().max().unwrap_or(0) as f64 / f64::from(calls))
        };
        Ok(Self {
            messages: most(|stats| stats.messages)?,
            sent_bytes: most(|stats| stats.sent_bytes)?,
            copied_bytes: most(|stats| stats.copied_bytes)?,
            work_requests: most(|stats| stats.work_requests)?,
            registrations: most(|stats| stats.registrations)?,
            most_in_flight: rank::gather(comm, after.most_in_flight)?.into_iter().fold(0, u64::max),
        })
    }
}

impl fmt::Display for Counters {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { messages, sent_bytes, copied_bytes, work_requests, registrations, .. } = self;
        write!(f, "{messages:.2} messages, {sent_bytes:.0} B sent, {copied_bytes:.0} B copied, ")?;
        write!(f, "{work_requests:.2} work requests, at most {} in flight, ", self.most_in_flight)?;
        write!(f, "{registrations:.2} registrations")
    }
}
