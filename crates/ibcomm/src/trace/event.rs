//! One line of a trace. Nothing is put into words until it is written.

use std::fmt::Display;

use serde::{Serialize, Serializer};
use serde_json::Value;

use crate::Algorithm;
use crate::call::Call;

/// Nanoseconds, since the file was opened unless they are a duration.
pub(super) type Time = u64;

#[derive(Serialize)]
#[serde(tag = "ph")]
pub(super) enum Phase {
    #[serde(rename = "B")]
    Begin,
    #[serde(rename = "E")]
    End,
    #[serde(rename = "X")]
    Whole {
        #[serde(serialize_with = "microseconds")]
        dur: Time,
    },
    #[serde(rename = "i")]
    Instant,
    #[serde(rename = "M")]
    Metadata,
}

#[derive(Clone, Copy, Serialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum Category {
    Collective,
    Message,
    Step,
    Wait,
    Communicator,
}

#[derive(Serialize)]
pub(super) struct Event {
    #[serde(flatten)]
    pub(super) phase: Phase,
    pub(super) cat: Category,
    pub(super) name: &'static str,
    pub(super) tid: u64,
    #[serde(serialize_with = "microseconds")]
    pub(super) ts: Time,
    pub(super) args: Args,
}

/// The collective that something belongs to.
#[derive(Clone, Copy, Serialize)]
pub(super) struct Context {
    pub(super) call: u64,
    #[serde(serialize_with = "words")]
    pub(super) algorithm: Algorithm,
}

#[derive(Serialize)]
#[serde(untagged)]
pub(super) enum Args {
    Collective {
        #[serde(flatten)]
        context: Context,
        #[serde(serialize_with = "words")]
        what: Call,
        #[serde(skip_serializing_if = "Option::is_none")]
        bytes: Option<usize>,
        memory: &'static str,
        /// Whether no rank can end it well before all have begun it.
        synchronizes: bool,
    },
    Message {
        peer: usize,
        tag: u32,
        bytes: usize,
        memory: &'static str,
    },
    Step {
        #[serde(flatten)]
        context: Option<Context>,
        peers: Vec<usize>,
        bytes: usize,
        /// Whether a failure ended it.
        #[serde(skip_serializing_if = "std::ops::Not::not")]
        unfinished: bool,
    },
    Wait {
        #[serde(flatten)]
        context: Option<Context>,
        peers: Vec<usize>,
    },
    Nothing {},
    /// For what is rare.
    Other(Value),
}

fn microseconds<S: Serializer>(time: &Time, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.serialize_f64(*time as f64 / 1e3)
}

fn words<S: Serializer>(value: &impl Display, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_str(value)
}
