//! The faults that a rank brings on itself. Most come from a thread of their own, in mid-call.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};
use std::{fs, mem, ptr};

use fastrand::Rng;
use ibcomm::Communicator;
use rustix::io::retry_on_intr;
use rustix::process::{Pid, Signal, WaitOptions, getpid, kill_process, waitpid};

use crate::driver::{self, report, report_wrong};
use crate::protocol::{Act, Event, PANIC_MESSAGE};
use crate::strangers;

static PANIC_IS_DUE: AtomicBool = AtomicBool::new(false);

/// For the wait hook, a scope's body, and between calls.
pub fn panic_if_due() {
    if PANIC_IS_DUE.swap(false, SeqCst) {
        report(Event::Injected);
        panic!("{PANIC_MESSAGE}");
    }
}

pub struct Actor {
    dice: Rng,
    threads: Vec<JoinHandle<()>>,
}

impl Actor {
    pub fn new(dice: Rng) -> Self {
        Self { dice, threads: Vec::new() }
    }

    /// Whether all that was begun is over, so that the job may end.
    pub fn is_done(&self) -> bool {
        self.threads.iter().all(JoinHandle::is_finished) && !PANIC_IS_DUE.load(SeqCst)
    }

    /// At start-up there is no communicator yet.
    pub fn begin(&mut self, act: Act, delay: Duration, comm: Option<&mut Communicator>) {
        let mut dice = self.dice.fork();
        let action: Box<dyn FnOnce() + Send> = match (act, comm) {
            (Act::Panic, _) => return self.after(delay, || PANIC_IS_DUE.store(true, SeqCst)),
            (Act::Sleep(time), _) => return now(|| thread::sleep(time)),
            (Act::Stall, _) => return now(driver::await_cue),
            (Act::Fork, Some(comm)) if dice.bool() => return now(|| fork_and_call(comm)),
            (Act::Abort, Some(comm)) => {
                let handle = comm.abort_handle();
                Box::new(
                    move || {
                        if dice.bool() { handle.abort() } else { handle.abort_because("chaos") }
                    },
                )
            }
            (Act::Abort | Act::Leave, _) => unreachable!("{act:?} needs a communicator"),
            // SAFETY: it ends the process.
            (Act::Exit, _) => Box::new(|| unsafe { libc::_exit(0) }),
            (Act::Kill, _) => Box::new(|| raise(Signal::KILL)),
            (Act::Stop, _) => Box::new(|| raise(Signal::STOP)),
            (Act::Ask, _) => Box::new(|| _ = driver::await_cue()),
            (Act::Strangers, _) => Box::new(|| strangers::visit(dice)),
            (Act::Signals, _) => Box::new(move || storm(Duration::from_millis(dice.u64(50..400)))),
            (Act::Fork, _) => Box::new(move || {
                let life = Duration::from_millis(dice.u64(..300));
                reap(fork(|| thread::sleep(life)));
            }),
            (Act::Orphan, _) => Box::new(|| {
                fork(driver::await_release);
                raise(Signal::KILL);
            }),
        };
        self.after(delay, || now(action));
    }

    pub fn die_after(&mut self, delay: Duration) {
        self.after(delay, || {
            report(Event::Dying);
            raise(Signal::KILL);
        });
    }

    fn after(&mut self, delay: Duration, action: impl FnOnce() + Send + 'static) {
        self.threads.push(thread::spawn(move || {
            thread::sleep(delay);
            action();
        }));
    }
}

fn now<R>(action: impl FnOnce() -> R) {
    report(Event::Injected);
    action();
}

fn raise(signal: Signal) {
    kill_process(getpid(), signal).expect("a process may signal itself");
}

fn fork(child: impl FnOnce()) -> Pid {
    // SAFETY: the child runs only `child`, which takes no lock but the allocator's. The C library
    // keeps that one usable.
    match unsafe { libc::fork() } {
        0 => {
            child();
            // SAFETY: it ends the process.
            unsafe { libc::_exit(0) }
        }
        id => Pid::from_raw(id.max(0)).expect("fork failed"),
    }
}

fn reap(child: Pid) {
    let status = retry_on_intr(|| waitpid(Some(child), WaitOptions::empty()));
    if !matches!(status, Ok(Some((_, status))) if status.exit_status() == Some(0)) {
        report_wrong(format!("a forked child ended with {status:?}"));
    }
}

/// The child's call must be refused, and its drop must not end the parent's communicator.
fn fork_and_call(comm: &mut Communicator) {
    reap(fork(|| {
        if comm.barrier().is_ok() {
            report_wrong("a forked child's barrier succeeded");
        }
        // SAFETY: the child exits next, and never uses it again.
        unsafe { ptr::drop_in_place(comm) };
    }));
}

/// Interrupts every thread's system calls, again and again.
fn storm(time: Duration) {
    extern "C" fn do_nothing(_: libc::c_int) {}
    // SAFETY: zeros are an empty mask and no flags, so no SA_RESTART. The handler is harmless.
    unsafe {
        let mut action: libc::sigaction = mem::zeroed();
        action.sa_sigaction = do_nothing as *const () as usize;
        libc::sigaction(libc::SIGALRM, &action, ptr::null_mut());
    }
    let started = Instant::now();
    while started.elapsed() < time {
        let tasks = fs::read_dir("/proc/self/task").into_iter().flatten().flatten();
        for thread in tasks.filter_map(|task| task.file_name().to_str()?.parse::<i32>().ok()) {
            // SAFETY: it takes no pointer, and reaches only a thread of this process.
            unsafe { libc::syscall(libc::SYS_tgkill, libc::getpid(), thread, libc::SIGALRM) };
        }
        thread::sleep(Duration::from_micros(200));
    }
}
