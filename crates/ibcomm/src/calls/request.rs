//! A call that has been started, and the buffers that it holds.

use std::fmt;
use std::pin::Pin;
use std::task::{Context, Poll};

use bytemuck::Pod;

use crate::engine::Started;
use crate::{Buffer, Error, Result};

/// Host memory that a non-blocking call can own.
///
/// # Safety
///
/// The slice from [`elements`](Self::elements) must stay valid, at the same address, when the value
/// is moved or leaked, and nothing else may use it, until the value is next borrowed or dropped.
pub unsafe trait OwnedBuffer: Send + 'static {
    /// The type of its elements.
    type Element: Pod;

    /// Its elements.
    fn elements(&mut self) -> &mut [Self::Element];
}

// SAFETY: the elements are on the heap, and are the vector's alone.
unsafe impl<T: Pod + Send> OwnedBuffer for Vec<T> {
    type Element = T;

    fn elements(&mut self) -> &mut [T] {
        self
    }
}

// SAFETY: the elements are in the pool, and are the buffer's alone.
unsafe impl<T: Pod + Send> OwnedBuffer for Buffer<T> {
    type Element = T;

    fn elements(&mut self) -> &mut [T] {
        self
    }
}

/// A call that goes on in the background. It holds the call's buffers, `B`: one, or an input and an
/// output.
///
/// It is a [`Future`] on any executor, and any thread may wait for it. If it is dropped, the call
/// still runs to its end, and the buffers are dropped then. If it is forgotten, they leak.
///
/// ```
/// # use ibcomm::{Communicator, Op};
/// # let mut comm = Communicator::from_env()?;
/// let request = comm.start_allreduce_in_place(vec![1.0_f32; 1000], Op::Sum)?;
/// // Compute here.
/// let sums = request.wait()?;
/// assert_eq!(sums[0], comm.size() as f32);
/// # Ok::<(), ibcomm::Error>(())
/// ```
pub struct Request<B: Send + 'static> {
    started: Started,
    /// Until they are given back.
    buffers: Option<B>,
}

impl<B: Send + 'static> Request<B> {
    pub(super) fn new(started: Result<Started>, buffers: B) -> Result<Self, RequestError<B>> {
        match started {
            Ok(started) => Ok(Self { started, buffers: Some(buffers) }),
            Err(error) => Err(RequestError { error, buffers }),
        }
    }

    /// Whether the call has ended, so that [`wait`](Self::wait) would return at once.
    pub fn test(&self) -> bool {
        self.started.test()
    }

    /// Waits for the call to end, and gives its buffers back, with an error too.
    pub fn wait(mut self) -> Result<B, RequestError<B>> {
        let outcome = self.started.wait();
        self.give_back(outcome)
    }

    fn give_back(&mut self, outcome: Result<()>) -> Result<B, RequestError<B>> {
        let buffers = self.buffers.take().expect("a request is not polled after it has ended");
        match outcome {
            Ok(()) => Ok(buffers),
            Err(error) => Err(RequestError { error, buffers }),
        }
    }
}

// The buffers are never pinned.
impl<B: Send + 'static> Unpin for Request<B> {}

impl<B: Send + 'static> Future for Request<B> {
    type Output = Result<B, RequestError<B>>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        self.started.poll(context.waker()).map(|outcome| self.give_back(outcome))
    }
}

impl<B: Send + 'static> Drop for Request<B> {
    fn drop(&mut self) {
        if let Some(buffers) = self.buffers.take() {
            self.started.keep_until_the_end(Box::new(buffers));
        }
    }
}

impl<B: Send + 'static> fmt::Debug for Request<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Request").field("outcome", &self.started.outcome()).finish_non_exhaustive()
    }
}

/// Why a non-blocking call was refused or failed, and its buffers. `?` makes an [`Error`] of it.
#[derive(thiserror::Error)]
#[error("{error}")]
#[non_exhaustive]
pub struct RequestError<B> {
    /// What went wrong.
    pub error: Error,
    /// The call's buffers, which nothing else uses any more.
    pub buffers: B,
}

impl<B> From<RequestError<B>> for Error {
    fn from(failed: RequestError<B>) -> Self {
        failed.error
    }
}

impl<B> fmt::Debug for RequestError<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.error.fmt(f)
    }
}
