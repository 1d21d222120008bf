//! A call as MPI describes it, and the same call on ibcomm.

use std::error::Error;
use std::ffi::{c_int, c_void};
use std::{ptr, slice};

use ibcomm::{Communicator, DataType, Element, Op};

use crate::elements::{Arithmetic, Elements};
use crate::mpi::{HEADER, Handle};

pub type Failure = Box<dyn Error>;

/// A call's arguments, unchecked.
#[derive(Clone, Copy)]
pub enum Call {
    Barrier,
    Reduction {
        send: *const c_void,
        receive: *mut c_void,
        datatype: Handle,
        op: Handle,
        spread: Spread,
    },
}

/// Who gets how much of a reduction's result.
#[derive(Clone, Copy)]
pub enum Spread {
    All {
        count: i64,
    },
    Root {
        count: i64,
        root: c_int,
    },
    Blocks {
        count: i64,
    },
    Parts {
        counts: *const c_int,
    },
    #[cfg(large_counts)]
    LargeParts {
        counts: *const i64,
    },
}

/// A rank's place in a communicator.
pub struct Place {
    pub rank: usize,
    pub size: usize,
    /// The lengths of the last uneven parts, kept so that a warm call allocates nothing.
    pub parts: Vec<usize>,
}

/// A call that ibcomm can serve.
pub enum Checked<'a> {
    Barrier,
    Reduction(Reduction<'a>),
}

pub struct Reduction<'a> {
    collective: Collective<'a>,
    element: DataType,
    op: Op,
    is_in_place: bool,
    input: *const c_void,
    input_len: usize,
    output: *mut c_void,
    output_len: usize,
    /// Where this rank's part begins in the whole result.
    offset: usize,
}

#[derive(Clone, Copy)]
enum Collective<'a> {
    Allreduce,
    Reduce(usize),
    ReduceScatter,
    ReduceScatterUneven(&'a [usize]),
}

impl Call {
    /// `None` leaves the call to the MPI. In a correct program all ranks get the same answer. Only
    /// a buffer that is no buffer can make one rank differ, and the MPI then refuses its call.
    ///
    /// # Safety
    /// An array of counts is null, or has one for each rank.
    #[inline]
    pub unsafe fn check<'a>(
        self,
        elements: &Elements,
        place: &'a mut Place,
    ) -> Option<Checked<'a>> {
        let Self::Reduction { send, receive, datatype, op, spread } = self else {
            return Some(Checked::Barrier);
        };
        let Arithmetic { element, width, op } = elements.arithmetic(datatype, op)?;
        let len = |count| len(count, width);
        let (rank, size) = (place.rank, place.size);
        let (collective, input_len, offset, output_len) = match spread {
            Spread::All { count } => (Collective::Allreduce, len(count)?, 0, len(count)?),
            Spread::Root { count, root } => {
                let root = usize::try_from(root).ok().filter(|&root| root < size)?;
                (root == rank || send != HEADER.in_place).then_some(())?;
                (
                    Collective::Reduce(root),
                    len(count)?,
                    0,
                    if root == rank { len(count)? } else { 0 },
                )
            }
            Spread::Blocks { count } => {
                let part = len(count)?;
                (Collective::ReduceScatter, part.checked_mul(size)?, part * rank, part)
            }
            // SAFETY: the caller's promise.
            Spread::Parts { counts } => unsafe { place.uneven(counts, width) }?,
            #[cfg(large_counts)]
            // SAFETY: the caller's promise.
            Spread::LargeParts { counts } => unsafe { place.uneven(counts, width) }?,
        };
        let is_in_place = send == HEADER.in_place;
        let input = if is_in_place { receive.cast_const() } else { send };
        let is_buffer = |address: *const c_void| !address.is_null() && address != HEADER.in_place;
        // An empty call stays with the MPI, where ranks get away with naming different types.
        let is_served = (1..=isize::MAX as usize / element.size()).contains(&input_len)
            && is_buffer(input)
            && (output_len == 0 || is_buffer(receive));
        is_served.then_some(Checked::Reduction(Reduction {
            collective,
            element,
            op,
            is_in_place,
            input,
            input_len,
            output: receive,
            output_len,
            offset,
        }))
    }
}

fn len(count: i64, width: usize) -> Option<usize> {
    usize::try_from(count).ok()?.checked_mul(width)
}

impl Place {
    /// The collective, the whole length, and the start and length of this rank's part.
    ///
    /// # Safety
    /// `counts` is null, or has one for each rank.
    unsafe fn uneven<C: Copy + Into<i64>>(
        &mut self,
        counts: *const C,
        width: usize,
    ) -> Option<(Collective<'_>, usize, usize, usize)> {
        (!counts.is_null()).then_some(())?;
        self.parts.clear();
        for rank in 0..self.size {
            // SAFETY: the caller's promise.
            self.parts.push(len(unsafe { counts.add(rank).read_unaligned() }.into(), width)?);
        }
        let whole = self.parts.iter().try_fold(0_usize, |sum, &part| sum.checked_add(part))?;
        let offset = self.parts[..self.rank].iter().sum();
        Some((Collective::ReduceScatterUneven(&self.parts), whole, offset, self.parts[self.rank]))
    }
}

impl Checked<'_> {
    /// # Safety
    /// The buffers are as MPI requires, and in host memory.
    #[inline]
    pub unsafe fn run(&self, comm: &mut Communicator) -> Result<(), Failure> {
        let Self::Reduction(reduction) = self else { return Ok(comm.barrier()?) };
        // SAFETY: the caller's promise.
        unsafe {
            match reduction.element {
                DataType::I8 => reduction.run::<i8>(comm),
                DataType::I16 => reduction.run::<i16>(comm),
                DataType::I32 => reduction.run::<i32>(comm),
                DataType::I64 => reduction.run::<i64>(comm),
                DataType::U8 => reduction.run::<u8>(comm),
                DataType::U16 => reduction.run::<u16>(comm),
                DataType::U32 => reduction.run::<u32>(comm),
                DataType::U64 => reduction.run::<u64>(comm),
                DataType::F32 => reduction.run::<f32>(comm),
                DataType::F64 => reduction.run::<f64>(comm),
                other => unreachable!("no MPI datatype is {other}"),
            }
        }
    }
}

impl Reduction<'_> {
    /// # Safety
    /// As for [`Checked::run`], and `T` is the element type.
    unsafe fn run<T: Element>(&self, comm: &mut Communicator) -> Result<(), Failure> {
        let input = self.input.cast::<T>();
        let output =
            if self.output_len == 0 { ptr::dangling_mut() } else { self.output.cast::<T>() };
        let overlaps = !self.is_in_place
            && input < output.wrapping_add(self.output_len).cast_const()
            && output.cast_const() < input.wrapping_add(self.input_len);
        // SAFETY: the caller's promise. Slices are made only of aligned buffers that lie apart.
        unsafe {
            if overlaps || !input.is_aligned() || !output.is_aligned() {
                self.through_a_copy::<T>(comm)?;
            } else if self.is_in_place {
                let data = slice::from_raw_parts_mut(self.output.cast::<T>(), self.input_len);
                self.in_place(comm, data)?;
                if self.offset > 0 {
                    // MPI wants each rank's part at the start.
                    data.copy_within(self.offset..self.offset + self.output_len, 0);
                }
            } else {
                let output = slice::from_raw_parts_mut(output, self.output_len);
                self.apart(comm, slice::from_raw_parts(input, self.input_len), output)?;
            }
        }
        Ok(())
    }

    /// Other ranks can't know that this one's buffers are awkward, so it must still serve the call.
    ///
    /// # Safety
    /// As for [`run`](Self::run).
    #[cold]
    unsafe fn through_a_copy<T: Element>(&self, comm: &mut Communicator) -> Result<(), Failure> {
        let mut copy = bytemuck::try_zeroed_vec::<T>(self.input_len)
            .map_err(|()| "no memory for a copy of a misaligned or overlapping buffer")?;
        let bytes = bytemuck::cast_slice_mut::<T, u8>(&mut copy);
        // SAFETY: the input has that many bytes.
        bytes.copy_from_slice(unsafe { slice::from_raw_parts(self.input.cast(), bytes.len()) });
        self.in_place(comm, &mut copy)?;
        let part = bytemuck::cast_slice::<T, u8>(&copy[self.offset..][..self.output_len]);
        // SAFETY: the output has room for that many bytes.
        unsafe { ptr::copy_nonoverlapping(part.as_ptr(), self.output.cast(), part.len()) };
        Ok(())
    }

    #[inline]
    fn apart<T: Element>(
        &self,
        comm: &mut Communicator,
        input: &[T],
        output: &mut [T],
    ) -> ibcomm::Result<()> {
        match self.collective {
            Collective::Allreduce => comm.allreduce(input, output, self.op),
            Collective::Reduce(root) => comm.reduce(input, output, self.op, root),
            Collective::ReduceScatter => comm.reduce_scatter(input, output, self.op),
            Collective::ReduceScatterUneven(parts) => {
                comm.reduce_scatter_uneven(input, output, parts, self.op)
            }
        }
    }

    #[inline]
    fn in_place<T: Element>(&self, comm: &mut Communicator, data: &mut [T]) -> ibcomm::Result<()> {
        match self.collective {
            Collective::Allreduce => comm.allreduce_in_place(data, self.op),
            Collective::Reduce(root) => comm.reduce_in_place(data, self.op, root),
            Collective::ReduceScatter => comm.reduce_scatter_in_place(data, self.op),
            Collective::ReduceScatterUneven(parts) => {
                comm.reduce_scatter_uneven_in_place(data, parts, self.op)
            }
        }
    }
}
