//! Waiting for a rank that is late costs next to no CPU time.

use std::time::{Duration, Instant};
use std::{mem, thread};

use ibcomm::{Communicator, Result};

use super::{Array, Arrays, Flow, Setup};
use crate::harness::{await_signal, signal};

const WINDOW: Duration = Duration::from_millis(200);
const MOST_WINDOWS: usize = 100;
/// A sleeper wakes 20 times in a window, and one that polls or yields thousands of times.
const MOST_SWITCHES: i64 = 200;

/// This process's CPU time, and how often its threads have left a CPU.
fn usage() -> (Duration, i64) {
    // SAFETY: zeros are a valid `rusage`, and the call only writes to it.
    let usage = unsafe {
        let mut usage: libc::rusage = mem::zeroed();
        assert_eq!(libc::getrusage(libc::RUSAGE_SELF, &raw mut usage), 0);
        usage
    };
    let time = |it: libc::timeval| Duration::new(it.tv_sec as u64, it.tv_usec as u32 * 1000);
    (time(usage.ru_utime) + time(usage.ru_stime), usage.ru_nvcsw + usage.ru_nivcsw)
}

/// Whether this process comes to rest, once it has done what it can alone.
fn comes_to_rest() -> bool {
    thread::sleep(WINDOW / 4);
    (0..MOST_WINDOWS).any(|_| {
        let (started, before) = (Instant::now(), usage());
        thread::sleep(WINDOW);
        let (after, wall) = (usage(), started.elapsed());
        let (cpu, switches) = (after.0 - before.0, after.1 - before.1);
        println!("{cpu:?} of CPU time and {switches} switches in {wall:?}");
        cpu < WINDOW / 4 && switches < MOST_SWITCHES
    })
}

/// Makes a call that cannot end, checks that this process comes to rest, and gives the signal.
pub fn rest_in_call(
    array: &mut dyn Array,
    comm: &mut Communicator,
    is_blocking: bool,
    name: &str,
) -> Result<()> {
    let watch = || {
        let has_rested = comes_to_rest();
        signal(name);
        assert!(has_rested, "the wait burns a core");
    };
    thread::scope(|threads| match is_blocking {
        true => {
            threads.spawn(watch);
            array.make(comm, Flow::Sum, None)
        }
        false => array.make(comm, Flow::Sum, Some(&watch)),
    })
}

impl<M: Arrays> Setup<M> {
    pub fn check_lateness(&self) {
        (self.job)(2).run(|comm| {
            let memory = (self.memory)(comm.rank());
            let mut array = memory.array(comm, self.long);
            array.try_call(comm, Flow::Sum, None).unwrap();
            for is_blocking in [true, false] {
                let name = format!("rested {is_blocking}");
                if comm.rank() == 0 {
                    array.fill(1);
                    rest_in_call(&mut *array, comm, is_blocking, &name).unwrap();
                    array.assert_all(Flow::Sum.result(comm));
                } else {
                    await_signal(&name);
                    array.try_call(comm, Flow::Sum, None).unwrap();
                }
            }
        });
    }
}
