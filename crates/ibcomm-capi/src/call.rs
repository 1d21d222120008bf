//! From a call's arguments to what the library takes. C passes counts, and the library lengths.

use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;
use std::{ptr, slice};

use ibcomm::internal::untyped::{self, Arrays, Counts, Operation, Task};
use ibcomm::{Communicator, Error, Result};

use crate::arguments::{invalid, natural, null, place_for};
use crate::cuda::Stream;
use crate::elements::{self, ibcomm_data_type_t, ibcomm_op_t};
use crate::handle::ibcomm_communicator_t;
use crate::request::ibcomm_request_t;
use crate::result::{guard, ibcomm_result_t};

/// The elements in each rank's part.
#[derive(Clone, Copy)]
pub enum Parts {
    Even(usize),
    Uneven(*const usize),
}

/// A call's arguments but for its buffers, in the header's order and as yet unchecked.
#[derive(Clone, Copy)]
pub enum Shape {
    Allreduce(usize, MaybeUninit<ibcomm_op_t>),
    Reduce(usize, MaybeUninit<ibcomm_op_t>, c_int),
    ReduceScatter(Parts, MaybeUninit<ibcomm_op_t>),
    Broadcast(usize, c_int),
    Allgather(Parts),
    Alltoall(usize),
    AlltoallUneven(*const usize, *const usize),
    Gather(Parts, c_int),
    Scatter(Parts, c_int),
    Barrier,
    /// The count and the peer of the send and of the receive, and their tag.
    Messages(Option<(usize, c_int)>, Option<(usize, c_int)>, u32),
}

pub struct Call {
    shape: Shape,
    /// The input and the output.
    buffers: [*const c_void; 2],
    data_type: MaybeUninit<ibcomm_data_type_t>,
}

impl Shape {
    #[inline]
    pub fn of(
        self,
        input: *const c_void,
        output: *const c_void,
        data_type: MaybeUninit<ibcomm_data_type_t>,
    ) -> Call {
        Call { shape: self, buffers: [input, output], data_type }
    }

    /// The task, and the elements in this rank's input and output. A total that overflows
    /// saturates, and is then refused for its length.
    ///
    /// # Safety
    ///
    /// Counts must be null, or one for each rank and left alone during `'a`.
    #[inline]
    unsafe fn read<'a>(self, rank: usize, size: usize) -> Result<(Task<'a>, [usize; 2])> {
        let list = |name, counts: *const usize| match counts.is_null() {
            true => Err(null(name)),
            // SAFETY: the same contract.
            false => Ok(unsafe { slice::from_raw_parts(counts, size) }),
        };
        let total = |counts: &[usize]| counts.iter().copied().fold(0, usize::saturating_add);
        let own_and_all = |parts| -> Result<_> {
            Ok(match parts {
                Parts::Even(count) => (Counts::Even, count, count.saturating_mul(size)),
                Parts::Uneven(counts) => {
                    let counts = list("counts", counts)?;
                    (Counts::Uneven(counts), counts[rank], total(counts))
                }
            })
        };
        // SAFETY: it is an argument of C's.
        let op = |op| unsafe { elements::op(op) };
        let root = |root| natural("root", root);
        let only_at = |root: c_int, len| if usize::try_from(root) == Ok(rank) { len } else { 0 };

        let (operation, counts, lens) = match self {
            Self::Allreduce(count, how) => {
                (Operation::Allreduce(op(how)?), Counts::Even, [count; 2])
            }
            Self::Reduce(count, how, at) => {
                (Operation::Reduce(op(how)?, root(at)?), Counts::Even, [count, only_at(at, count)])
            }
            Self::ReduceScatter(parts, how) => {
                let (counts, own, all) = own_and_all(parts)?;
                (Operation::ReduceScatter(op(how)?), counts, [all, own])
            }
            Self::Broadcast(count, at) => {
                (Operation::Broadcast(root(at)?), Counts::Even, [count; 2])
            }
            Self::Allgather(parts) => {
                let (counts, own, all) = own_and_all(parts)?;
                (Operation::Allgather, counts, [own, all])
            }
            Self::Alltoall(count) => {
                (Operation::Alltoall, Counts::Even, [count.saturating_mul(size); 2])
            }
            Self::AlltoallUneven(sent, received) => {
                let (sent, received) = (list("send_counts", sent)?, list("recv_counts", received)?);
                (Operation::Alltoall, Counts::Pairs(sent, received), [total(sent), total(received)])
            }
            Self::Gather(parts, at) => {
                let (counts, own, all) = own_and_all(parts)?;
                (Operation::Gather(root(at)?), counts, [own, only_at(at, all)])
            }
            Self::Scatter(parts, at) => {
                let (counts, own, all) = own_and_all(parts)?;
                (Operation::Scatter(root(at)?), counts, [only_at(at, all), own])
            }
            Self::Barrier => (Operation::Barrier, Counts::Even, [0; 2]),
            Self::Messages(send, receive, tag) => {
                let address = |name, end: Option<(usize, c_int)>| {
                    end.map(|(_, peer)| natural(name, peer).map(|peer| (peer, tag))).transpose()
                };
                let task = Task::messages(address("to", send)?, address("from", receive)?);
                return Ok((task, [send, receive].map(|end| end.map_or(0, |(count, _)| count))));
            }
        };
        Ok((Task::Collective(operation, counts), lens))
    }

    /// A message has no number to use up.
    fn refuse(self, comm: &mut Communicator, why: Error) -> Result<()> {
        match self {
            Self::Messages(..) => refuse(comm, Task::messages(None, None), why),
            _ => refuse_collective(comm, why),
        }
    }
}

impl Call {
    pub const BARRIER: Self = Self {
        shape: Shape::Barrier,
        buffers: [ptr::null(); 2],
        data_type: MaybeUninit::new(ibcomm_data_type_t::IBCOMM_BYTE),
    };

    /// # Safety
    ///
    /// The crate's contract must hold for the arguments and the stream.
    #[inline]
    unsafe fn read(&self, comm: &Communicator, on: Option<Stream>) -> Result<(Task<'_>, Arrays)> {
        // SAFETY: the same contract.
        let (data_type, (task, mut lens)) = unsafe {
            (elements::data_type(self.data_type)?, self.shape.read(comm.rank(), comm.size())?)
        };
        let [input, output] = self.buffers;
        if input == output && !lens.contains(&0) {
            lens = [lens[0].max(lens[1]); 2];
        }
        let width = data_type.map_or(1, |known| known.size());
        let range = |name, start: *const c_void, len: usize| match len.checked_mul(width) {
            Some(1..) if start.is_null() => {
                Err(invalid(format_args!("the {name} is NULL, but must have {len} elements")))
            }
            Some(bytes) if bytes <= isize::MAX as usize => {
                Ok(ptr::slice_from_raw_parts(start.cast::<u8>(), bytes))
            }
            _ => Err(invalid(format_args!(
                "the {name} would be larger than any memory; is a count negative?"
            ))),
        };
        let names = if input == output { ["buffer"; 2] } else { ["input", "output"] };
        let ranges = [range(names[0], input, lens[0])?, range(names[1], output, lens[1])?];
        let arrays = match on.filter(|_| !matches!(self.shape, Shape::Barrier)) {
            // SAFETY: the same contract.
            Some(stream) => unsafe { stream.arrays(data_type, ranges) }?,
            None => Arrays::on_host(data_type, ranges[0], ranges[1]),
        };
        Ok((task, arrays))
    }

    /// Makes the call, and waits for it.
    ///
    /// # Safety
    ///
    /// The crate's contract must hold for `comm` and the arguments.
    #[inline]
    pub unsafe fn run(self, comm: *mut ibcomm_communicator_t) -> ibcomm_result_t {
        // SAFETY: the same contract.
        guard(|| unsafe {
            let handle = ibcomm_communicator_t::at(comm)?;
            handle.with(|comm| match self.read(comm, handle.stream) {
                Ok((task, arrays)) => untyped::call(comm, task, arrays),
                Err(why) => self.shape.refuse(comm, why),
            })
        })
    }

    /// Starts the call.
    ///
    /// # Safety
    ///
    /// As for [`run`](Self::run), and the buffers must stay valid until the request has ended.
    pub unsafe fn start(
        self,
        comm: *mut ibcomm_communicator_t,
        request: *mut *mut ibcomm_request_t,
    ) -> ibcomm_result_t {
        // SAFETY: the same contract.
        guard(|| unsafe {
            let place = place_for("request", request);
            let handle = ibcomm_communicator_t::at(comm)?;
            handle.with(|comm| {
                let (place, (task, arrays)) =
                    match place.and_then(|place| Ok((place, self.read(comm, handle.stream)?))) {
                        Ok(accepted) => accepted,
                        Err(why) => return self.shape.refuse(comm, why),
                    };
                *place = ibcomm_request_t::around(untyped::start(comm, task, arrays, ())?);
                Ok(())
            })
        })
    }
}

/// Uses up the call's number, and fails with `why`, or with the communicator's own error.
pub fn refuse_collective(comm: &mut Communicator, why: Error) -> Result<()> {
    refuse(comm, Task::even(Operation::Refused), why)
}

#[cold]
fn refuse(comm: &mut Communicator, task: Task<'_>, why: Error) -> Result<()> {
    // SAFETY: there are no arrays.
    unsafe { untyped::call(comm, task, Arrays::failing(why)) }
}
