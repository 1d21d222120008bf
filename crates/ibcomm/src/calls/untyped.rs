//! Every call in one form, with its type known only at run time. Bindings are built on it.

mod settings;

use std::fmt;

#[cfg(feature = "_log")]
pub use self::settings::builder_with;
pub use self::settings::{refusing, set};
use super::{Request, RequestError};
pub use crate::call::Operation;
pub use crate::order::{Address, Counts, Task};
use crate::order::{ElementType, Operands};
use crate::{Communicator, DataType, DeviceMemory, DeviceStream, Error, ErrorKind, Result};

/// An error of a binding's own.
#[cold]
pub fn error(kind: ErrorKind, message: impl fmt::Display) -> Error {
    Error::new(kind, message)
}

/// A call's input and output. If they are the same range, the call is in place. With no data type,
/// the elements are bytes that cannot be reduced.
///
/// Arrays that are refused fail the call that gets them, which still counts as a call.
pub struct Arrays(Result<Operands>);

impl Arrays {
    /// For a call that is to fail with `error`, unless the communicator has failed already.
    pub fn failing(error: Error) -> Self {
        Self(Err(error))
    }

    /// Host memory. An empty range may be null.
    #[inline]
    pub fn on_host(data_type: Option<DataType>, input: *const [u8], output: *const [u8]) -> Self {
        Self(Operands::at_addresses(ElementType::known_as(data_type), [input, output]))
    }

    /// Device memory, of whatever type it is viewed as. The call follows the work on `stream`.
    pub fn on_device<B>(
        data_type: Option<DataType>,
        stream: &impl DeviceStream<B>,
        input: &impl DeviceMemory<B>,
        output: &impl DeviceMemory<B>,
    ) -> Self {
        let (element, ranges) = (ElementType::known_as(data_type), [input.range(), output.range()]);
        Self(Operands::on_device(element, stream, ranges))
    }

    #[inline]
    fn for_task(self, task: Task<'_>) -> Result<Operands> {
        let reduces = matches!(task, Task::Collective(operation, _) if operation.op().is_some());
        self.0.and_then(|operands| match reduces && operands.element.content.0.is_none() {
            true => Err(Error::invalid("plain bytes cannot be reduced")),
            false => Ok(operands),
        })
    }
}

/// Makes a blocking call. `task` must not be a split or a close.
///
/// # Safety
///
/// The arrays, and their stream, must be valid and left alone until this returns: readable, and
/// the output writable too if the task writes it.
#[inline]
pub unsafe fn call(comm: &mut Communicator, task: Task<'_>, arrays: Arrays) -> Result<()> {
    // SAFETY: the same contract.
    unsafe { comm.engine.call(task, arrays.for_task(task)) }
}

/// Starts a call. The request holds `kept` until the call has ended.
///
/// # Safety
///
/// As for [`call`], but the arrays must stay so until `kept` is given back or dropped.
pub unsafe fn start<K: Send + 'static>(
    comm: &mut Communicator,
    task: Task<'_>,
    arrays: Arrays,
    kept: K,
) -> Result<Request<K>, RequestError<K>> {
    // SAFETY: the same contract, since the request keeps `kept`.
    Request::new(unsafe { comm.engine.start(task, arrays.for_task(task)) }, kept)
}

#[cfg(test)]
mod tests {
    use std::ptr;

    use super::*;

    #[test]
    fn memory_that_would_be_misread_is_refused() {
        let words = [0_u32; 8];
        let at = |start: usize, len| {
            ptr::slice_from_raw_parts(words.as_ptr().cast::<u8>().wrapping_add(start), len)
        };
        let check = |input, output| {
            let operands = Arrays::on_host(Some(DataType::U32), input, output).0;
            operands.map(|it| it.in_place).map_err(|error| error.to_string())
        };
        let null = |len| ptr::slice_from_raw_parts(ptr::null(), len);
        assert_eq!(check(at(0, 16), at(16, 16)), Ok(false));
        assert_eq!(check(at(0, 16), at(0, 16)), Ok(true));
        assert_eq!(check(at(0, 16), null(0)), Ok(false));
        for (input, output, word) in [
            (at(0, 16), at(12, 16), "overlap"),
            (at(0, 16), at(0, 8), "overlap"),
            (at(0, 16), null(16), "null"),
            (at(1, 4), at(16, 4), "aligned"),
            (at(0, 6), at(16, 6), "whole"),
            (at(0, usize::MAX - 3), at(0, usize::MAX - 3), "too long"),
        ] {
            assert!(check(input, output).unwrap_err().contains(word), "{word}");
        }
        let bytes = Arrays::on_host(None, at(0, 4), at(0, 4));
        assert!(bytes.for_task(Task::even(Operation::Allreduce(crate::Op::Sum))).is_err());
    }
}
