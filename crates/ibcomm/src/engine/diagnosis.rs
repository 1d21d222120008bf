//! Deciding that a wait is hopeless, and saying why.

use std::slice;
use std::sync::Arc;

use ibcomm_transport::Stamp;
use ibcomm_transport::internal::PeerFault;

use super::fault::Fault;
use super::mail::{Envelope, Needs};
use super::planner::Route;
use crate::call::{Call, Operation};
use crate::control::{Recorder, Shared, Status};
use crate::{Error, ErrorKind};

/// Something that this rank is waiting for.
pub(super) enum Waiting {
    Collective(Arc<Route>, Stamp),
    /// The messages to and from this rank.
    Mail(usize, Needs),
}

impl Waiting {
    /// The collective's number, or zero.
    pub(super) fn number(&self) -> u64 {
        if let Self::Collective(_, stamp) = self { stamp.0[0] } else { 0 }
    }

    pub(super) fn peers(&self) -> &[usize] {
        match self {
            Self::Collective(route, _) => route.program.cached.schedule.peers(),
            Self::Mail(peer, _) => slice::from_ref(peer),
        }
    }

    pub(super) fn is_close(&self) -> bool {
        matches!(self, Self::Collective(route, _) if route.call.operation == Operation::Close)
    }

    /// Whether `theirs` is this very call, on a rank that had made other calls before it.
    pub(super) fn differs_only_in_history(&self, theirs: Stamp) -> bool {
        matches!(self, Self::Collective(_, Stamp([number, code, _]))
            if theirs.0[0] == *number && theirs.0[1] as u32 == *code as u32 && theirs.0[1] != *code)
            && Call::is_checkpoint(theirs)
    }

    pub(super) fn describe(&self) -> String {
        match self {
            Self::Collective(_, stamp) => Call::describe(*stamp),
            Self::Mail(_, Needs { receive: Some((it, _)), .. }) => format!("a receive of {it}"),
            Self::Mail(_, Needs { send: Some(it), .. }) => format!("a send of {it}"),
            Self::Mail(..) => "a message that is under way".to_owned(),
        }
    }
}

/// Fails if what `peer` has said of itself means that it will never do its part.
pub(super) fn judge(
    recorder: &Recorder,
    waiting: &Waiting,
    peer: usize,
    status: &Status,
) -> Result<(), Fault> {
    if let Some(error) = &status.failure {
        return Err(error.clone().into());
    }
    if let Waiting::Mail(_, Needs { send, receive }) = waiting {
        let has_sent_all = |(_, arrived)| status.final_sends.is_some_and(|all| arrived >= all);
        let is_hopeless =
            (send.is_some() && status.has_stopped_receiving) || receive.is_some_and(has_sent_all);
        return if is_hopeless { Err(Fault::Closing(peer)) } else { Ok(()) };
    }
    for &stamp in status.lead_up.iter().rev().chain(&status.latest) {
        let Some((number, theirs)) = Call::of(Stamp(stamp)) else { continue };
        let closed_earlier = theirs.operation == Operation::Close && number < waiting.number();
        let made = recorder.recall(number).and_then(Call::of);
        if closed_earlier || made.is_some_and(|(_, made)| made != theirs) {
            return Err(PeerFault::Stamp(peer, Stamp(stamp)).into());
        }
    }
    match status.lead_up.first().copied().map(Stamp) {
        Some(theirs) if waiting.differs_only_in_history(theirs) => {
            Err(Fault::History(peer, theirs))
        }
        _ => Ok(()),
    }
}

pub(super) fn misfit(shared: &Shared, peer: usize, sent: &Envelope, expected: &Envelope) -> Error {
    let (me, them) = (shared.job.roster.name(shared.job.rank), shared.job.roster.name(peer));
    Error::new(ErrorKind::Mismatch, format!("{them} sent {sent}, but {me} expected {expected}"))
}

/// `peer` has been seen in a call with the stamp `theirs`.
pub(super) fn mismatch(shared: &Shared, waiting: &Waiting, peer: usize, theirs: Stamp) -> Error {
    let rank = shared.job.rank;
    let (me, them) = (shared.job.roster.name(rank), shared.job.roster.name(peer));
    let Some((number, call)) = Call::of(theirs) else {
        return Error::transport(format_args!("{them} sent a message that belongs to no call"));
    };
    let message = if waiting.differs_only_in_history(theirs) {
        format!("{me} and {them} made different calls, too long before call {number} to say which")
    } else if let Waiting::Collective(route, mine) = waiting
        && let Some(offsets) = &route.pair_offsets
        && mine.0[..2] == theirs.0[..2]
    {
        let (part, content) = (shared.job.size() + peer, call.content);
        let sent = content.amount(theirs.0[2] as usize);
        let expected = content.amount(offsets[part + 1] - offsets[part]);
        format!("in call {number}, an alltoall, {them} sent {sent}, but {me} expected {expected}")
    } else if call.operation == Operation::Close && number <= waiting.number() {
        return closed(shared, peer, rank, &waiting.describe());
    } else if waiting.is_close() && number == waiting.number() {
        return closed(shared, rank, peer, &Call::describe(theirs));
    } else if let Some((_, mine)) = shared.recorder.recall(number).and_then(Call::of) {
        format!("ranks disagree on call {number}: {me} made {mine}, but {them} made {call}")
    } else {
        format!(
            "ranks are out of step: {me} is in {}, but {them} sent data for {}",
            waiting.describe(),
            Call::describe(theirs)
        )
    };
    Error::new(ErrorKind::Mismatch, message)
}

pub(super) fn closed_during(shared: &Shared, waiting: &Waiting, peer: usize) -> Error {
    closed(shared, peer, shared.job.rank, &waiting.describe())
}

fn closed(shared: &Shared, closer: usize, needer: usize, call: &str) -> Error {
    let (name, needer) = (shared.job.roster.name(closer), shared.job.roster.name(needer));
    let message = format!("{name} closed its communicator, but {needer} needs it for {call}");
    Error::new(ErrorKind::PeerClosed, message).blaming(closer)
}

/// `peer` is gone, and nobody has said why.
pub(super) fn lost(shared: &Shared, waiting: &Waiting, peer: usize, cause: &str) -> Error {
    let (me, them) = (shared.job.roster.name(shared.job.rank), shared.job.roster.name(peer));
    let message = format!(
        "{them} has exited or cannot be reached, but {me} needs it for {}: {cause}",
        waiting.describe()
    );
    Error::new(ErrorKind::PeerFailed, message).blaming(peer)
}
