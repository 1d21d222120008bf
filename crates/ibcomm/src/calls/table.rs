//! The calls, each written once. Each form of call (blocking, owning, scoped; on the host or on a
//! device) is a macro that makes one method of an entry.

/// Gives `$form` each call's buffers, and then its documentation, names, bound, further arguments
/// and [`Task`](crate::order::Task).
macro_rules! for_each_call {
    ($form:ident) => {
        for_each_call! { $form
            (input I [] DeviceMemory, output O [mut] DeviceMemoryMut) {
                {
                    /// Reduces all ranks' `input` element by element, into every rank's `output`.
                    allreduce start_allreduce Element (op: Op) Task::even(Allreduce(op))
                } {
                    /// Reduces all ranks' `input` into the `output` of rank `root`. On other ranks
                    /// `output` is left alone, and may be empty.
                    reduce start_reduce Element (op: Op, root: usize) Task::even(Reduce(op, root))
                } {
                    /// Reduces all ranks' `input`, which is one equal part for each rank, and gives
                    /// each rank its part of the result.
                    reduce_scatter start_reduce_scatter Element (op: Op)
                    Task::even(ReduceScatter(op))
                } {
                    /// A reduce-scatter in which rank `r`'s part has `counts[r]` elements. All ranks
                    /// pass the same counts.
                    reduce_scatter_uneven start_reduce_scatter_uneven Element
                    (counts: &[usize], op: Op) Task::Collective(ReduceScatter(op), Uneven(counts))
                } {
                    /// Puts all ranks' `input`, in rank order, into every rank's `output`.
                    allgather start_allgather Pod () Task::even(Allgather)
                } {
                    /// An allgather in which rank `r`'s input has `counts[r]` elements. All ranks
                    /// pass the same counts.
                    allgather_uneven start_allgather_uneven Pod (counts: &[usize])
                    Task::Collective(Allgather, Uneven(counts))
                } {
                    /// Sends part `r` of `input` to rank `r`, and receives part `r` of `output` from
                    /// it. All parts are equal in length.
                    alltoall start_alltoall Pod () Task::even(Alltoall)
                } {
                    /// An alltoall that sends `send_counts[r]` elements to rank `r`, and receives
                    /// `recv_counts[r]` from it.
                    alltoall_uneven start_alltoall_uneven Pod
                    (send_counts: &[usize], recv_counts: &[usize])
                    Task::Collective(Alltoall, Pairs(send_counts, recv_counts))
                } {
                    /// Puts all ranks' `input`, in rank order, into the `output` of rank `root`. On
                    /// other ranks `output` is left alone, and may be empty.
                    gather start_gather Pod (root: usize) Task::even(Gather(root))
                } {
                    /// A gather in which rank `r`'s input has `counts[r]` elements. All ranks pass
                    /// the same counts.
                    gather_uneven start_gather_uneven Pod (counts: &[usize], root: usize)
                    Task::Collective(Gather(root), Uneven(counts))
                } {
                    /// Gives each rank its equal part of the `input` of rank `root`. On other ranks
                    /// `input` is not read, and may be empty.
                    scatter start_scatter Pod (root: usize) Task::even(Scatter(root))
                } {
                    /// A scatter in which rank `r`'s part has `counts[r]` elements. All ranks pass
                    /// the same counts.
                    scatter_uneven start_scatter_uneven Pod (counts: &[usize], root: usize)
                    Task::Collective(Scatter(root), Uneven(counts))
                } {
                    /// Sends `input` to rank `to` while it receives `output` from rank `from`, so
                    /// that no ring of ranks can deadlock. Both messages have tag 0.
                    sendrecv start_sendrecv Pod (to: usize, from: usize)
                    Task::messages(Some((to, 0)), Some((from, 0)))
                } {
                    /// A sendrecv whose two messages have `tag`.
                    sendrecv_tagged start_sendrecv_tagged Pod (to: usize, from: usize, tag: u32)
                    Task::messages(Some((to, tag)), Some((from, tag)))
                }
            }
            (data D [mut] DeviceMemoryMut) {
                {
                    /// Replaces `data` on every rank by the reduction of all ranks' `data`.
                    allreduce_in_place start_allreduce_in_place Element (op: Op)
                    Task::even(Allreduce(op))
                } {
                    /// Replaces `data` on rank `root` by the reduction of all ranks' `data`. Other
                    /// ranks' data is left alone.
                    reduce_in_place start_reduce_in_place Element (op: Op, root: usize)
                    Task::even(Reduce(op, root))
                } {
                    /// A reduce-scatter that leaves this rank's part of the result in that part of
                    /// `data`. The other parts become unspecified.
                    reduce_scatter_in_place start_reduce_scatter_in_place Element (op: Op)
                    Task::even(ReduceScatter(op))
                } {
                    /// A reduce-scatter in place, in which part `r` has `counts[r]` elements.
                    reduce_scatter_uneven_in_place start_reduce_scatter_uneven_in_place Element
                    (counts: &[usize], op: Op) Task::Collective(ReduceScatter(op), Uneven(counts))
                } {
                    /// Copies `data` of rank `root` to `data` of every other rank.
                    broadcast start_broadcast Pod (root: usize) Task::even(Broadcast(root))
                } {
                    /// An allgather whose input is this rank's part of `data`.
                    allgather_in_place start_allgather_in_place Pod () Task::even(Allgather)
                } {
                    /// An allgather in place, in which part `r` has `counts[r]` elements.
                    allgather_uneven_in_place start_allgather_uneven_in_place Pod
                    (counts: &[usize]) Task::Collective(Allgather, Uneven(counts))
                } {
                    /// Swaps part `r` of `data` with rank `r`. All parts are equal in length.
                    alltoall_in_place start_alltoall_in_place Pod () Task::even(Alltoall)
                } {
                    /// A gather in which the root's `data` is all the parts, its own already there,
                    /// and any other rank's is only its part.
                    gather_in_place start_gather_in_place Pod (root: usize) Task::even(Gather(root))
                } {
                    /// A gather in place, in which part `r` has `counts[r]` elements.
                    gather_uneven_in_place start_gather_uneven_in_place Pod
                    (counts: &[usize], root: usize) Task::Collective(Gather(root), Uneven(counts))
                } {
                    /// A scatter in which the root's `data` is all the parts, and stays so, and any
                    /// other rank's is only its part.
                    scatter_in_place start_scatter_in_place Pod (root: usize)
                    Task::even(Scatter(root))
                } {
                    /// A scatter in place, in which part `r` has `counts[r]` elements.
                    scatter_uneven_in_place start_scatter_uneven_in_place Pod
                    (counts: &[usize], root: usize) Task::Collective(Scatter(root), Uneven(counts))
                } {
                    /// Receives the next message with tag 0 from rank `from`. One of another type
                    /// or length than `data` is an error.
                    recv start_recv Pod (from: usize) Task::messages(None, Some((from, 0)))
                } {
                    /// Receives the next message with `tag` from rank `from`, even if messages with
                    /// other tags were sent before it.
                    recv_tagged start_recv_tagged Pod (from: usize, tag: u32)
                    Task::messages(None, Some((from, tag)))
                }
            }
            (data D [] DeviceMemory) {
                {
                    /// Sends `data` to rank `to`, with tag 0.
                    ///
                    /// A message of up to 32 KiB does not wait for its receive while the link has
                    /// room. A longer one does. Messages never hold up collectives.
                    send start_send Pod (to: usize) Task::messages(Some((to, 0)), None)
                } {
                    /// A send with `tag`. Messages to one rank with one tag arrive in order.
                    send_tagged start_send_tagged Pod (to: usize, tag: u32)
                    Task::messages(Some((to, tag)), None)
                }
            }
        }
    };
    ($form:ident $($buffers:tt { $($call:tt)* })*) => {
        $($($form! { $buffers $call })*)*
    };
}
pub(super) use for_each_call;

/// The names that the table uses.
pub(super) mod names {
    pub(crate) use bytemuck::Pod;

    pub(crate) use crate::call::Operation::*;
    pub(crate) use crate::order::Counts::{Pairs, Uneven};
    pub(crate) use crate::order::Task;
    pub(crate) use crate::{Element, Op};
}
