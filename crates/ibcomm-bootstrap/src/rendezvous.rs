//! The socket bootstrap: a star through rank 0.
//!
//! A rank connects, passes the handshake, and says which rank it is. For each gather it then
//! sends its record, and rank 0 answers with all records, or with the reason why there won't be
//! any. Rank 0 stops listening before its first answer, so a rank that goes on to another
//! rendezvous of the same job can't end up in this one. With a liveness limit, both ends of each
//! connection send heartbeats.

mod connection;
pub(crate) mod door;
mod fault;
mod lookup;
mod member;
pub(crate) mod message;
mod place;
mod pulse;
mod root;
mod wait;

use std::fmt;
use std::net::IpAddr;
use std::time::Instant;

use self::fault::{Failure, Fault};
use self::member::{Member, meet_rival};
use self::message::MAX_RECORD_LEN;
use self::place::Place;
use self::root::Root;
use self::wait::Waiter;
use crate::bootstrap::Preferences;
use crate::fork::Origin;
use crate::{Bootstrap, BootstrapError, Launch, Token};

/// A [`Bootstrap`] over sockets: an abstract Unix socket on one host, TCP across hosts.
///
/// It connects in its first [`allgather`](Bootstrap::allgather), and closes its sockets when it
/// fails or is dropped. A record may have up to 1 MiB. A job may have any number of rendezvous,
/// if their first gathers come one after the other, in the same order on all ranks. A forked child
/// keeps none of its sockets, and cannot use one that its parent has connected.
pub struct Rendezvous {
    launch: Launch,
    preferences: Preferences,
    state: State,
    /// The process that has connected.
    origin: Option<Origin>,
}

enum State {
    Unconnected,
    Root(Root),
    Member(Member),
    Failed(Failure),
}

impl Rendezvous {
    /// Prepares to meet the other ranks of `launch`.
    pub fn new(launch: Launch) -> Rendezvous {
        Rendezvous {
            launch,
            preferences: Preferences::default(),
            state: State::Unconnected,
            origin: None,
        }
    }

    fn connect(&self, waiter: &mut Waiter) -> Result<State, Fault> {
        let (rank, size) = (self.launch.rank(), self.launch.size());
        let token = self.launch.job_token().derive(b"rendezvous");
        let place = Place::find(self.launch.meeting()?, &token, waiter)?;
        if rank != 0 {
            return Member::join(place, &token, rank, size, waiter).map(State::Member);
        }
        match place.listen(&self.preferences.interfaces, waiter) {
            Ok(listeners) => Ok(State::Root(Root::new(listeners, token, size))),
            Err(error) => Err(meet_rival(&place, &token, size, waiter).unwrap_or(error.into())),
        }
    }

    fn is_inherited(&self) -> bool {
        self.origin.is_some_and(Origin::is_an_ancestor)
    }

    fn gather(&mut self, record: &[u8], waiter: &mut Waiter) -> Result<Records, Fault> {
        if self.is_inherited() {
            let reason = "a forked child cannot use its parent's rendezvous";
            return Err(BootstrapError::Other(reason.into()).into());
        }
        if record.len() > MAX_RECORD_LEN {
            let reason =
                format!("it has {} bytes, and the limit is {MAX_RECORD_LEN}", record.len());
            return Err(BootstrapError::io("gather a record", std::io::Error::other(reason)).into());
        }
        match &mut self.state {
            State::Unconnected if self.launch.size() == 1 => Ok(vec![record.to_vec()]),
            State::Unconnected => {
                self.origin = Some(Origin::here());
                self.state = self.connect(waiter)?;
                self.gather(record, waiter)
            }
            State::Root(root) => root.gather(record, waiter),
            State::Member(member) => member.gather(record, waiter),
            State::Failed(failure) => Err(failure.clone().into()),
        }
    }
}

type Records = Vec<Vec<u8>>;

impl Bootstrap for Rendezvous {
    fn rank(&self) -> usize {
        self.launch.rank()
    }

    fn size(&self) -> usize {
        self.launch.size()
    }

    fn allgather(
        &mut self,
        record: &[u8],
        deadline: Option<Instant>,
        waiting: &mut dyn FnMut(),
    ) -> Result<Vec<Vec<u8>>, BootstrapError> {
        let mut waiter = Waiter::new(deadline, self.preferences.liveness, waiting);
        self.gather(record, &mut waiter).map_err(|fault| {
            if !matches!(self.state, State::Failed(_)) {
                self.state = State::Failed(fault.on(self.launch.rank()));
            }
            fault.error
        })
    }

    fn culprit(&self) -> Option<usize> {
        let State::Failed(failure) = &self.state else { return None };
        failure.culprit.filter(|&rank| rank != self.rank() && rank < self.size())
    }

    fn prefer(&mut self, preferences: Preferences) {
        self.preferences = preferences;
    }

    fn token(&self) -> Option<Token> {
        Some(self.launch.job_token())
    }

    fn local_address(&self) -> Option<IpAddr> {
        match &self.state {
            _ if self.is_inherited() => None,
            State::Root(root) => root.local_address(),
            State::Member(member) => member.local_address(),
            State::Unconnected | State::Failed(_) => None,
        }
    }
}

impl fmt::Debug for Rendezvous {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Rendezvous").field("launch", &self.launch).finish_non_exhaustive()
    }
}
