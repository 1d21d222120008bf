//! Looking the root's name up again and again, on a thread, since a lookup may block for minutes.

use std::io;
use std::net::{IpAddr, SocketAddr, ToSocketAddrs};
use std::sync::mpsc::{self, Receiver};
use std::thread;
use std::time::{Duration, Instant};

use crate::BootstrapError;
use crate::launch::RootAddress;

const FIRST_PAUSE: Duration = Duration::from_millis(100);
const LONGEST_PAUSE: Duration = Duration::from_secs(5);

type Answer = io::Result<Vec<SocketAddr>>;

pub struct Lookup {
    pub root: RootAddress,
    pending: Option<Receiver<Answer>>,
    due: Instant,
    pause: Duration,
}

impl Lookup {
    pub fn new(root: RootAddress) -> Lookup {
        Lookup { root, pending: None, due: Instant::now(), pause: FIRST_PAUSE }
    }

    /// A new answer, if there is one. It never blocks.
    pub fn poll(&mut self) -> Result<Option<Answer>, BootstrapError> {
        if let Ok(address) = self.root.host.parse::<IpAddr>() {
            return Ok(Some(Ok(vec![SocketAddr::new(address, self.root.port)])));
        }
        if self.pending.is_none() && Instant::now() >= self.due {
            let ((sender, answer), RootAddress { host, port }) =
                (mpsc::channel(), self.root.clone());
            // A lookup can't be cancelled, so nobody waits for this thread to end.
            let look_up = move || sender.send((host, port).to_socket_addrs().map(Vec::from_iter));
            (thread::Builder::new().name("ibcomm-lookup".to_owned()).spawn(look_up))
                .map_err(|cause| BootstrapError::io("start a thread to look the root up", cause))?;
            self.pending = Some(answer);
        }
        let answer = self.pending.as_ref().and_then(|answer| answer.try_recv().ok());
        if answer.is_some() {
            (self.pending, self.due) = (None, Instant::now() + self.pause);
            self.pause = LONGEST_PAUSE.min(self.pause * 2);
        }
        Ok(answer)
    }
}
