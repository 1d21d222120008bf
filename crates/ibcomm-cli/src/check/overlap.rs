//! The matrix's cases that have several calls outstanding at once. They run on host memory.

use anyhow::Result;
use ibcomm::{Communicator, DataType, Error};

use crate::case::{Case, Role};
use crate::collective::Collective;
use crate::element::Differences;
use crate::memory::{Array, Call, Memory};

/// One call's bytes, and what they should become.
struct Trial {
    role: Role,
    seed: u64,
}

impl Trial {
    fn new(comm: &Communicator, collective: Collective, len: usize, seed: u64) -> Self {
        let case = Case::new(collective, comm.size(), DataType::U8, len);
        Self { role: case.role(comm.rank(), false), seed }
    }

    fn array(&self, array: Array) -> Vec<u8> {
        let mut bytes = vec![0; self.role.shape(Memory::Slice).lens[array as usize]];
        self.role.fill(array, self.seed, &mut bytes);
        bytes
    }

    fn arrays(&self) -> (Vec<u8>, Vec<u8>) {
        (self.array(Array::Input), self.array(Array::Output))
    }

    fn compare(&self, (input, output): &(Vec<u8>, Vec<u8>), differences: &mut Differences) {
        self.role.compare(Array::Output, self.seed, output, differences);
        self.role.compare(Array::Input, self.seed, input, differences);
    }
}

/// Sends three messages to the next rank, which receives the last one first.
pub fn tags(comm: &mut Communicator, len: usize, seed: u64) -> Result<Differences> {
    const TAGS: [u32; 3] = [7, 0, u32::MAX];
    let trials = [0, 1, 2].map(|n| Trial::new(comm, Collective::Sendrecv, len, 3 * seed + n));
    let mut arrays = trials.each_ref().map(Trial::arrays);
    let Call { to, from, .. } = trials[0].role.call;
    comm.scope(|scope| {
        let mut receives = Vec::new();
        for ((input, output), tag) in arrays.iter_mut().zip(TAGS) {
            scope.start_send_tagged(input, to, tag)?;
            receives.push((output, tag));
        }
        receives
            .into_iter()
            .rev()
            .try_for_each(|(output, tag)| scope.recv_tagged(output, from, tag))
    })?;
    Ok(compare(&trials, &arrays))
}

/// Starts two collectives and a sendrecv, makes a blocking call, and waits in the other order.
pub fn requests(comm: &mut Communicator, len: usize, seed: u64) -> Result<Differences> {
    use Collective::{Allgather, Allreduce, Alltoall, Sendrecv};
    let part = len.div_ceil(comm.size());
    let trials =
        [(Allreduce, len, 0), (Sendrecv, len, 1), (Allgather, part, 2), (Alltoall, part, 3)]
            .map(|(collective, len, n)| Trial::new(comm, collective, len, 4 * seed + n));
    let [first, second, third, mut fourth] = trials.each_ref().map(Trial::arrays);
    let Call { op, to, from, .. } = trials[0].role.call;

    let run = || -> Result<_, Error> {
        let first = comm.start_allreduce(first.0, first.1, op)?;
        let second = comm.start_sendrecv(second.0, second.1, to, from)?;
        let third = comm.start_allgather(third.0, third.1)?;
        comm.alltoall(&fourth.0, &mut fourth.1)?;
        let (third, second, first) = (third.wait()?, second.wait()?, first.wait()?);
        Ok([first, second, third, fourth])
    };
    Ok(compare(&trials, &run()?))
}

fn compare(trials: &[Trial], results: &[(Vec<u8>, Vec<u8>)]) -> Differences {
    let mut differences = Differences::default();
    trials.iter().zip(results).for_each(|(trial, result)| trial.compare(result, &mut differences));
    differences
}
