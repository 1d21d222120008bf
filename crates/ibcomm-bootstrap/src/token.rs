//! The job's secret.

use std::{fmt, io};

use rustix::rand::{GetRandomFlags, getrandom};

/// A secret that the ranks of a job share. They prove to each other that they hold it, and never
/// send it.
#[derive(Clone)]
pub struct Token([u8; blake3::KEY_LEN]);

impl Token {
    /// The token for `secret`, which may have any length.
    pub fn new(secret: impl AsRef<[u8]>) -> Token {
        Token(blake3::derive_key("ibcomm token v1", secret.as_ref()))
    }

    /// A token from the kernel's random source.
    pub fn random() -> io::Result<Token> {
        random_bytes().map(Token)
    }

    /// An independent token for one purpose.
    #[doc(hidden)]
    pub fn derive(&self, context: &[u8]) -> Token {
        Token(self.sign(Purpose::Derive, context).into())
    }

    pub(crate) fn sign(&self, purpose: Purpose, message: &[u8]) -> blake3::Hash {
        blake3::Hasher::new_keyed(&self.0).update(&[purpose as u8]).update(message).finalize()
    }
}

impl fmt::Debug for Token {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Token(..)")
    }
}

/// Keeps a signature that was made for one use from passing for another.
#[derive(Clone, Copy)]
pub(crate) enum Purpose {
    Derive = 0,
    DialerProof = 1,
    AcceptorProof = 2,
    SocketName = 3,
}

pub(crate) fn random_bytes() -> io::Result<[u8; 32]> {
    let mut bytes = [0; 32];
    let mut filled = 0;
    while filled < bytes.len() {
        filled +=
            rustix::io::retry_on_intr(|| getrandom(&mut bytes[filled..], GetRandomFlags::empty()))?;
    }
    Ok(bytes)
}
