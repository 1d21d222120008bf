//! Waiting with a deadline and the caller's hook.

use std::time::{Duration, Instant};

use rustix::event::{PollFd, Timespec, poll};
use rustix::io::Errno;

use super::fault::Fault;
use crate::BootstrapError;

const TICK: Duration = Duration::from_millis(1);
const BEATS_PER_LIVENESS: u32 = 8;
/// When a rank that can't join first says so in the log.
pub const WARN_AFTER: Duration = Duration::from_secs(10);

pub struct Waiter<'a> {
    deadline: Option<Instant>,
    pub liveness: Option<Duration>,
    hook: &'a mut dyn FnMut(),
    last_hook: Instant,
    last_lap: Instant,
}

impl<'a> Waiter<'a> {
    pub fn new(
        deadline: Option<Instant>,
        liveness: Option<Duration>,
        hook: &'a mut dyn FnMut(),
    ) -> Self {
        Waiter { deadline, liveness, hook, last_hook: Instant::now(), last_lap: Instant::now() }
    }

    /// How often this rank wants to hear from the other end. Ranks may still differ in that.
    pub fn heartbeat_ms(&self) -> Option<u32> {
        self.liveness
            .map(|limit| (limit / BEATS_PER_LIVENESS).as_millis().try_into().unwrap_or(u32::MAX))
    }

    /// The time since the last lap. A long one counts only in part, so a job that is suspended as
    /// a whole survives.
    pub fn lap(&mut self) -> Duration {
        let lap = std::mem::replace(&mut self.last_lap, Instant::now()).elapsed();
        lap.min(self.liveness.unwrap_or_default() / BEATS_PER_LIVENESS)
    }

    /// Fails if `rank` has been silent for longer than the liveness limit.
    pub fn tolerate(&self, rank: usize, silence: Duration) -> Result<(), Fault> {
        match self.liveness.filter(|&limit| silence > limit) {
            Some(limit) => Err(Fault::peer(
                rank,
                format_args!("has not answered for {limit:?} (IBCOMM_LIVENESS)"),
            )),
            None => Ok(()),
        }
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
