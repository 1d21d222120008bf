//! Passes a list round a ring of ranks. Each adds its own rank, and rank 0 prints the result.
//!
//! ```sh
//! cargo build --release -p ibcomm-examples --example sendrecv
//! ibcomm run -n 4 target/release/examples/sendrecv
//! ```

use anyhow::{Result, ensure};
use ibcomm::Communicator;

fn main() -> Result<()> {
    let mut comm = Communicator::from_env()?;
    let (rank, size) = (comm.rank(), comm.size());
    ensure!(size > 1, "this needs two ranks or more: start it with `ibcomm run -n 2` or mpirun");
    let (next, previous) = ((rank + 1) % size, (rank + size - 1) % size);

    // A receive must have the type and length of the send that it meets.
    let mut visited = vec![0_usize; rank];
    if rank > 0 {
        comm.recv(&mut visited, previous)?;
    }
    visited.push(rank);
    comm.send(&visited, next)?;

    if rank == 0 {
        visited.resize(size, 0);
        comm.recv(&mut visited, previous)?;
        println!("the message went through ranks {visited:?}");
    }
    Ok(comm.close()?)
}
