//! A communicator that Python's threads share.

use ibcomm::internal::untyped::{self, Arrays, Task};
use ibcomm::{AbortHandle, Communicator};
use pyo3::prelude::*;
use pyo3::types::PyCapsule;

use crate::bootstrap::Foreign;
use crate::call::{self, Argument, Call};
use crate::error::{Failure, Result};
use crate::memory::{Memory, Word};
use crate::request::Request;
use crate::wait::{self, Turns, interruptibly, is_in_handler};

/// One rank's end of a job.
#[pyclass(frozen, weakref, module = "ibcomm._native")]
pub struct Engine {
    /// Until it is closed or shrunk.
    comm: Turns<Option<Communicator>>,
    pub abort: AbortHandle,
    #[pyo3(get)]
    rank: usize,
    #[pyo3(get)]
    size: usize,
    #[pyo3(get)]
    local_rank: usize,
}

fn closed() -> Failure {
    Failure::invalid("the communicator is closed")
}

impl Engine {
    fn around(comm: Communicator) -> Self {
        let (rank, size, local_rank) = (comm.rank(), comm.size(), comm.local_rank());
        Self { abort: comm.abort_handle(), comm: Turns::new(Some(comm)), rank, size, local_rank }
    }

    #[inline]
    fn with<T: Send>(
        &self,
        py: Python<'_>,
        work: impl FnOnce(&mut Communicator) -> Result<T> + Send,
    ) -> Result<T> {
        interruptibly(py, Some(&self.abort), || {
            work(self.comm.take()?.as_mut().ok_or_else(closed)?)
        })
    }

    /// Uses up the number of a collective whose arguments were refused, and returns what to raise.
    #[cold]
    fn refusal(&self, py: Python<'_>, task: Task<'_>, failure: Failure) -> Failure {
        let Failure::Error(error) = &failure else { return failure };
        // SAFETY: there are no arrays.
        let count =
            |comm: &mut _| unsafe { untyped::call(comm, task, Arrays::failing(error.clone())) };
        // A communicator that has failed gives its first error instead.
        self.with(py, |comm| Ok(count(comm)?)).err().unwrap_or(failure)
    }

    #[inline]
    fn read(&self, py: Python<'_>, name: &str, arguments: [Argument<'_, '_>; 5]) -> Result<Call> {
        Call::read(name, arguments, self.rank)
            .map_err(|failure| self.refusal(py, call::stand_in_for(name), failure))
    }
}

#[pymethods]
impl Engine {
    /// Meets the other ranks: through `bootstrap`, or else as the launcher's variables say.
    #[new]
    #[pyo3(signature = (settings, bootstrap=None))]
    fn new(
        py: Python<'_>,
        settings: Vec<(String, String)>,
        bootstrap: Option<Bound<'_, PyAny>>,
    ) -> Result<Self> {
        let bootstrap = bootstrap.map(Foreign::new).transpose()?;
        let raised = bootstrap.as_ref().map(|bootstrap| bootstrap.raised.clone());
        let built = interruptibly(py, None, || {
            let settings = settings.iter().map(|(name, text)| (&name[..], &text[..]));
            let builder = untyped::builder_with(settings).wait_hook(wait::hook);
            Ok(bootstrap.into_iter().fold(builder, ibcomm::Builder::bootstrap).build()?)
        });
        match raised.as_ref().and_then(|raised| raised.get()) {
            Some(raised) => Err(raised.clone_ref(py).into()),
            None => built.map(Self::around),
        }
    }

    /// Makes the blocking call `name`. See [`Call::read`] for the arguments.
    #[pyo3(signature = (name, input=None, output=None, first=None, second=None, third=None, /))]
    #[expect(clippy::too_many_arguments, reason = "Python passes them without a tuple")]
    fn call<'py>(
        &self,
        py: Python<'py>,
        name: &str,
        input: Argument<'_, 'py>,
        output: Argument<'_, 'py>,
        first: Argument<'_, 'py>,
        second: Argument<'_, 'py>,
        third: Argument<'_, 'py>,
    ) -> Result<()> {
        let call = self.read(py, name, [input, output, first, second, third])?;
        // SAFETY: `call` keeps the arrays exported, and has checked that the output may be written.
        self.with(py, |comm| Ok(unsafe { untyped::call(comm, call.task(), call.arrays()) }?))
    }

    /// Starts the call `name`.
    #[pyo3(signature = (name, input=None, output=None, first=None, second=None, third=None, /))]
    fn start<'py>(
        this: Bound<'py, Self>,
        name: &str,
        input: Argument<'_, 'py>,
        output: Argument<'_, 'py>,
        first: Argument<'_, 'py>,
        second: Argument<'_, 'py>,
        third: Argument<'_, 'py>,
    ) -> Result<Request> {
        let (py, engine) = (this.py(), this.get());
        let mut call = engine.read(py, name, [input, output, first, second, third])?;
        let exports = PyCapsule::new_with_value(py, std::mem::take(&mut call.exports), c"exports")?;
        let kept = exports.clone().unbind();
        let running = engine.with(py, |comm| {
            // SAFETY: as in `call`, and the request keeps the exports.
            let started = unsafe { untyped::start(comm, call.task(), call.arrays(), kept) };
            started.map_err(|failed| failed.error.into())
        })?;
        Ok(Request::new(running, this.unbind()))
    }

    /// Counts a collective that the caller has refused, and raises.
    fn refuse(&self, py: Python<'_>, name: &str, why: &str) -> Result<()> {
        Err(self.refusal(py, call::stand_in_for(name), Failure::invalid(why)))
    }

    fn alloc(&self, py: Python<'_>, bytes: usize) -> Result<Memory> {
        self.with(py, |comm| Ok(Memory::new(comm.alloc(bytes.div_ceil(size_of::<Word>()))?)))
    }

    fn link_to(&self, py: Python<'_>, peer: Argument<'_, '_>) -> Result<Option<String>> {
        let peer = call::number("the peer", peer)?;
        self.with(py, |comm| Ok(comm.link_to(peer).map(|link| link.to_string())))
    }

    fn split(
        &self,
        py: Python<'_>,
        color: Argument<'_, '_>,
        key: Argument<'_, '_>,
    ) -> Result<Self> {
        let read = || Ok((call::number("the color", color)?, call::number("the key", key)?));
        let (color, key) =
            read().map_err(|failure| self.refusal(py, call::stand_in_for("split"), failure))?;
        self.with(py, |comm| Ok(Self::around(comm.split(color, key)?)))
    }

    fn abort(&self, reason: Option<&str>) {
        match reason {
            Some(reason) => self.abort.abort_because(reason),
            None => self.abort.abort(),
        }
    }

    fn shrink(&self, py: Python<'_>) -> Result<(Self, Vec<usize>)> {
        interruptibly(py, Some(&self.abort), || {
            let mut turn = self.comm.take()?;
            // A shrink forgets earlier aborts, so it would ignore one from the wait for this turn.
            let comm = turn.take_if(|_| !wait::is_interrupted()).ok_or_else(closed)?;
            drop(turn);
            Ok(comm.shrink().map(|(comm, survivors)| (Self::around(comm), survivors))?)
        })
    }

    fn close(&self, py: Python<'_>) -> Result<()> {
        if is_in_handler() {
            self.abort.abort_because("a signal handler closed the communicator during a call");
            return Ok(());
        }
        interruptibly(py, Some(&self.abort), || {
            let comm = self.comm.take()?.take();
            Ok(comm.map_or(Ok(()), Communicator::close)?)
        })
    }

    /// Closes silently, and soon: a call that another thread is in is aborted. Returns
    /// whether all calls have ended, which they can't under a signal handler that interrupts one.
    fn release(&self, py: Python<'_>) -> bool {
        if is_in_handler() || self.comm.if_free().is_none() {
            self.abort.abort_because("the communicator was closed during a call");
        }
        if !is_in_handler() {
            py.detach(|| drop(self.comm.take().map(|mut comm| comm.take())));
        }
        !is_in_handler()
    }
}

impl Drop for Engine {
    fn drop(&mut self) {
        if let Some(comm) = self.comm.if_free().and_then(|mut comm| comm.take()) {
            Python::try_attach(|py| py.detach(|| drop(comm)));
        }
    }
}
