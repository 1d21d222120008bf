//! A non-blocking socket with a queue in each direction.

use std::collections::VecDeque;
use std::io::{self, ErrorKind, Read};
use std::net::IpAddr;
use std::sync::Arc;

use rustix::event::{PollFd, PollFlags};
use rustix::net::SendFlags;
use socket2::Socket;

use super::message::Message;

pub struct Connection {
    socket: Socket,
    /// Read only while the next message is incomplete, so it is bounded by the longest one.
    inbox: Vec<u8>,
    /// Shared, because rank 0 sends the same records to all.
    outbox: VecDeque<Arc<[u8]>>,
    /// How much of the outbox's first entry is sent.
    sent: usize,
}

impl Connection {
    pub fn new(socket: Socket) -> io::Result<Connection> {
        socket.set_nonblocking(true)?;
        if !socket.local_addr()?.is_unix() {
            socket.set_tcp_nodelay(true)?;
        }
        Ok(Connection { socket, inbox: Vec::new(), outbox: VecDeque::new(), sent: 0 })
    }

    /// Abstract sockets have no permissions, so each end checks who the other is.
    pub fn is_another_users(&self) -> io::Result<bool> {
        Ok(self.socket.local_addr()?.is_unix()
            && rustix::net::sockopt::socket_peercred(&self.socket)?.uid
                != rustix::process::geteuid())
    }

    pub fn local_address(&self) -> Option<IpAddr> {
        Some(self.socket.local_addr().ok()?.as_socket()?.ip().to_canonical())
    }

    pub fn peer_address(&self) -> Option<IpAddr> {
        Some(self.socket.peer_addr().ok()?.as_socket()?.ip().to_canonical())
    }

    pub fn poll_fd(&self) -> PollFd<'_> {
        let writing = if self.is_flushed() { PollFlags::empty() } else { PollFlags::OUT };
        PollFd::new(&self.socket, PollFlags::IN | writing)
    }

    /// Queues `bytes`, and sends what it can. If the other end is gone, the next read tells.
    pub fn send(&mut self, bytes: impl Into<Arc<[u8]>>) {
        self.outbox.push_back(bytes.into());
        self.flush();
    }

    pub fn flush(&mut self) {
        use rustix::io::Errno;
        while let Some(bytes) = self.outbox.front() {
            match rustix::net::send(&self.socket, &bytes[self.sent..], SendFlags::NOSIGNAL) {
                Ok(len) if self.sent + len < bytes.len() => self.sent += len,
                Err(Errno::INTR) => {}
                Err(Errno::AGAIN) => return,
                // After an error, what the other end said before it left is still to be read.
                Ok(_) | Err(_) => {
                    self.outbox.pop_front();
                    self.sent = 0;
                }
            }
        }
    }

    pub fn is_flushed(&self) -> bool {
        self.outbox.is_empty()
    }

    /// The next `N` bytes, if they have arrived.
    pub fn receive_exact<const N: usize>(&mut self) -> io::Result<Option<[u8; N]>> {
        self.receive_with(|inbox| Ok(inbox.first_chunk().map(|bytes| (*bytes, N))))
    }

    /// The next message, if it has arrived.
    pub fn receive(&mut self) -> io::Result<Option<Message>> {
        self.receive_with(Message::decode)
    }

    fn receive_with<T>(
        &mut self,
        decode: impl Fn(&[u8]) -> io::Result<Option<(T, usize)>>,
    ) -> io::Result<Option<T>> {
        loop {
            if let Some((value, len)) = decode(&self.inbox)? {
                self.inbox.drain(..len);
                return Ok(Some(value));
            }
            let mut chunk = [0; 8192];
            match self.socket.read(&mut chunk) {
                Ok(0) => return Err(io::Error::new(ErrorKind::UnexpectedEof, "it hung up")),
                Ok(len) => self.inbox.extend_from_slice(&chunk[..len]),
                Err(error) if error.kind() == ErrorKind::WouldBlock => return Ok(None),
                Err(error) if error.kind() == ErrorKind::Interrupted => {}
                Err(error) => return Err(error),
            }
        }
    }
}
