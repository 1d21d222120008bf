//! A non-blocking socket with a queue in each direction.

use std::collections::VecDeque;
use std::io::{self, ErrorKind, Read};
use std::net::IpAddr;
use std::os::fd::AsRawFd;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::time::Duration;

use rustix::event::{PollFd, PollFlags};
use rustix::net::SendFlags;
use socket2::Socket;

use super::message::Message;
use crate::fork::NotInherited;

pub struct Connection {
    line: Arc<Line>,
    /// Read only while the next message is incomplete, so it is bounded by the longest one.
    inbox: Vec<u8>,
    /// How long this rank has listened since the last byte came.
    silence: Duration,
}

/// The part of a connection that the heartbeat's thread uses too.
pub struct Line {
    socket: NotInherited<Socket>,
    outbox: Mutex<Outbox>,
}

#[derive(Default)]
struct Outbox {
    /// Shared, because rank 0 sends the same records to all.
    frames: VecDeque<Arc<[u8]>>,
    /// How much of the first is sent.
    sent: usize,
}

impl Line {
    /// Sends more of what is queued, or else `heartbeat`.
    pub fn keep_alive(&self, heartbeat: &Arc<[u8]>) {
        let mut outbox = self.outbox();
        if outbox.frames.is_empty() {
            outbox.frames.push_back(heartbeat.clone());
        }
        outbox.flush(&self.socket);
    }

    fn outbox(&self) -> MutexGuard<'_, Outbox> {
        self.outbox.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Outbox {
    fn flush(&mut self, socket: &Socket) {
        use rustix::io::Errno;
        while let Some(bytes) = self.frames.front() {
            match rustix::net::send(socket, &bytes[self.sent..], SendFlags::NOSIGNAL) {
                Ok(len) if self.sent + len < bytes.len() => self.sent += len,
                Err(Errno::INTR) => {}
                Err(Errno::AGAIN) => return,
                // After an error, what the other end said before it left is still to be read.
                Ok(_) | Err(_) => {
                    self.frames.pop_front();
                    self.sent = 0;
                }
            }
        }
    }
}

impl Connection {
    pub fn new(socket: NotInherited<Socket>) -> io::Result<Connection> {
        socket.set_nonblocking(true)?;
        if !socket.local_addr()?.is_unix() {
            socket.set_tcp_nodelay(true)?;
        }
        let line = Arc::new(Line { socket, outbox: Mutex::default() });
        Ok(Connection { line, inbox: Vec::new(), silence: Duration::ZERO })
    }

    pub fn line(&self) -> Weak<Line> {
        Arc::downgrade(&self.line)
    }

    pub fn is_established(&self) -> bool {
        self.line.socket.peer_addr().is_ok()
    }

    /// Counts `lap` as time spent listening, and returns for how long nothing has come.
    pub fn silence_after(&mut self, lap: Duration) -> Duration {
        self.silence += lap;
        self.silence
    }

    /// Abstract sockets have no permissions, so each end checks who the other is.
    pub fn is_another_users(&self) -> io::Result<bool> {
        Ok(self.line.socket.local_addr()?.is_unix()
            && peer_user(&self.line.socket)? != rustix::process::geteuid().as_raw())
    }

    pub fn local_address(&self) -> Option<IpAddr> {
        Some(self.line.socket.local_addr().ok()?.as_socket()?.ip().to_canonical())
    }

    pub fn peer_address(&self) -> Option<IpAddr> {
        Some(self.line.socket.peer_addr().ok()?.as_socket()?.ip().to_canonical())
    }

    pub fn poll_fd(&self) -> PollFd<'_> {
        let writing = if self.is_flushed() { PollFlags::empty() } else { PollFlags::OUT };
        PollFd::new(&self.line.socket, PollFlags::IN | writing)
    }

    /// Queues `bytes`, and sends what it can. If the other end is gone, the next read tells.
    pub fn send(&mut self, bytes: impl Into<Arc<[u8]>>) {
        self.line.outbox().frames.push_back(bytes.into());
        self.flush();
    }

    pub fn flush(&mut self) {
        self.line.outbox().flush(&self.line.socket);
    }

    pub fn is_flushed(&self) -> bool {
        self.line.outbox().frames.is_empty()
    }

    /// The next `N` bytes, if they have arrived.
    pub fn receive_exact<const N: usize>(&mut self) -> io::Result<Option<[u8; N]>> {
        self.receive_with(|inbox| Ok(inbox.first_chunk().map(|bytes| (*bytes, N))))
    }

    /// The next message that is no heartbeat, if it has arrived.
    pub fn receive(&mut self) -> io::Result<Option<Message>> {
        loop {
            match self.receive_with(Message::decode)? {
                Some(Message::Heartbeat) => {}
                other => return Ok(other),
            }
        }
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
            match (&*self.line.socket).read(&mut chunk) {
                Ok(0) => return Err(io::Error::new(ErrorKind::UnexpectedEof, "it hung up")),
                Ok(len) => {
                    self.inbox.extend_from_slice(&chunk[..len]);
                    self.silence = Duration::ZERO;
                }
                Err(error) if error.kind() == ErrorKind::WouldBlock => return Ok(None),
                Err(error) if error.kind() == ErrorKind::Interrupted => {}
                Err(error) => return Err(error),
            }
        }
    }
}

/// rustix's wrapper can't hold the process id of a peer in another PID namespace, which is zero.
#[expect(unsafe_code)]
fn peer_user(socket: &Socket) -> io::Result<libc::uid_t> {
    let mut peer = libc::ucred { pid: 0, uid: 0, gid: 0 };
    let mut len = size_of_val(&peer) as libc::socklen_t;
    let (socket, to) = (socket.as_raw_fd(), (&raw mut peer).cast());
    // SAFETY: `to` has room for `len` bytes.
    match unsafe { libc::getsockopt(socket, libc::SOL_SOCKET, libc::SO_PEERCRED, to, &raw mut len) }
    {
        0 => Ok(peer.uid),
        _ => Err(io::Error::last_os_error()),
    }
}
