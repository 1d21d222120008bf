//! Where a rank accepts connections: as few addresses as its job needs.

use std::collections::HashSet;
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use ibcomm_bootstrap::internal::{NotInherited, choose_address};
use socket2::{SockAddr, Socket};

use super::Job;
use super::roster::Identity;
use crate::settings::Settings;
use crate::{Error, Result};

pub(crate) struct Listeners {
    pub(crate) unix: Option<NotInherited<Socket>>,
    pub(crate) tcp: Option<NotInherited<Socket>>,
    pub(super) unix_name: u128,
    pub(super) tcp_address: Option<SocketAddr>,
}

/// An abstract address, which leaves no file behind.
pub(crate) fn unix_address(name: u128) -> io::Result<SockAddr> {
    SockAddr::unix(format!("\0ibcomm-{name:032x}"))
}

fn listen(address: SockAddr) -> io::Result<NotInherited<Socket>> {
    let socket = NotInherited::stream(address.domain())?;
    socket.bind(&address)?;
    // The kernel lowers this to its own limit.
    socket.listen(i32::MAX)?;
    Ok(socket)
}

fn listen_tcp(address: IpAddr) -> Result<NotInherited<Socket>> {
    listen(SocketAddr::new(address, 0).into())
        .map_err(|why| Error::transport(format_args!("could not listen on {address}: {why}")))
}

impl Listeners {
    /// `reached_at` is an address that the bootstrap knows other hosts to reach.
    pub(super) fn bind(
        rank: usize,
        ranks: &[Identity],
        settings: &Settings,
        reached_at: Option<IpAddr>,
    ) -> Result<Self> {
        let me = &ranks[rank];
        let peers =
            || ranks.iter().enumerate().filter(|&(peer, _)| peer != rank).map(|(_, peer)| peer);
        let tcp = if peers().any(|peer| peer.host.network() != me.host.network()) {
            let reached_at = reached_at.filter(|_| settings.interface.is_empty());
            Some(listen_tcp(outward_address(me, ranks, reached_at)?)?)
        } else if peers()
            .any(|peer| peer.host != me.host || (me.allows_tcp && !me.shares_memory_with(peer)))
        {
            Some(
                listen_tcp(Ipv4Addr::LOCALHOST.into())
                    .or_else(|_| listen_tcp(Ipv6Addr::LOCALHOST.into()))?,
            )
        } else {
            None
        };
        Self::with(tcp, peers().any(|peer| peer.host == me.host))
    }

    /// Listens where `job` does, on new ports.
    pub(super) fn like(job: &Job) -> Result<Self> {
        let tcp = job.roster.endpoints(job.rank).tcp.map(|address| listen_tcp(address.ip()));
        Self::with(tcp.transpose()?, job.roster.local_ranks(job.rank).count() > 1)
    }

    fn with(tcp: Option<NotInherited<Socket>>, has_local_peers: bool) -> Result<Self> {
        let unix_name = u128::from_ne_bytes(super::random()?);
        let unix =
            has_local_peers.then(|| unix_address(unix_name).and_then(listen)).transpose().map_err(
                |why| Error::transport(format_args!("could not listen on a Unix socket: {why}")),
            )?;
        let tcp_address = tcp.as_ref().and_then(|socket| socket.local_addr().ok()?.as_socket());
        Ok(Self { unix, tcp, unix_name, tcp_address })
    }
}

pub(super) fn outward_address(
    me: &Identity,
    ranks: &[Identity],
    reached_at: Option<IpAddr>,
) -> Result<IpAddr> {
    if let Some(address) = reached_at.filter(|address| !address.is_loopback()) {
        return Ok(address);
    }
    let mut seen = HashSet::from([me.host.network()]);
    let others: Vec<_> = ranks
        .iter()
        .filter(|rank| seen.insert(rank.host.network()))
        .map(|rank| &rank.interfaces[..])
        .collect();
    choose_address(&me.interfaces, &others).ok_or_else(|| {
        let names: Vec<_> = me.interfaces.iter().map(|interface| &interface.name).collect();
        Error::transport(format_args!(
            "none of the interfaces that IBCOMM_INTERFACE allows, {names:?}, can reach the other hosts"
        ))
    })
}
