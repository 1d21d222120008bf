//! Seeded calls, and a plain sequential model of what each must give.

use ibcomm::{Communicator, Element, Op};

use crate::data::{assert_same_bits, order_free, reduced, wild};
use crate::memory::{Call, Memory};

/// Ranks with the same seed draw the same numbers.
#[derive(Clone)]
pub struct Dice(pub u64);

impl Dice {
    pub fn below(&mut self, limit: usize) -> usize {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.0 ^ self.0 >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        ((mixed ^ mixed >> 27).wrapping_mul(0x94d0_49bb_1331_11eb) >> 32) as usize % limit
    }

    pub fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len())]
    }

    /// Up to `most`, with every order of magnitude as likely, and zero too.
    pub fn len(&mut self, most: usize) -> usize {
        let bits = self.below(most.max(1).ilog2() as usize + 2);
        self.below((most >> bits) + 1)
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    Allreduce,
    Reduce,
    ReduceScatter,
    Broadcast,
    Allgather,
    Alltoall,
    Gather,
    Scatter,
    Sendrecv,
}

pub const KINDS: [Kind; 9] = {
    use Kind::*;
    [Allreduce, Reduce, ReduceScatter, Broadcast, Allgather, Alltoall, Gather, Scatter, Sendrecv]
};

/// One rank's part in a call.
#[derive(Debug)]
pub struct Case<T> {
    kind: Kind,
    op: Op,
    root: usize,
    /// The rank that this one's message goes to, and the one whose message it gets.
    neighbours: (usize, usize),
    /// The counts of the parts; for an alltoall, of those sent and of those received.
    counts: Option<[Vec<usize>; 2]>,
    /// Unless it is in place.
    pub input: Option<Vec<T>>,
    pub output: Vec<T>,
    /// What must be in the output afterwards, from this element on.
    expected: (usize, Vec<T>),
}

impl<T: Element> Case<T> {
    /// `len` is the length of the data, or of each part if they are even and the most if not.
    pub fn new(
        comm: &Communicator,
        kind: Kind,
        len: usize,
        is_even: bool,
        dice: &mut Dice,
    ) -> Self {
        let (rank, ranks) = (comm.rank(), comm.size());
        let ops: Vec<_> = Op::ALL.into_iter().filter(|op| op.supports(T::TYPE)).collect();
        let (op, root) = (dice.pick(&ops), dice.below(ranks));
        let mut row =
            || Vec::from_iter((0..ranks).map(|_| if is_even { len } else { dice.len(len) }));
        // What each rank sends to each. All but an alltoall use only the first row.
        let matrix: Vec<_> = (0..ranks).map(|_| row()).collect();
        let span = |row: usize, part: usize| {
            let start: usize = matrix[row][..part].iter().sum();
            start..start + matrix[row][part]
        };
        let (own, total) = (span(0, rank), span(0, ranks - 1).end);
        let parts = || (0..ranks).flat_map(|from| wild::<T>(from, matrix[0][from])).collect();
        let reduction = |len| {
            let mut inputs = order_free::<T>(op, ranks, len);
            (reduced(op, &inputs), inputs.swap_remove(rank))
        };
        let neighbours = ((rank + root) % ranks, (rank + ranks - root) % ranks);
        let (expected, input): (Vec<T>, Vec<T>) = match kind {
            Kind::Allreduce => reduction(len),
            Kind::Reduce if rank == root => reduction(len),
            Kind::Reduce => (Vec::new(), reduction(len).1),
            Kind::ReduceScatter => {
                let (all, input) = reduction(total);
                (all[own.clone()].to_vec(), input)
            }
            Kind::Broadcast => (wild(root, len), wild(rank, len)),
            Kind::Gather if rank != root => (Vec::new(), wild(rank, own.len())),
            Kind::Allgather | Kind::Gather => (parts(), wild(rank, own.len())),
            Kind::Scatter => {
                (wild(rank, own.len()), if rank == root { parts() } else { Vec::new() })
            }
            Kind::Alltoall => {
                let sent = |from| wild::<T>(from, span(from, ranks - 1).end);
                (
                    (0..ranks).flat_map(|from| sent(from)[span(from, rank)].to_vec()).collect(),
                    sent(rank),
                )
            }
            Kind::Sendrecv => (wild(neighbours.1, len), wild(rank, len)),
        };
        let column = matrix.iter().map(|row| row[rank]).collect();
        let counts = [matrix[if kind == Kind::Alltoall { rank } else { 0 }].clone(), column];
        let mut case = Self {
            kind,
            op,
            root,
            neighbours,
            counts: (!is_even).then_some(counts),
            output: wild(ranks, expected.len()),
            input: Some(input),
            expected: (0, expected),
        };
        // Ranks need not agree on this.
        let wants_in_place = dice.below(1 << 16) >> (rank % 16) & 1 == 1;
        let has_no_such_form = kind == Kind::Sendrecv || (kind == Kind::Alltoall && !is_even);
        if kind == Kind::Broadcast || (wants_in_place && !has_no_such_form) {
            case.put_in_place(rank == root, own.start);
        }
        case
    }

    fn put_in_place(&mut self, is_root: bool, own_start: usize) {
        let input = self.input.take().unwrap();
        match (self.kind, is_root) {
            (Kind::Allgather, _) | (Kind::Gather, true) => {
                return self.output[own_start..][..input.len()].copy_from_slice(&input);
            }
            (Kind::Scatter, false) => return,
            (Kind::Reduce | Kind::Gather, false) | (Kind::Scatter, true) => {
                self.expected.1 = input.clone()
            }
            (Kind::ReduceScatter, _) => self.expected.0 = own_start,
            _ => {}
        }
        self.output = input;
    }

    pub fn call(&self) -> Call<'_> {
        let (op, root, counts) = (self.op, self.root, self.counts.as_ref().map(|it| &it[0][..]));
        match self.kind {
            Kind::Allreduce => Call::Allreduce(op),
            Kind::Reduce => Call::Reduce(op, root),
            Kind::ReduceScatter => Call::ReduceScatter(op, counts),
            Kind::Broadcast => Call::Broadcast(root),
            Kind::Allgather => Call::Allgather(counts),
            Kind::Alltoall => Call::Alltoall(self.counts.as_ref().map(|[a, b]| (&a[..], &b[..]))),
            Kind::Gather => Call::Gather(root, counts),
            Kind::Scatter => Call::Scatter(root, counts),
            Kind::Sendrecv => Call::Sendrecv(self.neighbours.0, self.neighbours.1, op as u32),
        }
    }

    #[track_caller]
    pub fn check(&self, output: &[T]) {
        let (start, expected) = &self.expected;
        let what = (self.call(), self.input.as_ref().map(Vec::len), self.output.len());
        assert_same_bits(&output[*start..][..expected.len()], expected, what);
    }

    pub fn run(&self, comm: &mut Communicator, memory: &impl Memory, is_scoped: bool) {
        let form = (self.call(), is_scoped);
        self.check(&memory.try_call(comm, form, self.input.as_deref(), &self.output).unwrap());
    }
}
