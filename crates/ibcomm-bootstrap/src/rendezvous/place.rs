//! The addresses at which a job meets.

use std::io::{self, ErrorKind};
use std::net::{IpAddr, SocketAddr};
use std::time::{Duration, Instant};

use rustix::event::{EventfdFlags, eventfd};
use socket2::{SockAddr, Socket};

use super::lookup::Lookup;
use super::wait::{WARN_AFTER, Waiter};
use crate::error::is_out_of_files;
use crate::filter::NameFilter;
use crate::fork::NotInherited;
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
    /// `None` on one host.
    lookup: Option<Lookup>,
}

pub struct Listener {
    pub socket: NotInherited<Socket>,
    /// Its interface, if rank 0 only guesses that ranks may come that way.
    pub guess: Option<String>,
}

impl Place {
    /// Waits until the root's name resolves: in Kubernetes it does only once rank 0 runs.
    pub fn find(
        meeting: Meeting,
        token: &Token,
        waiter: &mut Waiter,
    ) -> Result<Place, BootstrapError> {
        let Meeting::Network(root) = meeting else { return Place::local(token) };
        let mut place = Place {
            name: root.to_string(),
            addresses: Vec::new(),
            lookup: Some(Lookup::new(root)),
        };
        let mut warn_at = Some(Instant::now() + WARN_AFTER);
        let mut obstacle = io::Error::other("no name server has answered");
        loop {
            obstacle = place.refresh()?.unwrap_or(obstacle);
            if !place.addresses.is_empty() {
                return Ok(place);
            }
            let explain =
                || format!("cannot look up rank 0 at {} (IBCOMM_ROOT): {obstacle}", place.name);
            if waiter.expired() {
                return Err(BootstrapError::Timeout(explain()));
            } else if warn_at.take_if(|time| Instant::now() >= *time).is_some() {
                tracing::warn!("still waiting: {}", explain());
            }
            waiter.poll(&mut [])?;
        }
    }

    /// Follows the name, which may still have meant an earlier rank 0. Returns why a lookup has
    /// just failed, if one has.
    pub fn refresh(&mut self) -> Result<Option<io::Error>, BootstrapError> {
        match self.lookup.as_mut().map(Lookup::poll).transpose()?.flatten() {
            None => {}
            Some(Ok(mut addresses)) => {
                if addresses.is_empty() || addresses.iter().any(|it| it.ip().is_unspecified()) {
                    let reason =
                        format!("{} names no host: give rank 0's name or address", self.name);
                    return Err(BootstrapError::setting("IBCOMM_ROOT", reason));
                }
                addresses.sort();
                addresses.dedup();
                self.addresses = addresses.into_iter().map(SockAddr::from).collect();
            }
            Some(Err(cause)) => {
                // A resolver that can open no file may say that the name is unknown.
                eventfd(0, EventfdFlags::CLOEXEC)
                    .map_err(|cause| BootstrapError::io(format!("look up {}", self.name), cause))?;
                return Ok(Some(cause));
            }
        }
        Ok(None)
    }

    fn local(token: &Token) -> Result<Place, BootstrapError> {
        let user = rustix::process::geteuid().as_raw();
        let hash = token.sign(Purpose::SocketName, &user.to_le_bytes()).to_hex();
        let address = SockAddr::unix(format!("\0ibcomm-{}", &hash[..32]))
            .map_err(|cause| BootstrapError::io("name the job's socket", cause))?;
        let name = "this host's socket for the job".to_owned();
        Ok(Place { name, addresses: vec![address], lookup: None })
    }

    pub fn is_local(&self) -> bool {
        self.lookup.is_none()
    }

    /// Listens on each of the addresses that this host has.
    pub fn listen(
        &self,
        allowed: &NameFilter,
        waiter: &mut Waiter,
    ) -> Result<Vec<Listener>, BootstrapError> {
        let start = Instant::now();
        loop {
            let cause = match self.try_listen(allowed) {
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

    fn try_listen(&self, allowed: &NameFilter) -> io::Result<Vec<Listener>> {
        let mut addresses: Vec<_> = self.addresses.iter().map(|it| (it.clone(), None)).collect();
        let resolved: Vec<_> = self.addresses.iter().filter_map(SockAddr::as_socket).collect();
        if let Some(Lookup { root, .. }) = &self.lookup
            && hides_real_address(&root.host, &resolved)
        {
            let mut own = interfaces()?;
            own.retain(|own| !own.address.is_loopback() && allowed.allows(&own.name, None));
            own.sort_by_key(|own| own.address);
            own.dedup_by_key(|own| own.address);
            for own in own {
                addresses.push((SocketAddr::new(own.address, root.port).into(), Some(own.name)));
            }
        }
        let (mut listeners, mut first_error) = (Vec::new(), None);
        for (address, guess) in addresses {
            match listen(&address) {
                Ok(socket) => listeners.push(Listener { socket, guess }),
                Err(error) if error.kind() == ErrorKind::AddrInUse || is_out_of_files(&error) => {
                    return Err(error);
                }
                Err(error) => first_error = first_error.or(Some(error)),
            }
        }
        first_error.filter(|_| listeners.is_empty()).map_or(Ok(listeners), Err)
    }
}

fn listen(address: &SockAddr) -> io::Result<NotInherited<Socket>> {
    let socket = NotInherited::stream(address.domain())?;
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
