//! Non-blocking calls.

use std::pin::Pin;
use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Arc, Mutex, PoisonError};
use std::task::{Context, Poll, Wake, Waker};

use pyo3::prelude::*;
use pyo3::types::PyCapsule;

use crate::engine::Engine;
use crate::error::Result;
use crate::wait::{Turns, interruptibly, is_in_handler};

/// A call's arrays. Any thread may drop them, since pyo3 then leaves their release to the next
/// thread that enters this module with the GIL.
pub type Kept = Py<PyCapsule>;

struct State {
    running: Option<ibcomm::Request<Kept>>,
    outcome: ibcomm::Result<()>,
}

/// A call that goes on in the background, to its end even if this is dropped.
#[pyclass(frozen, module = "ibcomm._native")]
pub struct Request {
    state: Turns<State>,
    engine: Py<Engine>,
}

impl Request {
    pub fn new(running: ibcomm::Request<Kept>, engine: Py<Engine>) -> Self {
        Self { state: Turns::new(State { running: Some(running), outcome: Ok(()) }), engine }
    }
}

#[pymethods]
impl Request {
    fn test(&self, py: Python<'_>) -> bool {
        let has_ended = |state: &State| state.running.as_ref().is_none_or(ibcomm::Request::test);
        !is_in_handler() && py.detach(|| self.state.if_free().is_some_and(|it| has_ended(&it)))
    }

    fn wait(&self, py: Python<'_>) -> Result<()> {
        interruptibly(py, Some(&self.engine.get().abort), || {
            let mut state = self.state.take()?;
            if let Some(running) = state.running.take() {
                state.outcome = running.wait().map(drop).map_err(Into::into);
            }
            Ok(state.outcome.clone()?)
        })
    }

    /// Posts `key` to `endings` once the call has ended.
    fn watch(&self, py: Python<'_>, endings: &Endings, key: u64) -> Result<()> {
        let waker = Waker::from(Arc::new(Notice { to: endings.sender.clone(), key }));
        interruptibly(py, Some(&self.engine.get().abort), || {
            let mut state = self.state.take()?;
            if let Some(running) = &mut state.running {
                let polled = Pin::new(running).poll(&mut Context::from_waker(&waker));
                let Poll::Ready(outcome) = polled else { return Ok(()) };
                *state = State { running: None, outcome: outcome.map(drop).map_err(Into::into) };
            }
            waker.wake();
            Ok(())
        })
    }
}

struct Notice {
    to: Sender<u64>,
    key: u64,
}

impl Wake for Notice {
    fn wake(self: Arc<Self>) {
        let _ = self.to.send(self.key);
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
