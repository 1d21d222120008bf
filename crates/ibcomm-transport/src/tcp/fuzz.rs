//! A TCP link whose peer may send any bytes, cut anywhere.

use std::io::Write;
use std::os::unix::net::UnixStream;

use super::{HEADER_BYTES, Header, SMALL_BYTES, TcpLink};
use crate::fuzz::take;
use crate::{GRAIN, Incoming, Link, LinkError, Stamp};

/// An input starts with this many bytes that say how the stream is cut and taken.
const PACE_BYTES: usize = 8;
/// A socket holds this much without blocking its writer.
const LONGEST_STREAM: usize = 64 << 10;

/// Frames. However the stream arrives and is taken, the link delivers what a plain reading of it
/// finds, and then an error.
pub fn tcp(bytes: &[u8]) {
    let Some((pace, stream)) = bytes.split_first_chunk::<PACE_BYTES>() else { return };
    let stream = &stream[..stream.len().min(LONGEST_STREAM)];
    let (socket, peer) = UnixStream::pair().unwrap();
    let (mut link, mut peer) = (TcpLink::over(Box::new(socket)), Some(peer));
    // An odd number of them, so that each byte gets every role.
    let mut paces = pace[1..].iter().map(|&byte| usize::from(byte)).cycle();
    // Only a short stream goes byte by byte, or each input would take thousands of system calls.
    let least = 1 + stream.len() / 64;
    let mut amount = || paces.next().map_or(0, |pace| least + pace * pace / 4);
    let (mut unsent, mut unread, mut left) = (stream, stream, None::<Incoming>);
    let error = loop {
        let in_place = pace[0] >> (unread.len() % 8) & 1 == 1;
        let taken = link.peek().and_then(|incoming| {
            let Some(incoming) = incoming else { return Ok(None) };
            let expected = left.get_or_insert_with(|| {
                let header = unread.split_off(..HEADER_BYTES).expect("a whole header");
                let Header { stamp, len } = bytemuck::pod_read_unaligned(header);
                Incoming { stamp, len: isize::try_from(len).expect("a bounded length") as usize }
            });
            assert_eq!(incoming, *expected);
            take(&mut link, in_place, amount())
        });
        match taken {
            Ok(Some(taken)) => {
                assert_eq!(unread.split_off(..taken.len()), Some(&taken[..]));
                let rest = left.map(|left| Incoming { len: left.len - taken.len(), ..left });
                left = rest.filter(|rest| rest.len > 0);
            }
            Ok(None) => {
                let socket = peer.as_mut().expect("no wait for a peer that has gone");
                match unsent.split_off(..amount().min(unsent.len())) {
                    Some([]) | None => peer = None,
                    Some(piece) => socket.write_all(piece).unwrap(),
                }
            }
            Err(error) => break error,
        }
    };
    match (error, left) {
        (LinkError::Disconnected, Some(left)) => assert!(unread.len() < left.len.min(GRAIN)),
        (LinkError::Disconnected, None) => assert!(unread.len() < HEADER_BYTES),
        (LinkError::Protocol(_), None) => {
            let header: Header = bytemuck::pod_read_unaligned(&unread[..HEADER_BYTES]);
            assert!(header.len > isize::MAX as u64);
        }
        other => panic!("{other:?}"),
    }
}

/// Valid inputs for [`tcp`].
pub fn tcp_seeds() -> Vec<Vec<u8>> {
    let frame = |&len: &usize| {
        let header = Header { stamp: Stamp([1, 2, 3]), len: len as u64 };
        [bytemuck::bytes_of(&header), &(0..len).map(|at| at as u8).collect::<Vec<_>>()].concat()
    };
    let paces = [[0, 1, 2, 3, 4, 5, 6, 7], [!0; 8], [0, 200, 12, 255, 3, 140, 13, 250]];
    let streams = [&[0][..], &[1, 0, 8], &[31, 100], &[2 * SMALL_BYTES + 3, 5]];
    let seed = |pace: [u8; PACE_BYTES]| {
        streams.map(|lens| pace.into_iter().chain(lens.iter().flat_map(frame)).collect())
    };
    paces.into_iter().flat_map(seed).collect()
}

#[test]
fn no_stream_breaks_the_link() {
    crate::fuzz::check(tcp, &tcp_seeds(), 1500);
}
