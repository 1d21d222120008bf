//! The addresses at which a job meets.

use std::io::{self, ErrorKind};
use std::net::{IpAddr, SocketAddr, ToSocketAddrs};
use std::time::{Duration, Instant};

use socket2::{SockAddr, Socket, Type};

use super::wait::Waiter;
use crate::interface::interfaces;
use crate::launch::Meeting;
use crate::token::Purpose;
use crate::{BootstrapError, Token};

/// How long a taken address is tried again: the last rendezvous's listener lives on for a moment
/// in any child that this process was just starting.
const BIND_PATIENCE: Duration = Duration::from_millis(500);

pub struct Place {
    /// For messages.
    pub name: String,
    /// Never empty.
    pub addresses: Vec<SockAddr>,
    /// The port, if other hosts know this one by an address that it can't look up itself.
    unresolved_port: Option<u16>,
}

impl Place {
    pub fn resolve(meeting: &Meeting, token: &Token) -> Result<Place, BootstrapError> {
        let Meeting::Network { root, one_host } = meeting else { return Place::local(token) };
        let bad_root = |reason| BootstrapError::setting("IBCOMM_ROOT", reason);
        let mut addresses: Vec<_> = (root.host.as_str(), root.port)
            .to_socket_addrs()
            .map_err(|cause| bad_root(format!("cannot look up {root}: {cause}")))?
            .collect();
        addresses.sort();
        addresses.dedup();
        if addresses.is_empty() || addresses.iter().any(|address| address.ip().is_unspecified()) {
            return Err(bad_root(format!("{root} names no host: give rank 0's name or address")));
        }
        let widen = !one_host && hides_real_address(&root.host, &addresses);
        Ok(Place {
            name: root.to_string(),
            addresses: addresses.into_iter().map(SockAddr::from).collect(),
            unresolved_port: widen.then_some(root.port),
        })
    }

    fn local(token: &Token) -> Result<Place, BootstrapError> {
        let user = rustix::process::geteuid().as_raw();
        let hash = token.sign(Purpose::SocketName, &user.to_le_bytes()).to_hex();
        let address = SockAddr::unix(format!("\0ibcomm-{}", &hash[..32]))
            .map_err(|cause| BootstrapError::io("name the job's socket", cause))?;
        let name = "this host's socket for the job".to_owned();
        Ok(Place { name, addresses: vec![address], unresolved_port: None })
    }

    pub fn is_local(&self) -> bool {
        self.addresses.iter().all(SockAddr::is_unix)
    }

    /// Listens on each of the addresses that this host has.
    pub fn listen(&self, waiter: &mut Waiter) -> Result<Vec<Socket>, BootstrapError> {
        let start = Instant::now();
        loop {
            let cause = match self.try_listen() {
                Ok(listeners) => return Ok(listeners),
                Err(cause) => cause,
            };
            let name = &self.name;
            return Err(match cause.kind() {
                ErrorKind::AddrInUse if start.elapsed() < BIND_PATIENCE && !waiter.expired() => {
                    waiter.pause(Duration::from_millis(2))?;
                    continue;
                }
                ErrorKind::AddrInUse if self.is_local() => BootstrapError::setting(
                    "IBCOMM_RANK",
                    "two processes claim rank 0; if they belong to two jobs, give each job an \
                     IBCOMM_TOKEN of its own",
                ),
                ErrorKind::AddrInUse => BootstrapError::setting(
                    "IBCOMM_ROOT",
                    format!(
                        "{name} is in use, by another program or another rank 0: set a free port"
                    ),
                ),
                ErrorKind::AddrNotAvailable => BootstrapError::setting(
                    "IBCOMM_ROOT",
                    format!("{name} is not on {}, where rank 0 runs", crate::host::host_name()),
                ),
                _ => BootstrapError::io(format!("listen on {name}"), cause),
            });
        }
    }

    fn try_listen(&self) -> io::Result<Vec<Socket>> {
        let mut addresses = self.addresses.clone();
        if let Some(port) = self.unresolved_port {
            let mut own: Vec<_> = interfaces()?.into_iter().map(|found| found.address).collect();
            own.retain(|address| !address.is_loopback());
            own.sort();
            own.dedup();
            addresses.extend(own.into_iter().map(|address| SocketAddr::new(address, port).into()));
        }
        let (mut listeners, mut first_error) = (Vec::new(), None);
        for address in &addresses {
            match listen(address) {
                Ok(listener) => listeners.push(listener),
                Err(error) if error.kind() == ErrorKind::AddrInUse => return Err(error),
                Err(error) => first_error = first_error.or(Some(error)),
            }
        }
        first_error.filter(|_| listeners.is_empty()).map_or(Ok(listeners), Err)
    }
}

fn listen(address: &SockAddr) -> io::Result<Socket> {
    let socket = Socket::new(address.domain(), Type::STREAM.nonblocking(), None)?;
    socket.set_reuse_address(true)?;
    socket.bind(address)?;
    // The kernel lowers this to its own limit.
    socket.listen(i32::MAX)?;
    Ok(socket)
}

/// Debian and others map a host's own name to 127.0.1.1, while other hosts get its real address.
fn hides_real_address(host: &str, addresses: &[SocketAddr]) -> bool {
    let means_loopback = host.parse::<IpAddr>().is_ok()
        || host.starts_with("127.")
        || host.to_ascii_lowercase().contains("localhost");
    !means_loopback && addresses.iter().all(|address| address.ip().is_loopback())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_real_name_for_loopback_widens_the_listener() {
        let hides = |host, address: &str| hides_real_address(host, &[address.parse().unwrap()]);
        assert!(hides("node1", "127.0.1.1:7"));
        assert!(!hides("node1", "10.0.0.1:7"));
        assert!(!hides("LocalHost", "127.0.0.1:7"));
        assert!(!hides("127.0.1.1", "127.0.1.1:7"));
        assert!(!hides("::1", "[::1]:7"));
    }
}
