//! The calls that return when this rank's part is done.

use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;

use crate::call::Call;
use crate::call::Parts::*;
use crate::call::Shape::*;
use crate::elements::{ibcomm_data_type_t, ibcomm_op_t};
use crate::handle::ibcomm_communicator_t;
use crate::result::ibcomm_result_t;

/// Reduces all ranks' `count` elements of `input`, one by one, into every rank's `output`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibcomm_allreduce(
    comm: *mut ibcomm_communicator_t,
    input: *const c_void,
    output: *mut c_void,
    count: usize,
    data_type: MaybeUninit<ibcomm_data_type_t>,
    op: MaybeUninit<ibcomm_op_t>,
) -> ibcomm_result_t {
    // SAFETY: the crate's contract.
    unsafe { Allreduce(count, op).of(input, output, data_type).run(comm) }
}

/// Reduces all ranks' `count` elements of `input` into the `output` of rank `root`. On other ranks
/// `output` is not used.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibcomm_reduce(
    comm: *mut ibcomm_communicator_t,
    input: *const c_void,
    output: *mut c_void,
    count: usize,
    data_type: MaybeUninit<ibcomm_data_type_t>,
    op: MaybeUninit<ibcomm_op_t>,
    root: c_int,
) -> ibcomm_result_t {
    // SAFETY: the crate's contract.
    unsafe { Reduce(count, op, root).of(input, output, data_type).run(comm) }
}

/// Reduces all ranks' `input`, which is `count` elements for each rank, and gives each rank its
/// `count` elements of the result. In place, they go to this rank's part of the buffer, and the
/// other parts become unspecified.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibcomm_reduce_scatter(
    comm: *mut ibcomm_communicator_t,
    input: *const c_void,
    output: *mut c_void,
    count: usize,
    data_type: MaybeUninit<ibcomm_data_type_t>,
    op: MaybeUninit<ibcomm_op_t>,
) -> ibcomm_result_t {
    // SAFETY: the crate's contract.
    unsafe { ReduceScatter(Even(count), op).of(input, output, data_type).run(comm) }
}

/// An ibcomm_reduce_scatter in which rank r's part has `counts[r]` elements. All ranks pass the
/// same counts.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibcomm_reduce_scatter_uneven(
    comm: *mut ibcomm_communicator_t,
    input: *const c_void,
    output: *mut c_void,
    counts: *const usize,
    data_type: MaybeUninit<ibcomm_data_type_t>,
    op: MaybeUninit<ibcomm_op_t>,
) -> ibcomm_result_t {
    // SAFETY: the crate's contract.
    unsafe { ReduceScatter(Uneven(counts), op).of(input, output, data_type).run(comm) }
}

/// Copies `count` elements from the `data` of rank `root` to that of every other rank.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibcomm_broadcast(
    comm: *mut ibcomm_communicator_t,
    data: *mut c_void,
    count: usize,
    data_type: MaybeUninit<ibcomm_data_type_t>,
    root: c_int,
) -> ibcomm_result_t {
    // SAFETY: the crate's contract.
    unsafe { Broadcast(count, root).of(data, data, data_type).run(comm) }
}

/// Puts all ranks' `count` elements of `input`, in rank order, into every rank's `output`. In
/// place, the input is this rank's part of the buffer.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibcomm_allgather(
    comm: *mut ibcomm_communicator_t,
    input: *const c_void,
    output: *mut c_void,
    count: usize,
    data_type: MaybeUninit<ibcomm_data_type_t>,
) -> ibcomm_result_t {
    // SAFETY: the crate's contract.
    unsafe { Allgather(Even(count)).of(input, output, data_type).run(comm) }
}

/// An ibcomm_allgather in which rank r's input has `counts[r]` elements. All ranks pass the same
/// counts.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibcomm_allgather_uneven(
    comm: *mut ibcomm_communicator_t,
    input: *const c_void,
    output: *mut c_void,
    counts: *const usize,
    data_type: MaybeUninit<ibcomm_data_type_t>,
) -> ibcomm_result_t {
    // SAFETY: the crate's contract.
    unsafe { Allgather(Uneven(counts)).of(input, output, data_type).run(comm) }
}

/// Sends part r of `input` to rank r, and receives part r of `output` from it. Each part has
/// `count` elements.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibcomm_alltoall(
    comm: *mut ibcomm_communicator_t,
    input: *const c_void,
    output: *mut c_void,
    count: usize,
    data_type: MaybeUninit<ibcomm_data_type_t>,
) -> ibcomm_result_t {
    // SAFETY: the crate's contract.
    unsafe { Alltoall(count).of(input, output, data_type).run(comm) }
}

/// An ibcomm_alltoall that sends `send_counts[r]` elements to rank r, and receives
/// `recv_counts[r]` from it. It cannot work in place.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibcomm_alltoall_uneven(
    comm: *mut ibcomm_communicator_t,
    input: *const c_void,
    output: *mut c_void,
    send_counts: *const usize,
    recv_counts: *const usize,
    data_type: MaybeUninit<ibcomm_data_type_t>,
) -> ibcomm_result_t {
    // SAFETY: the crate's contract.
    unsafe { AlltoallUneven(send_counts, recv_counts).of(input, output, data_type).run(comm) }
}

/// Puts all ranks' `count` elements of `input`, in rank order, into the `output` of rank `root`. On
/// other ranks `output` is not used. In place, the root's input is its part of the buffer, and
/// another rank's buffer is just its own part.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibcomm_gather(
    comm: *mut ibcomm_communicator_t,
    input: *const c_void,
    output: *mut c_void,
    count: usize,
    data_type: MaybeUninit<ibcomm_data_type_t>,
    root: c_int,
) -> ibcomm_result_t {
    // SAFETY: the crate's contract.
    unsafe { Gather(Even(count), root).of(input, output, data_type).run(comm) }
}

/// An ibcomm_gather in which rank r's input has `counts[r]` elements. All ranks pass the same
/// counts.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibcomm_gather_uneven(
    comm: *mut ibcomm_communicator_t,
    input: *const c_void,
    output: *mut c_void,
    counts: *const usize,
    data_type: MaybeUninit<ibcomm_data_type_t>,
    root: c_int,
) -> ibcomm_result_t {
    // SAFETY: the crate's contract.
    unsafe { Gather(Uneven(counts), root).of(input, output, data_type).run(comm) }
}

/// Gives each rank its `count` elements of the `input` of rank `root`. On other ranks `input` is
/// not used. In place, the root's part stays where it is, and another rank's buffer is just its own
/// part.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibcomm_scatter(
    comm: *mut ibcomm_communicator_t,
    input: *const c_void,
    output: *mut c_void,
    count: usize,
    data_type: MaybeUninit<ibcomm_data_type_t>,
    root: c_int,
) -> ibcomm_result_t {
    // SAFETY: the crate's contract.
    unsafe { Scatter(Even(count), root).of(input, output, data_type).run(comm) }
}

/// An ibcomm_scatter in which rank r's part has `counts[r]` elements. All ranks pass the same
/// counts.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibcomm_scatter_uneven(
    comm: *mut ibcomm_communicator_t,
    input: *const c_void,
    output: *mut c_void,
    counts: *const usize,
    data_type: MaybeUninit<ibcomm_data_type_t>,
    root: c_int,
) -> ibcomm_result_t {
    // SAFETY: the crate's contract.
    unsafe { Scatter(Uneven(counts), root).of(input, output, data_type).run(comm) }
}

/// Returns once every rank has called it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibcomm_barrier(comm: *mut ibcomm_communicator_t) -> ibcomm_result_t {
    // SAFETY: the crate's contract.
    unsafe { Call::BARRIER.run(comm) }
}

/// Sends `count` elements to rank `to`. Messages to one rank with one tag arrive in order. One of
/// up to 32 KiB does not wait for its receive while the link has room. A longer one does.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibcomm_send(
    comm: *mut ibcomm_communicator_t,
    data: *const c_void,
    count: usize,
    data_type: MaybeUninit<ibcomm_data_type_t>,
    to: c_int,
    tag: u32,
) -> ibcomm_result_t {
    // SAFETY: the crate's contract.
    unsafe { Messages(Some((count, to)), None, tag).of(data, data, data_type).run(comm) }
}

/// Receives the next message with `tag` from rank `from`. One of another type or count is an error.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibcomm_recv(
    comm: *mut ibcomm_communicator_t,
    data: *mut c_void,
    count: usize,
    data_type: MaybeUninit<ibcomm_data_type_t>,
    from: c_int,
    tag: u32,
) -> ibcomm_result_t {
    // SAFETY: the crate's contract.
    unsafe { Messages(None, Some((count, from)), tag).of(data, data, data_type).run(comm) }
}

/// Sends `input` to rank `to` while it receives `output` from rank `from`, so that no ring of ranks
/// can deadlock. It cannot work in place.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibcomm_sendrecv(
    comm: *mut ibcomm_communicator_t,
    input: *const c_void,
    output: *mut c_void,
    send_count: usize,
    recv_count: usize,
    data_type: MaybeUninit<ibcomm_data_type_t>,
    to: c_int,
    from: c_int,
    tag: u32,
) -> ibcomm_result_t {
    // SAFETY: the crate's contract.
    unsafe {
        Messages(Some((send_count, to)), Some((recv_count, from)), tag)
            .of(input, output, data_type)
            .run(comm)
    }
}
