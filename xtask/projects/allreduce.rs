//! An rsmpi program that hands one allreduce to ibcomm, and compares it with MPI's.

use ibcomm::{Communicator, Op};
use ibcomm_mpi::MpiBootstrap;
use mpi::collective::SystemOperation;
use mpi::traits::{Communicator as _, CommunicatorCollectives};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let universe = mpi::initialize().ok_or("MPI was initialised already")?;
    let world = universe.world();
    let mut comm = Communicator::builder().bootstrap(MpiBootstrap::new(&world)?).build()?;
    assert!(comm.size() > 1, "the launcher belongs to another MPI");

    let input: Vec<i32> = (0..100_003).map(|index| index * (world.rank() + 1)).collect();
    let (mut ours, mut theirs) = (vec![0; input.len()], vec![0; input.len()]);
    comm.allreduce(&input, &mut ours, Op::Sum)?;
    world.all_reduce_into(&input[..], &mut theirs[..], SystemOperation::sum());
    assert!(ours == theirs, "ibcomm and MPI disagree");

    println!("Rank {} of {} has the same sums as MPI", comm.rank(), comm.size());
    Ok(comm.close()?)
}
