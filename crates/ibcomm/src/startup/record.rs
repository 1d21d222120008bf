//! The records that ranks gather: the sender's release, and then its value or its error.

use rustix::thread::CpuSet;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::roster::{Endpoints, Identity};
use crate::{Error, ErrorKind, Result};

/// Ranks of one job must run the same release: plans and messages may change between any two.
const VERSION: &str = env!("CARGO_PKG_VERSION");
const LONGEST_NAME: usize = 255;

pub(super) trait Record: Serialize + DeserializeOwned {
    /// Whether a rank could have made it.
    fn is_plausible(&self) -> bool;
}

#[derive(Serialize, Deserialize)]
pub(super) struct Hello {
    pub(super) identity: Identity,
    pub(super) shared_settings: Vec<String>,
    pub(super) nonce: [u8; 32],
}

impl Record for Hello {
    fn is_plausible(&self) -> bool {
        let Identity { host_name, cpus, .. } = &self.identity;
        host_name.len() <= LONGEST_NAME && cpus.len() <= CpuSet::MAX_CPU.div_ceil(64)
    }
}

impl Record for Endpoints {
    fn is_plausible(&self) -> bool {
        self.tcp.is_none_or(|tcp| tcp.port() != 0 && !tcp.ip().is_unspecified())
            && self.rail.as_ref().is_none_or(|name| name.len() <= LONGEST_NAME)
    }
}

pub(super) fn encode<T: Record>(outcome: &Result<T>) -> Result<Vec<u8>> {
    postcard::to_allocvec(&(VERSION, outcome)).map_err(Error::transport)
}

/// Every rank's value, or the error of the first that has none.
pub(super) fn decode_all<T: Record>(records: &[impl AsRef<[u8]>]) -> Result<Vec<T>> {
    let decode = |(rank, record)| decode(rank, record).map_err(|error| error.blaming(rank));
    records.iter().map(AsRef::as_ref).enumerate().map(decode).collect()
}

fn decode<T: Record>(rank: usize, record: &[u8]) -> Result<T> {
    let garbled = || Error::transport(format_args!("rank {rank}'s start-up record is garbled"));
    let (version, rest): (&str, _) = postcard::take_from_bytes(record).map_err(|_| garbled())?;
    if version != VERSION {
        let version = version.escape_debug();
        let message =
            format_args!("rank {rank} runs ibcomm {version}, but this rank runs {VERSION}");
        return Err(Error::new(ErrorKind::Mismatch, message));
    }
    match postcard::take_from_bytes::<Result<T>>(rest) {
        Ok((Ok(value), [])) if value.is_plausible() => Ok(value),
        Ok((Err(error), [])) => {
            Err(Error::new(error.kind(), format_args!("rank {rank} could not start: {error}")))
        }
        _ => Err(garbled()),
    }
}

pub(super) fn check_agreement(hellos: &[Hello]) -> Result<()> {
    let setting = |rank: usize, index| {
        hellos[rank].shared_settings.get(index).map_or("nothing", String::as_str)
    };
    for (rank, hello) in hellos.iter().enumerate() {
        for index in 0..hello.shared_settings.len().max(hellos[0].shared_settings.len()) {
            let (first, other) = (setting(0, index), setting(rank, index));
            if first != other {
                let message =
                    format!("settings differ: rank 0 has {first}, but rank {rank} has {other}");
                return Err(Error::new(ErrorKind::Mismatch, message));
            }
        }
    }
    Ok(())
}
