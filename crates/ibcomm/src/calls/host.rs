//! The calls on host memory.

use std::ptr;

use super::table::for_each_call;
use super::table::names::*;
use super::{OwnedBuffer, Request, RequestError};
use crate::order::Operands;
use crate::{Communicator, Result};

macro_rules! blocking {
    (($($buffer:ident $Buffer:ident [$($mut:tt)?] $Access:ident),*) {
        $(#[$doc:meta])* $name:ident $start:ident $Bound:ident ($($argument:ident: $Type:ty),*)
        $task:expr
    }) => {
        $(#[$doc])*
        #[inline]
        pub fn $name<T: $Bound>(
            &mut self, $($buffer: &$($mut)? [T],)* $($argument: $Type),*
        ) -> Result<()> {
            let operands = Operands::on_host([$(ptr::NonNull::from($buffer).as_ptr().cast_const()),*]);
            // SAFETY: the buffers are borrowed for the call, mutably if it writes them, and any
            // bytes are a valid `T`.
            unsafe { self.engine.call($task, Ok(operands)) }
        }
    };
}

macro_rules! owning {
    (($($buffer:ident $Buffer:ident [$($mut:tt)?] $Access:ident),*) {
        $(#[$doc:meta])* $name:ident $start:ident $Bound:ident ($($argument:ident: $Type:ty),*)
        $task:expr
    }) => {
        #[doc = concat!("Starts [`", stringify!($name), "`](Self::", stringify!($name), ").")]
        #[allow(unused_parens, reason = "one buffer makes no tuple")]
        pub fn $start<T: $Bound, $($Buffer: OwnedBuffer<Element = T>),*>(
            &mut self, $(mut $buffer: $Buffer,)* $($argument: $Type),*
        ) -> Result<Request<($($Buffer),*)>, RequestError<($($Buffer),*)>> {
            let operands = Operands::on_host([$(ptr::from_mut($buffer.elements()).cast_const()),*]);
            // SAFETY: the request keeps the buffers, whose elements stay where they are.
            Request::new(unsafe { self.engine.start($task, Ok(operands)) }, ($($buffer),*))
        }
    };
}

/// # Blocking calls
///
/// Each returns when this rank's part is done. A collective runs after those started before it.
impl Communicator {
    for_each_call!(blocking);

    /// Returns once every rank has called it.
    pub fn barrier(&mut self) -> Result<()> {
        // SAFETY: the call has no bytes.
        unsafe { self.engine.call(Task::even(Barrier), Ok(Operands::none())) }
    }
}

/// # Non-blocking calls
///
/// Each takes its buffers, and returns a [`Request`] that gives them back. The call goes on in the
/// background. Collectives run in the order in which they were started, and other ranks may make the
/// same calls blocking. For borrowed slices, see [`scope`](Self::scope).
impl Communicator {
    for_each_call!(owning);

    /// Starts a [`barrier`](Self::barrier).
    pub fn start_barrier(&mut self) -> Result<Request<()>> {
        // SAFETY: the call has no bytes.
        let started = unsafe { self.engine.start(Task::even(Barrier), Ok(Operands::none())) };
        Ok(Request::new(started, ())?)
    }
}
