//! Passes a list round a ring of ranks. Each adds its own rank, and rank 0 prints the result.
//!
//! ```sh
//! cargo build --release -p ibcomm-examples --example sendrecv
//! ibcomm run -n 4 target/release/examples/sendrecv
//! ```

use anyhow::Result;
use ibcomm::Communicator;

fn main() -> Result<()> {
    let mut comm = Communicator::from_env()?;
    let (rank, size) = (comm.rank(), comm.size());
    let (next, previous) = ((rank + 1) % size, (rank + size - 1) % size);

    // A receive must have the type and length of the send that it meets.
    if rank > 0 {
        let mut visited = vec![0_usize; rank];
        comm.recv(&mut visited, previous)?;
        visited.push(rank);
        comm.send(&visited, next)?;
    } else {
        // A sendrecv does both at once, so it works even where the next rank is this one.
        let mut visited = vec![0_usize; size];
        comm.sendrecv(&[rank], &mut visited, next, previous)?;
        println!("the message went through ranks {visited:?}");
    }
    Ok(comm.close()?)
}
