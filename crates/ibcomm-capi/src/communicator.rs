//! Asking about a communicator, making others from it, and ending it.

use std::ffi::{c_char, c_int};
use std::mem;

use ibcomm::{Communicator, Error, LinkKind, Result};

use self::ibcomm_link_kind_t::*;
use crate::arguments::{invalid, natural, optional_text, place_for};
use crate::call::refuse_collective;
use crate::handle::{Facts, ibcomm_communicator_t};
use crate::result::{guard, guard_value, ibcomm_result_t};

/// The ways to reach a peer.
#[repr(i32)]
pub enum ibcomm_link_kind_t {
    IBCOMM_LINK_NONE = 0,
    /// Shared memory, within a host.
    IBCOMM_LINK_SHM = 1,
    /// InfiniBand or RoCE.
    IBCOMM_LINK_VERBS = 2,
    IBCOMM_LINK_TCP = 3,
}

/// # Safety
///
/// `comm` must be null or live.
unsafe fn fact(comm: *const ibcomm_communicator_t, read: fn(&Facts) -> usize) -> c_int {
    // SAFETY: the same contract.
    guard_value(-1, || Ok(read(&unsafe { ibcomm_communicator_t::at(comm) }?.facts()) as c_int))
}

/// This rank's place in the job, or -1 if `comm` is NULL. Any thread may ask, at any time.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibcomm_rank(comm: *const ibcomm_communicator_t) -> c_int {
    // SAFETY: the crate's contract.
    unsafe { fact(comm, |facts| facts.rank) }
}

/// The number of ranks, or -1 if `comm` is NULL. Any thread may ask, at any time.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibcomm_size(comm: *const ibcomm_communicator_t) -> c_int {
    // SAFETY: the crate's contract.
    unsafe { fact(comm, |facts| facts.size) }
}

/// This rank's place on its host, or -1 if `comm` is NULL. Any thread may ask, at any time.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibcomm_local_rank(comm: *const ibcomm_communicator_t) -> c_int {
    // SAFETY: the crate's contract.
    unsafe { fact(comm, |facts| facts.local_rank) }
}

/// The kind of link to `peer`. It is IBCOMM_LINK_NONE if that is not another rank, or on an error.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibcomm_link_to(
    comm: *const ibcomm_communicator_t,
    peer: c_int,
) -> ibcomm_link_kind_t {
    guard_value(IBCOMM_LINK_NONE, || {
        // SAFETY: the crate's contract.
        let handle = unsafe { ibcomm_communicator_t::at(comm) }?;
        Ok(match handle.with(|comm| Ok(comm.link_to(natural("peer", peer)?)))? {
            Some(LinkKind::Shm) => IBCOMM_LINK_SHM,
            Some(LinkKind::Verbs) => IBCOMM_LINK_VERBS,
            Some(LinkKind::Tcp) => IBCOMM_LINK_TCP,
            _ => IBCOMM_LINK_NONE,
        })
    })
}

/// A collective that makes one communicator for each `color`. Its ranks are in the order of their
/// `key`, and then of their rank here. Neither may be negative.
///
/// `*new_comm` has this one's settings and buffers, and takes host memory. It may be used from
/// another thread at the same time, and may outlive this one. End it with ibcomm_destroy.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibcomm_split(
    comm: *mut ibcomm_communicator_t,
    color: c_int,
    key: c_int,
    new_comm: *mut *mut ibcomm_communicator_t,
) -> ibcomm_result_t {
    guard(|| {
        // SAFETY: the crate's contract.
        let (place, handle) =
            unsafe { (place_for("new_comm", new_comm), ibcomm_communicator_t::at(comm)?) };
        let read = || -> Result<_> { Ok((place?, natural("color", color)?, natural("key", key)?)) };
        handle.with(|comm| match read() {
            Ok((place, color, key)) => {
                comm.split(color, key).map(|made| *place = ibcomm_communicator_t::around(made))
            }
            Err(why) => refuse_collective(comm, why),
        })
    })
}

/// An ibcomm_split that keeps all ranks, in their order.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibcomm_duplicate(
    comm: *mut ibcomm_communicator_t,
    new_comm: *mut *mut ibcomm_communicator_t,
) -> ibcomm_result_t {
    // SAFETY: the crate's contract.
    unsafe { ibcomm_split(comm, 0, 0, new_comm) }
}

/// Fails the calls that are under way and all later ones, on every rank, with `reason`, which may
/// be NULL. It also ends an ibcomm_shrink on this rank. It returns at once.
///
/// Any thread may call it, at any time before ibcomm_destroy. A signal handler must not.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibcomm_abort(
    comm: *mut ibcomm_communicator_t,
    reason: *const c_char,
) -> ibcomm_result_t {
    guard(|| {
        // SAFETY: the crate's contract.
        let (handle, reason) = unsafe { (ibcomm_communicator_t::at(comm)?, optional_text(reason)) };
        handle.facts().abort(reason.map(|reason| reason.to_string_lossy().into_owned()));
        Ok(())
    })
}

/// After a failure, makes `comm` a working communicator of the ranks that call this too, in their
/// old order. They must be a majority of those that are not known to have exited. Its rank and
/// size change, and buffers stay valid. A communicator that has not failed is aborted first.
///
/// Unless it is NULL, `old_ranks` gets each new rank's old one, and needs room for the old size.
/// If the shrink fails, all that is left is to destroy `comm`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibcomm_shrink(
    comm: *mut ibcomm_communicator_t,
    old_ranks: *mut c_int,
) -> ibcomm_result_t {
    guard(|| {
        // SAFETY: the crate's contract.
        let handle = unsafe { ibcomm_communicator_t::at(comm) }?;
        let mut turn = handle.turn()?;
        handle.facts().aborted = None;
        let shrunk = take(&mut turn).and_then(Communicator::shrink);
        let (successor, survivors) = shrunk.inspect_err(|why| *turn = Err(why.clone()))?;
        let mut facts = handle.facts();
        if let Some(reason) = mem::replace(&mut *facts, Facts::of(&successor)).aborted {
            facts.abort(reason);
        }
        *turn = Ok(successor);
        if !old_ranks.is_null() {
            for (new, old) in survivors.into_iter().enumerate() {
                // SAFETY: there is room for the old size, and no more ranks survive.
                unsafe { old_ranks.add(new).write(old as c_int) };
            }
        }
        Ok(())
    })
}

/// Waits for this rank's outstanding calls and for all ranks to close, and reports a mismatch that
/// no earlier call could see. A second close does nothing. `comm` still needs ibcomm_destroy.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibcomm_close(comm: *mut ibcomm_communicator_t) -> ibcomm_result_t {
    guard(|| {
        // SAFETY: the crate's contract.
        let mut turn = unsafe { ibcomm_communicator_t::at(comm) }?.turn()?;
        match take(&mut turn) {
            Err(why) if why == closed() => Ok(()),
            open => open?.close(),
        }
    })
}

fn take(place: &mut Result<Communicator>) -> Result<Communicator> {
    mem::replace(place, Err(closed()))
}

fn closed() -> Error {
    invalid("the communicator is closed")
}

/// Frees a communicator. One that is still open is closed silently, which gives up after a second
/// without progress. NULL is ignored. To the other ranks, an exit with no close is a death.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibcomm_destroy(comm: *mut ibcomm_communicator_t) -> ibcomm_result_t {
    // SAFETY: the crate's contract, and the caller gives the communicator up.
    guard(|| if comm.is_null() { Ok(()) } else { unsafe { ibcomm_communicator_t::destroy(comm) } })
}
