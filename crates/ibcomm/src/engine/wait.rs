//! Waiting: spin briefly, then yield, then sleep. Meanwhile, call the hooks and heed the control
//! thread, and ask the peers what they are doing if it takes long.

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};
use std::{hint, thread};

use ibcomm_bootstrap::WaitHook;
use ibcomm_transport::internal::{FIRST_SLEEP, PeerFault};
use ibcomm_transport::{Link, LinkError};
use rustix::event::{Timespec, poll};

use super::core::Core;
use super::diagnosis::{Waiting, judge};
use super::fault::{Fault, Topic};
use super::mail::Needs;
use super::track::Pass;
use crate::Error;
use crate::bell::Bell;
use crate::control::{Channel, Shared, Stall};
use crate::startup::Job;
use crate::sync::{lock, try_lock};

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

/// The builder's hooks, which all communicators that are made from one share.
#[derive(Clone)]
pub(super) struct Hooks(Option<Arc<Mutex<Vec<WaitHook>>>>);

impl Hooks {
    pub(super) fn new(hooks: Vec<WaitHook>) -> Self {
        Self((!hooks.is_empty()).then(|| Arc::new(Mutex::new(hooks))))
    }

    /// Calls them, unless another thread is doing so.
    pub(super) fn call(&self) {
        if let Some(mut hooks) = self.0.as_deref().and_then(try_lock) {
            hooks.iter_mut().for_each(|hook| hook());
        }
    }
}

/// What a communicator remembers of its waits, whichever thread does them.
pub(super) struct Patience {
    hooks: Hooks,
    hooks_called: Instant,
    pub(super) timeout: Option<Duration>,
    pub(super) is_dropping: bool,
    /// Whether a peer may need this very CPU, so that spinning would only delay it.
    is_crowded: bool,
    /// When progress was first seen to have stopped, and how long after that to ask around next.
    stall: Option<(Instant, Duration)>,
    inquiries: usize,
    /// How this communicator's latest idle pass went. Others on the same thread may differ.
    pub(super) idle_pass: Pass,
    /// The number of a collective that has been waited for, and when it was last asked about.
    awaited: Option<(u64, Instant)>,
    /// Where the stall has been made known, if it has.
    notice_board: Option<Arc<Shared>>,
}

impl Patience {
    pub(super) fn new(job: &Job, hooks: Hooks) -> Self {
        Self {
            hooks,
            hooks_called: Instant::now(),
            timeout: job.settings.timeout,
            is_dropping: false,
            is_crowded: job.is_crowded,
            stall: None,
            inquiries: 0,
            idle_pass: Pass::Stalled,
            awaited: None,
            notice_board: None,
        }
    }

    #[inline]
    pub(super) fn note_progress(&mut self) {
        if self.stall.take().is_some()
            && let Some(shared) = self.notice_board.take()
        {
            *lock(&shared.stall) = None;
        }
    }

    /// Whether it is time to ask about collective `number`. Messages that keep moving beside it
    /// must not hide that it never will.
    fn is_lingering(&mut self, number: u64, now: Instant) -> bool {
        let asked = self.awaited.filter(|&(known, _)| known == number).map(|(_, asked)| asked);
        let is_due = asked.is_some_and(|asked| now - asked >= LONGEST_INQUIRY_GAP);
        self.awaited = Some((number, asked.filter(|_| !is_due).unwrap_or(now)));
        is_due
    }
}

/// How one thread paces its passes.
pub(super) struct Backoff<'a> {
    /// The progress thread's bell. That thread calls no hook, and sleeps instead of yielding: a
    /// sleeper takes the CPU back from a computation at once, and a yielder only after its slice.
    bell: Option<&'a Bell>,
    passes: u32,
    is_yielding: bool,
    stalled_since: Option<Instant>,
}

impl<'a> Backoff<'a> {
    #[inline]
    pub(super) fn new(bell: Option<&'a Bell>) -> Self {
        Self { bell, passes: 0, is_yielding: false, stalled_since: None }
    }

    /// Call after each pass over `cores`, of which there is at least one, while there is work left.
    #[inline]
    pub(super) fn after(&mut self, pass: Pass, cores: &mut [&mut Core]) {
        if pass >= Pass::Moved {
            (self.is_yielding, self.stalled_since) = (false, None);
            self.passes += WEIGHT_OF_PROGRESS;
            if self.passes >= PASSES_PER_LOOK {
                self.look_around(cores);
            }
        } else if self.passes < PASSES_PER_LOOK
            && !self.is_yielding
            && !cores[0].patience.is_crowded
        {
            self.passes += 1;
            // A pause takes longer than a pass, so it is kept for waits that are not brief.
            if self.stalled_since.is_some() {
                hint::spin_loop();
            }
        } else {
            self.wait(cores);
        }
    }

    fn look_around(&mut self, cores: &mut [&mut Core]) -> Instant {
        self.passes = 0;
        let now = Instant::now();
        for core in cores {
            if let Err(error) = core.control.shared.check() {
                core.give_up(error);
            } else if self.bell.is_none() && now - core.patience.hooks_called >= HOOK_PERIOD {
                core.patience.hooks_called = now;
                core.guarded(|core| core.patience.hooks.call());
            }
        }
        now
    }

    #[inline(never)]
    fn wait(&mut self, cores: &mut [&mut Core]) {
        let now = self.look_around(cores);
        for core in &mut *cores {
            if let Err((topic, fault)) = core.keep_watch(now) {
                core.fail(topic, fault);
            }
        }
        let waited = now - *self.stalled_since.get_or_insert(now);
        self.is_yielding = waited >= SPIN_FOR;
        if waited >= if self.bell.is_some() { SPIN_FOR } else { YIELD_FOR } {
            self.sleep(cores);
        } else if self.is_yielding || cores[0].patience.is_crowded {
            thread::yield_now();
        }
    }

    /// Sleeps until a link, a control thread or the bell has something, or for a short while.
    fn sleep(&mut self, cores: &mut [&mut Core]) {
        let armed: Vec<_> = cores.iter().map(|core| core.links_in_use()).collect();
        for (core, armed) in cores.iter_mut().zip(&armed) {
            core.on_links(armed, |link| link.arm());
        }
        let has_hooks = self.bell.is_none() && cores[0].patience.hooks.0.is_some();
        for limit in [FIRST_SLEEP, if has_hooks { HOOK_PERIOD } else { LONGEST_SLEEP }] {
            let advance =
                |it: &mut &mut Core| if it.is_idle() { Pass::Moved } else { it.advance() };
            let pass = cores.iter_mut().map(advance).fold(Pass::Stalled, Pass::max);
            if pass >= Pass::Moved {
                (self.is_yielding, self.stalled_since) = (false, None);
                break;
            }
            // A device cannot end a sleep, so naps are a small share of the wait so far.
            let nap = self.stalled_since.map_or(Duration::ZERO, |since| since.elapsed() / 64);
            let limit = if pass == Pass::Polling { nap.clamp(POLLING_SLEEP, limit) } else { limit };
            if !self.doze(cores, &armed, limit) {
                break;
            }
        }
        for (core, armed) in cores.iter_mut().zip(&armed) {
            core.on_links(armed, |link| link.disarm());
        }
    }

    /// Returns whether nothing happened within `limit`.
    fn doze(&self, cores: &[&mut Core], armed: &[Vec<(Channel, usize)>], limit: Duration) -> bool {
        let bells = cores.iter().map(|core| &core.control.shared.alarm).chain(self.bell);
        let mut fds: Vec<_> = bells.clone().map(Bell::interest).collect();
        for (core, armed) in cores.iter().zip(armed) {
            let links = armed.iter().filter_map(|&(channel, peer)| core.peers.link(channel, peer));
            links.for_each(|link| link.interest(&mut fds));
        }
        // A signal only makes the sleep shorter.
        let limit = Timespec { tv_sec: 0, tv_nsec: limit.subsec_nanos().into() };
        let woken = poll(&mut fds, Some(&limit));
        // A ring may come after its news has been taken, and would then end every sleep.
        let rung = bells.zip(&fds).filter(|(_, polled)| !polled.revents().is_empty());
        rung.for_each(|(bell, _)| bell.silence());
        woken == Ok(0)
    }
}

impl Core {
    /// Drives on the caller's thread until `is_enough`, which it must be when the core is idle.
    #[inline]
    pub(super) fn drive(&mut self, backoff: &mut Backoff<'_>, is_enough: impl Fn(&Self) -> bool) {
        while !is_enough(self) {
            let pass = self.advance();
            if is_enough(self) {
                break;
            }
            backoff.after(pass, &mut [self]);
        }
    }

    fn links_in_use(&self) -> Vec<(Channel, usize)> {
        let collective =
            self.current.iter().flat_map(|it| it.route.program.cached.schedule.peers());
        let mail = self.correspondents.iter().map(|&peer| (Channel::PointToPoint, peer));
        collective.map(|&peer| (Channel::Collective, peer)).chain(mail).collect()
    }

    fn on_links(
        &mut self,
        links: &[(Channel, usize)],
        action: impl Fn(&mut dyn Link) -> Result<(), LinkError>,
    ) {
        for &(channel, peer) in links {
            let topic =
                if channel == Channel::Collective { Topic::Collective } else { Topic::Mail(peer) };
            if let Some(Err(why)) = self.peers.links(channel)[peer].as_mut().map(|link| action(&mut **link))
                // A link that nothing needs any more shows its fault to the next call that does.
                && self.links_in_use().contains(&(channel, peer))
            {
                self.fail(topic, PeerFault::Link(peer, why).into());
            }
        }
    }

    /// Fails if a wait is hopeless, or has reached its limit.
    fn keep_watch(&mut self, now: Instant) -> Result<(), (Topic, Fault)> {
        let pass = self.patience.idle_pass;
        let number = self.current.as_ref().map(|current| current.stamp.0[0]);
        let is_lingering = number.is_some_and(|number| self.patience.is_lingering(number, now));
        let (since, next_inquiry) = self.patience.stall.get_or_insert((now, FIRST_INQUIRY));
        let waited = now - *since;
        if waited < YIELD_FOR && !is_lingering {
            return Ok(());
        }
        let should_inquire = waited >= *next_inquiry;
        if should_inquire {
            *next_inquiry = waited + waited.min(LONGEST_INQUIRY_GAP);
        }
        self.peers.collect(&self.control.shared);
        self.note_closing();
        let waits: Vec<_> = self.topics().filter_map(|t| Some((t, self.waiting(t)?))).collect();
        let peers =
            waits.iter().flat_map(|wait| wait.1.peers().iter().map(move |&peer| (wait, peer)));
        let rank = self.control.shared.job.rank;
        for ((topic, waiting), peer) in peers.clone() {
            let verdict = match self.peers.status(peer) {
                Some(status) => judge(&self.control.shared.recorder, waiting, peer, status),
                None if peer == rank && pass == Pass::Stalled => self.judge_self(waiting),
                None => Ok(()),
            };
            verdict.map_err(|fault| (*topic, fault))?;
        }
        let others = peers.clone().filter(|&(_, peer)| peer != rank);
        let is_hidden = is_lingering && waited < FIRST_INQUIRY;
        if (should_inquire || is_hidden)
            && let count @ 1.. = others.clone().count()
        {
            let turn = others.cycle().skip(self.patience.inquiries % count);
            for ((_, waiting), peer) in turn.take(count.min(PEERS_PER_INQUIRY)) {
                self.control.inquire(peer, waiting.number());
                self.patience.inquiries += 1;
            }
        }
        let is_late = self.patience.timeout.is_some_and(|timeout| waited >= timeout);
        let Some((topic, first)) = waits.first().filter(|_| should_inquire || is_late) else {
            return Ok(());
        };
        let number = |waiting: &Waiting| Some(waiting.number()).filter(|&number| number > 0);
        let stall = Stall {
            call: first.describe(),
            needs: peers.map(|((_, waiting), peer)| (peer, number(waiting))).collect(),
            is_for_device: pass == Pass::Polling,
        };
        *lock(&self.patience.notice_board.insert(self.control.shared.clone()).stall) =
            Some(stall.clone());
        if is_late { Err((*topic, Fault::Late(stall))) } else { Ok(()) }
    }

    /// While a blocking call or a close has the communicator, nobody can post the other end.
    fn judge_self(&self, waiting: &Waiting) -> Result<(), Fault> {
        let is_unmatched =
            !matches!(waiting, Waiting::Mail(_, Needs { send: None, receive: None }));
        let is_closing = self.control.shared.is_closing() && !self.patience.is_dropping;
        if is_unmatched && (self.notices.caller_parts > 0 || is_closing) {
            let what = waiting.describe();
            return Err(Error::invalid(format_args!("{what} waits for this rank itself")).into());
        }
        Ok(())
    }

    /// Lets peers know, once this rank is closing, that it will receive nothing more.
    pub(super) fn note_closing(&self) {
        let is_receiving =
            |&peer: &usize| self.mailboxes[peer].as_ref().is_some_and(|m| m.is_receiving());
        if self.control.shared.is_closing() && !self.correspondents.iter().any(is_receiving) {
            self.control.shared.stop_receiving();
        }
    }
}
