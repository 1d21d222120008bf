//! What `bench` and `check --matrix` run: each rank's call, and its arrays before and after.

use std::ops::Range;

use anyhow::Result;
use ibcomm::{Communicator, DataType, Op};

use crate::collective::Collective;
use crate::element::Differences;
use crate::memory::{Array, Arrays, Call, Memory, Shape};
use crate::pattern::{Contents, Pattern};

/// One collective with its arguments.
#[derive(Clone, Copy, Debug)]
pub struct Case {
    pub collective: Collective,
    pub ranks: usize,
    pub data_type: DataType,
    /// The elements of one part, if the collective has parts, and otherwise of the array.
    pub len: usize,
    /// Whether parts differ in length, some being empty.
    pub is_uneven: bool,
    pub op: Option<Op>,
    pub root: Option<usize>,
}

/// One rank's role in a case.
pub struct Role {
    case: Case,
    pub call: Call,
    /// What the input and the output are made of.
    arrays: [Vec<Piece>; 2],
}

/// A run of elements in an array.
#[derive(Clone, Copy)]
struct Piece {
    len: usize,
    /// Without this, every bit starts out wrong.
    before: Option<Data>,
    /// Without this, the call may leave anything there.
    after: Option<Data>,
}

/// A part of one rank's contribution, or of the reduction of all.
#[derive(Clone, Copy)]
struct Data {
    part: usize,
    source: Option<usize>,
}

impl Case {
    /// An even case, with a sum and root 0 if it needs them.
    pub fn new(collective: Collective, ranks: usize, data_type: DataType, len: usize) -> Self {
        let (op, root) =
            (collective.reduces().then_some(Op::Sum), collective.has_root().then_some(0));
        Self { collective, ranks, data_type, len, is_uneven: false, op, root }
    }

    /// The size of the whole array, if its parts are even.
    pub fn bytes(&self) -> usize {
        self.len * self.data_type.size() * if self.collective.has_parts() { self.ranks } else { 1 }
    }

    pub fn has_form_in_place(&self) -> bool {
        !matches!(
            (self.collective, self.is_uneven),
            (Collective::Sendrecv, _) | (Collective::Alltoall, true)
        )
    }

    fn count(&self, part: usize) -> usize {
        let lens = [self.len, 0, self.len / 2, self.len + self.len.min(3)];
        if self.is_uneven { lens[(part + self.len) % lens.len()] } else { self.len }
    }

    /// A case with no form in place runs out of place.
    pub fn role(&self, rank: usize, in_place: bool) -> Role {
        let Self { collective, ranks, .. } = *self;
        let in_place = in_place && self.has_form_in_place();
        let (op, root) = (self.op.unwrap_or(Op::Sum), self.root.unwrap_or(0));
        let (to, from) = ((rank + 1) % ranks, (rank + ranks - 1) % ranks);

        let piece = |len, before, after| Piece { len, before, after };
        let kept = |len, part| {
            let own = Some(Data { part, source: Some(rank) });
            piece(len, own, own)
        };
        let received = |len, part, source| piece(len, None, Some(Data { part, source }));
        let all = |piece: &dyn Fn(usize) -> Piece| (0..ranks).map(piece).collect::<Vec<_>>();
        let on_root = |pieces| if rank == root { pieces } else { Vec::new() };
        let whole = || vec![kept(self.len, 0)];
        let whole_from = |source| vec![received(self.len, 0, source)];
        let own_part = || vec![kept(self.count(rank), rank)];
        let own_part_from = |source| vec![received(self.count(rank), rank, source)];
        let parts = || all(&|part| kept(self.count(part), part));
        let gathered = || all(&|part| received(self.count(part), part, Some(part)));

        let [mut input, mut output] = match collective {
            Collective::Allreduce => [whole(), whole_from(None)],
            Collective::Broadcast if rank == root => [whole(), Vec::new()],
            Collective::Broadcast => [Vec::new(), whole_from(Some(root))],
            Collective::Reduce => [whole(), on_root(whole_from(None))],
            Collective::ReduceScatter => [parts(), own_part_from(None)],
            Collective::Allgather => [own_part(), gathered()],
            Collective::Alltoall => [
                all(&|peer| kept(self.count(2 * rank + peer), peer)),
                all(&|peer| received(self.count(2 * peer + rank), rank, Some(peer))),
            ],
            Collective::Gather => [own_part(), on_root(gathered())],
            Collective::Scatter => [on_root(parts()), own_part_from(Some(root))],
            Collective::Sendrecv => [whole(), whole_from(Some(from))],
            Collective::Barrier => Default::default(),
        };

        let lens = |pieces: &[Piece]| pieces.iter().map(|piece| piece.len).collect();
        let counts = self.is_uneven.then(|| match collective {
            Collective::Alltoall => [lens(&input), lens(&output)],
            _ => [lens(&parts()), Vec::new()],
        });
        if in_place {
            input = overlay(collective, rank, input, std::mem::take(&mut output));
        }
        let in_place = in_place || (collective == Collective::Broadcast && rank == root);
        let call = Call { collective, in_place, counts, op, root, to, from };
        Role { case: *self, call, arrays: [input, output] }
    }
}

/// The one array that is both `input` and `output` to a call in place.
fn overlay(
    collective: Collective,
    rank: usize,
    mut input: Vec<Piece>,
    mut output: Vec<Piece>,
) -> Vec<Piece> {
    match collective {
        _ if input.is_empty() => return output,
        _ if output.is_empty() => {}
        Collective::Scatter => {}
        Collective::Allgather | Collective::Gather => {
            output[rank] = input[0];
            return output;
        }
        Collective::ReduceScatter => {
            input.iter_mut().for_each(|piece| piece.after = None);
            input[rank].after = output[0].after;
        }
        _ => input.iter_mut().zip(output).for_each(|(piece, result)| piece.after = result.after),
    }
    input
}

impl Role {
    pub fn shape(&self, memory: Memory) -> Shape {
        let lens = self.arrays.each_ref().map(|pieces| pieces.iter().map(|piece| piece.len).sum());
        Shape { data_type: self.case.data_type, lens, memory }
    }

    /// Makes the call once on the data of `seed`. An input that changed counts as wrong too.
    pub fn verify(
        &self,
        comm: &mut Communicator,
        arrays: &mut dyn Arrays,
        seed: u64,
    ) -> Result<Differences> {
        self.prepare(arrays, seed)?;
        arrays.repeat(comm, &self.call, 1)?;
        let mut differences = Differences::default();
        for array in [Array::Output, Array::Input] {
            self.compare(array, seed, arrays.read(array)?, &mut differences);
        }
        Ok(differences)
    }

    /// Fills both arrays for a call on the data of `seed`.
    pub fn prepare(&self, arrays: &mut dyn Arrays, seed: u64) -> Result<()> {
        let write = |array| arrays.write(array, &mut |bytes| self.fill(array, seed, bytes));
        [Array::Input, Array::Output].into_iter().try_for_each(write)
    }

    pub fn fill(&self, array: Array, seed: u64, bytes: &mut [u8]) {
        for (range, Piece { len, before, after }) in self.pieces(array) {
            let contents = |data| self.contents(data, len, seed);
            let wrong = || after.map(|data| contents(data).inverted());
            if let Some(contents) = before.map(contents).or_else(wrong) {
                contents.write(&mut bytes[range]);
            }
        }
    }

    pub fn compare(&self, array: Array, seed: u64, bytes: &[u8], differences: &mut Differences) {
        let is_result = array == Array::Output || self.call.in_place;
        for (range, Piece { len, after, .. }) in self.pieces(array) {
            let Some(data) = after else { continue };
            let (start, shown) =
                (range.start / self.case.data_type.size(), differences.first.len());
            self.contents(data, len, seed).compare(start, &bytes[range], differences);
            if !is_result {
                differences.first[shown..].iter_mut().for_each(|text| text.insert_str(0, "input "));
            }
        }
    }

    /// The pieces that are not empty, each with its bytes' place in the array.
    fn pieces(&self, array: Array) -> impl Iterator<Item = (Range<usize>, Piece)> {
        let pieces = self.arrays[array as usize].iter().filter(|piece| piece.len > 0);
        pieces.scan(0, |end, &piece| {
            let start = *end;
            *end += piece.len * self.case.data_type.size();
            Some((start..*end, piece))
        })
    }

    fn contents(&self, Data { part, source }: Data, len: usize, seed: u64) -> Contents {
        let Case { data_type, ranks, .. } = self.case;
        let seed = seed << 32 | part as u64;
        let pattern = Pattern { data_type, op: self.call.op, ranks, len, seed };
        source.map_or_else(|| pattern.reduction(), |rank| pattern.contribution(rank))
    }
}
