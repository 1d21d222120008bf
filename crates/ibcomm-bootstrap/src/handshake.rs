//! Mutual proof that both ends of a connection hold one [`Token`]. It does no I/O.
//!
//! | message | from | holds |
//! |---|---|---|
//! | challenge | acceptor | magic, version, nonce |
//! | response | dialer | magic, version, nonce, proof over both nonces |
//! | confirmation | acceptor | proof over both nonces |
//!
//! The dialer proves first, so a stranger who connects gets nothing to test guesses against.

use std::io;

use crate::token::{Purpose, Token, random_bytes};

const MAGIC: &[u8; 6] = b"ibcomm";
const VERSION: u16 = 1;
const HEADER_LEN: usize = MAGIC.len() + size_of::<u16>();

/// The length of the acceptor's first message.
pub const CHALLENGE_LEN: usize = HEADER_LEN + 32;
/// The length of the dialer's only message.
pub const RESPONSE_LEN: usize = CHALLENGE_LEN + blake3::OUT_LEN;
/// The length of the acceptor's last message.
pub const CONFIRMATION_LEN: usize = blake3::OUT_LEN;

/// Why the other end was refused.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum HandshakeError {
    /// The magic bytes are wrong.
    #[error("the other end is not ibcomm")]
    NotIbcomm,
    /// The other end speaks this version of the protocol.
    #[error("the other end speaks version {0} of ibcomm's protocol, and this one {VERSION}")]
    Version(u16),
    /// The proof is wrong.
    #[error("the other end has a different token, or belongs to another job")]
    WrongToken,
    /// The kernel gave no random bytes.
    #[error("cannot draw random bytes: {0}")]
    NoRandomness(io::ErrorKind),
}

/// The end that accepted the connection, waiting for the response.
pub struct Acceptor {
    token: Token,
    challenge: [u8; CHALLENGE_LEN],
}

impl Acceptor {
    /// Begins a handshake, and returns the challenge to send.
    pub fn new(token: &Token) -> io::Result<(Acceptor, [u8; CHALLENGE_LEN])> {
        let challenge = greeting()?;
        Ok((Acceptor { token: token.clone(), challenge }, challenge))
    }

    /// Checks the dialer's proof, and returns the confirmation to send.
    pub fn verify(
        self,
        response: &[u8; RESPONSE_LEN],
    ) -> Result<[u8; CONFIRMATION_LEN], HandshakeError> {
        check_header(response)?;
        let (greeting, proof) = response.split_at(CHALLENGE_LEN);
        let transcript = [&self.challenge, greeting].concat();
        // `blake3::Hash` compares in constant time.
        if self.token.sign(Purpose::DialerProof, &transcript) != *proof {
            return Err(HandshakeError::WrongToken);
        }
        Ok(self.token.sign(Purpose::AcceptorProof, &transcript).into())
    }
}

/// The end that made the connection, waiting for the confirmation.
pub struct Dialer {
    expected: blake3::Hash,
}

impl Dialer {
    /// Answers a challenge, and returns the response to send.
    pub fn respond(
        token: &Token,
        challenge: &[u8; CHALLENGE_LEN],
    ) -> Result<(Dialer, [u8; RESPONSE_LEN]), HandshakeError> {
        check_header(challenge)?;
        let greeting = greeting().map_err(|cause| HandshakeError::NoRandomness(cause.kind()))?;
        let transcript = [*challenge, greeting].concat();
        let mut response = [0; RESPONSE_LEN];
        response[..CHALLENGE_LEN].copy_from_slice(&greeting);
        response[CHALLENGE_LEN..]
            .copy_from_slice(token.sign(Purpose::DialerProof, &transcript).as_bytes());
        Ok((Dialer { expected: token.sign(Purpose::AcceptorProof, &transcript) }, response))
    }

    /// Checks the acceptor's proof.
    pub fn confirm(self, confirmation: &[u8; CONFIRMATION_LEN]) -> Result<(), HandshakeError> {
        if self.expected == *confirmation { Ok(()) } else { Err(HandshakeError::WrongToken) }
    }
}

/// The header and a fresh nonce.
fn greeting() -> io::Result<[u8; CHALLENGE_LEN]> {
    let mut greeting = [0; CHALLENGE_LEN];
    greeting[..MAGIC.len()].copy_from_slice(MAGIC);
    greeting[MAGIC.len()..HEADER_LEN].copy_from_slice(&VERSION.to_le_bytes());
    greeting[HEADER_LEN..].copy_from_slice(&random_bytes()?);
    Ok(greeting)
}

fn check_header(message: &[u8]) -> Result<(), HandshakeError> {
    let version = message.strip_prefix(MAGIC).and_then(<[u8]>::first_chunk);
    match version.copied().map(u16::from_le_bytes) {
        Some(VERSION) => Ok(()),
        Some(other) => Err(HandshakeError::Version(other)),
        None => Err(HandshakeError::NotIbcomm),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Runs a handshake in which `tamper` sees each message, with its number.
    fn shake(
        acceptor: &str,
        dialer: &str,
        tamper: impl Fn(usize, &mut [u8]),
    ) -> Result<(), HandshakeError> {
        let (acceptor, mut challenge) = Acceptor::new(&Token::new(acceptor)).unwrap();
        tamper(0, &mut challenge);
        let (dialer, mut response) = Dialer::respond(&Token::new(dialer), &challenge)?;
        tamper(1, &mut response);
        let mut confirmation = acceptor.verify(&response)?;
        tamper(2, &mut confirmation);
        dialer.confirm(&confirmation)
    }

    #[test]
    fn only_equal_tokens_pass() {
        assert_eq!(shake("a", "a", |_, _| {}), Ok(()));
        assert_eq!(shake("a", "b", |_, _| {}), Err(HandshakeError::WrongToken));
    }

    #[test]
    fn every_byte_of_every_message_counts() {
        for (message, len) in
            [CHALLENGE_LEN, RESPONSE_LEN, CONFIRMATION_LEN].into_iter().enumerate()
        {
            for byte in 0..len {
                let error = shake("a", "a", |at, bytes| {
                    if at == message {
                        bytes[byte] ^= 2;
                    }
                });
                let expected = match (message, byte) {
                    (0 | 1, 0..6) => HandshakeError::NotIbcomm,
                    (0 | 1, 6) => HandshakeError::Version(VERSION ^ 2),
                    (0 | 1, 7) => HandshakeError::Version(VERSION ^ 0x200),
                    _ => HandshakeError::WrongToken,
                };
                assert_eq!(error, Err(expected));
            }
        }
    }

    #[test]
    fn a_proof_can_be_neither_replayed_nor_reflected() {
        let token = Token::random().unwrap();
        let (_, challenge) = Acceptor::new(&token).unwrap();
        let (dialer, response) = Dialer::respond(&token, &challenge).unwrap();
        assert!(Acceptor::new(&token).unwrap().0.verify(&response).is_err());
        assert!(dialer.confirm(response.last_chunk().unwrap()).is_err());
    }
}
