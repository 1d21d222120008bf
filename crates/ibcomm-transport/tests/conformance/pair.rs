//! Connected pairs of ends, of each kind.

use std::net::{TcpListener, TcpStream};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;

use ibcomm_pool::Pool;
use ibcomm_transport::internal::{ShmLink, ShmSetup, Side};
use ibcomm_transport::{LinkKind, TcpLink};
use rustix::net::sockopt;

use crate::end::End;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Shm,
    ShmWithoutCrossMemoryReads,
    Tcp,
    #[cfg(feature = "verbs")]
    Verbs,
}

impl Kind {
    pub fn link_kind(self) -> LinkKind {
        match self {
            Self::Shm | Self::ShmWithoutCrossMemoryReads => LinkKind::Shm,
            Self::Tcp => LinkKind::Tcp,
            #[cfg(feature = "verbs")]
            Self::Verbs => LinkKind::Verbs,
        }
    }

    /// Says so if it is not, and fails if it was asked for.
    pub fn is_available(self) -> bool {
        match self {
            #[cfg(feature = "verbs")]
            Self::Verbs => verbs::is_available(),
            _ => true,
        }
    }

    pub fn pair(self) -> (End, End) {
        let [near, far] = match self {
            Self::Shm => shm(true),
            Self::ShmWithoutCrossMemoryReads => shm(false),
            Self::Tcp => tcp(),
            #[cfg(feature = "verbs")]
            Self::Verbs => verbs::pair(),
        };
        (near, far)
    }
}

fn plain_pool() -> Pool {
    Pool::builder().build().unwrap()
}

pub fn sockets() -> [OwnedFd; 2] {
    <[UnixStream; 2]>::from(UnixStream::pair().unwrap()).map(|socket| {
        socket.set_nonblocking(true).unwrap();
        socket.into()
    })
}

fn shm(cross_memory_reads: bool) -> [End; 2] {
    let (memory, pools) = (ShmLink::create_memory(2).unwrap(), [plain_pool(), plain_pool()]);
    let [near, far] = sockets();
    [(Side::First, near, 0), (Side::Second, far, 1)].map(|(side, socket, index)| {
        let memory = memory.try_clone().unwrap();
        let peer_pool = pools[1 - index].file().try_clone_to_owned().unwrap();
        let setup =
            ShmSetup { side, memory, peer_pool, socket: Box::new(socket), cross_memory_reads };
        End::new(ShmLink::new(setup).unwrap(), pools[index].clone())
    })
}

fn tcp() -> [End; 2] {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let near = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
    [near, listener.accept().unwrap().0].map(|socket| {
        socket.set_nonblocking(true).unwrap();
        // The same on every machine, and small enough that sends are cut short.
        sockopt::set_socket_send_buffer_size(&socket, 100_000).unwrap();
        End::new(TcpLink::new(socket).unwrap(), plain_pool())
    })
}

#[cfg(feature = "verbs")]
pub mod verbs {
    use std::sync::LazyLock;

    use ibcomm_transport::verbs::{Port, PortRequest};

    use super::*;

    pub fn any_port() -> PortRequest<'static> {
        PortRequest {
            allows: &|_, _| true,
            gid_index: None,
            traffic_class: 0,
            service_level: 0,
            local_rank: 0,
            local_cpus: &[],
        }
    }

    pub fn is_available() -> bool {
        static OBSTACLE: LazyLock<Option<String>> =
            LazyLock::new(|| Port::open(&any_port()).err().map(|error| error.to_string()));
        let Some(why) = &*OBSTACLE else { return true };
        ibcomm_testing::skip("verbs", why);
        false
    }

    pub fn registered_pool(port: &Port) -> Pool {
        Pool::builder().registrar(port.registrar()).build().unwrap()
    }

    /// Each end opens the port for itself, so that their keys differ as two ranks' do.
    pub fn pair() -> [End; 2] {
        let ports = [(); 2].map(|()| Port::open(&any_port()).unwrap());
        assert_eq!(ports[0].fabric(), ports[1].fabric());
        let [near, far] = ports.each_ref().map(|port| port.prepare().unwrap());
        let (to_near, to_far) = (near.address(), far.address());
        let [near_socket, far_socket] = sockets();
        [
            End::new(
                near.connect(&to_far, Box::new(near_socket)).unwrap(),
                registered_pool(&ports[0]),
            ),
            End::new(
                far.connect(&to_near, Box::new(far_socket)).unwrap(),
                registered_pool(&ports[1]),
            ),
        ]
    }
}
