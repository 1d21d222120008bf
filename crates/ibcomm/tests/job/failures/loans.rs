//! Ranks that fail while memory is lent.
//!
//! One rank, the sleeper, is stopped in the middle of a call. The other, the quitter, joins that
//! call, fails, and overwrites its memory. Only then does the sleeper go on from where it was: to
//! read what it was lent, or to send what the quitter was waiting for. Any further ranks only
//! see the call fail.

use std::panic::{self, AssertUnwindSafe};
use std::time::Duration;
use std::{fs, process, thread};

use ibcomm::{Communicator, ErrorKind, Result};
use rustix::process::{Pid, Signal, kill_process};

use super::{Array, Arrays, Flow, POISON, Setup, Trap};
use crate::harness::{assert_fails, is_signalled, raise, signal};

const SLEEPER: usize = 0;
const QUITTER: usize = 1;
const SLEEPER_READS: Flow = Flow::Broadcast(QUITTER);
const SLEEPER_LENDS: Flow = Flow::Broadcast(SLEEPER);
const LIVENESS: Duration = Duration::from_secs(4);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Fate {
    Aborts,
    Panics,
    /// It reaches the liveness limit.
    GivesUp,
    IsKilled,
}

/// The other rank's process.
#[derive(Clone, Copy)]
struct Other(Pid);

impl Other {
    fn of(comm: &mut Communicator) -> Self {
        let mut ids = vec![0; comm.size()];
        comm.allgather(&[process::id() as i32], &mut ids).unwrap();
        Self(Pid::from_raw(ids[if comm.rank() == SLEEPER { QUITTER } else { SLEEPER }]).unwrap())
    }

    /// The letter that `ps` shows, unless it has ended.
    fn state(self) -> Option<char> {
        let stat = fs::read_to_string(format!("/proc/{}/stat", self.0.as_raw_pid())).ok()?;
        stat.rsplit_once(") ")?.1.chars().next().filter(|state| !matches!(state, 'Z' | 'X'))
    }

    fn wait_until(self, condition: impl Fn() -> bool) {
        loop {
            let is_alive = self.state().is_some();
            if condition() {
                return;
            }
            assert!(is_alive, "the other rank has failed its part of the test");
            thread::sleep(Duration::from_millis(1));
        }
    }
}

/// Lets the sleeper go on when dropped, so that a failed test does not hang.
struct Alarm(Other, String);

impl Drop for Alarm {
    fn drop(&mut self) {
        signal(&self.1);
        let _ = kill_process(self.0.0, Signal::CONT);
    }
}

/// Makes the call, and then waits until the communicator has failed.
fn call_until_failure(array: &mut dyn Array, comm: &mut Communicator, flow: Flow) -> Result<()> {
    array.try_call(comm, flow, None)?;
    loop {
        comm.barrier()?;
    }
}

fn check_case(memory: &impl Arrays, len: usize, flow: Flow, fate: Fate) {
    let [woken, done] = ["woken", "done"].map(|event| format!("{event} {flow:?} {fate:?}"));
    println!("{flow:?}, and rank {QUITTER} {fate:?}");
    let trap = Trap::default();
    let liveness = (fate == Fate::GivesUp).then_some(LIVENESS);
    let mut comm = trap.builder().liveness(liveness).build().unwrap();
    let (other, mut array) = (Other::of(&mut comm), memory.array(&comm, len));
    // The first call finds out how memory can be lent.
    array.try_call(&mut comm, Flow::Sum, None).unwrap();

    let outcome = if comm.rank() == SLEEPER {
        trap.set(10, move || {
            raise(Signal::STOP);
            other.wait_until(|| is_signalled(&woken));
            other.wait_until(|| fate != Fate::IsKilled || other.state().is_none());
        });
        let outcome = call_until_failure(&mut *array, &mut comm, flow);
        signal(&done);
        Some(outcome)
    } else if comm.rank() != QUITTER {
        Some(call_until_failure(&mut *array, &mut comm, flow))
    } else {
        other.wait_until(|| other.state() == Some('T'));
        let (alarm, handle) = (Alarm(other, woken.clone()), comm.abort_handle());
        trap.set(20, move || match fate {
            Fate::Aborts => handle.abort(),
            Fate::Panics => panic::panic_any(fate),
            Fate::GivesUp => {}
            Fate::IsKilled => {
                drop(Alarm(other, woken));
                raise(Signal::KILL);
            }
        });
        let call = AssertUnwindSafe(|| call_until_failure(&mut *array, &mut comm, flow));
        let outcome = panic::catch_unwind(call).map_err(|payload| assert!(payload.is::<Fate>()));
        array.fill(POISON);
        drop(alarm);
        other.wait_until(|| is_signalled(&done));
        outcome.ok()
    };
    array.assert_all(POISON);
    let outcome = outcome.unwrap_or_else(|| comm.barrier());
    match fate {
        Fate::Aborts => assert_fails(outcome, ErrorKind::Aborted, &["rank 1"]),
        Fate::Panics => assert_fails(outcome, ErrorKind::PeerFailed, &["rank 1", "panicked"]),
        Fate::IsKilled => assert_fails(outcome, ErrorKind::PeerFailed, &["rank 1"]),
        Fate::GivesUp if comm.rank() == SLEEPER => {
            assert_fails(outcome, ErrorKind::PeerFailed, &[])
        }
        Fate::GivesUp => assert_fails(outcome, ErrorKind::PeerFailed, &["rank 0", "LIVENESS"]),
    };
}

impl<M: Arrays> Setup<M> {
    /// A kill can only be the last of the `cases`.
    fn check_cases(&self, cases: &[(Flow, Fate)]) {
        let is_killed = cases.last().is_some_and(|&(_, fate)| fate == Fate::IsKilled);
        let job = if is_killed { (self.job)(2).losing(QUITTER) } else { (self.job)(2) };
        job.run_bare(|rank| {
            let memory = (self.memory)(rank);
            cases.iter().for_each(|&(flow, fate)| check_case(&memory, self.long, flow, fate));
        });
    }

    pub fn check_failing_lender(&self) {
        self.check_cases(&[
            (SLEEPER_READS, Fate::Aborts),
            (SLEEPER_READS, Fate::Panics),
            (Flow::Sum, Fate::Aborts),
            (SLEEPER_READS, Fate::IsKilled),
        ]);
    }

    pub fn check_failing_reader(&self) {
        self.check_cases(&[
            (SLEEPER_LENDS, Fate::Aborts),
            (SLEEPER_LENDS, Fate::Panics),
            (SLEEPER_LENDS, Fate::IsKilled),
        ]);
    }

    pub fn check_reader_that_outsleeps_its_lender(&self) {
        self.check_cases(&[(SLEEPER_READS, Fate::GivesUp)]);
    }
}
