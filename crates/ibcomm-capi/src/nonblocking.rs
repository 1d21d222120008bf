//! The same calls, started in the background.

use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;

use crate::call::Call;
use crate::call::Parts::*;
use crate::call::Shape::*;
use crate::elements::{ibcomm_data_type_t, ibcomm_op_t};
use crate::handle::ibcomm_communicator_t;
use crate::request::ibcomm_request_t;
use crate::result::ibcomm_result_t;

/// Starts ibcomm_allreduce.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibcomm_start_allreduce(
    comm: *mut ibcomm_communicator_t,
    input: *const c_void,
    output: *mut c_void,
    count: usize,
    data_type: MaybeUninit<ibcomm_data_type_t>,
    op: MaybeUninit<ibcomm_op_t>,
    request: *mut *mut ibcomm_request_t,
) -> ibcomm_result_t {
    // SAFETY: the crate's contract.
    unsafe { Allreduce(count, op).of(input, output, data_type).start(comm, request) }
}

/// Starts ibcomm_reduce.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibcomm_start_reduce(
    comm: *mut ibcomm_communicator_t,
    input: *const c_void,
    output: *mut c_void,
    count: usize,
    data_type: MaybeUninit<ibcomm_data_type_t>,
    op: MaybeUninit<ibcomm_op_t>,
    root: c_int,
    request: *mut *mut ibcomm_request_t,
) -> ibcomm_result_t {
    // SAFETY: the crate's contract.
    unsafe { Reduce(count, op, root).of(input, output, data_type).start(comm, request) }
}

/// Starts ibcomm_reduce_scatter.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibcomm_start_reduce_scatter(
    comm: *mut ibcomm_communicator_t,
    input: *const c_void,
    output: *mut c_void,
    count: usize,
    data_type: MaybeUninit<ibcomm_data_type_t>,
    op: MaybeUninit<ibcomm_op_t>,
    request: *mut *mut ibcomm_request_t,
) -> ibcomm_result_t {
    // SAFETY: the crate's contract.
    unsafe { ReduceScatter(Even(count), op).of(input, output, data_type).start(comm, request) }
}

/// Starts ibcomm_reduce_scatter_uneven.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibcomm_start_reduce_scatter_uneven(
    comm: *mut ibcomm_communicator_t,
    input: *const c_void,
    output: *mut c_void,
    counts: *const usize,
    data_type: MaybeUninit<ibcomm_data_type_t>,
    op: MaybeUninit<ibcomm_op_t>,
    request: *mut *mut ibcomm_request_t,
) -> ibcomm_result_t {
    // SAFETY: the crate's contract.
    unsafe { ReduceScatter(Uneven(counts), op).of(input, output, data_type).start(comm, request) }
}

/// Starts ibcomm_broadcast.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibcomm_start_broadcast(
    comm: *mut ibcomm_communicator_t,
    data: *mut c_void,
    count: usize,
    data_type: MaybeUninit<ibcomm_data_type_t>,
    root: c_int,
    request: *mut *mut ibcomm_request_t,
) -> ibcomm_result_t {
    // SAFETY: the crate's contract.
    unsafe { Broadcast(count, root).of(data, data, data_type).start(comm, request) }
}

/// Starts ibcomm_allgather.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibcomm_start_allgather(
    comm: *mut ibcomm_communicator_t,
    input: *const c_void,
    output: *mut c_void,
    count: usize,
    data_type: MaybeUninit<ibcomm_data_type_t>,
    request: *mut *mut ibcomm_request_t,
) -> ibcomm_result_t {
    // SAFETY: the crate's contract.
    unsafe { Allgather(Even(count)).of(input, output, data_type).start(comm, request) }
}

/// Starts ibcomm_allgather_uneven.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibcomm_start_allgather_uneven(
    comm: *mut ibcomm_communicator_t,
    input: *const c_void,
    output: *mut c_void,
    counts: *const usize,
    data_type: MaybeUninit<ibcomm_data_type_t>,
    request: *mut *mut ibcomm_request_t,
) -> ibcomm_result_t {
    // SAFETY: the crate's contract.
    unsafe { Allgather(Uneven(counts)).of(input, output, data_type).start(comm, request) }
}

/// Starts ibcomm_alltoall.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibcomm_start_alltoall(
    comm: *mut ibcomm_communicator_t,
    input: *const c_void,
    output: *mut c_void,
    count: usize,
    data_type: MaybeUninit<ibcomm_data_type_t>,
    request: *mut *mut ibcomm_request_t,
) -> ibcomm_result_t {
    // SAFETY: the crate's contract.
    unsafe { Alltoall(count).of(input, output, data_type).start(comm, request) }
}

/// Starts ibcomm_alltoall_uneven.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibcomm_start_alltoall_uneven(
    comm: *mut ibcomm_communicator_t,
    input: *const c_void,
    output: *mut c_void,
    send_counts: *const usize,
    recv_counts: *const usize,
    data_type: MaybeUninit<ibcomm_data_type_t>,
    request: *mut *mut ibcomm_request_t,
) -> ibcomm_result_t {
    // SAFETY: the crate's contract.
    unsafe {
        AlltoallUneven(send_counts, recv_counts).of(input, output, data_type).start(comm, request)
    }
}

/// Starts ibcomm_gather.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibcomm_start_gather(
    comm: *mut ibcomm_communicator_t,
    input: *const c_void,
    output: *mut c_void,
    count: usize,
    data_type: MaybeUninit<ibcomm_data_type_t>,
    root: c_int,
    request: *mut *mut ibcomm_request_t,
) -> ibcomm_result_t {
    // SAFETY: the crate's contract.
    unsafe { Gather(Even(count), root).of(input, output, data_type).start(comm, request) }
}

/// Starts ibcomm_gather_uneven.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibcomm_start_gather_uneven(
    comm: *mut ibcomm_communicator_t,
    input: *const c_void,
    output: *mut c_void,
    counts: *const usize,
    data_type: MaybeUninit<ibcomm_data_type_t>,
    root: c_int,
    request: *mut *mut ibcomm_request_t,
) -> ibcomm_result_t {
    // SAFETY: the crate's contract.
    unsafe { Gather(Uneven(counts), root).of(input, output, data_type).start(comm, request) }
}

/// Starts ibcomm_scatter.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibcomm_start_scatter(
    comm: *mut ibcomm_communicator_t,
    input: *const c_void,
    output: *mut c_void,
    count: usize,
    data_type: MaybeUninit<ibcomm_data_type_t>,
    root: c_int,
    request: *mut *mut ibcomm_request_t,
) -> ibcomm_result_t {
    // SAFETY: the crate's contract.
    unsafe { Scatter(Even(count), root).of(input, output, data_type).start(comm, request) }
}

/// Starts ibcomm_scatter_uneven.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibcomm_start_scatter_uneven(
    comm: *mut ibcomm_communicator_t,
    input: *const c_void,
    output: *mut c_void,
    counts: *const usize,
    data_type: MaybeUninit<ibcomm_data_type_t>,
    root: c_int,
    request: *mut *mut ibcomm_request_t,
) -> ibcomm_result_t {
    // SAFETY: the crate's contract.
    unsafe { Scatter(Uneven(counts), root).of(input, output, data_type).start(comm, request) }
}

/// Starts ibcomm_barrier.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibcomm_start_barrier(
    comm: *mut ibcomm_communicator_t,
    request: *mut *mut ibcomm_request_t,
) -> ibcomm_result_t {
    // SAFETY: the crate's contract.
    unsafe { Call::BARRIER.start(comm, request) }
}

/// Starts ibcomm_send.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibcomm_start_send(
    comm: *mut ibcomm_communicator_t,
    data: *const c_void,
    count: usize,
    data_type: MaybeUninit<ibcomm_data_type_t>,
    to: c_int,
    tag: u32,
    request: *mut *mut ibcomm_request_t,
) -> ibcomm_result_t {
    // SAFETY: the crate's contract.
    unsafe { Messages(Some((count, to)), None, tag).of(data, data, data_type).start(comm, request) }
}

/// Starts ibcomm_recv.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibcomm_start_recv(
    comm: *mut ibcomm_communicator_t,
    data: *mut c_void,
    count: usize,
    data_type: MaybeUninit<ibcomm_data_type_t>,
    from: c_int,
    tag: u32,
    request: *mut *mut ibcomm_request_t,
) -> ibcomm_result_t {
    // SAFETY: the crate's contract.
    unsafe {
        Messages(None, Some((count, from)), tag).of(data, data, data_type).start(comm, request)
    }
}

/// Starts ibcomm_sendrecv.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibcomm_start_sendrecv(
    comm: *mut ibcomm_communicator_t,
    input: *const c_void,
    output: *mut c_void,
    send_count: usize,
    recv_count: usize,
    data_type: MaybeUninit<ibcomm_data_type_t>,
    to: c_int,
    from: c_int,
    tag: u32,
    request: *mut *mut ibcomm_request_t,
) -> ibcomm_result_t {
    // SAFETY: the crate's contract.
    unsafe {
        Messages(Some((send_count, to)), Some((recv_count, from)), tag)
            .of(input, output, data_type)
            .start(comm, request)
    }
}
