//! Sharing a core between threads, while it has non-blocking calls.
//!
//! Whoever drives holds the lock, asleep too. Others knock, which wakes it and makes it let go.

use std::panic::{self, AssertUnwindSafe};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, Mutex, MutexGuard};
use std::task::{Poll, Waker};
use std::thread;
use std::time::Duration;

use super::completion::Completion;
use super::core::Core;
use super::progress::Roll;
use super::ranges::{self, Other};
use super::track::Pass;
use super::wait::{Backoff, Hooks};
use crate::control::Shared;
use crate::sync::{lock, try_lock};
use crate::{Error, Result};

/// How soon a waiting thread takes over from another that has stopped driving.
const HANDOVER: Duration = Duration::from_millis(1);
/// The most passes that a thread makes when it only looks in.
const PASSES_PER_GLANCE: usize = 4;

pub(super) struct Hub {
    /// Empty while the communicator holds the core itself.
    core: Mutex<Option<Box<Core>>>,
    knocking: AtomicUsize,
    /// Whether one of the application's threads is waiting, and so driving.
    has_driver: AtomicBool,
    pub(super) shared: Arc<Shared>,
    roll: Arc<Roll>,
    hooks: Hooks,
}

/// A thread's hold on the core. When it ends, finished calls are delivered, and the progress thread
/// is called to what is left.
pub(super) struct Visit<'a> {
    hub: &'a Arc<Hub>,
    guard: Option<MutexGuard<'a, Option<Box<Core>>>>,
    calls_progress: bool,
}

impl Hub {
    pub(super) fn new(shared: Arc<Shared>, roll: Arc<Roll>, hooks: Hooks) -> Arc<Self> {
        let (core, knocking, has_driver) = Default::default();
        Arc::new(Self { core, knocking, has_driver, shared, roll, hooks })
    }

    pub(super) fn is_wanted(&self) -> bool {
        self.knocking.load(SeqCst) > 0
    }

    pub(super) fn visit<'a>(self: &'a Arc<Self>) -> Visit<'a> {
        let guard = try_lock(&self.core).unwrap_or_else(|| {
            self.knocking.fetch_add(1, SeqCst);
            self.shared.alarm.ring();
            let guard = lock(&self.core);
            self.knocking.fetch_sub(1, SeqCst);
            guard
        });
        Visit { hub: self, guard: Some(guard), calls_progress: true }
    }

    /// A visit, unless another thread has the core or wants it. That one then calls the progress
    /// thread when it leaves.
    pub(super) fn try_visit<'a>(self: &'a Arc<Self>, calls_progress: bool) -> Option<Visit<'a>> {
        let guard = (!self.is_wanted()).then(|| try_lock(&self.core))??;
        Some(Visit { hub: self, guard: Some(guard), calls_progress })
    }

    fn wait(self: &Arc<Self>, completion: &Completion) {
        let mut backoff = Backoff::new(None);
        while !completion.has_ended() {
            // With an idle core the call has ended, and another thread is about to say so.
            if self.take_turn(&mut backoff, || completion.has_ended()) != Turn::Drove {
                completion.sleep(HANDOVER);
                self.hooks.call();
            }
        }
    }

    /// Returns once no call is outstanding.
    pub(super) fn drain(self: &Arc<Self>) {
        let mut backoff = Backoff::new(None);
        loop {
            match self.take_turn(&mut backoff, || false) {
                Turn::Idle => return,
                Turn::Drove => {}
                Turn::Taken => {
                    thread::sleep(HANDOVER);
                    self.hooks.call();
                }
            }
        }
    }

    /// Drives until a call ends, another thread wants the core, or it `is_enough`.
    fn take_turn(
        self: &Arc<Self>,
        backoff: &mut Backoff<'_>,
        is_enough: impl Fn() -> bool,
    ) -> Turn {
        struct Driving<'a>(&'a AtomicBool);
        impl Drop for Driving<'_> {
            fn drop(&mut self) {
                self.0.store(false, SeqCst);
            }
        }

        if self.has_driver.swap(true, SeqCst) {
            return Turn::Taken;
        }
        let _driving = Driving(&self.has_driver);
        let mut visit = self.visit();
        let Some(core) = visit.busy_core() else { return Turn::Idle };
        core.drive(backoff, |core| {
            !core.notices.undelivered.is_empty()
                || is_enough()
                || self.is_wanted()
                || core.is_idle()
        });
        drop(visit);
        while self.is_wanted() && !is_enough() {
            thread::yield_now();
        }
        Turn::Drove
    }
}

#[derive(PartialEq)]
enum Turn {
    Drove,
    /// Another of the application's threads is driving.
    Taken,
    Idle,
}

impl Visit<'_> {
    pub(super) fn slot(&mut self) -> &mut Option<Box<Core>> {
        self.guard.as_mut().expect("it is held until the visit ends")
    }

    pub(super) fn busy_core(&mut self) -> Option<&mut Core> {
        self.slot().as_deref_mut().filter(|core| !core.is_idle())
    }

    /// Does what can be done at once.
    pub(super) fn glance(&mut self) {
        for _ in 0..PASSES_PER_GLANCE {
            if self.busy_core().is_none_or(|core| core.advance() < Pass::Moved) {
                break;
            }
        }
    }
}

impl Drop for Visit<'_> {
    fn drop(&mut self) {
        let is_busy = self.busy_core().is_some();
        let ends = self.slot().as_mut().map(|core| std::mem::take(&mut core.notices.undelivered));
        self.guard = None;
        if is_busy && self.calls_progress {
            self.hub.roll.call(self.hub);
        }
        Completion::deliver(ends.unwrap_or_default());
    }
}

/// A non-blocking call, without its buffers.
#[derive(Clone)]
pub(crate) struct Started {
    pub(super) hub: Arc<Hub>,
    pub(super) completion: Arc<Completion>,
}

impl Started {
    /// In a forked child, every call has failed, and any lock may be held for good.
    fn is_inherited(&self) -> bool {
        self.hub.shared.origin.check().is_err()
    }

    fn has_ended(&self) -> bool {
        self.is_inherited() || self.completion.has_ended()
    }

    pub(crate) fn outcome(&self) -> Option<Result<()>> {
        self.hub
            .shared
            .origin
            .check()
            .map_or_else(|it| Some(Err(it)), |()| self.completion.outcome())
    }

    pub(crate) fn test(&self) -> bool {
        if !self.has_ended()
            && let Some(mut visit) = self.hub.try_visit(true)
        {
            visit.glance();
        }
        self.has_ended()
    }

    pub(crate) fn wait(&self) -> Result<()> {
        let _range = ranges::enter(Other::Wait);
        if !self.has_ended() {
            self.hub.wait(&self.completion);
        }
        self.outcome().expect("it has ended")
    }

    pub(crate) fn poll(&self, waker: &Waker) -> Poll<Result<()>> {
        self.hub.shared.origin.check()?;
        self.completion.poll(waker)
    }

    pub(crate) fn keep_until_the_end(&self, value: Box<dyn Send>) {
        if !self.is_inherited() {
            self.completion.keep_until_the_end(value);
        }
    }

    /// Returns or unwinds only when all of `calls` have ended, with the first error. A `cause` ends
    /// them by failing their communicator.
    pub(crate) fn settle(calls: &[Self], cause: Option<Error>) -> Result<()> {
        let (mut outcome, mut first_panic) = (Ok(()), None);
        for call in calls {
            while !call.has_ended()
                && let Err(payload) = panic::catch_unwind(AssertUnwindSafe(|| {
                    if let Some(cause) = &cause
                        && let Some(core) = call.hub.visit().busy_core()
                    {
                        core.give_up(cause.clone());
                    }
                    call.hub.wait(&call.completion);
                }))
            {
                first_panic.get_or_insert(payload);
            }
            outcome = outcome.and(call.outcome().expect("it has ended"));
        }
        first_panic.map_or(outcome, |payload| panic::resume_unwind(payload))
    }
}
