//! A rank of a job that meets a fault: it works, reports its errors, and may shrink and go on.

use std::time::Duration;

use ibcomm::{Algorithm, Builder, Communicator, Error, ErrorKind, Op};

use crate::acts::{self, Actor};
use crate::driver::{self, report, report_wrong};
use crate::protocol::{Act, Event, Failure, Role, Slip, Stage};
use crate::script::{Script, WINDOW, dice, hash, pick};
use crate::worker::Worker;

/// A run has at most two faults, so any more shrinks than this get nowhere.
const MOST_SHRINKS: usize = 4;

struct Rank<'a> {
    role: &'a Role,
    worker: Worker,
    actor: Actor,
    /// The first numbers of the communicator's ranks.
    members: Vec<usize>,
    shrinks: usize,
}

/// Why a rank stopped before the end of the script.
enum Halt {
    Failed(Stage, Error),
    Leaves,
}

pub fn run(role: &Role) -> anyhow::Result<()> {
    let number = |name| -> anyhow::Result<usize> { Ok(std::env::var(name)?.parse()?) };
    let (rank, size) = (number("IBCOMM_RANK")?, number("IBCOMM_SIZE")?);
    let mut worker = Worker::new(dice((role.seed, "rank", rank)), role.device)?;
    (worker.meanwhile, worker.computation) = (acts::panic_if_due, Duration::from_millis(1));
    let actor = Actor::new(dice((role.seed, "actor", rank)));
    let mut rank = Rank { role, worker, actor, members: (0..size).collect(), shrinks: 0 };
    report(Event::Ready);
    driver::await_cue();

    let failed = rank.live();
    report(Event::Done);
    if role.lingers {
        driver::await_release();
    }
    drop(failed);
    rank.worker.check_canaries();
    Ok(())
}

fn builder(role: &Role) -> Builder {
    let dice = &mut dice((role.seed, "settings"));
    let mut algorithm = dice.bool().then(|| pick(dice, Algorithm::ALL));
    let mut is_reproducible = algorithm.is_none() && dice.u8(..4) == 0;
    let mut chunk_bytes = pick(dice, &[32 << 10, 512 << 10, 512 << 10]);
    if role.is_victim && role.slip == Some(Slip::Settings) {
        match (dice.bool(), algorithm) {
            (true, _) => chunk_bytes *= 2,
            (false, Some(_)) => algorithm = None,
            (false, None) => is_reproducible = !is_reproducible,
        }
    }
    let builder = Communicator::builder().algorithm(algorithm).reproducible(is_reproducible);
    let builder =
        builder.chunk_size(chunk_bytes).gpu_work_memory(pick(dice, &[32 << 20, 128 << 20]));
    match role.act {
        Some((Act::Panic, _)) => builder.wait_hook(acts::panic_if_due),
        _ => builder,
    }
}

impl Rank<'_> {
    /// Returns the communicator, if it has failed and is still there.
    fn live(&mut self) -> Option<Communicator> {
        if let (None, Some((act, delay))) = (self.role.at, self.role.act) {
            self.actor.begin(act, delay, None);
        }
        if self.role.is_victim && self.role.slip == Some(Slip::Settings) {
            report(Event::Injected);
        }
        let mut comm =
            builder(self.role).build().map_err(|e| self.report(Stage::StartUp, &e)).ok()?;
        let links = (0..comm.size()).filter_map(|peer| comm.link_to(peer));
        report(Event::Joined(links.map(|link| link.to_string()).collect()));
        loop {
            match self.work(&mut comm) {
                Ok(()) => break,
                Err(Halt::Leaves) => return self.leave(comm),
                Err(Halt::Failed(stage, error)) => {
                    self.report(stage, &error);
                    let later = comm.barrier();
                    if later.as_ref().err() != Some(&error) {
                        report_wrong(format!("the call after a failure returned {later:?}"));
                    }
                }
            }
            if !self.role.shrinks || self.shrinks == MOST_SHRINKS {
                return Some(comm);
            }
            comm = self.shrink(comm)?;
        }
        match comm.close() {
            Ok(()) => report(Event::Finished(self.members.clone())),
            Err(error) => self.report(Stage::Close, &error),
        }
        None
    }

    fn work(&mut self, comm: &mut Communicator) -> Result<(), Halt> {
        let Role { seed, steps, most_bytes, is_victim, .. } = *self.role;
        let seed = hash((seed, self.shrinks));
        let script = Script { seed, size: comm.size(), most_bytes, long_one_in: 2 };
        let at = self.role.at.filter(|_| self.shrinks == 0);
        for index in 0.. {
            let failed = |error| Halt::Failed(Stage::Step(index), error);
            match self.role.act.filter(|_| at == Some(index)) {
                Some((Act::Leave, _)) => return Err(Halt::Leaves),
                Some((act, delay)) => self.actor.begin(act, delay, Some(comm)),
                None => {}
            }
            acts::panic_if_due();

            let offset = at.and_then(|at| index.checked_sub(at)).filter(|&offset| offset < WINDOW);
            if let (Some(slip), Some(offset)) = (self.role.slip, offset) {
                self.slip(comm, &script, slip, offset, is_victim).map_err(failed)?;
                continue;
            }
            self.worker.take(comm, &script.step(index)).map_err(failed)?;
            if index >= steps.max(at.unwrap_or(0) + WINDOW) {
                let mut all_are_done = [u8::from(self.actor.is_done())];
                comm.allreduce_in_place(&mut all_are_done, Op::And).map_err(failed)?;
                if all_are_done == [1] {
                    break;
                }
                // Waiting for the fault should not take the CPU from other runs.
                std::thread::sleep(Duration::from_millis((index - steps).min(20) as u64));
            }
        }
        Ok(())
    }

    fn slip(
        &mut self,
        comm: &mut Communicator,
        script: &Script,
        slip: Slip,
        offset: usize,
        is_victim: bool,
    ) -> ibcomm::Result<()> {
        if is_victim && offset == 0 {
            report(Event::Injected);
        }
        let Some(step) = script.window(slip, offset, is_victim) else { return Ok(()) };
        match self.worker.take(comm, &step) {
            Err(error) if error.kind() == ErrorKind::InvalidArgument && slip == Slip::Refused => {
                if is_victim && offset == 0 {
                    Ok(())
                } else {
                    Err(error)
                }
            }
            Ok(()) if step.is_meeting() => {
                report_wrong(format!("this succeeded in spite of the mismatch: {step:?}"));
                Ok(())
            }
            outcome => outcome,
        }
    }

    fn leave(&mut self, comm: Communicator) -> Option<Communicator> {
        report(Event::Injected);
        if dice((self.role.seed, "leave")).bool() && comm.close().is_ok() {
            report_wrong("close succeeded, though the others had calls left");
        }
        None
    }

    fn shrink(&mut self, comm: Communicator) -> Option<Communicator> {
        if let Some(delay) = self.role.dies_in_shrink.filter(|_| self.shrinks == 0) {
            self.actor.die_after(delay);
        }
        self.shrinks += 1;
        let old_rank = comm.rank();
        let (comm, survivors) = comm.shrink().map_err(|e| self.report(Stage::Shrink, &e)).ok()?;
        if survivors.len() != comm.size() || survivors.get(comm.rank()) != Some(&old_rank) {
            report_wrong(format!("rank {old_rank} of {survivors:?} became {comm:?}"));
        }
        self.members = survivors.iter().map(|&rank| self.members[rank]).collect();
        report(Event::Shrunk(self.members.clone()));
        Some(comm)
    }

    fn report(&self, stage: Stage, error: &Error) {
        let (kind, text) = (format!("{:?}", error.kind()), error.to_string());
        let rank = error.rank().map(|rank| self.members[rank]);
        report(Event::Failed(Failure { stage, kind, rank, text }));
    }
}
