//! Non-blocking calls.

use std::pin::Pin;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::task::{Context, Poll, Wake, Waker};

use ibcomm::RequestError;
use pyo3::prelude::*;
use pyo3::types::PyCapsule;

use crate::engine::Engine;
use crate::error::{Failure, Result};
use crate::wait::{Turns, interruptibly, is_in_handler};

/// A call's arrays. Any thread may drop them, since pyo3 then leaves their release to the next
/// thread that enters this module with the GIL.
pub type Kept = Py<PyCapsule>;

struct State {
    running: Option<ibcomm::Request<Kept>>,
    /// There is none if a wait has panicked.
    outcome: Option<ibcomm::Result<()>>,
}

/// A call that goes on in the background, to its end even if this is dropped.
#[pyclass(frozen, module = "ibcomm._native")]
pub struct Request {
    state: Turns<State>,
    /// Once a thread has seen the end, `test` must say so even while another holds `state`.
    has_ended: AtomicBool,
    watchers: Arc<Watchers>,
    engine: Py<Engine>,
}

impl Request {
    pub fn new(running: ibcomm::Request<Kept>, engine: Py<Engine>) -> Self {
        let state = Turns::new(State { running: Some(running), outcome: None });
        Self { state, has_ended: AtomicBool::new(false), watchers: Arc::default(), engine }
    }

    fn end(&self, state: &mut State, outcome: std::result::Result<Kept, RequestError<Kept>>) {
        *state = State { running: None, outcome: Some(outcome.map(drop).map_err(Into::into)) };
        self.has_ended.store(true, Release);
        self.watchers.wake_by_ref();
    }
}

#[pymethods]
impl Request {
    fn test(&self, py: Python<'_>) -> bool {
        let look = || {
            let Some(state) = self.state.if_free() else { return };
            if state.running.as_ref().is_none_or(ibcomm::Request::test) {
                self.has_ended.store(true, Release);
            }
        };
        if !self.has_ended.load(Acquire) && !is_in_handler() {
            py.detach(look);
        }
        self.has_ended.load(Acquire)
    }

    fn wait(&self, py: Python<'_>) -> Result<()> {
        interruptibly(py, Some(&self.engine.get().abort), || {
            let mut state = self.state.take()?;
            if let Some(running) = state.running.take() {
                self.end(&mut state, running.wait());
            }
            Ok(state
                .outcome
                .clone()
                .ok_or_else(|| Failure::invalid("an earlier wait panicked"))??)
        })
    }

    /// Posts `key` to `endings` once the call has ended.
    fn watch(&self, py: Python<'_>, endings: &Endings, key: u64) -> Result<()> {
        let waker = Waker::from(self.watchers.clone());
        interruptibly(py, Some(&self.engine.get().abort), || {
            let mut state = self.state.take()?;
            self.watchers.list().push((endings.sender.clone(), key));
            let context = &mut Context::from_waker(&waker);
            match state.running.as_mut().map(|running| Pin::new(running).poll(context)) {
                Some(Poll::Pending) => {}
                Some(Poll::Ready(outcome)) => self.end(&mut state, outcome),
                None => waker.wake_by_ref(),
            }
            Ok(())
        })
    }
}

/// A request keeps one waker, but may belong to several of PyTorch's futures.
#[derive(Default)]
struct Watchers(Mutex<Vec<(Sender<u64>, u64)>>);

impl Watchers {
    fn list(&self) -> MutexGuard<'_, Vec<(Sender<u64>, u64)>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Wake for Watchers {
    fn wake(self: Arc<Self>) {
        for (endings, key) in self.list().drain(..) {
            let _ = endings.send(key);
        }
    }
}

/// The keys of watched requests that have ended, for a Python thread to act on.
#[pyclass(frozen, module = "ibcomm._native")]
pub struct Endings {
    sender: Sender<u64>,
    receiver: Mutex<Receiver<u64>>,
}

#[pymethods]
impl Endings {
    #[new]
    fn new() -> Self {
        let (sender, receiver) = mpsc::channel();
        Self { sender, receiver: Mutex::new(receiver) }
    }

    fn post(&self, key: u64) {
        let _ = self.sender.send(key);
    }

    fn next(&self, py: Python<'_>) -> u64 {
        let next = || self.receiver.lock().unwrap_or_else(PoisonError::into_inner).recv();
        py.detach(next).expect("this holds a sender")
    }
}
