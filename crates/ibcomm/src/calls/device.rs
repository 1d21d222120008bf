//! The calls on device memory.

use ibcomm_staging::internal::RawStream;

use super::table::for_each_call;
use super::table::names::*;
use super::{Request, RequestError};
use crate::engine::Engine;
use crate::order::{ElementType, Operands};
use crate::{Communicator, DeviceMemory, DeviceMemoryMut, DeviceStream, OwnedDeviceMemory, Result};

/// A communicator and a stream, from [`Communicator::on`].
///
/// These are the communicator's own calls, in the same sequence, with the same results bit for
/// bit. Other ranks may pass host memory, or another kind of device, to the same call.
#[must_use]
pub struct OnDevice<'a, B> {
    engine: &'a mut Engine,
    stream: &'a dyn RawStream<B>,
}

impl Communicator {
    /// The same calls on device memory. Each starts after the work that is already on `stream`, and
    /// is done when its result is complete.
    pub fn on<'a, B>(&'a mut self, stream: &'a impl DeviceStream<B>) -> OnDevice<'a, B> {
        OnDevice { engine: &mut self.engine, stream }
    }
}

macro_rules! both_forms {
    (($($buffer:ident $Buffer:ident [$($mut:tt)?] $Access:ident),*) {
        $(#[$doc:meta])* $name:ident $start:ident $Bound:ident ($($argument:ident: $Type:ty),*)
        $task:expr
    }) => {
        $(#[$doc])*
        pub fn $name<T: $Bound>(
            &mut self,
            $($buffer: &$($mut)? (impl $Access<B, Element = T> + ?Sized),)*
            $($argument: $Type),*
        ) -> Result<()> {
            let operands = Operands::on_device(ElementType::of::<T>(), self.stream, [$($buffer.range()),*]);
            // SAFETY: the stream and the buffers are borrowed for the call, mutably if it writes.
            unsafe { self.engine.call($task, operands) }
        }

        #[doc = concat!("Starts [`", stringify!($name), "`](Self::", stringify!($name), ").")]
        #[allow(unused_parens, reason = "one buffer makes no tuple")]
        pub fn $start<T: $Bound, $($Buffer: $Access<B, Element = T> + OwnedDeviceMemory<B>),*>(
            &mut self, $($buffer: $Buffer,)* $($argument: $Type),*
        ) -> Result<Request<($($Buffer),*)>, RequestError<($($Buffer),*)>> {
            let operands = Operands::on_device(ElementType::of::<T>(), self.stream, [$($buffer.range()),*]);
            // SAFETY: the stream is borrowed, and the request keeps the buffers.
            Request::new(unsafe { self.engine.start($task, operands) }, ($($buffer),*))
        }
    };
}

impl<B> OnDevice<'_, B> {
    for_each_call!(both_forms);
}
