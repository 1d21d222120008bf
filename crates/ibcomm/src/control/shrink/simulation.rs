//! The agreement under seeded faults, in virtual time. Each rank has the real ledger, contacts and
//! election; only the sockets are made up.

use std::collections::BTreeSet;
use std::future::poll_fn;
use std::io;
use std::pin::pin;
use std::sync::{Arc, Mutex};
use std::task::{Poll, Waker};
use std::time::Duration;

use fastrand::Rng;
use tokio::sync::mpsc;
use tokio::time::{sleep, timeout};

use super::election::{Election, Limits, Line};
use super::{Answer, Ledger, Lost, Motion, Votes};
use crate::control::contacts::{Contacts, Ending};
use crate::sync::lock;

const LIVENESS: Duration = Duration::from_secs(1);
const TIMEOUT: Duration = Duration::from_secs(4);
const HANG: Duration = Duration::from_secs(120);

#[derive(Clone, Debug)]
enum Fault {
    Die(usize),
    /// For so long, or for good.
    Stop(usize, Option<Duration>),
    /// These ranks from the others.
    Cut(BTreeSet<usize>, Option<Duration>),
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Trigger {
    After(Duration),
    /// Right after the ranks' votes have changed this often, which finds the narrow moments.
    AtVote(usize),
}

enum Frame {
    Heartbeat,
    Votes(Votes),
    End,
}

struct Rank {
    ledger: Ledger,
    contacts: Contacts,
    watchers: Vec<mpsc::UnboundedSender<Frame>>,
    stops: usize,
    is_dead: bool,
    outcome: Option<Result<Lost, String>>,
}

struct State {
    ranks: Vec<Rank>,
    cuts: Vec<BTreeSet<usize>>,
    /// Whether a cut is a firewall that refuses new connections.
    do_cuts_refuse: bool,
    schedule: Vec<(Trigger, Fault)>,
    votes: usize,
    random: Rng,
    sleepers: Vec<Waker>,
}

impl State {
    fn are_joined(&self, a: usize, b: usize) -> bool {
        self.cuts.iter().all(|side| side.contains(&a) == side.contains(&b))
    }

    fn is_running(&self, rank: usize) -> bool {
        self.ranks[rank].stops == 0 && !self.ranks[rank].is_dead
    }

    fn tell(&mut self, rank: usize, frame: impl Fn() -> Frame) {
        self.ranks[rank].watchers.retain(|watcher| watcher.send(frame()).is_ok());
    }

    fn hang_up(&mut self, rank: usize) {
        self.tell(rank, || Frame::End);
        self.ranks[rank].watchers.clear();
    }
}

#[derive(Clone)]
struct World(Arc<Mutex<State>>);

impl World {
    fn look<T>(&self, at: impl FnOnce(&mut State) -> T) -> T {
        at(&mut lock(&self.0))
    }

    fn change(&self, change: impl FnOnce(&mut State)) {
        self.look(|state| {
            change(state);
            state.sleepers.drain(..).for_each(Waker::wake);
        });
    }

    fn poll_until(&self, waker: &Waker, holds: impl Fn(&State) -> bool) -> Poll<()> {
        self.look(|state| {
            if holds(state) {
                return Poll::Ready(());
            }
            state.sleepers.push(waker.clone());
            Poll::Pending
        })
    }

    async fn until(&self, holds: impl Fn(&State) -> bool) {
        poll_fn(|context| self.poll_until(context.waker(), &holds)).await;
    }

    /// Runs `work` only while `rank` runs.
    fn spawn_on(&self, rank: usize, work: impl Future<Output = ()> + Send + 'static) {
        let world = self.clone();
        tokio::spawn(async move {
            let mut work = pin!(work);
            poll_fn(|context| {
                std::task::ready!(world.poll_until(context.waker(), |it| it.is_running(rank)));
                work.as_mut().poll(context)
            })
            .await;
        });
    }

    async fn travel(&self, from: usize, to: usize) {
        let milliseconds = self.look(|it| it.random.u64(1..4) << (it.random.u8(..32) / 31 * 4));
        sleep(Duration::from_millis(milliseconds)).await;
        self.until(|state| state.are_joined(from, to)).await;
    }

    fn inject(&self, fault: Fault) {
        let lasts = match fault {
            Fault::Die(_) => None,
            Fault::Stop(_, lasts) | Fault::Cut(_, lasts) => lasts,
        };
        self.change(|state| match &fault {
            Fault::Die(rank) => {
                state.ranks[*rank].is_dead = true;
                state.hang_up(*rank);
            }
            Fault::Stop(rank, _) => state.ranks[*rank].stops += 1,
            Fault::Cut(side, _) => state.cuts.push(side.clone()),
        });
        let (world, Some(lasts)) = (self.clone(), lasts) else { return };
        tokio::spawn(async move {
            sleep(lasts).await;
            world.change(|state| match fault {
                Fault::Stop(rank, _) => state.ranks[rank].stops -= 1,
                Fault::Cut(side, _) => state.cuts.retain(|cut| *cut != side),
                Fault::Die(_) => {}
            });
        });
    }

    fn consider(&self, rank: usize, motion: &Motion) -> Answer {
        let (answer, due) = self.look(|state| {
            let mut due = Vec::new();
            if state.ranks[rank].ledger.consider(motion) {
                let votes = state.ranks[rank].ledger.votes.clone();
                state.tell(rank, || Frame::Votes(votes.clone()));
                state.votes += 1;
                let now = Trigger::AtVote(state.votes);
                due.extend(state.schedule.iter().filter(|it| it.0 == now).map(|it| it.1.clone()));
            }
            (state.ranks[rank].ledger.answer(&state.ranks[rank].contacts), due)
        });
        due.into_iter().for_each(|fault| self.inject(fault));
        answer
    }

    /// One direction of the connection between two neighbours.
    async fn carry(self, from: usize, to: usize, mut frames: mpsc::UnboundedReceiver<Frame>) {
        let (arrive, mut arrived) = mpsc::unbounded_channel();
        let world = self.clone();
        self.spawn_on(to, async move {
            while let Some(frame) = arrived.recv().await {
                let frame = match frame {
                    Ok(frame) => frame,
                    Err(ending) => return world.look(|it| it.ranks[to].contacts.end(from, ending)),
                };
                world.look(|state| state.ranks[to].contacts.hear(from));
                if let Frame::Votes(votes) = frame {
                    world.consider(to, &votes.into());
                }
            }
        });
        while let Some(frame) = frames.recv().await {
            let was_cut = self.look(|state| !state.are_joined(from, to));
            self.travel(from, to).await;
            let (is_dead, is_reset) = self.look(|it| (it.ranks[from].is_dead, it.random.bool()));
            // A host forgets what a dead process has left unsent.
            if was_cut && is_dead && is_reset {
                return drop(arrive.send(Err(Ending::Reset)));
            }
            let _ = arrive.send(match frame {
                Frame::End if is_dead && is_reset => Err(Ending::Reset),
                Frame::End => Err(Ending::Closed),
                frame => Ok(frame),
            });
        }
    }

    /// A rank's life: it calls `shrink` after `delay`, and exits `lingers` after the outcome.
    fn start(&self, rank: usize, size: usize, delay: Duration, lingers: Duration) {
        let world = self.clone();
        self.spawn_on(rank, async move {
            loop {
                sleep(world.look(|state| state.ranks[rank].contacts.period())).await;
                world.look(|state| {
                    state.ranks[rank].contacts.tick(true);
                    state.tell(rank, || Frame::Heartbeat);
                });
            }
        });
        let world = self.clone();
        self.spawn_on(rank, async move {
            sleep(delay).await;
            world.look(|state| state.ranks[rank].ledger.is_shrinking = true);
            let limits = Limits { silence: Some(LIVENESS), lateness: Some(TIMEOUT) };
            Election::new(Seat(world.clone(), rank), rank, size, limits).run().await;
            let outcome = world.look(|state| state.ranks[rank].ledger.outcome());
            let goes_on = matches!(&outcome, Some(Ok(lost)) if !lost.contains(&rank));
            world.change(|state| {
                state.ranks[rank].outcome = outcome;
                state.hang_up(rank);
            });
            sleep(if goes_on { lingers } else { Duration::ZERO }).await;
            world.inject(Fault::Die(rank));
        });
    }
}

#[derive(Clone)]
struct Seat(World, usize);

impl Line for Seat {
    fn consider(&self, motion: &Motion) -> Answer {
        self.0.consider(self.1, motion)
    }

    async fn ask(self, peer: usize, motion: Motion) -> io::Result<Answer> {
        let Self(world, rank) = self;
        world.until(|state| state.is_running(rank)).await;
        if world.look(|state| state.do_cuts_refuse && !state.are_joined(rank, peer)) {
            return Err(io::ErrorKind::ConnectionRefused.into());
        }
        world.travel(rank, peer).await;
        world.until(|state| state.ranks[peer].stops == 0 || state.ranks[peer].is_dead).await;
        if world.look(|state| state.ranks[peer].is_dead) {
            return Err(io::ErrorKind::ConnectionRefused.into());
        }
        let answer = world.consider(peer, &motion);
        world.travel(peer, rank).await;
        Ok(answer)
    }
}

fn random_schedule(random: &mut Rng, size: usize) -> Vec<(Trigger, Fault)> {
    let span = |random: &mut Rng| Duration::from_millis(random.u64(..8000) >> random.u8(..8));
    let kinds = random.choice([1, 3, 3]).unwrap_or(3);
    let fault = |random: &mut Rng, is_first: bool| {
        let trigger = match random.u8(..4) {
            _ if is_first => Trigger::After(Duration::ZERO),
            0 => Trigger::After(span(random)),
            _ => Trigger::AtVote(random.usize(1..=3 * size)),
        };
        let lasts = Some(Duration::from_millis(random.u64(..8000))).filter(|_| random.u8(..4) > 0);
        let fault = match random.u8(..kinds) {
            0 => Fault::Die(random.usize(..size)),
            1 => Fault::Stop(random.usize(..size), lasts),
            _ => Fault::Cut((0..size).filter(|_| random.bool()).collect(), lasts),
        };
        (trigger, fault)
    };
    (0..random.usize(1..=size.min(5))).map(|index| fault(random, index == 0)).collect()
}

/// Runs one schedule, and says how it ended or what went wrong.
pub(crate) fn simulate_shrink(seed: u64) -> Result<&'static str, String> {
    let mut random = Rng::with_seed(seed);
    let size = if random.u8(..16) == 0 { random.usize(8..=20) } else { random.usize(2..=7) };
    let schedule = random_schedule(&mut random, size);
    let late = (random.u8(..8) == 0).then(|| random.usize(..size));
    let mut runtime = tokio::runtime::Builder::new_current_thread();
    let runtime = runtime.enable_time().start_paused(true).build().map_err(|it| it.to_string())?;
    let outcomes = runtime.block_on(play(random, size, &schedule, late));
    let judged = outcomes.and_then(|outcomes| judge(&outcomes, &schedule, late));
    judged.map_err(|why| format!("seed {seed}: {why}, of {size} with {schedule:?}, late {late:?}"))
}

type Outcomes = Vec<Option<Result<Lost, String>>>;

async fn play(
    mut random: Rng,
    size: usize,
    schedule: &[(Trigger, Fault)],
    late: Option<usize>,
) -> Result<Outcomes, String> {
    let rank = |rank| Rank {
        ledger: Ledger::default(),
        contacts: Contacts::new(rank, size, Some(LIVENESS)),
        watchers: Vec::new(),
        stops: 0,
        is_dead: false,
        outcome: None,
    };
    let world = World(Arc::new(Mutex::new(State {
        ranks: (0..size).map(rank).collect(),
        cuts: Vec::new(),
        do_cuts_refuse: random.u8(..4) == 0,
        schedule: schedule.to_vec(),
        votes: 0,
        random: random.fork(),
        sleepers: Vec::new(),
    })));
    for from in 0..size {
        for to in world.look(|state| Vec::from_iter(state.ranks[from].contacts.neighbours())) {
            let (watcher, frames) = mpsc::unbounded_channel();
            world.look(|state| {
                state.ranks[from].watchers.push(watcher);
                state.ranks[to].contacts.hear(from);
            });
            tokio::spawn(world.clone().carry(from, to, frames));
        }
        let delay = Duration::from_millis(random.u64(..1000) >> random.u8(..10));
        let delay = delay + if late == Some(from) { 3 * TIMEOUT } else { Duration::ZERO };
        world.start(from, size, delay, Duration::from_millis(random.u64(..4000)));
    }
    for (trigger, fault) in schedule.iter().cloned() {
        let (world, Trigger::After(delay)) = (world.clone(), trigger) else { continue };
        tokio::spawn(async move {
            sleep(delay).await;
            world.inject(fault);
        });
    }
    let is_stuck = |rank| {
        schedule.iter().any(|(_, fault)| matches!(fault, Fault::Stop(it, None) if *it == rank))
    };
    let has_ended = |state: &State| {
        let mut ranks = state.ranks.iter().enumerate();
        ranks.all(|(rank, it)| it.outcome.is_some() || it.is_dead || it.stops > 0 && is_stuck(rank))
    };
    timeout(HANG, world.until(has_ended)).await.map_err(|_| "a rank hangs")?;
    Ok(world.look(|state| state.ranks.iter().map(|rank| rank.outcome.clone()).collect()))
}

fn judge(
    outcomes: &Outcomes,
    schedule: &[(Trigger, Fault)],
    late: Option<usize>,
) -> Result<&'static str, String> {
    let decisions: BTreeSet<_> = outcomes.iter().flatten().flatten().collect();
    if decisions.len() > 1 {
        return Err(format!("ranks disagree on who is lost: {decisions:?}"));
    }
    if let Some(due) = due_survivors(outcomes.len(), schedule, late) {
        let goes_on = |rank: usize| matches!(&outcomes[rank], Some(Ok(it)) if !it.contains(&rank));
        if let Some(rank) = due.into_iter().find(|&rank| !goes_on(rank)) {
            return Err(format!("rank {rank} should have gone on, but got {:?}", outcomes[rank]));
        }
    }
    let is_voted_out = |(rank, outcome): (usize, &Option<_>)| matches!(outcome, Some(Result::<Lost, _>::Ok(lost)) if lost.contains(&rank));
    Ok(match (decisions.is_empty(), outcomes.iter().flatten().any(Result::is_err)) {
        (true, _) => "nobody went on",
        (false, true) => "a majority went on, and a minority gave up",
        _ if outcomes.iter().enumerate().any(is_voted_out) => "a rank learnt that it was voted out",
        _ => "all survivors went on",
    })
}

/// The ranks that must go on, where the schedule is simple enough to tell.
fn due_survivors(
    size: usize,
    schedule: &[(Trigger, Fault)],
    late: Option<usize>,
) -> Option<Vec<usize>> {
    let majority = |is_in: &dyn Fn(usize) -> bool| {
        let side: Vec<_> = (0..size).filter(|&rank| is_in(rank)).collect();
        (2 * side.len() + usize::from(is_in(0)) > size).then_some(side)
    };
    let dies = |rank| schedule.iter().any(|it| matches!(it.1, Fault::Die(dead) if dead == rank));
    match schedule {
        _ if late.is_some() => None,
        _ if schedule.iter().all(|(_, fault)| matches!(fault, Fault::Die(_))) => {
            Some((0..size).filter(|&rank| !dies(rank)).collect())
        }
        [(_, Fault::Stop(stopped, _))] => majority(&|rank| rank != *stopped),
        [(_, Fault::Cut(side, None))] => majority(&|rank| side.contains(&rank))
            .or_else(|| majority(&|rank| !side.contains(&rank))),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn survivors_agree_under_every_schedule() {
        let ending = |seed| simulate_shrink(seed).unwrap_or_else(|why| panic!("{why}"));
        let endings: BTreeSet<_> = (0..300).map(ending).collect();
        assert_eq!(endings.len(), 4, "{endings:?}");
    }
}
