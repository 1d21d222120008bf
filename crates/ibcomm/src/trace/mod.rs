//! Timelines in Chrome's trace format, for `IBCOMM_TRACE_FILE`. `docs/tracing.md` has the format.
//!
//! The engine tells its communicator's [`Timeline`] what it does. That makes events of it, and
//! queues them in the [`Sink`], which all communicators that are made from one another share.

mod event;
mod file;
mod sink;
mod timeline;

pub(crate) use self::sink::Sink;
pub(crate) use self::timeline::{Awaited, Probe, Subject, Timeline};
