//! What rank 0 and the others say to each other after the handshake.

use std::io;
use std::net::IpAddr;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::fault::Failure;

pub const MAX_RECORD_LEN: usize = 1 << 20;
pub const MAX_FRAME_LEN: usize = MAX_RECORD_LEN + 16;
const PREFIX_LEN: usize = size_of::<u32>();

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Message {
    /// To rank 0, first, with how often the sender wants a heartbeat.
    Hello { rank: usize, size: usize, heartbeat_ms: Option<u32> },
    /// From rank 0: the sender of the hello is part of this rendezvous.
    Welcome { heartbeat_ms: Option<u32> },
    /// To rank 0, one for each gather. From rank 0, one for each rank, in rank order.
    Record(Vec<u8>),
    /// From rank 0, after the records, with the address at which other hosts reached it.
    Gathered { root_address: Option<IpAddr> },
    /// To rank 0, which alone knows who is missing: the sender's deadline has passed.
    OutOfTime,
    /// From rank 0, last.
    Failed(Failure),
    /// To rank 0: all of its answer has come.
    Received,
    /// Either way, after the welcome.
    Heartbeat,
}

impl Message {
    /// The frame: its length, then the message.
    pub fn encode(&self) -> Arc<[u8]> {
        let mut frame = postcard::to_extend(self, vec![0; PREFIX_LEN])
            .expect("a message is plain data, and a vector has room for it");
        let len = (frame.len() - PREFIX_LEN) as u32;
        frame[..PREFIX_LEN].copy_from_slice(&len.to_le_bytes());
        frame.into()
    }

    /// The first message in `bytes` and the length of its frame, if all of it is there.
    pub fn decode(bytes: &[u8]) -> io::Result<Option<(Message, usize)>> {
        let Some((prefix, rest)) = bytes.split_first_chunk() else { return Ok(None) };
        let len = u32::from_le_bytes(*prefix) as usize;
        if len > MAX_FRAME_LEN {
            return Err(unexpected());
        }
        let Some(body) = rest.get(..len) else { return Ok(None) };
        match postcard::take_from_bytes(body) {
            Ok((message, [])) => Ok(Some((message, PREFIX_LEN + len))),
            _ => Err(unexpected()),
        }
    }
}

pub fn unexpected() -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, "it sent an unexpected message")
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;
    use crate::fuzz::{self, tests::damage};
    use crate::rendezvous::fault::Fault;

    fn message() -> impl Strategy<Value = Message> {
        prop_oneof![
            any::<(usize, usize, Option<u32>)>()
                .prop_map(|(rank, size, heartbeat_ms)| Message::Hello { rank, size, heartbeat_ms }),
            any::<Option<u32>>().prop_map(|heartbeat_ms| Message::Welcome { heartbeat_ms }),
            Just(Message::Heartbeat),
            vec(any::<u8>(), 0..300).prop_map(Message::Record),
            any::<Option<IpAddr>>().prop_map(|root_address| Message::Gathered { root_address }),
            (any::<usize>(), ".*")
                .prop_map(|(rank, text)| Message::Failed(Fault::peer(rank, text).on(0))),
        ]
    }

    #[test]
    fn a_length_is_judged_before_its_bytes_arrive() {
        assert!(Message::decode(&(MAX_FRAME_LEN as u32 + 1).to_le_bytes()).is_err());
        // A short frame whose record claims 4 GiB.
        assert!(Message::decode(&[6, 0, 0, 0, 2, 0xff, 0xff, 0xff, 0xff, 0x0f]).is_err());
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn a_message_is_decoded_once_it_is_whole(message in message(), next in vec(any::<u8>(), 0..9)) {
            let frame = message.encode();
            for cut in 0..frame.len() {
                prop_assert_eq!(Message::decode(&frame[..cut]).unwrap(), None);
            }
            let decoded = Message::decode(&[&frame, &next[..]].concat()).unwrap();
            prop_assert_eq!(decoded, Some((message, frame.len())));
        }

        #[test]
        fn damaged_streams_are_survived(messages in vec(message(), 0..4), damage in damage()) {
            let stream = messages.iter().map(Message::encode).collect::<Vec<_>>().concat();
            fuzz::rendezvous(&damage.done_to(stream));
        }

        #[test]
        fn garbage_is_survived(kind in 0..12_u8, body in vec(any::<u8>(), 0..20)) {
            fuzz::rendezvous(&body);
            fuzz::rendezvous(&[&(body.len() as u32 + 1).to_le_bytes()[..], &[kind], &body].concat());
        }
    }
}
