//! Non-blocking calls on borrowed memory.

use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};
use std::panic::{self, AssertUnwindSafe};
use std::ptr::NonNull;

use ibcomm_staging::internal::RawStream;

use super::Request;
use super::table::for_each_call;
use super::table::names::*;
use crate::engine::Started;
use crate::order::{ElementType, Operands};
use crate::{Communicator, DeviceMemory, DeviceMemoryMut, DeviceStream, Error, Result};

/// Starts calls on memory that stays borrowed until the scope ends. It derefs to its communicator.
///
/// The requests that it returns need not be kept.
pub struct Scope<'comm, 'data> {
    comm: &'comm mut Communicator,
    started: Vec<Started>,
    /// Invariant, so that no borrow shorter than the scope passes for `'data`.
    data: PhantomData<&'data mut &'data ()>,
}

/// A scope and a stream, from [`Scope::on`].
#[must_use]
pub struct ScopeOnDevice<'a, 'comm, 'data, B> {
    scope: &'a mut Scope<'comm, 'data>,
    stream: &'a dyn RawStream<B>,
}

impl Communicator {
    /// Runs `body`, which may start calls on borrowed memory, and then waits for all of those.
    ///
    /// If `body` fails or panics with a call outstanding, the communicator fails on every rank:
    /// what that call needs from this rank might never be started.
    ///
    /// ```
    /// # let mut comm = ibcomm::Communicator::from_env()?;
    /// let (next, previous) = ((comm.rank() + 1) % comm.size(), (comm.rank() + comm.size() - 1) % comm.size());
    /// let (edge, mut ghost) = ([1.5; 64], [0.0; 64]);
    /// comm.scope(|scope| {
    ///     scope.start_recv(&mut ghost, previous)?;
    ///     scope.start_send(&edge, next)?;
    ///     // Compute here, while the messages travel.
    ///     Ok(())
    /// })?;
    /// assert_eq!(ghost, edge);
    /// # Ok::<(), ibcomm::Error>(())
    /// ```
    ///
    /// Memory must outlive the scope:
    ///
    /// ```compile_fail,E0597
    /// # let mut comm = ibcomm::Communicator::from_env().unwrap();
    /// comm.scope(|scope| {
    ///     let mut short_lived = [0];
    ///     scope.start_broadcast(&mut short_lived, 0).map(drop)
    /// });
    /// ```
    pub fn scope<'data, R>(
        &mut self,
        body: impl FnOnce(&mut Scope<'_, 'data>) -> Result<R>,
    ) -> Result<R> {
        let mut scope = Scope { comm: self, started: Vec::new(), data: PhantomData };
        let outcome = panic::catch_unwind(AssertUnwindSafe(|| body(&mut scope)));
        let cause = match &outcome {
            Ok(Ok(_)) => None,
            Ok(Err(error)) => Some(error.clone()),
            Err(_) => Some(Error::invalid("it panicked in a scope")),
        };
        let waited = Started::settle(&scope.started, cause);
        outcome
            .unwrap_or_else(|payload| panic::resume_unwind(payload))
            .and_then(|result| waited.map(|()| result))
    }
}

impl<'comm, 'data> Scope<'comm, 'data> {
    /// The same calls on device memory, each after the work that is already on `stream`.
    pub fn on<'a, B>(
        &'a mut self,
        stream: &'a impl DeviceStream<B>,
    ) -> ScopeOnDevice<'a, 'comm, 'data, B> {
        ScopeOnDevice { scope: self, stream }
    }

    /// # Safety
    ///
    /// As for the engine's `start`, with memory that is borrowed for `'data`.
    unsafe fn start(&mut self, task: Task<'_>, operands: Result<Operands>) -> Result<Request<()>> {
        if self.started.len() == self.started.capacity() {
            self.started.retain(|started| !matches!(started.outcome(), Some(Ok(()))));
            self.started.reserve(self.started.len() + 1);
        }
        // SAFETY: the scope ends within `'data`, and only after the call.
        let started = unsafe { self.comm.engine.start(task, operands) }?;
        self.started.push(started.clone());
        Ok(Request::new(Ok(started), ())?)
    }
}

macro_rules! on_host {
    (($($buffer:ident $Buffer:ident [$($mut:tt)?] $Access:ident),*) {
        $(#[$doc:meta])* $name:ident $start:ident $Bound:ident ($($argument:ident: $Type:ty),*)
        $task:expr
    }) => {
        #[doc = concat!("Starts [`", stringify!($name), "`](Communicator::", stringify!($name), ").")]
        pub fn $start<T: $Bound>(
            &mut self, $($buffer: &'data $($mut)? [T],)* $($argument: $Type),*
        ) -> Result<Request<()>> {
            let operands = Operands::on_host([$(NonNull::from($buffer).as_ptr().cast_const()),*]);
            // SAFETY: the buffers are borrowed for `'data`, mutably if the call writes them.
            unsafe { self.start($task, Ok(operands)) }
        }
    };
}

macro_rules! on_device {
    (($($buffer:ident $Buffer:ident [$($mut:tt)?] $Access:ident),*) {
        $(#[$doc:meta])* $name:ident $start:ident $Bound:ident ($($argument:ident: $Type:ty),*)
        $task:expr
    }) => {
        #[doc = concat!("Starts [`", stringify!($name), "`](Communicator::", stringify!($name), ").")]
        pub fn $start<T: $Bound>(
            &mut self,
            $($buffer: &'data $($mut)? (impl $Access<B, Element = T> + ?Sized),)*
            $($argument: $Type),*
        ) -> Result<Request<()>> {
            let operands = Operands::on_device(ElementType::of::<T>(), self.stream, [$($buffer.range()),*]);
            // SAFETY: the stream is borrowed, and the buffers are for `'data`.
            unsafe { self.scope.start($task, operands) }
        }
    };
}

impl<'data> Scope<'_, 'data> {
    for_each_call!(on_host);
}

impl<'data, B> ScopeOnDevice<'_, '_, 'data, B> {
    for_each_call!(on_device);
}

impl Deref for Scope<'_, '_> {
    type Target = Communicator;

    fn deref(&self) -> &Communicator {
        self.comm
    }
}

impl DerefMut for Scope<'_, '_> {
    fn deref_mut(&mut self) -> &mut Communicator {
        self.comm
    }
}
