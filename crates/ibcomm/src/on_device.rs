//! The calls on device memory.

use ibcomm_staging::internal::{Buffers, DevicePtr, RawMemory, RawStream};

use crate::call::{Call, Operation};
use crate::communicator::unequal_lengths;
use crate::engine::Engine;
use crate::{DeviceMemory, DeviceMemoryMut, Element, Error, Op, Result};

/// A communicator and a stream, from [`Communicator::on`](crate::Communicator::on).
///
/// These are the communicator's own calls, in the same sequence, with the same results bit for
/// bit. Other ranks may pass host memory, or another kind of device, to the same call.
#[must_use]
pub struct OnDevice<'a, B> {
    engine: &'a mut Engine,
    stream: &'a dyn RawStream<B>,
}

impl<'a, B> OnDevice<'a, B> {
    pub(crate) fn new(engine: &'a mut Engine, stream: &'a dyn RawStream<B>) -> Self {
        Self { engine, stream }
    }

    /// See [`Communicator::allreduce`](crate::Communicator::allreduce).
    pub fn allreduce<T: Element>(
        &mut self,
        input: &(impl DeviceMemory<B, Element = T> + ?Sized),
        output: &mut (impl DeviceMemoryMut<B, Element = T> + ?Sized),
        op: Op,
    ) -> Result<()> {
        self.run(|bytes| Call::allreduce::<T>(op, bytes), input, output)
    }

    /// See [`Communicator::allreduce_in_place`](crate::Communicator::allreduce_in_place).
    pub fn allreduce_in_place<T: Element>(
        &mut self,
        data: &mut (impl DeviceMemoryMut<B, Element = T> + ?Sized),
        op: Op,
    ) -> Result<()> {
        self.run(|bytes| Call::allreduce::<T>(op, bytes), data, data)
    }

    /// See [`Communicator::broadcast`](crate::Communicator::broadcast).
    pub fn broadcast<M: DeviceMemoryMut<B> + ?Sized>(
        &mut self,
        data: &mut M,
        root: usize,
    ) -> Result<()> {
        self.run(
            |bytes| Call::moving::<M::Element>(Operation::Broadcast { root }, bytes),
            data,
            data,
        )
    }

    /// See [`Communicator::send`](crate::Communicator::send).
    pub fn send<M: DeviceMemory<B> + ?Sized>(&mut self, data: &M, to: usize) -> Result<()> {
        self.run(|bytes| Call::moving::<M::Element>(Operation::Send { to }, bytes), data, data)
    }

    /// See [`Communicator::recv`](crate::Communicator::recv).
    pub fn recv<M: DeviceMemoryMut<B> + ?Sized>(
        &mut self,
        data: &mut M,
        from: usize,
    ) -> Result<()> {
        self.run(|bytes| Call::moving::<M::Element>(Operation::Receive { from }, bytes), data, data)
    }

    /// `output` must be borrowed mutably by the caller, unless the call is a send.
    fn run(
        &mut self,
        call: impl Fn(usize) -> Call,
        input: &(impl RawMemory<B> + ?Sized),
        output: &(impl RawMemory<B> + ?Sized),
    ) -> Result<()> {
        let element = call(0).data_type.map_or(1, |data_type| data_type.size());
        let checked = (|| {
            let (input, output) = (input.range()?, output.range()?);
            check_ranges(input, output, element)?;
            Ok((self.stream.device()?, input.0, output.0, input.1))
        })();
        let (device, input, output, bytes) =
            checked.map_err(|error| self.engine.refuse(call(0), error))?;
        let buffers = Buffers { stream: self.stream.handle(), input, output };
        // SAFETY: the stream and both ranges are borrowed for the call, and hold its bytes.
        unsafe { self.engine.run_on_device(call(bytes), &device, buffers) }
    }
}

/// Raw pointers and handles can name what Rust's borrows would have ruled out.
fn check_ranges(
    input: (DevicePtr, usize),
    output: (DevicePtr, usize),
    element: usize,
) -> Result<()> {
    let ((input, bytes), (output, output_bytes)) = (input, output);
    let distance = input.offset.abs_diff(output.offset);
    if bytes != output_bytes {
        Err(unequal_lengths(bytes / element, output_bytes / element))
    } else if input.object == output.object && (1..bytes as u64).contains(&distance) {
        Err(Error::invalid("the input and the output overlap, but are not the same"))
    } else if bytes > 0 && (input.offset | output.offset) % element as u64 != 0 {
        Err(Error::invalid(format_args!(
            "the device memory is not aligned to its elements of {element} bytes"
        )))
    } else {
        Ok(())
    }
}
