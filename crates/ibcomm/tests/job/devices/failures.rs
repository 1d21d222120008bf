//! Calls that fail while the caller's earlier work is still running.

use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::Duration;

use ibcomm::{Communicator, ErrorKind};
use rustix::process::Signal;

use super::{Device, WORK_MEMORY};
use crate::failures::{Flow, POISON, rest_in_call};
use crate::harness::{Job, assert_fails, await_signal, raise, signal};

/// How long the caller's work lasts if a call waits for it.
const LONGEST_WORK: Duration = Duration::from_secs(120);

/// Runs `body` while the device's stream is busy, as with a long kernel.
fn while_busy<T>(device: &impl Device, body: impl FnOnce() -> T) -> T {
    let (release, (key, gate)) = (device.hold(), mpsc::channel::<()>());
    let keeper = thread::spawn(move || {
        let has_expired = gate.recv_timeout(LONGEST_WORK) == Err(RecvTimeoutError::Timeout);
        release();
        has_expired
    });
    let outcome = body();
    drop(key);
    assert!(!keeper.join().unwrap(), "the call waited for the caller's work");
    outcome
}

/// Rank 0 waits for its stream without burning a core, and hears of rank 1's end meanwhile.
pub fn a_failure_is_reported_while_the_stream_is_busy<D: Device>() {
    Job::of(2).set(WORK_MEMORY, "4M").losing(1).run_bare(|rank| {
        let device = D::of(rank);
        for (is_blocking, kind) in
            [(true, ErrorKind::Aborted), (false, ErrorKind::Aborted), (true, ErrorKind::PeerFailed)]
        {
            let mut comm = Communicator::from_env().unwrap();
            let mut array = device.array(&comm, 300_000);
            let name = format!("rested {is_blocking} {kind:?}");
            array.try_call(&mut comm, Flow::Sum, None).unwrap();
            if rank == 1 {
                await_signal(&name);
                if kind == ErrorKind::PeerFailed {
                    raise(Signal::KILL);
                }
                comm.abort_handle().abort();
                await_signal(&format!("after {name}"));
                continue;
            }
            let closed_imports = D::closed_imports();
            let outcome =
                while_busy(&device, || rest_in_call(&mut *array, &mut comm, is_blocking, &name));
            signal(&format!("after {name}"));
            assert_eq!(D::closed_imports(), closed_imports);
            assert_fails(outcome, kind, &["rank 1"]);
            array.assert_all(POISON);
        }
    });
}

/// One thread drives both requests, and only one of them waits for the device.
pub fn a_busy_stream_is_not_blamed_for_another_communicators_timeout<D: Device>() {
    Job::of(2).set(WORK_MEMORY, "4M").set_on(0, "IBCOMM_TIMEOUT", "4s").run_bare(|rank| {
        let device = D::of(rank);
        // A first call may have to compile its kernels.
        let mut patient = Communicator::builder().timeout(None).build().unwrap();
        device.array(&patient, 1000).try_call(&mut patient, Flow::Sum, None).unwrap();
        patient.close().unwrap();
        let mut comm = Communicator::from_env().unwrap();
        let mut other = comm.duplicate().unwrap();
        let mut array = device.array(&comm, 1000);
        array.try_call(&mut comm, Flow::Sum, None).unwrap();
        if rank == 1 {
            return await_signal("gave up");
        }
        let request = other.start_barrier().unwrap();
        // Its timeout must come first.
        thread::sleep(Duration::from_secs(2));
        let abort = comm.abort_handle();
        let watch = || {
            // `wait` would drive it on this thread.
            while !request.test() {
                thread::sleep(Duration::from_millis(100));
            }
            abort.abort();
        };
        let _ = while_busy(&device, || array.make(&mut comm, Flow::Sum, Some(&watch)));
        signal("gave up");
        let error = assert_fails(request.wait().map_err(Into::into), ErrorKind::Timeout, &[]);
        assert_eq!(error.rank(), Some(1), "{error}");
    });
}
