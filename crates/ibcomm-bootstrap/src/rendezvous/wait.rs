//! Waiting with a deadline and the caller's hook.

use std::time::{Duration, Instant};

use rustix::event::{PollFd, Timespec, poll};
use rustix::io::Errno;

use crate::BootstrapError;

const TICK: Duration = Duration::from_millis(1);

pub struct Waiter<'a> {
    deadline: Option<Instant>,
    hook: &'a mut dyn FnMut(),
    last_hook: Instant,
}

impl<'a> Waiter<'a> {
    pub fn new(deadline: Option<Instant>, hook: &'a mut dyn FnMut()) -> Self {
        Waiter { deadline, hook, last_hook: Instant::now() }
    }

    pub fn expired(&self) -> bool {
        self.deadline.is_some_and(|deadline| Instant::now() >= deadline)
    }

    /// Waits until a socket is ready, for a tick at most.
    pub fn poll(&mut self, sockets: &mut [PollFd]) -> Result<(), BootstrapError> {
        self.poll_for(sockets, TICK)
    }

    /// Sleeps for `time`, or until the deadline.
    pub fn pause(&mut self, time: Duration) -> Result<(), BootstrapError> {
        let end = Instant::now() + time;
        while let Some(left) = end.checked_duration_since(Instant::now())
            && !self.expired()
        {
            self.poll_for(&mut [], left.min(TICK))?;
        }
        Ok(())
    }

    fn poll_for(&mut self, sockets: &mut [PollFd], time: Duration) -> Result<(), BootstrapError> {
        match poll(sockets, Some(&Timespec { tv_sec: 0, tv_nsec: time.subsec_nanos().into() })) {
            Ok(_) | Err(Errno::INTR) => {}
            Err(cause) => return Err(BootstrapError::io("wait for the other ranks", cause)),
        }
        if self.last_hook.elapsed() >= TICK {
            (self.hook)();
            self.last_hook = Instant::now();
        }
        Ok(())
    }
}
