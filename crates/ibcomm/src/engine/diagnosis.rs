//! Deciding that a wait is hopeless, and saying why.

use std::time::Duration;

use ibcomm_transport::Stamp;
use ibcomm_transport::internal::PeerFault;

use super::drive::Fault;
use super::peers::Tidings;
use crate::call::{Call, Operation};
use crate::control::{Shared, Status};
use crate::{Error, ErrorKind};

/// The call that this rank is in.
#[derive(Clone, Copy)]
pub(super) struct Waiting<'a> {
    pub(super) call: &'a Call,
    pub(super) stamp: Stamp,
    pub(super) peers: &'a [usize],
}

impl Waiting<'_> {
    pub(super) fn number(&self) -> u64 {
        self.stamp.0[0]
    }

    /// Whether a peer that sends `theirs` has gone past this collective.
    pub(super) fn is_overtaken_by(&self, theirs: Stamp) -> bool {
        self.call.operation.is_collective() && theirs.0[0] > self.number()
    }

    fn describe(&self) -> String {
        match self.call.operation {
            Operation::Send { .. } => format!("a send of {}", self.call),
            Operation::Receive { .. } => format!("a receive of {}", self.call),
            _ => describe(self.stamp),
        }
    }
}

fn describe(stamp: Stamp) -> String {
    Call::of(stamp)
        .map_or("an unknown call".to_owned(), |(number, call)| format!("call {number}, {call}"))
}

/// Fails if what `peer` has said of itself means that it will never do its part.
pub(super) fn judge(waiting: &Waiting<'_>, peer: usize, status: &Status) -> Result<(), Fault> {
    if let Some(error) = &status.failure {
        return Err(error.clone().into());
    }
    match waiting.call.operation {
        Operation::Send { .. } if status.final_sends.is_some() => Err(Fault::Closing(peer)),
        Operation::Receive { .. }
            if status.final_sends.is_some_and(|sent| sent < waiting.number()) =>
        {
            Err(Fault::Closing(peer))
        }
        Operation::Send { .. } | Operation::Receive { .. } => Ok(()),
        _ => {
            for stamp in [status.asked, status.latest].into_iter().flatten().map(Stamp) {
                let Some((number, call)) = Call::of(stamp) else { continue };
                let closed_earlier =
                    call.operation == Operation::Close && number < waiting.number();
                if closed_earlier || (number == waiting.number() && stamp != waiting.stamp) {
                    return Err(PeerFault::Stamp(peer, stamp).into());
                }
            }
            Ok(())
        }
    }
}

/// `peer` has been seen in a call with the stamp `theirs`.
pub(super) fn mismatch(
    shared: &Shared,
    waiting: &Waiting<'_>,
    peer: usize,
    theirs: Stamp,
) -> Error {
    let rank = shared.job.rank;
    let (me, them) = (shared.job.roster.name(rank), shared.job.roster.name(peer));
    let Some((number, call)) = Call::of(theirs) else {
        return Error::transport(format_args!("{them} sent a message that belongs to no call"));
    };
    let message = if !waiting.call.operation.is_collective() {
        format!("{them} sent {call}, but {me} expected {}", waiting.call)
    } else if call.operation == Operation::Close && number <= waiting.number() {
        return closed(shared, peer, rank, &waiting.describe());
    } else if waiting.call.operation == Operation::Close && number == waiting.number() {
        return closed(shared, rank, peer, &describe(theirs));
    } else if let Some((_, mine)) = shared.recorder.recall(number).and_then(Call::of) {
        format!("ranks disagree on call {number}: {me} made {mine}, but {them} made {call}")
    } else {
        format!(
            "ranks are out of step: {me} is in {}, but {them} sent data for {}",
            waiting.describe(),
            describe(theirs)
        )
    };
    Error::new(ErrorKind::Mismatch, message)
}

pub(super) fn closed_during(shared: &Shared, waiting: &Waiting<'_>, peer: usize) -> Error {
    closed(shared, peer, shared.job.rank, &waiting.describe())
}

fn closed(shared: &Shared, closer: usize, needer: usize, call: &str) -> Error {
    let (name, needer) = (shared.job.roster.name(closer), shared.job.roster.name(needer));
    let message = format!("{name} closed its communicator, but {needer} needs it for {call}");
    Error::new(ErrorKind::PeerClosed, message).blaming(closer)
}

/// `peer` is gone, and nobody has said why.
pub(super) fn lost(shared: &Shared, waiting: &Waiting<'_>, peer: usize, cause: &str) -> Error {
    let (me, them) = (shared.job.roster.name(shared.job.rank), shared.job.roster.name(peer));
    let message = format!(
        "{them} has exited or cannot be reached, but {me} needs it for {}: {cause}",
        waiting.describe()
    );
    Error::new(ErrorKind::PeerFailed, message).blaming(peer)
}

pub(super) fn timed_out(
    shared: &Shared,
    waiting: &Waiting<'_>,
    tidings: &Tidings,
    limit: Duration,
) -> Error {
    let roster = &shared.job.roster;
    let latest = |peer| tidings.status(peer).map(|status| status.latest.map(Stamp));
    let furthest_behind = waiting
        .peers
        .iter()
        .copied()
        .min_by_key(|&peer| latest(peer).map(|stamp| stamp.map(|stamp| stamp.0[0])));
    let (me, limit) = (roster.name(shared.job.rank), humantime::format_duration(limit));
    let message = format!("{me} waited {limit} (IBCOMM_TIMEOUT) in {}", waiting.describe());
    let Some(peer) = furthest_behind else { return Error::new(ErrorKind::Timeout, message) };
    let state = match latest(peer) {
        None => String::new(),
        Some(None) => ", which has not begun any collective".to_owned(),
        Some(Some(stamp)) => format!(", whose latest collective is {}", describe(stamp)),
    };
    Error::new(ErrorKind::Timeout, format_args!("{message}, for {}{state}", roster.name(peer)))
        .blaming(peer)
}
