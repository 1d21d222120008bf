//! An authenticated connection to another rank's control thread.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::time::Duration;

use ibcomm_bootstrap::internal::handshake::{Acceptor, Dialer};
use ibcomm_transport::LinkKind;
use rustix::net::{self, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags};
use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::net::{TcpStream, UnixStream};

use super::protocol::{Opening, Request, decode, encode};
use crate::startup::{Job, unix_address};

const MOST_FILES: usize = 2;

/// It never reads ahead, so that a link can take over the socket at any frame.
pub(super) struct Connection(AsyncFd<OwnedFd>);

pub(super) async fn within<T>(
    limit: Option<Duration>,
    work: impl Future<Output = io::Result<T>>,
) -> io::Result<T> {
    match limit {
        Some(limit) => tokio::time::timeout(limit, work).await?,
        None => work.await,
    }
}

impl Connection {
    fn over(socket: OwnedFd) -> io::Result<Self> {
        // SAFETY: an `OwnedFd` stays open, and the same, for as long as it is owned.
        Ok(Self(unsafe { AsyncFd::register(socket) }?))
    }

    pub(super) fn over_unix(stream: UnixStream) -> io::Result<Self> {
        if stream.peer_cred()?.uid() != rustix::process::geteuid().as_raw() {
            return Err(io::Error::new(
                io::ErrorKind::PermissionDenied,
                "the peer is another user",
            ));
        }
        Self::over(stream.into_std()?.into())
    }

    pub(super) fn over_tcp(stream: TcpStream) -> io::Result<Self> {
        stream.set_nodelay(true)?;
        Self::over(stream.into_std()?.into())
    }

    /// Connects to `peer`, proves the job's secret, and makes `request`.
    pub(super) async fn dial(job: &Job, peer: usize, request: Request) -> io::Result<Self> {
        let endpoints = job.roster.endpoints(peer);
        let becomes_tcp_link =
            matches!(request, Request::Link(_)) && job.link_to(peer) == Some(LinkKind::Tcp);
        let connection = if job.roster.same_host(job.rank, peer) && !becomes_tcp_link {
            Self::over_unix(UnixStream::connect(unix_address(endpoints.unix)).await?)?
        } else {
            let address = endpoints.tcp.ok_or(io::ErrorKind::AddrNotAvailable)?;
            let stream = TcpStream::connect(address).await;
            Self::over_tcp(
                stream.map_err(|why| io::Error::new(why.kind(), format!("{address}: {why}")))?,
            )?
        };
        let (dialer, response) = Dialer::respond(&job.token, &connection.read_array().await?)
            .map_err(io::Error::other)?;
        connection.write_all(&response).await?;
        dialer.confirm(&connection.read_array().await?).map_err(io::Error::other)?;
        connection.send(&Opening { from: job.rank, to: peer, request }).await?;
        Ok(connection)
    }

    /// The other side of [`dial`](Self::dial): returns the peer and its request.
    pub(super) async fn admit(&self, job: &Job) -> io::Result<(usize, Request)> {
        let (acceptor, challenge) = Acceptor::new(&job.token)?;
        self.write_all(&challenge).await?;
        let confirmation = acceptor.verify(&self.read_array().await?).map_err(io::Error::other)?;
        self.write_all(&confirmation).await?;
        let Opening { from, to, request } = self.receive().await?;
        match to == job.rank && job.link_to(from).is_some() {
            true => Ok((from, request)),
            false => Err(io::ErrorKind::InvalidData.into()),
        }
    }

    pub(super) async fn send(&self, value: &impl Serialize) -> io::Result<()> {
        self.write_all(&encode(value)?).await
    }

    pub(super) async fn receive<T: DeserializeOwned>(&self) -> io::Result<T> {
        let mut body = vec![0; u16::from_le_bytes(self.read_array().await?).into()];
        self.read_exact(&mut body).await?;
        decode(&body)
    }

    /// Writes what the socket takes at once. It works from any thread.
    pub(super) fn try_write(&self, bytes: &[u8]) -> io::Result<usize> {
        Ok(net::send(&self.0, bytes, SendFlags::NOSIGNAL | SendFlags::DONTWAIT)?)
    }

    async fn write_all(&self, mut bytes: &[u8]) -> io::Result<()> {
        while !bytes.is_empty() {
            bytes =
                &bytes[self.0.async_io(Interest::WRITABLE, |_| self.try_write(bytes)).await?..];
        }
        Ok(())
    }

    async fn read_exact(&self, mut room: &mut [u8]) -> io::Result<()> {
        while !room.is_empty() {
            let read = |socket: &OwnedFd| Ok(net::recv(socket, &mut *room, RecvFlags::DONTWAIT)?.0);
            match self.0.async_io(Interest::READABLE, read).await? {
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
        self.0.async_io(Interest::WRITABLE, send).await.map(drop)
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
            files.try_into().map_err(|_| rustix::io::Errno::MFILE.into())
        };
        self.0.async_io(Interest::READABLE, receive).await
    }

    /// A handle to the socket for a link to keep.
    pub(super) fn duplicate(&self) -> io::Result<OwnedFd> {
        self.0.get_ref().try_clone()
    }
}
