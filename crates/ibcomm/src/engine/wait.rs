//! Waiting: spin briefly, then yield, then sleep. Meanwhile, call the hooks and heed the control
//! thread, and ask the peers what they are doing if it takes long.

use std::time::{Duration, Instant};
use std::{hint, thread};

use ibcomm_bootstrap::WaitHook;
use ibcomm_transport::Link;
use ibcomm_transport::internal::Exchange;
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use super::diagnosis::{Waiting, judge};
use super::drive::Fault;
use super::peers::Tidings;
use crate::control::{Control, Shared};

/// The clock is read once in this many idle passes. A pass that moves data counts for more.
const PASSES_PER_LOOK: u32 = 64;
const WEIGHT_OF_PROGRESS: u32 = 8;

const SPIN_FOR: Duration = Duration::from_micros(20);
const YIELD_FOR: Duration = Duration::from_millis(2);
const HOOK_PERIOD: Duration = Duration::from_millis(1);
const LONGEST_SLEEP: Duration = Duration::from_millis(10);
const POLLING_SLEEP: Duration = Duration::from_micros(50);

const FIRST_INQUIRY: Duration = Duration::from_millis(100);
const LONGEST_INQUIRY_GAP: Duration = Duration::from_secs(1);
const PEERS_PER_INQUIRY: usize = 8;

/// What waits need that outlasts a call.
pub(super) struct Patience {
    pub(super) hooks: Vec<WaitHook>,
    pub(super) timeout: Option<Duration>,
    /// Whether a peer may need this very CPU, so that spinning would only delay it.
    pub(super) is_crowded: bool,
    pub(super) is_dropping: bool,
    pub(super) hooks_called: Instant,
}

impl Patience {
    pub(super) fn call_hooks(&mut self, now: Instant) {
        if !self.hooks.is_empty() && now - self.hooks_called >= HOOK_PERIOD {
            self.hooks_called = now;
            self.hooks.iter_mut().for_each(|hook| hook());
        }
    }

    /// Sleeps until one of `fds` or the control thread has something, or for a short while.
    pub(super) fn sleep<'a>(&self, shared: &'a Shared, mut fds: Vec<PollFd<'a>>, must_poll: bool) {
        let limit = match self.hooks.is_empty() {
            _ if must_poll => POLLING_SLEEP,
            true => LONGEST_SLEEP,
            false => HOOK_PERIOD,
        };
        fds.push(PollFd::new(&shared.alarm, PollFlags::IN));
        // A signal only makes the sleep shorter.
        let _ = poll(&mut fds, Some(&Timespec { tv_sec: 0, tv_nsec: limit.subsec_nanos().into() }));
        if fds.last().is_some_and(|alarm| !alarm.revents().is_empty()) {
            shared.silence_alarm();
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Phase {
    Spinning,
    Yielding,
    /// The links will wake this rank. It sleeps if one more pass finds nothing.
    Armed,
}

/// A stretch of time without progress.
struct Stall {
    since: Instant,
    next_inquiry: Duration,
}

/// The waits of one call.
pub(super) struct Waiter<'a> {
    control: &'a Control,
    patience: &'a mut Patience,
    tidings: &'a mut Tidings,
    waiting: Waiting<'a>,
    phase: Phase,
    passes: u32,
    stall: Option<Stall>,
    inquiries: usize,
}

impl<'a> Waiter<'a> {
    #[inline]
    pub(super) fn new(
        control: &'a Control,
        patience: &'a mut Patience,
        tidings: &'a mut Tidings,
        waiting: Waiting<'a>,
    ) -> Self {
        let phase = if patience.is_crowded { Phase::Yielding } else { Phase::Spinning };
        Self { control, patience, tidings, waiting, phase, passes: 0, stall: None, inquiries: 0 }
    }

    #[inline]
    pub(super) fn moved(&mut self, exchange: &mut Exchange<'_>) -> Result<(), Fault> {
        self.finished(exchange)?;
        self.phase = if self.patience.is_crowded { Phase::Yielding } else { Phase::Spinning };
        self.stall = None;
        self.passes += WEIGHT_OF_PROGRESS;
        if self.passes >= PASSES_PER_LOOK {
            self.look_around()?;
        }
        Ok(())
    }

    #[inline]
    pub(super) fn finished(&mut self, exchange: &mut Exchange<'_>) -> Result<(), Fault> {
        if self.phase == Phase::Armed { self.disarm(exchange) } else { Ok(()) }
    }

    #[inline]
    pub(super) fn stalled(
        &mut self,
        exchange: &mut Exchange<'_>,
        must_poll: bool,
    ) -> Result<(), Fault> {
        self.passes += 1;
        if self.phase == Phase::Spinning && self.passes < PASSES_PER_LOOK {
            hint::spin_loop();
            return Ok(());
        }
        self.wait(exchange, must_poll)
    }

    #[inline(never)]
    fn wait(&mut self, exchange: &mut Exchange<'_>, must_poll: bool) -> Result<(), Fault> {
        match self.phase {
            Phase::Spinning => {}
            Phase::Yielding => thread::yield_now(),
            Phase::Armed => {
                let mut fds = Vec::new();
                let links =
                    self.waiting.peers.iter().filter_map(|&peer| exchange.links[peer].as_deref());
                links.for_each(|link| Link::interest(link, &mut fds));
                self.patience.sleep(&self.control.shared, fds, must_poll);
                self.disarm(exchange)?;
            }
        }
        let waited = self.keep_watch()?;
        if waited >= YIELD_FOR {
            self.phase = Phase::Armed;
            self.waiting.peers.iter().try_for_each(|&peer| exchange.on(peer, |link| link.arm()))?;
        } else if waited >= SPIN_FOR {
            self.phase = Phase::Yielding;
        }
        Ok(())
    }

    #[cold]
    fn disarm(&mut self, exchange: &mut Exchange<'_>) -> Result<(), Fault> {
        self.phase = Phase::Yielding;
        Ok(self
            .waiting
            .peers
            .iter()
            .try_for_each(|&peer| exchange.on(peer, |link| link.disarm()))?)
    }

    fn look_around(&mut self) -> Result<Instant, Fault> {
        self.passes = 0;
        self.control.shared.check()?;
        let now = Instant::now();
        self.patience.call_hooks(now);
        Ok(now)
    }

    /// Ends the wait if it is hopeless, and otherwise says how long it has lasted.
    fn keep_watch(&mut self) -> Result<Duration, Fault> {
        let now = self.look_around()?;
        let stall = self.stall.get_or_insert(Stall { since: now, next_inquiry: FIRST_INQUIRY });
        let waited = now - stall.since;
        if waited >= stall.next_inquiry {
            stall.next_inquiry = waited + waited.min(LONGEST_INQUIRY_GAP);
            let peers = self.waiting.peers;
            for _ in 0..peers.len().min(PEERS_PER_INQUIRY) {
                self.control.inquire(peers[self.inquiries % peers.len()], self.waiting.number());
                self.inquiries += 1;
            }
        }
        if waited >= YIELD_FOR {
            self.tidings.collect(&self.control.shared);
            for &peer in self.waiting.peers {
                self.tidings
                    .status(peer)
                    .map_or(Ok(()), |status| judge(&self.waiting, peer, status))?;
            }
        }
        match self.patience.timeout {
            Some(timeout) if waited >= timeout => Err(Fault::Late),
            _ => Ok(waited),
        }
    }
}
