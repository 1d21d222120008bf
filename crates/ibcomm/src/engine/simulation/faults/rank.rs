//! One rank, which runs its program and suffers its mishaps.

use std::collections::VecDeque;
use std::sync::Arc;

use ibcomm_pool::Pool;
use ibcomm_transport::Stamp;
use ibcomm_transport::internal::PeerFault;

use super::invariants::{check_diagnosis, check_return};
use super::schedule::{Mishap, Schedule, Strike};
use super::world::{Note, SECOND, World};
use crate::call::{Call, Operation};
use crate::control::Status;
use crate::engine::diagnosis::{Waiting, judge};
use crate::engine::fault::Fault;
use crate::engine::peers::Slot;
use crate::engine::planner::{Planner, Route};
use crate::engine::simulation::model::Buffers;
use crate::engine::simulation::runner::Runner;
use crate::engine::track::Pass;
use crate::{Error, ErrorKind};

const FIRST_INQUIRY: f64 = SECOND / 10.0;
pub(super) const LIVENESS: f64 = SECOND;
/// Longer than all of a schedule's pauses together.
const TIMEOUT: f64 = 8.0 * LIVENESS;
/// What the application writes to its buffers as soon as it has them back.
const SCRIBBLE: u8 = 0x6e;

struct Current {
    route: Arc<Route>,
    stamp: Stamp,
    buffers: Buffers,
    passes: u32,
    /// How many messages had been taken from each of the route's peers before it.
    taken: Vec<u64>,
    /// When progress stopped, and when to ask around next.
    stall: Option<(f64, f64)>,
}

pub(super) struct Rank {
    rank: usize,
    runner: Runner,
    links: Vec<Slot>,
    strikes: VecDeque<Strike>,
    current: Option<Current>,
    /// The buffers of the calls that have returned.
    returned: Vec<Buffers>,
    /// The first error that the control thread has heard of.
    failure: Option<Error>,
    statuses: Vec<Option<Status>>,
    /// Until when the application, and until when the control thread, does not run.
    paused_until: [f64; 2],
    /// Whether it makes no more calls.
    has_ended: bool,
}

impl Rank {
    pub(super) fn new(schedule: &Schedule, rank: usize, planner: Planner, pool: &Pool) -> Self {
        let ranks = schedule.cluster.ranks();
        Self {
            rank,
            runner: Runner::new(planner, pool),
            links: (0..ranks).map(|_| None).collect(),
            strikes: schedule.strikes.iter().filter(|it| it.rank == rank).copied().collect(),
            current: None,
            returned: Vec::new(),
            failure: None,
            statuses: vec![None; ranks],
            paused_until: [0.0; 2],
            has_ended: false,
        }
    }

    /// Returns whether it has more to do at once, or which promise it has seen broken.
    pub(super) fn take_turn(&mut self, world: &mut World<'_>) -> Result<bool, String> {
        let now = world.fabric.now();
        if now >= self.paused_until[1] {
            self.serve_control(world, now);
        }
        if self.has_ended || now < self.paused_until[0] {
            return Ok(false);
        }
        let moment = (self.returned.len(), self.current.as_ref().map_or(0, |it| it.passes));
        match self.strikes.pop_front_if(|strike| strike.moment <= moment) {
            Some(strike) => self.suffer(world, strike.mishap, now)?,
            None if self.current.is_some() => return self.pass(world, now),
            None if self.failure.is_some() => self.fail(world, "news")?,
            None => self.begin(world)?,
        }
        Ok(true)
    }

    /// Call once nothing more can happen.
    pub(super) fn check_end(&self) -> Result<(), String> {
        let is_overwritten = |buffers: &Buffers| {
            buffers.iter().any(|buffer| *buffer != vec![SCRIBBLE; buffer.len()])
        };
        let (rank, number) = (self.rank, self.returned.len() + 1);
        match self.returned.iter().position(is_overwritten) {
            _ if !self.has_ended => Err(format!("rank {rank} hangs in call {number}")),
            Some(index) => Err(format!("rank {rank} was written to after call {}", index + 1)),
            None => Ok(()),
        }
    }

    fn status(&self, world: &World<'_>, number: u64) -> Status {
        Status { failure: self.failure.clone(), ..world.recorders[self.rank].status(number) }
    }

    fn serve_control(&mut self, world: &mut World<'_>, now: f64) {
        while let Some(note) = world.next_note(self.rank, now) {
            match note {
                Note::Failed(error) => drop(self.failure.get_or_insert(error)),
                Note::Status { peer, status } => self.statuses[peer] = Some(status),
                Note::Inquiry { asker, number } => {
                    let status = self.status(world, number);
                    world.post(now, asker, Note::Status { peer: self.rank, status });
                }
            }
        }
    }

    fn open(&mut self, world: &World<'_>, peer: usize) {
        self.links[peer].get_or_insert_with(|| world.fabric.link(self.rank, peer));
    }

    fn begin(&mut self, world: &mut World<'_>) -> Result<(), String> {
        let (model, in_place) = world.schedule.call(self.rank, self.returned.len());
        let mut buffers = model.buffers(self.rank, in_place);
        world.begun[self.rank] += 1;
        if model.intent.operation == Operation::Refused {
            world.recorders[self.rank].record_next(Call::without_data(Operation::Refused).stamp(0));
            world.recorders[self.rank].record_end();
            self.returned.push(buffers);
            return Ok(());
        }
        // SAFETY: the buffers stay until the schedule ends, and only `give_back` touches them.
        let route = unsafe { self.runner.begin(&model.intent, self.rank, in_place, &mut buffers) };
        let route = route.map_err(|refusal| format!("had a call refused: {refusal}"))?;
        let peers = route.program.cached.schedule.peers();
        peers.iter().for_each(|&peer| self.open(world, peer));
        let taken = peers.iter().map(|&peer| world.fabric.taken(self.rank, peer)).collect();
        let stamp = world.recorders[self.rank].record_next(route.stamp);
        self.current = Some(Current { route, stamp, buffers, passes: 0, taken, stall: None });
        Ok(())
    }

    fn pass(&mut self, world: &mut World<'_>, now: f64) -> Result<bool, String> {
        let Some(current) = &mut self.current else { return Ok(true) };
        current.passes += 1;
        let sign = match self.runner.advance(&current.route, current.stamp, &mut self.links) {
            Ok(Pass::Finished) => return self.finish(world).map(|()| true),
            Ok(Pass::Moved) => {
                current.stall = None;
                // While data moves, the engine looks for news only now and then.
                (self.failure.is_some() && world.random.u8(..8) == 0).then_some("news")
            }
            Ok(_) if self.failure.is_some() => Some("news"),
            Ok(_) => match self.keep_watch(world, now)? {
                None => return Ok(false),
                sign => sign,
            },
            Err(Fault::Peer(PeerFault::Stamp(peer, theirs))) => {
                let waiting = Waiting::Collective(current.route.clone(), current.stamp);
                check_diagnosis(world, self.rank, &waiting, peer, theirs)?;
                Some("stamp")
            }
            Err(_) => Some("link"),
        };
        sign.map_or(Ok(()), |sign| self.fail(world, sign)).map(|()| true)
    }

    /// Judges what the peers have said, and asks them again. Returns why the wait is hopeless.
    fn keep_watch(
        &mut self,
        world: &mut World<'_>,
        now: f64,
    ) -> Result<Option<&'static str>, String> {
        let Some(Current { route, stamp, stall, .. }) = &mut self.current else { return Ok(None) };
        let waiting = Waiting::Collective(route.clone(), *stamp);
        for &peer in waiting.peers() {
            if let Some(status) = &self.statuses[peer]
                && judge(&world.recorders[self.rank], &waiting, peer, status).is_err()
            {
                return Ok(Some(if status.failure.is_some() { "news" } else { "inquiry" }));
            }
        }
        let (since, next_inquiry) = stall.get_or_insert_with(|| {
            world.fabric.wake(self.rank, now + FIRST_INQUIRY);
            (now, now + FIRST_INQUIRY)
        });
        let (waited, number) = (now - *since, waiting.number());
        if waited >= TIMEOUT {
            let is_excused = world.has_silent_cut;
            return is_excused.then_some(Some("timeout")).ok_or(format!("hangs in call {number}"));
        }
        if now >= *next_inquiry {
            *next_inquiry = now + waited.min(SECOND);
            world.fabric.wake(self.rank, *next_inquiry);
            for &peer in waiting.peers() {
                world.post(now, peer, Note::Inquiry { asker: self.rank, number });
            }
        }
        Ok(None)
    }

    fn finish(&mut self, world: &mut World<'_>) -> Result<(), String> {
        world.recorders[self.rank].record_end();
        let is_close =
            self.current.as_ref().is_some_and(|it| it.route.call.operation == Operation::Close);
        self.give_back(world, true)?;
        if is_close { self.leave(world) } else { Ok(()) }
    }

    /// Returns from the call, if it is in one. The application at once reuses the buffers.
    fn give_back(&mut self, world: &World<'_>, is_ok: bool) -> Result<(), String> {
        let Some(Current { route, mut buffers, taken, .. }) = self.current.take() else {
            return Ok(());
        };
        let peers = route.program.cached.schedule.peers().iter().copied().zip(taken);
        let senders = peers.filter(|&(peer, before)| world.fabric.taken(self.rank, peer) > before);
        let senders = is_ok.then(|| senders.map(|(peer, _)| peer).collect());
        let verdict = check_return(world, self.rank, self.returned.len(), &buffers, senders);
        buffers.iter_mut().for_each(|buffer| buffer.fill(SCRIBBLE));
        self.returned.push(buffers);
        verdict
    }

    /// Revokes the links, and returns an error from the call.
    fn let_go(&mut self, world: &World<'_>) -> Result<(), String> {
        self.has_ended = true;
        self.links.iter_mut().flatten().for_each(|link| link.revoke());
        self.give_back(world, false)
    }

    /// The process ends, so that a link to it cannot even be opened.
    fn leave(&mut self, world: &World<'_>) -> Result<(), String> {
        let rank = self.rank;
        (0..self.links.len()).filter(|&peer| peer != rank).for_each(|peer| self.open(world, peer));
        self.paused_until[1] = f64::INFINITY;
        self.let_go(world)
    }

    fn error(&self) -> Error {
        Error::new(ErrorKind::PeerFailed, format_args!("rank {} failed", self.rank))
    }

    /// Fails the communicator on every rank, unless that has been done.
    fn announce(&mut self, world: &mut World<'_>) {
        if self.failure.is_none() {
            world.flood(world.fabric.now(), self.failure.insert(self.error()));
        }
    }

    fn fail(&mut self, world: &mut World<'_>, sign: &'static str) -> Result<(), String> {
        world.first_sign.get_or_insert(sign);
        self.announce(world);
        self.let_go(world)
    }

    fn suffer(&mut self, world: &mut World<'_>, mishap: Mishap, now: f64) -> Result<(), String> {
        match mishap {
            Mishap::Lags(time) | Mishap::Stops(time) => {
                self.paused_until[0] = now + time;
                world.fabric.wake(self.rank, now + time);
                if let Mishap::Stops(_) = mishap {
                    self.paused_until[1] = now + time;
                }
                if self.paused_until[1] <= now + LIVENESS {
                    return Ok(());
                }
                world.flood(now + LIVENESS, &self.error());
            }
            Mishap::Dies => {
                self.announce(world);
                self.leave(world)?;
            }
            Mishap::Aborts => {
                self.announce(world);
                self.let_go(world)?;
            }
            Mishap::Drops => {
                for to in 0..self.links.len() {
                    let status = self.status(world, 0);
                    world.post(now, to, Note::Status { peer: self.rank, status });
                }
                self.leave(world)?;
            }
            Mishap::LosesLink { is_silent } => {
                let in_use =
                    self.current.as_ref().map(|it| it.route.program.cached.schedule.peers());
                let peer = world.random.choice(in_use.unwrap_or_default()).copied();
                let peer = peer.unwrap_or((self.rank + 1) % self.links.len());
                self.open(world, peer);
                world.fabric.cut(self.rank, peer, is_silent);
                world.has_silent_cut |= is_silent;
            }
        }
        world.is_harmed = true;
        Ok(())
    }
}
