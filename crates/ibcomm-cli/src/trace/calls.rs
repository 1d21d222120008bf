//! Follows one rank's calls through its events.

use std::collections::BTreeMap;
use std::ops::ControlFlow;

use anyhow::{Context, Result};
use serde::Deserialize;

use super::read::{Event, Trace, each_event};

/// A rank's part in a collective. Times are in the file's microseconds.
#[derive(Deserialize)]
pub struct Call {
    #[serde(rename = "call")]
    pub number: u64,
    pub what: String,
    pub synchronizes: bool,
    #[serde(skip)]
    pub begin: f64,
    #[serde(skip)]
    pub end: Option<f64>,
    #[serde(skip)]
    pub has_succeeded: bool,
}

/// A rank's part in a communicator.
#[derive(Deserialize)]
pub struct Membership {
    #[serde(deserialize_with = "hexadecimal")]
    pub id: u64,
    /// As in the names of its tracks.
    #[serde(skip)]
    pub number: usize,
    #[serde(skip)]
    pub latest: Option<Call>,
}

fn hexadecimal<'de, D: serde::Deserializer<'de>>(text: D) -> Result<u64, D::Error> {
    u64::from_str_radix(&String::deserialize(text)?, 16).map_err(serde::de::Error::custom)
}

/// How things stood at the end of a file.
#[derive(Default)]
pub struct Ending {
    /// By the track of their calls.
    pub communicators: BTreeMap<u64, Membership>,
    /// Those that had not ended, in words, by track.
    pub messages: BTreeMap<u64, String>,
    pub failures: Vec<String>,
    pub damage: Option<serde_json::Error>,
    pub events: u64,
}

#[derive(Deserialize)]
struct Message {
    peer: usize,
    tag: u32,
    bytes: u64,
}

#[derive(Deserialize)]
struct End {
    #[serde(default)]
    unfinished: bool,
}

#[derive(Deserialize)]
struct Failure {
    error: String,
}

/// Hands on each collective, with its communicator's id, and each event. It stops after `limit`
/// events, since a file may still be growing.
pub fn follow(
    trace: &Trace,
    limit: u64,
    mut on_call: impl FnMut(u64, &Call),
    mut on_event: impl FnMut(Event) -> Result<()>,
) -> Result<Ending> {
    let (mut ending, mut outcome) = (Ending::default(), Ok(()));
    let damage = each_event(&trace.path, |event| {
        let noted = ending.note(&event, &mut on_call);
        let noted = noted.with_context(|| trace.path.display().to_string());
        outcome = noted.and_then(|()| on_event(event));
        let goes_on = outcome.is_ok() && ending.events < limit;
        if goes_on { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
    })?;
    outcome?;
    for Membership { id, latest, .. } in ending.communicators.values() {
        latest.iter().filter(|call| call.end.is_none()).for_each(|call| on_call(*id, call));
    }
    Ok(Ending { damage, ..ending })
}

impl Ending {
    fn note(&mut self, event: &Event, on_call: &mut impl FnMut(u64, &Call)) -> Result<()> {
        self.events += 1;
        match (event.ph, &*event.cat, &*event.name) {
            ('M', _, "ibcomm_communicator") => {
                let number = self.communicators.len();
                self.communicators.insert(event.tid, Membership { number, ..event.args()? });
            }
            ('B', "collective", _) => {
                if let Some(membership) = self.communicators.get_mut(&event.tid) {
                    membership.latest = Some(Call { begin: event.ts, ..event.args()? });
                }
            }
            ('E', "collective", _) => {
                if let Some(Membership { id, latest: Some(call), .. }) =
                    self.communicators.get_mut(&event.tid)
                {
                    call.end = Some(event.ts);
                    call.has_succeeded = !event.args::<End>()?.unfinished;
                    on_call(*id, call);
                }
            }
            ('B', "message", name) => {
                let Message { peer, tag, bytes } = event.args()?;
                let way = if name == "send" { "to" } else { "from" };
                let what = format!("{name}({bytes} bytes, {way} rank {peer}, tag {tag})");
                self.messages.insert(event.tid, what);
            }
            ('E', "message", _) => drop(self.messages.remove(&event.tid)),
            ('i', _, "failure") => self.failures.push(event.args::<Failure>()?.error),
            _ => {}
        }
        Ok(())
    }
}
