//! Every way to disagree, on any link and memory.

use ibcomm::{Communicator, ErrorKind, Op, Result};

use super::Setup;
use crate::harness::assert_fails;
use crate::memory::{Call, Memory};

const RANKS: usize = 3;
const ODD: usize = RANKS - 1;

#[derive(Clone, Copy)]
enum Step {
    Integers(Call<'static>, usize),
    Floats(Call<'static>, usize),
}

fn make(memory: &impl Memory, comm: &mut Communicator, steps: &[Step]) -> Result<()> {
    steps.iter().try_for_each(|step| match *step {
        Step::Integers(call, len) => {
            memory.try_call(comm, (call, false), None, &vec![1_i32; len]).map(drop)
        }
        Step::Floats(call, len) => {
            memory.try_call(comm, (call, false), None, &vec![1_f32; len]).map(drop)
        }
    })
}

impl<M: Memory> Setup<M> {
    pub fn check_mismatches(&self) {
        let (long, add) = (self.long, Call::Allreduce(Op::Sum));
        let sum = |len| Step::Integers(add, len);
        let broadcast = |root| Step::Integers(Call::Broadcast(root), long);
        let [many, one_more] = [long, long + 1].map(|len| format!("({len} i32"));
        // What most ranks do, what the odd one does, and what the error must say of each.
        let cases: [(&[Step], &[Step], [&str; 2]); _] = [
            (&[sum(long)], &[sum(long + 1)], [&many, &one_more]),
            (&[sum(1)], &[sum(long)], ["(1 i32", &many]),
            (&[sum(long)], &[Step::Floats(add, long)], ["i32", "f32"]),
            (&[sum(4)], &[Step::Integers(Call::Allreduce(Op::Max), 4)], ["sum", "max"]),
            (&[broadcast(0)], &[broadcast(ODD)], ["root 0", "root 2"]),
            (&[sum(long)], &[broadcast(ODD)], ["allreduce", "broadcast"]),
            (&[sum(4), sum(5)], &[sum(5)], ["(4 i32", "(5 i32"]),
        ];
        (self.job)(RANKS).run_bare(|rank| {
            let memory = (self.memory)(rank);
            for (usual, odd, words) in cases {
                let mut comm = Communicator::from_env().unwrap();
                let steps = if rank == ODD { odd } else { usual };
                let outcome = make(&memory, &mut comm, &steps[..1]);
                // Only a broadcast can end without data from a rank that disagrees.
                assert!(
                    outcome.is_err() || matches!(steps[0], Step::Integers(Call::Broadcast(_), _))
                );
                let outcome = outcome.and(make(&memory, &mut comm, &steps[1..]));
                let words = [words[0], words[1], "rank 2"];
                let error = assert_fails(outcome.and(comm.barrier()), ErrorKind::Mismatch, &words);
                assert_eq!(make(&memory, &mut comm, &[sum(1)]), Err(error.clone()));
                assert_eq!(comm.close(), Err(error));
            }

            let mut comm = Communicator::from_env().unwrap();
            let outcome = make(&memory, &mut comm, &[sum(4)]);
            if rank != ODD {
                let outcome = outcome.and(make(&memory, &mut comm, &[sum(long)]));
                assert_fails(outcome, ErrorKind::PeerClosed, &["rank 2", "closed"]);
            }
        });
    }
}
