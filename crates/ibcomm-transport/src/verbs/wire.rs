//! What crosses the wire.
//!
//! A *frame* is one RDMA write into the peer's ring of slots: a [`Header`], then a payload or a
//! [`Loan`]. Its immediate value is a [`Notice`], which says where it lies and returns credits.

use bytemuck::{Pod, Zeroable};

use crate::{LinkError, Stamp};

/// Frames start on a cache line.
pub(super) const ALIGN: usize = 64;
pub(super) const HEADER: usize = size_of::<Header>();
/// The most payload bytes in a frame.
pub(super) const MAX_PAYLOAD: usize = 64 << 10;
/// Six full frames: more than a 400 Gbit/s port sends while a credit is on its way.
pub(super) const RING: usize = 6 * frame_size(MAX_PAYLOAD);
/// The most frames that may await their credit.
pub(super) const MAX_WINDOW: usize = 64;
/// The most bytes in a loan.
pub(super) const MAX_LOAN: usize = 1 << 30;

/// The room that a frame takes in the ring.
pub(super) const fn frame_size(body: usize) -> usize {
    (HEADER + body).next_multiple_of(ALIGN)
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Header {
    pub stamp: Stamp,
    /// The bytes of the message, whether they follow or are lent.
    pub len: u64,
}

/// A range of the sender's pool, which the receiver may read until it returns the frame's credit.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Loan {
    pub address: u64,
    pub key: u32,
    pub unused: u32,
}

/// A frame that has arrived, and has been checked.
pub(super) struct Frame {
    pub stamp: Stamp,
    /// The bytes of the message. Unless they are lent, they follow the header.
    pub len: usize,
    pub loan: Option<Loan>,
    /// The room that it takes in the ring.
    pub size: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Kind {
    /// No frame: only credits.
    Credits,
    Payload,
    Loan,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Notice {
    pub kind: Kind,
    /// Where the frame starts in the ring.
    pub offset: usize,
    /// How many more of the peer's frames, oldest first, this end has finished with.
    pub credits: usize,
}

const _: () = assert!(RING / ALIGN <= u16::MAX as usize && MAX_WINDOW <= u8::MAX as usize);

impl Notice {
    #[inline]
    pub fn encode(self) -> u32 {
        (self.kind as u32) << 24 | (self.credits as u32) << 16 | (self.offset / ALIGN) as u32
    }

    /// A notice that decodes leaves room for a header and a loan at its offset.
    #[inline]
    pub fn decode(value: u32) -> Result<Self, LinkError> {
        let kind = match value >> 24 {
            0 => Kind::Credits,
            1 => Kind::Payload,
            2 => Kind::Loan,
            _ => return Err(LinkError::Protocol("a frame of an unknown kind")),
        };
        let offset = (value & 0xffff) as usize * ALIGN;
        if offset + frame_size(size_of::<Loan>()) > RING {
            return Err(LinkError::Protocol("a frame outside the slots"));
        }
        Ok(Self { kind, offset, credits: (value >> 16 & 0xff) as usize })
    }

    /// The frame that this announces. It is read once, so the peer can't change what was checked.
    ///
    /// # Safety
    ///
    /// The notice must have been decoded, and `slots` must be aligned and readable for [`RING`]
    /// bytes.
    #[inline]
    pub unsafe fn frame(self, slots: *const u8) -> Result<Frame, LinkError> {
        let place = slots.wrapping_add(self.offset);
        // SAFETY: a notice's offset is aligned, and leaves room for a header and a loan.
        let header = unsafe { place.cast::<Header>().read_volatile() };
        let len = self.bounded(header.len)?;
        // SAFETY: as for the header.
        let read_loan = || unsafe { place.add(HEADER).cast::<Loan>().read_volatile() };
        let loan = (self.kind == Kind::Loan).then(read_loan);
        let size = frame_size(if loan.is_some() { size_of::<Loan>() } else { len });
        Ok(Frame { stamp: header.stamp, len, loan, size })
    }

    /// The length in this frame's header, if the frame can have it.
    #[inline]
    fn bounded(self, len: u64) -> Result<usize, LinkError> {
        let allowed = match self.kind {
            Kind::Loan => 1..=MAX_LOAN,
            _ => 0..=MAX_PAYLOAD.min(RING - self.offset - HEADER),
        };
        let len = usize::try_from(len).ok().filter(|len| allowed.contains(len));
        len.ok_or(LinkError::Protocol("a message of an impossible length"))
    }
}

#[cfg(any(test, feature = "_fuzz"))]
pub(crate) mod fuzz {
    use bytemuck::{bytes_of, cast_slice_mut};

    use super::*;

    /// An immediate value, and then what the peer wrote where that points. A frame that is
    /// accepted lies within the slots, and is what was written.
    pub fn verbs_frame(bytes: &[u8]) {
        let Some((&value, written)) = bytes.split_first_chunk() else { return };
        let value = u64::from_ne_bytes(value) as u32;
        let Ok(notice) = Notice::decode(value) else { return };
        assert_eq!(notice.encode(), value);
        let mut slots = vec![0u64; RING / 8];
        let place = &mut cast_slice_mut(&mut slots)[notice.offset..][..HEADER + size_of::<Loan>()];
        place.iter_mut().zip(written).for_each(|(to, byte): (&mut u8, _)| *to = *byte);
        let written = place.to_vec();
        // SAFETY: the notice was decoded, and `slots` is a whole ring.
        let Ok(frame) = (unsafe { notice.frame(slots.as_ptr().cast()) }) else { return };
        assert!(notice.offset + frame.size <= RING);
        let header = Header { stamp: frame.stamp, len: frame.len as u64 };
        assert_eq!(bytes_of(&header), &written[..HEADER]);
        assert_eq!(frame.loan.is_some(), notice.kind == Kind::Loan);
        if let Some(loan) = frame.loan {
            assert!((1..=MAX_LOAN).contains(&frame.len) && bytes_of(&loan) == &written[HEADER..]);
        } else {
            assert!(frame.len <= MAX_PAYLOAD && HEADER + frame.len <= frame.size);
        }
    }

    /// Valid inputs for [`verbs_frame`].
    pub fn verbs_frame_seeds() -> Vec<Vec<u8>> {
        let frames = [
            (Kind::Credits, 0, 0),
            (Kind::Payload, 0, MAX_PAYLOAD),
            (Kind::Payload, RING - frame_size(MAX_PAYLOAD), MAX_PAYLOAD),
            (Kind::Payload, RING - ALIGN, ALIGN - HEADER),
            (Kind::Loan, RING - ALIGN, MAX_LOAN),
        ];
        let seed = |(kind, offset, len): (Kind, usize, usize)| {
            let value = u64::from(Notice { kind, offset, credits: 3 }.encode());
            let header = Header { stamp: Stamp([1, 2, 3]), len: len as u64 };
            let loan = Loan { address: 1 << 40, key: 7, unused: 0 };
            [bytes_of(&value), bytes_of(&header), bytes_of(&loan)].concat()
        };
        frames.map(seed).into()
    }

    #[test]
    fn no_frame_reaches_outside_the_slots() {
        crate::fuzz::check(verbs_frame, &verbs_frame_seeds(), 3000);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn notices_survive_the_wire_at_their_limits() {
        for kind in [Kind::Credits, Kind::Payload, Kind::Loan] {
            for (offset, credits) in [(0, 0), (ALIGN, 1), (RING - ALIGN, MAX_WINDOW)] {
                let notice = Notice { kind, offset, credits };
                assert_eq!(Notice::decode(notice.encode()).unwrap(), notice);
            }
        }
    }

    #[test]
    fn nothing_from_a_peer_reaches_outside_the_ring() {
        assert!(Notice::decode(3 << 24).is_err());
        assert!(Notice::decode(1 << 24 | (RING / ALIGN) as u32).is_err());
        let at = |kind, offset| Notice { kind, offset, credits: 0 };
        for (notice, most) in [
            (at(Kind::Payload, 0), MAX_PAYLOAD),
            (at(Kind::Payload, RING - ALIGN), ALIGN - HEADER),
            (at(Kind::Loan, RING - ALIGN), MAX_LOAN),
        ] {
            assert_eq!(notice.bounded(most as u64).unwrap(), most);
            assert!(notice.bounded(most as u64 + 1).is_err() && notice.bounded(u64::MAX).is_err());
        }
        assert!(at(Kind::Loan, 0).bounded(0).is_err());
    }
}
