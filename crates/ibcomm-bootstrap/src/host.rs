//! Which processes count as being on one host.

use std::os::unix::fs::MetadataExt;
use std::{fs, io};

use serde::{Deserialize, Serialize};

/// Equal for processes that reach each other's abstract Unix sockets and may share memory: those
/// with the same running kernel, network namespace and user.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct HostId {
    network: [u8; 16],
    user: u32,
}

impl HostId {
    /// The calling thread's.
    pub fn current() -> io::Result<HostId> {
        const BOOT_ID: &str = "/proc/sys/kernel/random/boot_id";
        const NAMESPACE: &str = "/proc/thread-self/ns/net";
        let naming = |path| move |e: io::Error| io::Error::new(e.kind(), format!("{path}: {e}"));

        let boot = fs::read(BOOT_ID).map_err(naming(BOOT_ID))?;
        let namespace = fs::metadata(NAMESPACE).map_err(naming(NAMESPACE))?;
        let mut network = [0; 16];
        blake3::Hasher::new()
            .update(&boot)
            .update(&namespace.ino().to_le_bytes())
            .finalize_xof()
            .fill(&mut network);
        Ok(HostId { network, user: rustix::process::geteuid().as_raw() })
    }

    /// Equal for processes that have the same addresses, whoever their users are.
    pub fn network(&self) -> [u8; 16] {
        self.network
    }
}

/// This host's name, for messages. It need not be unique, or resolve.
pub fn host_name() -> String {
    rustix::system::uname().nodename().to_string_lossy().into_owned()
}
