//! A bootstrap over the caller's allgather, whose parts are all of one length.

use std::ffi::{c_int, c_void};
use std::time::Instant;

use ibcomm::{Bootstrap, BootstrapError, Token};

/// Bounds what a length from another rank makes this one allocate.
const LONGEST_RECORD: u64 = 1 << 20;

pub type Allgather =
    unsafe extern "C-unwind" fn(*mut c_void, *const c_void, *mut c_void, usize) -> c_int;

/// Whoever makes one vouches that `allgather` may be called with `context`, as the header says.
#[derive(Clone)]
pub struct Callback {
    pub rank: usize,
    pub size: usize,
    pub allgather: Allgather,
    pub context: *mut c_void,
    pub token: Option<Token>,
}

fn failed(why: impl std::fmt::Display) -> BootstrapError {
    BootstrapError::Other(format!("the bootstrap's allgather {why}").into())
}

impl Callback {
    /// Every rank's `part`, in rank order.
    fn gather(&self, part: &[u8]) -> Result<Vec<u8>, BootstrapError> {
        let room = bytemuck::try_zeroed_vec(part.len().saturating_mul(self.size));
        let mut all: Vec<u8> = room.map_err(|()| failed("needs more memory than there is"))?;
        let (input, output) = (part.as_ptr().cast(), all.as_mut_ptr().cast());
        // SAFETY: the maker's promise, and the output has room for every rank's part.
        match unsafe { (self.allgather)(self.context, input, output, part.len()) } {
            0 if all[self.rank * part.len()..].starts_with(part) => Ok(all),
            0 => Err(failed(format_args!("did not put this rank's bytes in part {}", self.rank))),
            status => Err(failed(format_args!("returned {status}"))),
        }
    }
}

impl Bootstrap for Callback {
    fn rank(&self) -> usize {
        self.rank
    }

    fn size(&self) -> usize {
        self.size
    }

    /// Records differ in length, so the lengths go first. The callback does its own waiting.
    fn allgather(
        &mut self,
        record: &[u8],
        _: Option<Instant>,
        _: &mut dyn FnMut(),
    ) -> Result<Vec<Vec<u8>>, BootstrapError> {
        let lengths = self.gather(&(record.len() as u64).to_le_bytes())?;
        let lengths = lengths.as_chunks().0.iter().map(|&bytes| u64::from_le_bytes(bytes));
        if let Some(rank) = lengths.clone().position(|it| !(1..=LONGEST_RECORD).contains(&it)) {
            return Err(failed(format_args!("did not put rank {rank}'s bytes in part {rank}")));
        }
        let mut padded = record.to_vec();
        padded.resize(lengths.clone().max().unwrap_or(0) as usize, 0);
        let all = self.gather(&padded)?;
        let parts = all.chunks(padded.len()).zip(lengths);
        Ok(parts.map(|(part, length)| part[..length as usize].to_vec()).collect())
    }

    fn token(&self) -> Option<Token> {
        self.token.clone()
    }
}
