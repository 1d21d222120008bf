//! Heat spreads round a ring of cells, of which each rank owns a stretch. At each step the cells
//! next to a stretch, its halo, travel while the rank computes all that does not need them.
//!
//! ```sh
//! cargo build --release -p ibcomm-examples --example halo
//! ibcomm run -n 4 target/release/examples/halo
//! ```

use std::mem;

use anyhow::{Result, ensure};
use ibcomm::{Communicator, Op};

const CELLS_PER_RANK: usize = 1000;
const STEPS: usize = 100;

// On one or two ranks both neighbours are the same rank, so tags tell their messages apart.
const RIGHTWARDS: u32 = 0;
const LEFTWARDS: u32 = 1;

fn main() -> Result<()> {
    let mut comm = Communicator::from_env()?;
    let (rank, ranks) = (comm.rank(), comm.size());
    let own = rank * CELLS_PER_RANK..(rank + 1) * CELLS_PER_RANK;

    let mut cells: Vec<f64> = own.clone().map(initial).collect();
    let mut next = cells.clone();
    for _ in 0..STEPS {
        step(&mut comm, &cells, &mut next)?;
        mem::swap(&mut cells, &mut next);
    }

    let serial = serial_run(ranks * CELLS_PER_RANK);
    let mut wrong = [cells.iter().zip(&serial[own]).filter(|(a, b)| a != b).count() as u64];
    comm.allreduce_in_place(&mut wrong, Op::Sum)?;
    comm.close()?;
    ensure!(wrong == [0], "{} cells differ from a serial run", wrong[0]);
    if rank == 0 {
        println!("after {STEPS} steps, all {} cells match a serial run", serial.len());
    }
    Ok(())
}

fn step(comm: &mut Communicator, cells: &[f64], next: &mut [f64]) -> ibcomm::Result<()> {
    let (rank, ranks, last) = (comm.rank(), comm.size(), cells.len() - 1);
    let (left, right) = ((rank + ranks - 1) % ranks, (rank + 1) % ranks);
    let (mut left_halo, mut right_halo) = ([0.0], [0.0]);

    // The halo stays borrowed until the scope has waited for it, so it cannot be read too early.
    comm.scope(|scope| {
        scope.start_sendrecv_tagged(&cells[last..], &mut left_halo, right, left, RIGHTWARDS)?;
        scope.start_sendrecv_tagged(&cells[..1], &mut right_halo, left, right, LEFTWARDS)?;
        for (cell, around) in next[1..last].iter_mut().zip(cells.windows(3)) {
            *cell = diffuse(around[0], around[1], around[2]);
        }
        Ok(())
    })?;

    next[0] = diffuse(left_halo[0], cells[0], cells[1]);
    next[last] = diffuse(cells[last - 1], cells[last], right_halo[0]);
    Ok(())
}

fn initial(cell: usize) -> f64 {
    (cell % 97) as f64
}

fn diffuse(left: f64, centre: f64, right: f64) -> f64 {
    0.25 * (left + right) + 0.5 * centre
}

fn serial_run(len: usize) -> Vec<f64> {
    (0..STEPS).fold((0..len).map(initial).collect(), |cells: Vec<f64>, _| {
        let updated = |i| diffuse(cells[(i + len - 1) % len], cells[i], cells[(i + 1) % len]);
        (0..len).map(updated).collect()
    })
}
