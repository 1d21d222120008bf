//! One rank's efforts to get the survivors to agree. It has no socket, and runs in virtual time too.

use std::collections::{BTreeSet, VecDeque};
use std::io;
use std::time::Duration;

use rustix::io::Errno;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, timeout};

use super::votes::{Answer, Ballot, Lost, Motion, Votes};

const MOST_OPEN_QUESTIONS: usize = 128;
const FIRST_PATIENCE: Duration = Duration::from_secs(1);
const SHORTEST_PAUSE: Duration = Duration::from_millis(1);
const LONGEST_PAUSE: Duration = Duration::from_millis(250);
/// How long a minority waits to hear that enough of the others have exited.
const TIME_TO_HEAR_OF_EXITS: Duration = Duration::from_secs(2);
const MOST_BALLOTS: usize = 100;

/// How a rank reaches its own ledger, and those of the others.
pub(super) trait Line: Clone + Send + 'static {
    fn consider(&self, motion: &Motion) -> Answer;

    /// It may never end. A refused connection means that the rank has exited or left.
    fn ask(self, peer: usize, motion: Motion) -> impl Future<Output = io::Result<Answer>> + Send;
}

#[derive(Clone, Copy)]
pub(super) struct Limits {
    /// For a rank that does not answer.
    pub(super) silence: Option<Duration>,
    /// For a rank that answers, but has not called `shrink`.
    pub(super) lateness: Option<Duration>,
}

#[derive(Clone, Copy, PartialEq)]
enum Standing {
    Unasked,
    /// Since when it has not answered, and how many questions.
    Silent(Instant, u32),
    Late,
    Present,
    Refusing,
    /// And whether it has been asked all the same. It may only have gone on without this rank.
    Exited(bool),
}

pub(super) struct Election<L> {
    line: L,
    rank: usize,
    limits: Limits,
    began: Instant,
    /// Each rank's standing, and how long to wait for its next answer.
    seats: Vec<(Standing, Duration)>,
    /// A lower rank that was last seen shrinking, or else may be.
    leader: Option<usize>,
    /// The ranks that a neighbour has found silent for the liveness limit.
    suspects: BTreeSet<usize>,
    /// The ranks that still have a connection to one who has answered in this ballot.
    watched: BTreeSet<usize>,
    has_anyone_lapsed: bool,
    short_of_votes_since: Option<Instant>,
    ballots: usize,
}

impl<L: Line> Election<L> {
    pub(super) fn new(line: L, rank: usize, size: usize, limits: Limits) -> Self {
        let patience = limits.silence.map_or(FIRST_PATIENCE, |limit| limit.min(FIRST_PATIENCE));
        Self {
            line,
            rank,
            limits,
            began: Instant::now(),
            seats: vec![(Standing::Unasked, patience); size],
            leader: rank.checked_sub(1),
            suspects: BTreeSet::new(),
            watched: BTreeSet::new(),
            has_anyone_lapsed: false,
            short_of_votes_since: None,
            ballots: 0,
        }
    }

    /// Goes on until this rank's ledger has an outcome.
    pub(super) async fn run(mut self) {
        let mut pause = SHORTEST_PAUSE;
        loop {
            let own = self.consider(Votes::default());
            if own.votes.decided.is_some() || !own.is_shrinking {
                return;
            }
            if !self.has_leader().await && self.call_roll().await {
                self.lead().await;
            }
            sleep(pause).await;
            pause = LONGEST_PAUSE.min(pause * 3 / 2);
        }
    }

    /// Following the nearest lower rank, and not the lowest, spreads the load evenly.
    async fn has_leader(&mut self) -> bool {
        let known = self.leader.take();
        !self.canvass(known.into_iter().collect(), Motion::default(), Self::is_no_leader).await
    }

    fn is_no_leader(&mut self, peer: usize, _: Option<Votes>) -> bool {
        let is_leader = peer < self.rank && self.seats[peer].0 == Standing::Present;
        self.leader = is_leader.then_some(peer);
        !is_leader
    }

    /// Whether every rank is accounted for, and this one is the lowest that is shrinking.
    async fn call_roll(&mut self) -> bool {
        let (rank, size) = (self.rank, self.seats.len());
        let others = (0..rank).rev().chain(rank + 1..size);
        let is_open = |&peer: &usize| {
            !self.is_settled(peer) || peer < rank && self.seats[peer].0 == Standing::Present
        };
        let open = others.clone().filter(is_open).collect();
        self.canvass(open, Motion::default(), Self::is_no_leader).await
            && others.into_iter().all(|peer| self.is_settled(peer))
    }

    fn is_settled(&self, peer: usize) -> bool {
        let is_past =
            |since: Instant, limit: Option<_>| limit.is_some_and(|l| since.elapsed() >= l);
        match self.seats[peer].0 {
            Standing::Unasked => false,
            // One question may have timed out only because this rank was suspended.
            Standing::Silent(since, misses) => {
                self.limits.silence.is_some() && self.suspects.contains(&peer)
                    || misses >= 2 && is_past(since, self.limits.silence)
            }
            Standing::Late => is_past(self.began, self.limits.lateness),
            Standing::Present | Standing::Refusing => true,
            Standing::Exited(was_asked) => was_asked,
        }
    }

    /// The two phases of Paxos.
    async fn lead(&mut self) {
        let round = self.consider(Votes::default()).votes.promised.round.saturating_add(1);
        let promised = Ballot { round, leader: self.rank };
        self.watched.clear();
        let are_promised = self.poll(Votes { promised, ..Votes::default() }).await;
        if are_promised && self.doubts_refusals() {
            return;
        }
        self.ballots += 1;
        if self.ballots > MOST_BALLOTS {
            return self.give_up(format!("no agreement held in {MOST_BALLOTS} tries")).await;
        }
        // A rank that is leaving has taken in none of the answers.
        if !are_promised || self.seats[self.rank].0 != Standing::Present {
            return;
        }
        if let Err(shortfall) = self.count_majority() {
            let since = *self.short_of_votes_since.get_or_insert_with(Instant::now);
            if since.elapsed() >= TIME_TO_HEAR_OF_EXITS {
                self.give_up(shortfall).await;
            }
            return;
        }
        let lost = match self.consider(Votes::default()).votes.accepted {
            Some((_, maybe_decided)) => maybe_decided,
            None => self.ranks(|standing| standing != Standing::Present).collect::<Lost>(),
        };
        let accepted = Some((promised, lost.clone()));
        if self.poll(Votes { promised, accepted, decided: None }).await {
            self.consider(Votes { decided: Some(lost), ..Votes::default() });
        }
    }

    fn ranks(&self, test: impl Fn(Standing) -> bool) -> impl Iterator<Item = usize> {
        (0..self.seats.len()).filter(move |&peer| test(self.seats[peer].0))
    }

    /// Whether all who answer hold these votes, and have promised no later ballot. Late ranks vote
    /// too, so that none of them can start afresh once the others have gone.
    async fn poll(&mut self, votes: Votes) -> bool {
        let voters = self.ranks(|standing| matches!(standing, Standing::Present | Standing::Late));
        let voters = voters.filter(|&peer| peer != self.rank).collect();
        let agrees = |held: Votes| {
            held.promised == votes.promised
                && (votes.accepted.is_none() || held.accepted == votes.accepted)
        };
        self.consider(votes.clone());
        self.canvass(voters, votes.clone().into(), |_, _, held| held.is_some_and(agrees)).await
            && agrees(self.consider(Votes::default()).votes)
    }

    /// A firewall refuses too, but then the rank's connections stay open. If one has, and has yet to
    /// reach the liveness limit, all who refused must be asked again.
    fn doubts_refusals(&mut self) -> bool {
        let refusing: Vec<_> = self.ranks(|standing| standing == Standing::Refusing).collect();
        let is_heard = |peer| self.watched.contains(peer) && !self.suspects.contains(peer);
        let doubts = refusing.iter().any(is_heard);
        refusing.iter().filter(|_| doubts).for_each(|&peer| self.seat(peer, Standing::Unasked));
        doubts
    }

    /// A refusal does not say what the rank did before it left. It counts as an exit only if no
    /// rank can have been passed over in a vote.
    fn count_majority(&self) -> Result<(), String> {
        let is_any_silent = self.ranks(|it| matches!(it, Standing::Silent(..))).next().is_some();
        let trusts_refusals = !self.has_anyone_lapsed && !is_any_silent;
        let is_gone =
            |it| matches!(it, Standing::Exited(_)) || it == Standing::Refusing && trusts_refusals;
        let entitled: Vec<_> = self.ranks(|standing| !is_gone(standing)).collect();
        let (present, absent): (Vec<usize>, Vec<usize>) =
            entitled.iter().partition(|&&peer| self.seats[peer].0 == Standing::Present);
        let has_lowest = present.first() == entitled.first();
        if present.len() > absent.len() || present.len() == absent.len() && has_lowest {
            return Ok(());
        }
        Err(format!(
            "only {} of the {} ranks that are not known to have exited took part, without {}",
            present.len(),
            entitled.len(),
            super::list(absent)
        ))
    }

    async fn give_up(&mut self, why: String) {
        let motion = Motion { votes: Votes::default(), stalemate: Some(why) };
        let followers = self.ranks(|standing| standing == Standing::Present);
        let followers = followers.filter(|&peer| peer != self.rank).collect();
        self.canvass(followers, motion.clone(), |_, _, _| true).await;
        self.line.consider(&motion);
    }

    /// Puts `motion` to `peers`, for as long as it `goes_on` after each. Returns whether it did.
    async fn canvass(
        &mut self,
        peers: Vec<usize>,
        motion: Motion,
        goes_on: impl Fn(&mut Self, usize, Option<Votes>) -> bool,
    ) -> bool {
        let (mut peers, mut questions) = (VecDeque::from(peers), JoinSet::new());
        let mut room = MOST_OPEN_QUESTIONS;
        loop {
            while questions.len() < room
                && let Some(peer) = peers.pop_front()
            {
                let question = self.line.clone().ask(peer, motion.clone());
                let (asked, question) = (Instant::now(), timeout(self.patience(peer), question));
                questions.spawn(async move { (peer, asked, question.await) });
            }
            let (peer, asked, outcome) = match questions.join_next().await {
                Some(Ok(answered)) => answered,
                ended => return ended.is_none(),
            };
            let votes = match outcome.unwrap_or_else(|late| Err(late.into())) {
                Ok(answer) => {
                    self.line.consider(&answer.votes.clone().into());
                    self.note_answer(peer, &answer);
                    Some(answer.votes)
                }
                Err(why) if Errno::from_io_error(&why) == Some(Errno::MFILE) && room > 1 => {
                    room = questions.len().max(1);
                    peers.push_front(peer);
                    continue;
                }
                Err(why) => {
                    self.note_miss(peer, asked, why.kind());
                    None
                }
            };
            if !goes_on(self, peer, votes) {
                return false;
            }
        }
    }

    /// It grows with each miss, for a slow network, but not past the liveness limit.
    fn patience(&self, peer: usize) -> Duration {
        let (standing, patience) = self.seats[peer];
        let Some(limit) = self.limits.silence else { return patience };
        let spent = if let Standing::Silent(since, _) = standing {
            since.elapsed()
        } else {
            Duration::ZERO
        };
        patience.min(limit.saturating_sub(spent).max(limit.min(FIRST_PATIENCE)))
    }

    fn consider(&mut self, votes: Votes) -> Answer {
        let answer = self.line.consider(&votes.into());
        self.note_answer(self.rank, &answer);
        answer
    }

    fn note_answer(&mut self, peer: usize, answer: &Answer) {
        self.seat(peer, if answer.is_shrinking { Standing::Present } else { Standing::Late });
        for &gone in &answer.exited {
            if let Some((known, _)) = self.seats.get_mut(gone) {
                *known =
                    Standing::Exited(matches!(known, Standing::Refusing | Standing::Exited(true)));
            }
        }
        self.watched.extend(&answer.watched);
        self.suspects.remove(&peer);
        self.suspects.extend(&answer.silent);
        self.has_anyone_lapsed |= answer.has_lapsed;
    }

    fn note_miss(&mut self, peer: usize, asked: Instant, why: io::ErrorKind) {
        let (standing, patience) = &mut self.seats[peer];
        let (since, misses) = match *standing {
            Standing::Silent(since, misses) => (since, misses.saturating_add(1)),
            _ => (asked, 1),
        };
        if why == io::ErrorKind::TimedOut {
            *patience = patience.saturating_mul(2).min(crate::settings::DEFAULT_TIMEOUT);
        }
        let is_refusal = why == io::ErrorKind::ConnectionRefused;
        // A rank that refuses after a long silence may have gone on, and finished, meanwhile.
        self.has_anyone_lapsed |= self.limits.silence.is_some_and(|it| since.elapsed() >= it / 2);
        self.seat(
            peer,
            if is_refusal { Standing::Refusing } else { Standing::Silent(since, misses) },
        );
    }

    fn seat(&mut self, peer: usize, standing: Standing) {
        let known = &mut self.seats[peer].0;
        *known = if let Standing::Exited(_) = known { Standing::Exited(true) } else { standing };
    }
}
