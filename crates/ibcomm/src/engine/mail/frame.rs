//! What the two ends of a point-to-point link say to each other, all of it in stamps.

use std::fmt;

use ibcomm_transport::Stamp;

use crate::call::Content;

/// What a receive must match.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::engine) struct Envelope {
    pub(super) tag: u32,
    pub(super) content: Content,
    pub(super) bytes: usize,
}

impl fmt::Display for Envelope {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.content.amount(self.bytes))?;
        if self.tag == 0 { Ok(()) } else { write!(f, " with tag {}", self.tag) }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Frame {
    /// A short message with its bytes, which the receiver keeps if it has no receive for it yet.
    Eager(Envelope),
    /// A message without its bytes. Messages of both kinds are numbered together, from zero.
    Announce(Envelope),
    /// The receive for the announced message with this number has been posted.
    Clear(u64),
    /// The bytes of the oldest message that was cleared.
    Data,
    /// Nothing but the credit that every frame carries.
    Credit,
}

impl Frame {
    /// `freed` is how much of the peer's allowance this end has ever given back.
    #[inline]
    pub(super) fn stamp(self, freed: u64) -> Stamp {
        let with = |kind: u64, Envelope { tag, content, bytes }| {
            (kind | u64::from(content.code()) << 8 | u64::from(tag) << 32, bytes as u64)
        };
        let (code, detail) = match self {
            Self::Eager(envelope) => with(0, envelope),
            Self::Announce(envelope) => with(1, envelope),
            Self::Clear(number) => (2, number),
            Self::Data => (3, 0),
            Self::Credit => (4, 0),
        };
        Stamp([freed, code, detail])
    }

    /// The frame and the credit in a stamp, unless it is malformed.
    #[inline]
    pub(super) fn of(Stamp([freed, code, detail]): Stamp) -> Option<(Self, u64)> {
        let content = Content::from_code((code >> 8) as u8);
        let envelope = Envelope { tag: (code >> 32) as u32, content, bytes: detail as usize };
        let frame = match code as u8 {
            0 => Self::Eager(envelope),
            1 => Self::Announce(envelope),
            2 => Self::Clear(detail),
            3 => Self::Data,
            4 => Self::Credit,
            _ => return None,
        };
        Some((frame, freed))
    }
}

/// Reads any stamp as a frame.
#[cfg(any(test, feature = "_fuzz"))]
pub(crate) fn fuzz_frame(stamp: Stamp) {
    let Some((frame, freed)) = Frame::of(stamp) else { return };
    assert_eq!(Frame::of(frame.stamp(freed)), Some((frame, freed)));
    if let Frame::Eager(envelope) | Frame::Announce(envelope) = frame {
        assert!(envelope.cost() >= envelope.bytes as u64 && !envelope.to_string().is_empty());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_frame_survives_its_stamp() {
        let envelope = Envelope { tag: u32::MAX, content: Content::of::<f64>(), bytes: 1 << 40 };
        let others = [Frame::Clear(u64::MAX), Frame::Data, Frame::Credit];
        for frame in [Frame::Eager(envelope), Frame::Announce(envelope)].into_iter().chain(others) {
            assert_eq!(Frame::of(frame.stamp(1 << 50)), Some((frame, 1 << 50)));
        }
        assert_eq!(Frame::of(Stamp([0, 5, 0])), None);
    }
}
