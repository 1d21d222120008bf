//! What ranks say to each other's control threads, after the handshake.
//!
//! A frame is a 32-bit length and a value in postcard's encoding.

use std::io;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::shrink::{Motion, Votes};
use crate::Error;

/// Room for two lists of all the ranks of the largest job.
const LONGEST_BODY: usize = 8 << 20;

/// Each kind of traffic has links of its own, so that neither can hold up the other.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) enum Channel {
    Collective,
    PointToPoint,
}

/// The first frame on a connection.
#[derive(Debug, Serialize, Deserialize)]
pub(super) struct Opening {
    /// Which of the communicators that shrinking has made from one another it is for.
    pub(super) generation: u64,
    pub(super) from: usize,
    pub(super) to: usize,
    pub(super) request: Request,
}

#[derive(Debug, Serialize, Deserialize)]
pub(super) enum Request {
    /// Both ends send [`Message`]s from now on.
    Watch,
    /// Answered with one [`Status`].
    Inquiry { number: u64 },
    /// Answered with whether the link may go ahead, which it may not if it has crossed another.
    Link(Channel),
    /// Answered with a report of what the rank is doing.
    Report,
    /// Answered with the rank's votes in a shrink, once it has taken these in.
    Vote(Motion),
}

/// Between ranks that watch each other.
#[derive(Debug, Serialize, Deserialize)]
pub(super) enum Message {
    Heartbeat,
    Failed(Error),
    Votes(Votes),
    Goodbye(Status),
}

/// How far a rank has got.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Status {
    /// The stamp of the last collective that it began.
    pub(crate) latest: Option<[u64; 3]>,
    /// The stamp of the collective that it was asked about, or else of its latest, and then those
    /// before it on which ranks may still differ.
    pub(crate) lead_up: Vec<[u64; 3]>,
    /// If it is closing, how many messages it has sent to the rank that asks.
    pub(crate) final_sends: Option<u64>,
    /// Whether it is closing, and has no receive left.
    pub(crate) has_stopped_receiving: bool,
    /// Whether its close has ended, so that `failure` is its last word.
    pub(crate) has_closed: bool,
    pub(crate) failure: Option<Error>,
}

pub(super) fn encode(value: &impl Serialize) -> io::Result<Vec<u8>> {
    let body = postcard::to_allocvec(value).map_err(io::Error::other)?;
    let len = u32::try_from(body.len()).map_err(io::Error::other)?;
    Ok([&len.to_le_bytes(), &body[..]].concat())
}

pub(super) fn body_len(header: [u8; 4]) -> io::Result<usize> {
    let len = Some(u32::from_le_bytes(header) as usize).filter(|&len| len <= LONGEST_BODY);
    len.ok_or_else(|| io::Error::new(io::ErrorKind::InvalidData, "a control frame is too long"))
}

pub(super) fn decode<T: DeserializeOwned>(body: &[u8]) -> io::Result<T> {
    postcard::from_bytes(body)
        .map_err(|why| io::Error::new(io::ErrorKind::InvalidData, why.to_string()))
}

/// Reads `bytes` as each kind of frame.
#[cfg(any(test, feature = "_fuzz"))]
pub(crate) fn fuzz(bytes: &[u8]) {
    fn survives<T: Serialize + DeserializeOwned>(body: &[u8]) {
        let Ok(frame) = decode::<T>(body).and_then(|value| encode(&value)) else { return };
        let (header, body) = frame.split_first_chunk().expect("a frame has a header");
        assert_eq!(body_len(*header).ok(), Some(body.len()));
        assert_eq!(decode::<T>(body).and_then(|value| encode(&value)).ok().as_ref(), Some(&frame));
    }
    let len = bytes.first_chunk().and_then(|header| body_len(*header).ok());
    assert!(len.is_none_or(|len| len <= LONGEST_BODY));
    survives::<Opening>(bytes);
    survives::<Message>(bytes);
    survives::<Status>(bytes);
    survives::<super::shrink::Answer>(bytes);
    survives::<super::inquest::Report>(bytes);
}
