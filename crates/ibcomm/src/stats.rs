//! Counters.

use crate::Algorithm;

/// What a communicator has done since it started, on this rank.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Stats {
    /// The algorithm of the collective that was called last.
    pub last_algorithm: Option<Algorithm>,
    /// Links that are open.
    pub links: usize,
    /// Messages sent.
    pub messages: u64,
    /// Payload bytes sent.
    pub sent_bytes: u64,
    /// Payload bytes copied into or out of a link's own memory.
    pub copied_bytes: u64,
    /// Payload bytes that peers read straight from this rank's device.
    pub device_lent_bytes: u64,
    /// Work requests posted to verbs send queues.
    pub work_requests: u64,
    /// The most work requests that one verbs link had in flight at once.
    pub most_in_flight: u64,
    /// Segments of the pool that were registered with a network adapter.
    pub registrations: u64,
    /// Bytes that the pool holds now, the caller's buffers included.
    pub pool_bytes: usize,
}
