//! A rank that makes very many calls, and says from time to time what it holds.
//!
//! Most calls are on one communicator, whose leaks would be hidden if it were ever replaced.

use std::thread;
use std::time::Duration;

use anyhow::{Result, ensure};
use ibcomm::{Communicator, ErrorKind};

use crate::driver::report;
use crate::protocol::Event;
use crate::script::{Script, dice, hash};
use crate::usage;
use crate::worker::Worker;

/// The steps of a round: on the lasting communicator, and on each of the others.
const STEPS: usize = 600;
const STEPS_ASIDE: usize = 20;
const MOST_BYTES: usize = 2 << 20;
/// For the control thread to hang up on the communicators that have ended.
const TIME_TO_SETTLE: Duration = Duration::from_millis(20);

pub fn run(seed: u64, least_calls: u64) -> Result<()> {
    let mut lasting = Communicator::from_env()?;
    let (rank, size) = (lasting.rank(), lasting.size());
    let links = (0..size).filter_map(|peer| lasting.link_to(peer));
    report(Event::Joined(links.map(|link| link.to_string()).collect()));
    let mut fragile = lasting.duplicate()?;
    let mut worker = Worker::new(dice((seed, rank)), None)?;

    let (mut calls, mut round) = (0, 0);
    while calls < least_calls {
        // The first round touches the pages of links and pools, which would else take very many.
        let long_one_in = if round == 0 { 2 } else { 50 };
        let mut work = |comm: &mut Communicator, name: &str, steps| -> Result<u64> {
            let seed = hash((seed, round, name));
            let script = Script { seed, size: comm.size(), most_bytes: MOST_BYTES, long_one_in };
            (0..steps).map(|index| script.step(index)).try_fold(0, |calls, step| {
                worker.take(comm, &step)?;
                Ok(calls + step.calls.len().max(1) as u64)
            })
        };
        calls += work(&mut lasting, "lasting", STEPS)?;

        let place = hash((seed, round, rank)) as usize;
        let mut group = lasting.split(place % 2, place / 2 % size)?;
        work(&mut group, "group", STEPS_ASIDE)?;
        if round % 2 == 0 {
            group.close()?;
        } else {
            drop(group);
        }

        work(&mut fragile, "fragile", STEPS_ASIDE)?;
        lasting.barrier()?;
        fragile = abort_and_shrink(fragile, round % size)?;

        worker.check_canaries();
        lasting.barrier()?;
        thread::sleep(TIME_TO_SETTLE);
        report(Event::Used(usage::measure(calls)?));
        round += 1;
    }
    fragile.close()?;
    lasting.close()?;
    report(Event::Finished((0..size).collect()));
    Ok(())
}

fn abort_and_shrink(mut comm: Communicator, culprit: usize) -> Result<Communicator> {
    if comm.rank() == culprit {
        comm.abort_handle().abort();
    }
    let outcome = comm.barrier();
    let cause = outcome.as_ref().err().map(|error| (error.kind(), error.rank()));
    ensure!(cause == Some((ErrorKind::Aborted, Some(culprit))), "an abort gave {outcome:?}");
    let size = comm.size();
    let (comm, survivors) = comm.shrink()?;
    ensure!(survivors.len() == size, "only {survivors:?} survived an abort");
    Ok(comm)
}
