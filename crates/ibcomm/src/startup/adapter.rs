//! This rank's verbs port. It is the only part of the crate that knows of the `verbs` feature.

use std::sync::Arc;

use ibcomm_pool::Registrar;
use ibcomm_transport::internal::LinkSocket;
#[cfg(feature = "verbs")]
use ibcomm_transport::verbs::{PendingLink, Port, PortRequest};
use ibcomm_transport::{Link, LinkError, LinkKind};

use super::roster::Identity;
use crate::settings::Settings;
use crate::{Error, Result};

#[cfg(not(feature = "verbs"))]
type Port = std::convert::Infallible;
#[cfg(not(feature = "verbs"))]
type PendingLink = std::convert::Infallible;

pub(crate) struct Adapter(Port);

/// A queue pair that waits for its peer's address.
pub(crate) struct PendingVerbs(PendingLink);

impl Adapter {
    /// Opens a port if verbs was asked for by name, or if it is allowed and some peer needs it.
    pub(super) fn open_if_needed(
        rank: usize,
        ranks: &[Identity],
        settings: &Settings,
    ) -> Result<Option<Self>> {
        let me = &ranks[rank];
        let is_needed = ranks.len() > 1 && !ranks.iter().all(|peer| me.shares_memory_with(peer));
        let is_named = settings.transport.is_some();
        if !settings.allows(LinkKind::Verbs) || !(is_named || is_needed) {
            return Ok(None);
        }
        let opened = Self::open(rank, ranks, settings).and_then(|adapter| {
            // Without a peer to reach, registering the pool would only cost locked memory.
            if !is_needed {
                return Ok(None);
            }
            // Links open later, when it is too late to fall back, so one is tried out now.
            adapter.prepare().map_err(Error::transport)?;
            Ok(Some(adapter))
        });
        match opened {
            Ok(adapter) => Ok(adapter),
            Err(error) if is_named => Err(Error::new(
                error.kind(),
                format_args!("IBCOMM_TRANSPORT names verbs, but {error}"),
            )),
            Err(error) => {
                if Self::has_hardware() {
                    tracing::warn!("falling back to TCP, since {error}");
                }
                Ok(None)
            }
        }
    }
}

#[cfg(feature = "verbs")]
impl Adapter {
    fn open(rank: usize, ranks: &[Identity], settings: &Settings) -> Result<Self> {
        let is_local = |peer: &&Identity| peer.host == ranks[rank].host;
        let local_cpus: Vec<Vec<usize>> =
            ranks.iter().filter(is_local).map(|peer| peer.cpus().collect()).collect();
        let port = Port::open(&PortRequest {
            allows: &|device, port| settings.verbs.hca.allows(device, Some(port)),
            gid_index: settings.verbs.gid_index,
            traffic_class: settings.verbs.traffic_class,
            service_level: settings.verbs.service_level,
            local_rank: ranks[..rank].iter().filter(is_local).count(),
            local_cpus: &local_cpus,
        });
        port.inspect(|port| tracing::info!("rank {rank} uses {port}"))
            .map(Self)
            .map_err(Error::transport)
    }

    fn has_hardware() -> bool {
        Port::has_hardware()
    }

    pub(super) fn registrar(&self) -> Arc<dyn Registrar> {
        self.0.registrar()
    }

    pub(super) fn fabric(&self) -> Vec<u8> {
        postcard::to_allocvec(&self.0.fabric()).unwrap_or_default()
    }

    /// Ports of the same name on different hosts are taken to share a rail.
    pub(super) fn name(&self) -> String {
        self.0.name()
    }

    /// A new queue pair, and its address.
    pub(crate) fn prepare(&self) -> Result<(PendingVerbs, Vec<u8>), LinkError> {
        let pending = self.0.prepare()?;
        let address = pending.address();
        Ok((PendingVerbs(pending), address))
    }
}

#[cfg(feature = "verbs")]
impl PendingVerbs {
    pub(crate) fn connect(
        self,
        peer_address: &[u8],
        socket: LinkSocket,
    ) -> Result<Box<dyn Link>, LinkError> {
        Ok(Box::new(self.0.connect(peer_address, socket)?))
    }
}

#[cfg(not(feature = "verbs"))]
impl Adapter {
    fn open(_: usize, _: &[Identity], _: &Settings) -> Result<Self> {
        let message =
            "this build has no verbs: rebuild with `cargo xtask build` or `--features verbs`";
        Err(Error::new(crate::ErrorKind::Unsupported, message))
    }

    fn has_hardware() -> bool {
        std::fs::read_dir("/sys/class/infiniband").is_ok_and(|mut devices| devices.next().is_some())
    }

    pub(super) fn registrar(&self) -> Arc<dyn Registrar> {
        match self.0 {}
    }

    pub(super) fn fabric(&self) -> Vec<u8> {
        match self.0 {}
    }

    pub(super) fn name(&self) -> String {
        match self.0 {}
    }

    pub(crate) fn prepare(&self) -> Result<(PendingVerbs, Vec<u8>), LinkError> {
        match self.0 {}
    }
}

#[cfg(not(feature = "verbs"))]
impl PendingVerbs {
    pub(crate) fn connect(self, _: &[u8], _: LinkSocket) -> Result<Box<dyn Link>, LinkError> {
        match self.0 {}
    }
}
