//! The same calls on each kind of memory. Data starts off any vector's alignment, between guards.

use ibcomm::{Communicator, Element, Op, Result};

use crate::data::assert_same_bits;

#[derive(Clone, Copy, Debug)]
pub enum Call {
    Allreduce(Op),
    AllreduceInPlace(Op),
    Broadcast(usize),
    Send(usize),
    Recv(usize),
}

pub trait Memory {
    /// Makes `call` on the part `range` of copies of both slices, and copies both back.
    fn make<T: Element>(
        &self,
        comm: &mut Communicator,
        call: Call,
        buffers: [&mut [T]; 2],
        range: std::ops::Range<usize>,
    ) -> Result<()>;

    /// The result of `call` on `data`, having checked that nothing else was written.
    fn try_call<T: Element>(
        &self,
        comm: &mut Communicator,
        call: Call,
        data: &[T],
    ) -> Result<Vec<T>> {
        let guard = bytemuck::pod_read_unaligned(&[0xa5; 8][..size_of::<T>()]);
        let before = (data.len() + comm.rank()) % 3;
        let range = before..before + data.len();
        let guarded = |data: &[T]| [&vec![guard; before], data, &[guard; 16]].concat();
        let (mut input, mut output) = (guarded(data), guarded(data));
        if let Call::Allreduce(_) = call {
            output.fill(guard);
        }
        self.make(comm, call, [&mut input, &mut output], range.clone())?;
        assert_same_bits(&input, &guarded(data), "the input");
        assert_same_bits(&output, &guarded(&output[range.clone()]), "the guards");
        Ok(output[range].to_vec())
    }

    fn call<T: Element>(&self, comm: &mut Communicator, call: Call, data: &[T]) -> Vec<T> {
        self.try_call(comm, call, data).unwrap()
    }
}

/// Makes a [`Call`] through a communicator, or through the same methods of its device side.
macro_rules! dispatch {
    ($comm:expr, $call:expr, $input:expr, $output:expr) => {
        match $call {
            $crate::memory::Call::Allreduce(op) => $comm.allreduce($input, $output, op),
            $crate::memory::Call::AllreduceInPlace(op) => $comm.allreduce_in_place($output, op),
            $crate::memory::Call::Broadcast(root) => $comm.broadcast($output, root),
            $crate::memory::Call::Send(to) => $comm.send($input, to),
            $crate::memory::Call::Recv(from) => $comm.recv($output, from),
        }
    };
}
#[cfg(any(feature = "cuda", feature = "opencl"))]
pub(crate) use dispatch;

#[derive(Clone, Copy, Debug)]
pub enum Host {
    Slices,
    Buffers,
    /// Slices on even ranks, and buffers on odd ones.
    Either,
}

impl Memory for Host {
    fn make<T: Element>(
        &self,
        comm: &mut Communicator,
        call: Call,
        [input, output]: [&mut [T]; 2],
        range: std::ops::Range<usize>,
    ) -> Result<()> {
        if matches!((self, comm.rank() % 2), (Self::Slices, _) | (Self::Either, 0)) {
            return dispatch!(comm, call, &input[range.clone()], &mut output[range]);
        }
        let (mut from, mut to) = (comm.alloc(input.len())?, comm.alloc(output.len())?);
        from.copy_from_slice(input);
        to.copy_from_slice(output);
        dispatch!(comm, call, &from[range.clone()], &mut to[range])?;
        input.copy_from_slice(&from);
        output.copy_from_slice(&to);
        Ok(())
    }
}
