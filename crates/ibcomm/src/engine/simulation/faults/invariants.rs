//! The promises that every schedule must keep. Results are judged by the ranks' programs and the
//! model, never by the engine's stamps.

use ibcomm_transport::Stamp;
use ibcomm_transport::internal::PeerFault;

use super::world::World;
use crate::call::{Call, Operation};
use crate::engine::diagnosis::{Waiting, judge};
use crate::engine::fault::Fault;
use crate::engine::simulation::model::Buffers;

/// Checks a call of `rank` that has just returned. Its `senders` are given if it succeeded: the
/// ranks from which it took a message.
pub(super) fn check_return(
    world: &World<'_>,
    rank: usize,
    index: usize,
    buffers: &Buffers,
    senders: Option<Vec<usize>>,
) -> Result<(), String> {
    let schedule = world.schedule;
    let (model, in_place) = schedule.call(rank, index);
    let number = index + 1;
    if !model.is_input_intact(rank, in_place, buffers) {
        return Err(format!("had its input changed by call {number}"));
    }
    let Some(senders) = senders else { return Ok(()) };
    let mut sources = model.intent.contributors(rank).chain(senders);
    let is_amiss = |&peer: &usize| world.begun[peer] <= index || !schedule.agree(rank, peer, index);
    if let Some(peer) = sources.find(is_amiss) {
        return Err(format!("succeeded in call {number}, which rank {peer} has not made"));
    }
    let must_tell = matches!(
        model.intent.operation,
        Operation::Barrier | Operation::Allreduce(_) | Operation::Close
    );
    if let Some(first) = schedule.first_mismatch.filter(|&first| must_tell && first <= index) {
        return Err(format!("succeeded in call {number}, though call {} differed", first + 1));
    }
    match model.is_result_right(rank, in_place, buffers) {
        true => Ok(()),
        false => Err(format!("got a wrong result from call {number}")),
    }
}

/// A message with the wrong stamp must lead to a call on which the two ranks differ, so that the
/// error can give both values: by itself, or by asking its sender.
pub(super) fn check_diagnosis(
    world: &World<'_>,
    rank: usize,
    waiting: &Waiting,
    peer: usize,
    theirs: Stamp,
) -> Result<(), String> {
    let (recorder, number) = (&world.recorders[rank], waiting.number());
    let differs =
        |it: Stamp| recorder.recall(it.0[0]).is_some_and(|mine| Call::of(mine) != Call::of(it));
    // In an uneven alltoall, only the message has the pair's length.
    let differs_in_size = recorder.recall(number).is_some_and(|mine| mine.0[..2] == theirs.0[..2]);
    match judge(recorder, waiting, peer, &world.recorders[peer].status(number)) {
        Err(Fault::Peer(PeerFault::Stamp(_, named))) if differs(named) => Ok(()),
        _ if differs(theirs) || differs_in_size => Ok(()),
        _ => Err(format!("cannot say in call {number} how it differs from rank {peer}")),
    }
}

/// Once all ranks have ended, says how the fault first came to light, or else that it led to the
/// read of a revoked loan, which is the rarer and sharper case.
pub(super) fn check_ending(world: &World<'_>) -> Result<&'static str, String> {
    let is_sound = !world.is_harmed && world.schedule.first_mismatch.is_none();
    match world.first_sign {
        Some(sign) if is_sound => Err(format!("a call failed for no reason ({sign})")),
        None if is_sound && !world.fabric.is_drained() => Err("a message was left over".to_owned()),
        None => Ok("unharmed"),
        Some(_) if world.fabric.spoilt_reads() > 0 => Ok("bad loan"),
        Some(sign) => Ok(sign),
    }
}
