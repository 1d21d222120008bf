//! The same calls on each kind of memory, in each form. Data starts off any vector's alignment,
//! between guards.

use std::ops::Range;

use ibcomm::{Communicator, Element, Op, Result};

use crate::data::assert_same_bits;

/// Without counts, the parts are equal.
pub type Counts<'a> = Option<&'a [usize]>;

#[derive(Clone, Copy, Debug)]
pub enum Call<'a> {
    Allreduce(Op),
    Reduce(Op, usize),
    ReduceScatter(Op, Counts<'a>),
    Broadcast(usize),
    Allgather(Counts<'a>),
    Alltoall(Option<(&'a [usize], &'a [usize])>),
    Gather(usize, Counts<'a>),
    Scatter(usize, Counts<'a>),
    Send(usize, u32),
    Recv(usize, u32),
    Sendrecv(usize, usize, u32),
}

/// A call, and the parts of the two buffers that it is made on. In place, it has only the second.
#[derive(Clone, Debug)]
pub struct Order<'a> {
    pub call: Call<'a>,
    pub in_place: bool,
    pub is_scoped: bool,
    pub ranges: [Range<usize>; 2],
}

/// Makes an [`Order`] through anything that has the calls' methods, blocking or `start_*`.
macro_rules! dispatch {
    (blocking $($arguments:tt)*) => {
        $crate::memory::dispatch!([
            allreduce allreduce_in_place reduce reduce_in_place
            reduce_scatter reduce_scatter_in_place reduce_scatter_uneven reduce_scatter_uneven_in_place
            allgather allgather_in_place allgather_uneven allgather_uneven_in_place
            alltoall alltoall_in_place alltoall_uneven
            gather gather_in_place gather_uneven gather_uneven_in_place
            scatter scatter_in_place scatter_uneven scatter_uneven_in_place
            broadcast send_tagged recv_tagged sendrecv_tagged
        ] $($arguments)*)
    };
    (started $($arguments:tt)*) => {
        $crate::memory::dispatch!([
            start_allreduce start_allreduce_in_place start_reduce start_reduce_in_place
            start_reduce_scatter start_reduce_scatter_in_place
            start_reduce_scatter_uneven start_reduce_scatter_uneven_in_place
            start_allgather start_allgather_in_place
            start_allgather_uneven start_allgather_uneven_in_place
            start_alltoall start_alltoall_in_place start_alltoall_uneven
            start_gather start_gather_in_place start_gather_uneven start_gather_uneven_in_place
            start_scatter start_scatter_in_place start_scatter_uneven start_scatter_uneven_in_place
            start_broadcast start_send_tagged start_recv_tagged start_sendrecv_tagged
        ] $($arguments)*)
    };
    ([
        $a:ident $a_in:ident $r:ident $r_in:ident $rs:ident $rs_in:ident $rsv:ident $rsv_in:ident
        $ag:ident $ag_in:ident $agv:ident $agv_in:ident $aa:ident $aa_in:ident $aav:ident
        $g:ident $g_in:ident $gv:ident $gv_in:ident $s:ident $s_in:ident $sv:ident $sv_in:ident
        $broadcast:ident $send:ident $recv:ident $sendrecv:ident
    ] $on:expr, $order:expr, $input:expr, $output:expr) => {{
        use $crate::memory::Call::*;
        let (input, output) = ($input, $output);
        match ($order.call, $order.in_place) {
            (Allreduce(op), false) => $on.$a(input, output, op),
            (Allreduce(op), true) => $on.$a_in(output, op),
            (Reduce(op, root), false) => $on.$r(input, output, op, root),
            (Reduce(op, root), true) => $on.$r_in(output, op, root),
            (ReduceScatter(op, None), false) => $on.$rs(input, output, op),
            (ReduceScatter(op, None), true) => $on.$rs_in(output, op),
            (ReduceScatter(op, Some(counts)), false) => $on.$rsv(input, output, counts, op),
            (ReduceScatter(op, Some(counts)), true) => $on.$rsv_in(output, counts, op),
            (Allgather(None), false) => $on.$ag(input, output),
            (Allgather(None), true) => $on.$ag_in(output),
            (Allgather(Some(counts)), false) => $on.$agv(input, output, counts),
            (Allgather(Some(counts)), true) => $on.$agv_in(output, counts),
            (Alltoall(None), false) => $on.$aa(input, output),
            (Alltoall(None), true) => $on.$aa_in(output),
            (Alltoall(Some((sent, received))), _) => $on.$aav(input, output, sent, received),
            (Gather(root, None), false) => $on.$g(input, output, root),
            (Gather(root, None), true) => $on.$g_in(output, root),
            (Gather(root, Some(counts)), false) => $on.$gv(input, output, counts, root),
            (Gather(root, Some(counts)), true) => $on.$gv_in(output, counts, root),
            (Scatter(root, None), false) => $on.$s(input, output, root),
            (Scatter(root, None), true) => $on.$s_in(output, root),
            (Scatter(root, Some(counts)), false) => $on.$sv(input, output, counts, root),
            (Scatter(root, Some(counts)), true) => $on.$sv_in(output, counts, root),
            (Broadcast(root), _) => $on.$broadcast(output, root),
            (Send(to, tag), _) => $on.$send(input, to, tag),
            (Recv(from, tag), _) => $on.$recv(output, from, tag),
            (Sendrecv(to, from, tag), _) => $on.$sendrecv(input, output, to, from, tag),
        }
    }};
}
pub(crate) use dispatch;

pub trait Memory {
    /// Makes `order` on copies of both buffers, and copies both back.
    fn make<T: Element>(
        &self,
        comm: &mut Communicator,
        order: &Order<'_>,
        buffers: [&mut [T]; 2],
    ) -> Result<()>;

    /// What `call` makes of `output`, having checked that nothing else was written. It is in place
    /// if there is no input.
    fn try_call<T: Element>(
        &self,
        comm: &mut Communicator,
        (call, is_scoped): (Call<'_>, bool),
        input: Option<&[T]>,
        output: &[T],
    ) -> Result<Vec<T>> {
        let guard = bytemuck::pod_read_unaligned(&[0xa5; 8][..size_of::<T>()]);
        let before = (output.len() + comm.rank()) % 3;
        let guarded = |data: &[T]| [&vec![guard; before], data, &[guard; 16]].concat();
        let data = [input.unwrap_or_default(), output];
        let ranges = data.map(|data| before..before + data.len());
        let order = Order { call, in_place: input.is_none(), is_scoped, ranges };
        let [mut from, mut to] = data.map(guarded);
        self.make(comm, &order, [&mut from, &mut to])?;
        let result = to[order.ranges[1].clone()].to_vec();
        assert_same_bits(&from, &guarded(data[0]), ("the input", call));
        assert_same_bits(&to, &guarded(&result), ("the guards", call));
        Ok(result)
    }

    /// A blocking call whose result is as long as its input.
    fn apart<T: Element>(
        &self,
        comm: &mut Communicator,
        call: Call<'_>,
        input: &[T],
    ) -> Result<Vec<T>> {
        self.try_call(comm, (call, false), Some(input), &vec![T::zeroed(); input.len()])
    }

    /// A blocking call in place.
    fn in_place<T: Element>(&self, comm: &mut Communicator, call: Call<'_>, data: &[T]) -> Vec<T> {
        self.try_call(comm, (call, false), None, data).unwrap()
    }
}

#[derive(Clone, Copy, Debug)]
pub enum Host {
    Slices,
    Buffers,
    /// Slices on even ranks, and buffers on odd ones.
    Either,
}

impl Host {
    pub fn is_pooled(self, rank: usize) -> bool {
        matches!((self, rank % 2), (Self::Buffers, _) | (Self::Either, 1))
    }
}

fn on_host<T: Element>(
    comm: &mut Communicator,
    order: &Order<'_>,
    input: &[T],
    output: &mut [T],
) -> Result<()> {
    let (input, output) = (&input[order.ranges[0].clone()], &mut output[order.ranges[1].clone()]);
    match order.is_scoped {
        true => comm.scope(|scope| dispatch!(started scope, order, input, output).map(drop)),
        false => dispatch!(blocking comm, order, input, output),
    }
}

impl Memory for Host {
    fn make<T: Element>(
        &self,
        comm: &mut Communicator,
        order: &Order<'_>,
        [input, output]: [&mut [T]; 2],
    ) -> Result<()> {
        if !self.is_pooled(comm.rank()) {
            return on_host(comm, order, input, output);
        }
        let (mut from, mut to) = (comm.alloc(input.len())?, comm.alloc(output.len())?);
        from.copy_from_slice(input);
        to.copy_from_slice(output);
        on_host(comm, order, &from, &mut to)?;
        input.copy_from_slice(&from);
        output.copy_from_slice(&to);
        Ok(())
    }
}
