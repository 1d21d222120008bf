//! The engine: it checks a call, finds its plan, and runs that on host or device memory.
//!
//! While no non-blocking call is outstanding, the communicator holds the [`Core`] itself, and a call
//! takes no lock. Otherwise the core lives in the [`Hub`], where other threads can drive it.

mod completion;
mod core;
mod diagnosis;
mod failure;
mod fault;
mod host;
mod hub;
mod mail;
mod peers;
mod planner;
mod progress;
mod ranges;
mod recovery;
#[cfg(any(test, feature = "_simulation"))]
pub(crate) mod simulation;
mod track;
mod wait;
mod workshop;

use std::sync::Arc;
use std::time::{Duration, Instant};

use ibcomm_bootstrap::WaitHook;

use self::completion::{Completion, Notice};
use self::core::Core;
use self::hub::Hub;
pub(crate) use self::hub::Started;
pub use self::mail::EAGER_BYTES;
#[cfg(any(test, feature = "_fuzz"))]
pub(crate) use self::mail::fuzz_frame;
pub use self::planner::DEFAULT_CHUNK_BYTES;
pub(crate) use self::planner::{PlanOptions, out_of_order};
use self::progress::Progress;
use self::wait::{Backoff, Hooks};
use crate::call::Operation;
use crate::control::{Control, ControlThread, Shared};
use crate::fork::Origin;
use crate::order::{Operands, Task};
use crate::startup::{Job, Member};
use crate::{Error, ErrorKind, Result, Stats};

/// How long a communicator that is dropped waits for the other ranks.
const PATIENCE_WHEN_DROPPED: Duration = Duration::from_secs(1);
/// How long a start goes on after some other rank has failed. Once it is through, this rank can
/// take part in a shrink.
const PATIENCE_WHEN_FAILED: Duration = Duration::from_millis(500);

/// What the communicators that are made from one another share.
pub(crate) struct Family {
    control: ControlThread,
    progress: Progress,
    hooks: Hooks,
}

impl Family {
    pub(crate) fn new(hooks: Vec<WaitHook>) -> Result<Arc<Self>> {
        let (control, progress) = ControlThread::spawn()
            .and_then(|control| Ok((control, Progress::new()?)))
            .map_err(could_not_start)?;
        Ok(Arc::new(Self { control, progress, hooks: Hooks::new(hooks) }))
    }
}

fn could_not_start(why: std::io::Error) -> Error {
    Error::transport(format_args!("could not start a helper thread: {why}"))
}

pub(crate) struct Engine {
    core: Option<Box<Core>>,
    hub: Arc<Hub>,
    pub(crate) family: Arc<Family>,
    origin: Origin,
}

impl Engine {
    /// Returns once this rank's neighbours would notice its death, or `parent` is aborted.
    pub(crate) fn new(
        member: Member,
        family: Arc<Family>,
        parent: Option<&Shared>,
    ) -> Result<Self> {
        let control = Control::start(member, &family.control).map_err(could_not_start)?;
        let engine = Self::around(control, family);
        engine.await_neighbours(parent).map(|()| engine)
    }

    fn around(control: Control, family: Arc<Family>) -> Self {
        let shared = control.shared.clone();
        Self {
            origin: shared.origin,
            core: Some(Box::new(Core::new(control, family.hooks.clone()))),
            hub: Hub::new(shared, family.progress.roll.clone(), family.hooks.clone()),
            family,
        }
    }

    fn await_neighbours(&self, parent: Option<&Shared>) -> Result<()> {
        let (shared, started, mut failed) = (self.shared(), Instant::now(), None);
        while let Some(peer) = shared.missing_neighbour(None) {
            parent.map_or(Ok(()), |parent| self.heed_abort(parent))?;
            // A neighbour that found this rank gone before it had heard why would blame this one.
            if let Err(error) = shared.check()
                && shared.missing_neighbour(None) == Some(peer)
                && (shared.missing_neighbour(error.rank()).is_none()
                    || failed.get_or_insert_with(Instant::now).elapsed() >= PATIENCE_WHEN_FAILED)
            {
                return Err(error);
            }
            if shared.job.settings.timeout.is_some_and(|timeout| started.elapsed() >= timeout) {
                let late = shared.job.roster.name(peer);
                let message = format!("{late} did not finish starting in time (IBCOMM_TIMEOUT)");
                return Err(shared.fail(Error::new(ErrorKind::Timeout, message).blaming(peer)));
            }
            self.family.hooks.call();
            shared.await_news();
        }
        Ok(())
    }

    /// While this communicator is being made, the application has only its parent's handle.
    fn heed_abort(&self, parent: &Shared) -> Result<()> {
        let pass_on = |error: &Error| self.shared().abort(format_args!(" its parent: {error}"));
        parent.check_abortion().inspect_err(pass_on)
    }

    pub(crate) fn shared(&self) -> &Arc<Shared> {
        &self.hub.shared
    }

    pub(crate) fn job(&self) -> &Job {
        &self.shared().job
    }

    pub(crate) fn stats(&self) -> Stats {
        if self.origin.check().is_err() {
            return Stats::default();
        }
        let shared = || self.hub.visit().slot().as_deref().map(Core::stats);
        self.core.as_deref().map(Core::stats).or_else(shared).unwrap_or_default()
    }

    fn with_core<T>(&mut self, work: impl FnOnce(&mut Core) -> T) -> T {
        let mut visit = self.hub.visit();
        if let Some(core) = self.core.take() {
            *visit.slot() = Some(core);
        }
        work(visit.slot().as_mut().expect("only dropping the engine ends the core"))
    }

    /// Fails the communicator on every rank, and returns its first error.
    pub(crate) fn give_up(&mut self, error: Error) -> Error {
        self.with_core(|core| core.give_up(error))
    }

    /// Runs a call to its end.
    ///
    /// # Safety
    ///
    /// The operands' stream and memory must be valid, and left alone, until this returns: the memory
    /// readable, and the output writable too if the task writes it.
    #[inline]
    pub(crate) unsafe fn call(&mut self, task: Task<'_>, operands: Result<Operands>) -> Result<()> {
        self.origin.check()?;
        let _range = ranges::enter(&task);
        if self.core.is_none() {
            self.reclaim();
        }
        let Some(core) = &mut self.core else {
            // SAFETY: the caller's promise, since `settle` outlasts the call.
            return Started::settle(&[unsafe { self.start(task, operands) }?], None);
        };
        // SAFETY: the caller's promise. The notice comes before a return, or a panic.
        unsafe { core.run(task, operands) }
    }

    #[cold]
    fn reclaim(&mut self) {
        let is_done = |core: &mut Box<Core>| core.is_idle() && core.notices.undelivered.is_empty();
        self.core = self.hub.visit().slot().take_if(is_done);
    }

    /// Starts a call.
    ///
    /// # Safety
    ///
    /// As for [`call`](Self::call), but the memory must stay so until the result has ended.
    pub(crate) unsafe fn start(
        &mut self,
        task: Task<'_>,
        operands: Result<Operands>,
    ) -> Result<Started> {
        self.origin.check()?;
        if let Err(why) = self.family.progress.ensure_running() {
            return Err(self.give_up(could_not_start(why)));
        }
        let completion = Completion::new(task.parts());
        let notice = Notice::Request(completion.clone());
        let hub = self.hub.clone();
        let mut visit = hub.visit();
        if let Some(core) = self.core.take() {
            *visit.slot() = Some(core);
        }
        let core = visit.slot().as_mut().expect("only dropping the engine ends the core");
        // SAFETY: the caller's promise.
        core.guarded(|core| unsafe { core.submit(task, operands, notice) })?;
        visit.glance();
        Ok(Started { hub: self.hub.clone(), completion })
    }

    /// Waits for the calls that are outstanding, and then for all ranks to close.
    pub(crate) fn close(&mut self) -> Result<()> {
        self.origin.check()?;
        let _range = ranges::enter(&Task::even(Operation::Close));
        self.with_core(|core| {
            let mailboxes = core.mailboxes.iter().enumerate();
            let sends =
                mailboxes.filter_map(|(peer, mailbox)| Some((peer, mailbox.as_ref()?.sends())));
            core.control.shared.begin_closing(sends.collect());
        });
        self.hub.drain();
        // Threads that are about to learn that their request has ended must not wait for the peers.
        self.reclaim();
        let core = self.core.as_mut().expect("an idle core comes back");
        core.note_closing();
        let outcome = match core.has_ended {
            true => core.control.shared.check(),
            // SAFETY: the call has no bytes.
            false => unsafe { core.run(Task::even(Operation::Close), Ok(Operands::none())) },
        };
        core.control.shared.finish_closing();
        outcome
    }
}

impl Core {
    /// Makes a blocking call on an idle core.
    ///
    /// # Safety
    ///
    /// As for [`Engine::call`].
    unsafe fn run(&mut self, task: Task<'_>, operands: Result<Operands>) -> Result<()> {
        self.notices.caller_parts = task.parts();
        // SAFETY: the caller's promise.
        if let Err(refusal) = unsafe { self.submit(task, operands, Notice::Caller) } {
            self.notices.caller_parts = 0;
            return Err(refusal);
        }
        self.guarded(|core| {
            core.drive(&mut Backoff::new(None), |core| core.notices.caller_parts == 0)
        });
        std::mem::replace(&mut self.notices.caller_outcome, Ok(()))
    }
}

impl Drop for Engine {
    fn drop(&mut self) {
        if self.origin.check().is_err() {
            // A forked child must not end its parent's links, or wait for its parent's threads.
            return std::mem::forget((self.core.take(), self.hub.clone(), self.family.clone()));
        }
        let is_closed = self.hub.shared.is_closing();
        self.with_core(|core| {
            if std::thread::panicking() {
                core.announce_panic();
            }
            (core.patience.is_dropping, core.patience.timeout) =
                (true, Some(PATIENCE_WHEN_DROPPED));
            core.patience.note_progress();
        });
        if !is_closed {
            let _ = self.close();
        }
        let core = self.core.take().or_else(|| self.hub.visit().slot().take());
        core.into_iter().for_each(|core| core.dissolve());
    }
}
