//! Feeds arbitrary bytes to the decoders, and checks what must hold for any input.

use crate::Token;
use crate::handshake::{Acceptor, CHALLENGE_LEN, CONFIRMATION_LEN, Dialer, RESPONSE_LEN};
use crate::rendezvous::message::{MAX_FRAME_LEN, Message};

/// `bytes` stand in for each message of a handshake, and then flip bits of a true one, which must
/// pass only if nothing was flipped.
pub fn handshake(bytes: &[u8]) {
    let token = Token::new("fuzz");
    let challenged = || Acceptor::new(&token).expect("the kernel has random bytes");
    if let Some(Ok((dialer, _))) = bytes.first_chunk().map(|bytes| Dialer::respond(&token, bytes)) {
        assert!(bytes.last_chunk().is_none_or(|bytes| dialer.confirm(bytes).is_err()));
    }
    assert!(bytes.first_chunk().is_none_or(|bytes| challenged().0.verify(bytes).is_err()));

    let mut flips = bytes.iter();
    let mut flip = |message: &mut [u8]| {
        message.iter_mut().zip(flips.by_ref()).for_each(|(byte, flip)| *byte ^= flip);
    };
    let (acceptor, mut challenge) = challenged();
    flip(&mut challenge);
    let outcome = Dialer::respond(&token, &challenge).and_then(|(dialer, mut response)| {
        flip(&mut response);
        let mut confirmation = acceptor.verify(&response)?;
        flip(&mut confirmation);
        dialer.confirm(&confirmation)
    });
    let mut used = bytes.iter().take(CHALLENGE_LEN + RESPONSE_LEN + CONFIRMATION_LEN);
    assert_eq!(outcome.is_ok(), used.all(|&flip| flip == 0));
}

/// `bytes` are what a peer sends to the rendezvous after the handshake.
pub fn rendezvous(mut bytes: &[u8]) {
    while let Ok(decoded) = Message::decode(bytes) {
        let Some((message, len)) = decoded else {
            // A connection reads on only in this case, so this bounds what it holds.
            return assert!(bytes.len() < size_of::<u32>() + MAX_FRAME_LEN);
        };
        let frame = message.encode();
        assert!(frame.len() <= len, "a message holds no more than its frame did");
        assert_eq!(Message::decode(&frame).ok(), Some(Some((message, frame.len()))));
        bytes = &bytes[len..];
    }
}

#[cfg(test)]
pub mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;
    use proptest::sample::Index;

    /// A few flipped bytes, and perhaps a cut.
    #[derive(Debug)]
    pub struct Damage(Vec<(Index, u8)>, Option<Index>);

    pub fn damage() -> impl Strategy<Value = Damage> {
        (vec(any::<(Index, u8)>(), 0..3), any::<Option<Index>>())
            .prop_map(|(flips, cut)| Damage(flips, cut))
    }

    impl Damage {
        pub fn done_to(&self, mut bytes: Vec<u8>) -> Vec<u8> {
            if !bytes.is_empty() {
                self.0.iter().for_each(|(at, flip)| *at.get_mut(&mut bytes) ^= flip);
                bytes.truncate(self.1.map_or(bytes.len(), |cut| cut.index(bytes.len())));
            }
            bytes
        }
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn only_an_untouched_handshake_passes(garbage in vec(any::<u8>(), 0..200), damage in damage()) {
            let (_, challenge) = super::Acceptor::new(&crate::Token::new("")).unwrap();
            super::handshake(&garbage);
            super::handshake(&damage.done_to([&challenge, &garbage[..]].concat()));
            super::handshake(&damage.done_to(vec![0; 200]));
        }
    }
}
