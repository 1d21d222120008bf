//! Going on after an abort, and after a death, on any link and memory.

use std::thread;

use ibcomm::{Communicator, ErrorKind, Result};
use rustix::process::Signal;

use super::{Array, Arrays, Flow, POISON, Setup};
use crate::harness::{assert_fails, raise};

/// Repeats a long call until it fails. `culprit` runs `fault` beside its second, on another thread.
pub fn call_until_fault(
    array: &mut dyn Array,
    comm: &mut Communicator,
    culprit: usize,
    fault: impl FnOnce() + Send + 'static,
) -> Result<()> {
    let mut outcome = array.try_call(comm, Flow::Sum, None);
    if comm.rank() == culprit {
        thread::spawn(fault);
    }
    while outcome.is_ok() {
        outcome = array.try_call(comm, Flow::Sum, None);
    }
    outcome
}

/// Shrinks `comm` to the `expected` ranks, who must get right results. Nothing of the call that
/// failed on `array` may arrive meanwhile.
pub fn shrink_to(
    comm: Communicator,
    expected: &[usize],
    memory: &impl Arrays,
    array: &dyn Array,
) -> Communicator {
    let (mut comm, survivors) = comm.shrink().unwrap();
    assert_eq!(survivors, expected);
    let mut fresh = memory.array(&comm, array.values().len());
    for flow in [Flow::Sum, Flow::Broadcast(1)] {
        fresh.try_call(&mut comm, flow, None).unwrap();
    }
    array.assert_all(POISON);
    comm
}

impl<M: Arrays> Setup<M> {
    pub fn check_shrinking(&self) {
        (self.job)(3).losing(0).run_bare(|rank| {
            let (mut comm, memory) = (Communicator::from_env().unwrap(), (self.memory)(rank));
            let (mut array, handle) = (memory.array(&comm, self.long), comm.abort_handle());
            let outcome = call_until_fault(&mut *array, &mut comm, 1, move || handle.abort());
            assert_eq!(assert_fails(outcome, ErrorKind::Aborted, &[]).rank(), Some(1));
            let mut comm = shrink_to(comm, &[0, 1, 2], &memory, &*array);

            let outcome = call_until_fault(&mut *array, &mut comm, 0, || raise(Signal::KILL));
            assert_eq!(assert_fails(outcome, ErrorKind::PeerFailed, &["rank 0"]).rank(), Some(0));
            shrink_to(comm, &[1, 2], &memory, &*array).close().unwrap();
        });
    }
}
