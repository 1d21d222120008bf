//! An authenticated connection to another rank's control thread.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::pin::pin;
use std::time::Duration;

use ibcomm_bootstrap::internal::NotInherited;
use ibcomm_bootstrap::internal::handshake::{Acceptor, CONFIRMATION_LEN, Dialer};
use ibcomm_transport::LinkKind;
use ibcomm_transport::internal::LinkSocket;
use rustix::io::Errno;
use rustix::net::{self, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags};
use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags};
use serde::Serialize;
use serde::de::DeserializeOwned;
use socket2::Domain;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::net::{TcpStream, UnixStream};

use super::Shared;
use super::protocol::{Opening, Request, body_len, decode, encode};
use crate::Token;
use crate::startup::{Job, unix_address};

const MOST_FILES: usize = 2;
const MOST_REDIALS: usize = 100;
const REDIAL_PAUSE: Duration = Duration::from_millis(10);

/// It never reads ahead, so that a link can take over the socket at any frame.
pub(super) struct Connection {
    socket: NotInherited<AsyncFd<OwnedFd>>,
}

pub(super) async fn within<T>(
    limit: Option<Duration>,
    work: impl Future<Output = io::Result<T>>,
) -> io::Result<T> {
    const SLICES: u32 = 8;
    let Some(limit) = limit else { return work.await };
    let mut work = pin!(work);
    // A job that is suspended loses only one slice.
    for _ in 0..SLICES {
        if let Ok(outcome) = tokio::time::timeout(limit / SLICES, &mut work).await {
            return outcome;
        }
    }
    Err(io::ErrorKind::TimedOut.into())
}

impl Connection {
    fn over(socket: NotInherited<impl AsFd + Into<OwnedFd>>) -> io::Result<Self> {
        // SAFETY: an `OwnedFd` stays open, and the same, for as long as it is owned.
        let socket = socket.map(|socket| Ok(unsafe { AsyncFd::register(socket.into()) }?))?;
        Ok(Self { socket })
    }

    pub(super) fn over_unix(stream: NotInherited<UnixStream>) -> io::Result<Self> {
        if stream.peer_cred()?.uid() != rustix::process::geteuid().as_raw() {
            return Err(io::Error::new(
                io::ErrorKind::PermissionDenied,
                "the peer is another user",
            ));
        }
        Self::over(stream.map(UnixStream::into_std)?)
    }

    pub(super) fn over_tcp(stream: NotInherited<TcpStream>) -> io::Result<Self> {
        stream.set_nodelay(true)?;
        Self::over(stream.map(TcpStream::into_std)?)
    }

    /// A Unix socket connects at once or not at all.
    fn connect_unix(name: u128) -> io::Result<Self> {
        let socket = NotInherited::stream(Domain::UNIX)?;
        socket.connect(&unix_address(name)?)?;
        Self::over_unix(socket.map(|socket| UnixStream::from_std(socket.into()))?)
    }

    async fn connect_tcp(address: SocketAddr) -> io::Result<Self> {
        let socket = NotInherited::stream(Domain::for_address(address))?;
        socket.set_tcp_nodelay(true)?;
        match socket.connect(&address.into()) {
            Err(why) if Errno::from_io_error(&why) == Some(Errno::INPROGRESS) => {}
            outcome => outcome?,
        }
        let connection = Self::over(socket)?;
        drop(connection.socket.writable().await?);
        net::sockopt::socket_error(&connection.socket)??;
        Ok(connection)
    }

    /// Connects to `peer`, proves the job's secret, and makes `request`.
    pub(super) async fn dial(shared: &Shared, peer: usize, request: Request) -> io::Result<Self> {
        use io::ErrorKind::{BrokenPipe, ConnectionReset, UnexpectedEof, WouldBlock};
        let Shared { job, generation, .. } = shared;
        let mut redials = 0;
        // A crowd of strangers may push a rank out of the queue. A dead peer refuses the next call.
        let connection = loop {
            match Self::introduce(job, peer, &request).await {
                Err(why)
                    if matches!(
                        why.kind(),
                        BrokenPipe | ConnectionReset | UnexpectedEof | WouldBlock
                    ) && redials < MOST_REDIALS =>
                {
                    redials += 1;
                    tokio::time::sleep(REDIAL_PAUSE).await;
                }
                outcome => break outcome?,
            }
        };
        let opening = Opening { generation: *generation, from: job.rank, to: peer, request };
        connection.send(&opening).await.map(|()| connection)
    }

    async fn introduce(job: &Job, peer: usize, request: &Request) -> io::Result<Self> {
        let endpoints = job.roster.endpoints(peer);
        let becomes_tcp_link =
            matches!(request, Request::Link(_)) && job.link_to(peer) == Some(LinkKind::Tcp);
        let connection = if job.roster.same_host(job.rank, peer) && !becomes_tcp_link {
            Self::connect_unix(endpoints.unix)?
        } else {
            let address = endpoints.tcp.ok_or(io::ErrorKind::AddrNotAvailable)?;
            let locate = |why: io::Error| match Errno::from_io_error(&why) {
                Some(Errno::MFILE | Errno::NFILE) => why,
                _ => io::Error::new(why.kind(), format!("{address}: {why}")),
            };
            Self::connect_tcp(address).await.map_err(locate)?
        };
        let (dialer, response) = Dialer::respond(&job.token, &connection.read_array().await?)
            .map_err(io::Error::other)?;
        connection.write_all(&response).await?;
        dialer.confirm(&connection.read_array().await?).map_err(io::Error::other)?;
        Ok(connection)
    }

    /// The other side of [`dial`](Self::dial), as far as the peer's proof. Returns this rank's.
    pub(super) async fn challenge(&self, token: &Token) -> io::Result<[u8; CONFIRMATION_LEN]> {
        let (acceptor, challenge) = Acceptor::new(token)?;
        self.write_all(&challenge).await?;
        acceptor.verify(&self.read_array().await?).map_err(io::Error::other)
    }

    /// The rest of it.
    pub(super) async fn confirm(&self, proof: &[u8]) -> io::Result<Opening> {
        self.write_all(proof).await?;
        self.receive().await
    }

    pub(super) async fn send(&self, value: &impl Serialize) -> io::Result<()> {
        self.write_all(&encode(value)?).await
    }

    pub(super) async fn receive<T: DeserializeOwned>(&self) -> io::Result<T> {
        let [first] = self.read_array().await?;
        let rest = async {
            let [second, third, fourth] = self.read_array().await?;
            let mut body = vec![0; body_len([first, second, third, fourth])?];
            self.read_exact(&mut body).await.map(|()| body)
        };
        // A connection that ends within a frame has lost some of what was said.
        decode(&rest.await.map_err(|why| match why.kind() {
            io::ErrorKind::UnexpectedEof | io::ErrorKind::ConnectionReset => {
                io::ErrorKind::ConnectionAborted.into()
            }
            _ => why,
        })?)
    }

    /// Writes what the socket takes at once. It works from any thread.
    pub(super) fn try_write(&self, bytes: &[u8]) -> io::Result<usize> {
        Ok(net::send(&self.socket, bytes, SendFlags::NOSIGNAL | SendFlags::DONTWAIT)?)
    }

    async fn write_all(&self, mut bytes: &[u8]) -> io::Result<()> {
        while !bytes.is_empty() {
            bytes = &bytes
                [self.socket.async_io(Interest::WRITABLE, |_| self.try_write(bytes)).await?..];
        }
        Ok(())
    }

    async fn read_exact(&self, mut room: &mut [u8]) -> io::Result<()> {
        while !room.is_empty() {
            let read = |socket: &OwnedFd| Ok(net::recv(socket, &mut *room, RecvFlags::DONTWAIT)?.0);
            match self.socket.async_io(Interest::READABLE, read).await? {
                0 => return Err(io::ErrorKind::UnexpectedEof.into()),
                len => room = &mut room[len..],
            }
        }
        Ok(())
    }

    async fn read_array<const N: usize>(&self) -> io::Result<[u8; N]> {
        let mut bytes = [0; N];
        self.read_exact(&mut bytes).await.map(|()| bytes)
    }

    pub(super) async fn send_files(&self, files: &[BorrowedFd<'_>]) -> io::Result<()> {
        let send = |socket: &OwnedFd| {
            let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MOST_FILES))];
            let mut ancillary = SendAncillaryBuffer::new(&mut space);
            ancillary.push(SendAncillaryMessage::ScmRights(files));
            Ok(net::sendmsg(socket, &[IoSlice::new(&[0])], &mut ancillary, SendFlags::NOSIGNAL)?)
        };
        self.socket.async_io(Interest::WRITABLE, send).await.map(drop)
    }

    pub(super) async fn receive_files<const N: usize>(&self) -> io::Result<[OwnedFd; N]> {
        let receive = |socket: &OwnedFd| {
            let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MOST_FILES))];
            let mut ancillary = RecvAncillaryBuffer::new(&mut space);
            let message = net::recvmsg(
                socket,
                &mut [IoSliceMut::new(&mut [0])],
                &mut ancillary,
                RecvFlags::CMSG_CLOEXEC,
            )?;
            if message.bytes == 0 {
                return Err(io::ErrorKind::UnexpectedEof.into());
            }
            let files = match ancillary.drain().next() {
                Some(RecvAncillaryMessage::ScmRights(files)) => files.collect(),
                _ => Vec::new(),
            };
            // The kernel drops the files that this process has no room for.
            files.try_into().map_err(|_| Errno::MFILE.into())
        };
        self.socket.async_io(Interest::READABLE, receive).await
    }

    /// A handle to the socket for a link to keep.
    pub(super) fn duplicate(&self) -> io::Result<LinkSocket> {
        Ok(Box::new(NotInherited::open(|| self.socket.get_ref().try_clone())?))
    }
}
