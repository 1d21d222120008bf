//! Sweeps that every link and every kind of memory must pass.

use ibcomm::{Algorithm, Builder, Communicator, Element, Op, bf16};

use crate::data::{assert_same_bits, for_each_type, order_free, reduced, wild};
use crate::memory::{Call, Memory};
use crate::model::{Case, Dice, KINDS, Kind};

/// Checks one allreduce, in place and not.
pub fn allreduce<T: Element>(comm: &mut Communicator, memory: &impl Memory, op: Op, len: usize) {
    let inputs = order_free::<T>(op, comm.size(), len);
    let expected = reduced(op, &inputs);
    let (call, input) = (Call::Allreduce(op), &inputs[comm.rank()]);
    for got in [memory.apart(comm, call, input).unwrap(), memory.in_place(comm, call, input)] {
        assert_same_bits(&got, &expected, (call, len, comm.stats().last_algorithm));
    }
}

pub fn every_type_and_op(comm: &mut Communicator, memory: &impl Memory, len: usize) {
    fn every_op<T: Element>(comm: &mut Communicator, memory: &impl Memory, len: usize) {
        for op in Op::ALL.into_iter().filter(|op| op.supports(T::TYPE)) {
            allreduce::<T>(comm, memory, op, len);
        }
    }
    for_each_type!(every_op(comm, memory, len));
}

/// An element type of each width, on lengths around the number of ranks and up to `longest` bytes.
pub fn awkward_lengths(comm: &mut Communicator, memory: &impl Memory, longest: usize) {
    let ranks = comm.size();
    for len in [0, 1, ranks - 1, ranks, ranks + 1, 33, 1021] {
        allreduce::<u8>(comm, memory, Op::Sum, len);
        allreduce::<bf16>(comm, memory, Op::Avg, len);
        allreduce::<f64>(comm, memory, Op::Sum, len);
    }
    allreduce::<i32>(comm, memory, Op::Sum, longest / 4 - 1);
    allreduce::<bf16>(comm, memory, Op::Sum, longest / 4 + 1);
}

/// Every kind of call, even and not, with up to `longest` bytes in all.
pub fn other_calls(comm: &mut Communicator, memory: &impl Memory, longest: usize) {
    let (mut dice, long) = (Dice(longest as u64), longest / 2 / comm.size() + 1);
    for kind in KINDS.into_iter().filter(|&kind| kind != Kind::Allreduce) {
        for (len, is_even) in [(0, true), (3, true), (40, false)] {
            Case::<i32>::new(comm, kind, len, is_even, &mut dice).run(comm, memory, len == 3);
        }
        let is_even = dice.below(2) == 0;
        Case::<bf16>::new(comm, kind, long, is_even, &mut dice).run(comm, memory, false);
    }
}

/// Passes messages along the ranks in order, and from the last to the first.
pub fn messages(comm: &mut Communicator, memory: &impl Memory, longest: usize) {
    let (rank, ranks) = (comm.rank(), comm.size());
    for len in [0, 1, 17, 8 << 10, longest / 2 + 1] {
        for (from, to) in (0..ranks).map(|from| (from, (from + 1) % ranks)) {
            if rank == from && rank != to {
                memory.apart(comm, Call::Send(to, 0), &wild::<u16>(from, len)).unwrap();
            } else if rank == to && rank != from {
                let got = memory.in_place(comm, Call::Recv(from, 0), &vec![0_u16; len]);
                assert_same_bits(&got, &wild(from, len), (from, len));
            }
        }
    }
}

/// Runs `body` on a communicator for each algorithm.
pub fn each_algorithm(options: impl Fn() -> Builder, mut body: impl FnMut(&mut Communicator)) {
    for &algorithm in Algorithm::ALL.iter() {
        let mut comm = options().algorithm(algorithm).build().unwrap();
        comm.barrier().unwrap();
        assert_eq!(comm.stats().last_algorithm, Some(algorithm));
        body(&mut comm);
        comm.close().unwrap();
    }
}

/// Every call with every algorithm.
pub fn every_call(memory: &impl Memory, longest: usize, check: impl Fn(&Communicator)) {
    each_algorithm(Communicator::builder, |comm| {
        every_call_on(comm, memory, longest);
        check(comm);
    });
}

pub fn every_call_on(comm: &mut Communicator, memory: &impl Memory, longest: usize) {
    awkward_lengths(comm, memory, longest);
    other_calls(comm, memory, longest);
    messages(comm, memory, longest);
    comm.barrier().unwrap();
}

pub fn peers(comm: &Communicator) -> impl Iterator<Item = usize> + use<> {
    let rank = comm.rank();
    (0..comm.size()).filter(move |&peer| peer != rank)
}
