//! Checks a collective's lengths, and says where its buffers lie in the array of all ranks' parts.

use ibcomm_collectives::Collective;
use ibcomm_collectives::internal::Extent;

use crate::call::{Operation, Size};
use crate::order::{Counts, Operands};
use crate::{Error, Result};

/// Lengths are in units: the elements of a reduction, or else bytes.
pub(crate) struct Geometry {
    pub(crate) collective: Collective,
    pub(crate) extent: Extent,
    /// Where the input and the output start in the whole array.
    pub(crate) origins: [usize; 2],
    pub(crate) size: Size,
    pub(crate) total_bytes: usize,
}

/// What a buffer holds of the whole array.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Holds {
    Nothing,
    OwnPart,
    All,
}

pub(crate) fn check_rank(rank: usize, ranks: usize) -> Result<()> {
    match rank < ranks {
        true => Ok(()),
        false => Err(Error::invalid(format_args!("there is no rank {rank}: the job has {ranks}"))),
    }
}

/// One rank's arguments to a collective.
pub(crate) struct Arguments<'a> {
    pub(crate) operation: Operation,
    pub(crate) counts: Counts<'a>,
    pub(crate) operands: &'a Operands,
    pub(crate) rank: usize,
    pub(crate) ranks: usize,
}

impl Arguments<'_> {
    pub(crate) fn geometry(&self) -> Result<Geometry> {
        use Holds::{All, Nothing, OwnPart};
        self.operation.root().map_or(Ok(()), |root| check_rank(root, self.ranks))?;
        let at = |root| if root == self.rank { All } else { Nothing };
        let (collective, mut holds) = match self.operation {
            Operation::Allreduce(_) => return self.whole(Collective::Allreduce, All),
            Operation::Reduce(_, root) => return self.whole(Collective::Reduce(root), at(root)),
            Operation::Broadcast(root) => return self.whole(Collective::Broadcast(root), All),
            // An empty allreduce is a barrier: nobody leaves it before all have come.
            Operation::Barrier | Operation::Close | Operation::Refused => {
                return self.whole(Collective::Allreduce, All);
            }
            Operation::ReduceScatter(_) => (Collective::ReduceScatter, [All, OwnPart]),
            Operation::Allgather | Operation::Split => (Collective::Allgather, [OwnPart, All]),
            Operation::Alltoall => (Collective::Alltoall, [All, All]),
            Operation::Gather(root) => (Collective::Gather(root), [OwnPart, at(root)]),
            Operation::Scatter(root) => (Collective::Scatter(root), [at(root), OwnPart]),
        };
        if self.operands.in_place {
            holds = [holds[0].max(holds[1]); 2];
        }
        let (extent, size, own, total_bytes) = match self.counts {
            Counts::Pairs(sent, received) => return self.pairs(sent, received),
            Counts::Uneven(counts) => {
                let offsets = self.offsets(&[counts])?;
                let (own, total) =
                    (offsets[self.rank]..offsets[self.rank + 1], offsets[self.ranks]);
                (self.uneven(&offsets), Size::Counts(fingerprint(&offsets)), own, total)
            }
            Counts::Even => {
                let part = self.even_part(holds)?;
                let own = part.saturating_mul(self.rank)..part.saturating_mul(self.rank + 1);
                let total = part.checked_mul(self.ranks).ok_or_else(too_long)?;
                (Extent::Even(part / self.unit()), Size::Bytes(part), own, total)
            }
        };
        let why = match self.counts {
            Counts::Even => format!("for {} ranks with {} each", self.ranks, self.len(own.len())),
            _ => "by the counts".to_owned(),
        };
        for (which, holds) in holds.into_iter().enumerate().filter(|&(_, holds)| holds != Nothing) {
            self.require(which, if holds == All { total_bytes } else { own.len() }, &why)?;
        }
        let origins = holds.map(|holds| if holds == OwnPart { own.start / self.unit() } else { 0 });
        Ok(Geometry { collective, extent, origins, size, total_bytes })
    }

    fn unit(&self) -> usize {
        if self.operation.op().is_some() { self.operands.element.size } else { 1 }
    }

    fn len(&self, bytes: usize) -> usize {
        bytes.checked_div(self.operands.element.size).unwrap_or(0)
    }

    fn name(&self, which: usize) -> &str {
        if self.operands.in_place { "data" } else { ["input", "output"][which] }
    }

    fn require(&self, which: usize, bytes: usize, why: &str) -> Result<()> {
        let (name, given) = (self.name(which), self.operands.bytes[which]);
        if given == bytes {
            return Ok(());
        }
        let (given, needed) = (self.len(given), self.len(bytes));
        Err(Error::invalid(format_args!(
            "the {name} has {given} elements, but must have {needed}, {why}"
        )))
    }

    fn whole(&self, collective: Collective, output: Holds) -> Result<Geometry> {
        let bytes = self.operands.bytes[0];
        if output == Holds::All {
            self.require(1, bytes, "as the input does")?;
        }
        let extent = Extent::Whole(bytes / self.unit());
        Ok(Geometry {
            collective,
            extent,
            origins: [0; 2],
            size: Size::Bytes(bytes),
            total_bytes: bytes,
        })
    }

    /// The bytes of each part.
    fn even_part(&self, holds: [Holds; 2]) -> Result<usize> {
        if let Some(which) = holds.iter().position(|&holds| holds == Holds::OwnPart) {
            return Ok(self.operands.bytes[which]);
        }
        let (name, len, ranks) = (self.name(0), self.len(self.operands.bytes[0]), self.ranks);
        match len.is_multiple_of(ranks) {
            true => Ok(self.operands.bytes[0] / ranks),
            false => Err(Error::invalid(format_args!(
                "the {name} has {len} elements, which {ranks} ranks cannot share equally"
            ))),
        }
    }

    fn pairs(&self, sent: &[usize], received: &[usize]) -> Result<Geometry> {
        let offsets = self.offsets(&[sent, received])?;
        let (middle, end, rank) = (offsets[self.ranks], offsets[2 * self.ranks], self.rank);
        if self.operands.in_place && end > 0 {
            return Err(Error::invalid("an alltoall with uneven counts cannot work in place"));
        }
        self.require(0, middle, "by the counts to send")?;
        self.require(1, end - middle, "by the counts to receive")?;
        if sent[rank] != received[rank] {
            return Err(Error::invalid(format_args!(
                "rank {rank} sends itself {} elements, but expects {}",
                sent[rank], received[rank]
            )));
        }
        Ok(Geometry {
            collective: Collective::UnevenAlltoall,
            extent: self.uneven(&offsets),
            origins: [0, middle],
            size: Size::Counts(0),
            total_bytes: middle,
        })
    }

    /// The byte at which each part starts, and then the end of the last.
    fn offsets(&self, lists: &[&[usize]]) -> Result<Vec<usize>> {
        if let Some(counts) = lists.iter().find(|counts| counts.len() != self.ranks) {
            let (given, ranks) = (counts.len(), self.ranks);
            return Err(Error::invalid(format_args!("there are {given} counts for {ranks} ranks")));
        }
        let mut end = 0_usize;
        let ends = lists.iter().copied().flatten().map(|count| {
            end = end.checked_add(count.checked_mul(self.operands.element.size)?)?;
            Some(end)
        });
        [Some(0)].into_iter().chain(ends).collect::<Option<_>>().ok_or_else(too_long)
    }

    fn uneven(&self, offsets: &[usize]) -> Extent {
        Extent::Uneven(offsets.iter().map(|offset| offset / self.unit()).collect())
    }
}

fn too_long() -> Error {
    Error::invalid("the ranks' parts add up to more than any memory")
}

/// The same in every build. Each step is a bijection, so one changed count always shows.
fn fingerprint(offsets: &[usize]) -> u64 {
    offsets.windows(2).fold(1, |hash, part| {
        let mixed = (hash ^ (part[1] - part[0]) as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        mixed ^ mixed >> 29
    })
}
