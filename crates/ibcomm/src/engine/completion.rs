//! How the end of a call reaches whoever is interested in it.

use std::panic::{self, AssertUnwindSafe};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::task::{Poll, Waker};
use std::time::Duration;

use crate::Result;
use crate::sync::lock;

/// Who is told when a collective, a send or a receive ends.
#[derive(Clone)]
pub(super) enum Notice {
    /// The blocking call that has the engine to itself.
    Caller,
    Request(Arc<Completion>),
    Nobody,
}

/// The ends that have not been acted on.
pub(super) struct Notices {
    /// The parts of the blocking call that have yet to end, and its result so far.
    pub(super) caller_parts: usize,
    pub(super) caller_outcome: Result<()>,
    /// Wakers and destructors are the application's code, so these wait until no lock is held.
    pub(super) undelivered: Vec<(Arc<Completion>, Result<()>)>,
}

impl Notices {
    pub(super) fn new() -> Self {
        Self { caller_parts: 0, caller_outcome: Ok(()), undelivered: Vec::new() }
    }

    #[inline]
    pub(super) fn post(&mut self, notice: Notice, outcome: Result<()>) {
        match notice {
            Notice::Caller => {
                self.caller_parts -= 1;
                if outcome.is_err() {
                    self.caller_outcome = outcome;
                }
            }
            Notice::Request(completion) => self.undelivered.push((completion, outcome)),
            Notice::Nobody => {}
        }
    }
}

/// The state of a non-blocking call.
pub(super) struct Completion {
    state: Mutex<State>,
    has_ended: AtomicBool,
    ended: Condvar,
}

struct State {
    parts: usize,
    outcome: Result<()>,
    waker: Option<Waker>,
    sleepers: usize,
    /// What must live until the end.
    kept: Vec<Box<dyn Send>>,
}

impl State {
    fn outcome(&self) -> Option<Result<()>> {
        (self.parts == 0).then(|| self.outcome.clone())
    }
}

impl Completion {
    pub(super) fn new(parts: usize) -> Arc<Self> {
        let state = State { parts, outcome: Ok(()), waker: None, sleepers: 0, kept: Vec::new() };
        Arc::new(Self {
            state: Mutex::new(state),
            has_ended: AtomicBool::new(false),
            ended: Condvar::new(),
        })
    }

    /// Records all the ends, and then runs the application's wakers and destructors.
    pub(super) fn deliver(ends: Vec<(Arc<Self>, Result<()>)>) {
        let mut released = Vec::new();
        for (completion, outcome) in ends {
            let mut state = lock(&completion.state);
            state.parts -= 1;
            if outcome.is_err() {
                state.outcome = outcome;
            }
            completion.has_ended.store(state.parts == 0, Ordering::Release);
            if state.parts == 0 && state.sleepers > 0 {
                completion.ended.notify_all();
            }
            if state.parts == 0 && (state.waker.is_some() || !state.kept.is_empty()) {
                released.push((state.waker.take(), std::mem::take(&mut state.kept)));
            }
        }
        for (waker, kept) in released {
            // This thread may be in another call, which must not unwind while it is under way.
            let _ = panic::catch_unwind(AssertUnwindSafe(|| (drop(kept), waker.map(Waker::wake))));
        }
    }

    #[inline]
    pub(super) fn has_ended(&self) -> bool {
        self.has_ended.load(Ordering::Acquire)
    }

    pub(super) fn outcome(&self) -> Option<Result<()>> {
        self.has_ended().then(|| lock(&self.state).outcome())?
    }

    pub(super) fn poll(&self, waker: &Waker) -> Poll<Result<()>> {
        let waker = Some(waker.clone());
        let mut state = lock(&self.state);
        let (outcome, _earlier) = (state.outcome(), std::mem::replace(&mut state.waker, waker));
        drop(state);
        outcome.map_or(Poll::Pending, Poll::Ready)
    }

    /// Sleeps until the end, or for `limit`.
    pub(super) fn sleep(&self, limit: Duration) {
        let mut state = lock(&self.state);
        state.sleepers += 1;
        let slept = self.ended.wait_timeout_while(state, limit, |state| state.parts > 0);
        slept.unwrap_or_else(PoisonError::into_inner).0.sleepers -= 1;
    }

    pub(super) fn keep_until_the_end(&self, value: Box<dyn Send>) {
        let mut state = lock(&self.state);
        if state.parts > 0 {
            state.kept.push(value);
        }
    }
}
