//! The thread that drives non-blocking calls while the application does something else. It serves
//! all the communicators that are made from one, and starts with their first such call.

use std::io;
use std::panic::{self, AssertUnwindSafe};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex, Weak};
use std::thread::{self, JoinHandle};

use rustix::event::poll;

use super::completion::Completion;
use super::hub::{Hub, Visit};
use super::track::Pass;
use super::wait::Backoff;
use crate::bell::Bell;
use crate::sync::lock;

/// The communicators that have asked for the thread since it last looked.
pub(super) struct Roll {
    callers: Mutex<Vec<Weak<Hub>>>,
    has_news: AtomicBool,
    is_stopping: AtomicBool,
    bell: Bell,
}

impl Roll {
    pub(super) fn call(&self, hub: &Arc<Hub>) {
        let mut callers = lock(&self.callers);
        if !callers.iter().any(|known| known.as_ptr() == Arc::as_ptr(hub)) {
            callers.push(Arc::downgrade(hub));
        }
        drop(callers);
        self.ring();
    }

    fn ring(&self) {
        if !self.has_news.swap(true, SeqCst) {
            self.bell.ring();
        }
    }

    fn serve(&self) {
        let (mut hubs, mut backoff) = (Vec::new(), Backoff::new(Some(&self.bell)));
        loop {
            self.bell.silence();
            self.has_news.store(false, SeqCst);
            if self.is_stopping.load(SeqCst) {
                return;
            }
            hubs.extend(lock(&self.callers).drain(..).filter_map(|hub| hub.upgrade()));
            hubs.sort_unstable_by_key(Arc::as_ptr);
            hubs.dedup_by_key(|hub| Arc::as_ptr(hub));
            if hubs.is_empty() {
                let _ = poll(&mut [self.bell.interest()], None);
            } else if let Ok(still_busy) =
                // A core that panics has failed its calls, and the others go on.
                panic::catch_unwind(AssertUnwindSafe(|| {
                    self.drive(&hubs, &mut backoff)
                }))
            {
                hubs = still_busy;
            }
        }
    }

    /// Drives until something needs the locks released, and returns the hubs to go on with.
    fn drive(&self, hubs: &[Arc<Hub>], backoff: &mut Backoff<'_>) -> Vec<Arc<Hub>> {
        let (mut held, mut visits): (Vec<Arc<Hub>>, Vec<Visit<'_>>) = Default::default();
        for hub in hubs {
            if let Some(mut visit) = hub.try_visit(false)
                && visit.busy_core().is_some()
            {
                held.push(hub.clone());
                visits.push(visit);
            }
        }
        let mut cores: Vec<_> = visits.iter_mut().filter_map(Visit::busy_core).collect();
        while !cores.is_empty()
            && cores.iter().all(|core| core.notices.undelivered.is_empty())
            && !held.iter().any(|hub| hub.is_wanted())
            && !self.has_news.load(SeqCst)
        {
            let pass = cores.iter_mut().map(|core| core.advance()).max();
            backoff.after(pass.unwrap_or(Pass::Stalled), &mut cores);
        }
        // A waker may use any of these communicators, so none is delivered until all are released.
        let ends = cores.iter_mut().flat_map(|core| core.notices.undelivered.drain(..)).collect();
        drop(visits);
        Completion::deliver(ends);
        held
    }
}

pub(super) struct Progress {
    pub(super) roll: Arc<Roll>,
    thread: Mutex<Option<JoinHandle<()>>>,
}

impl Progress {
    pub(super) fn new() -> io::Result<Self> {
        let bell = Bell::new()?;
        let (callers, has_news, is_stopping, thread) = Default::default();
        Ok(Self { roll: Arc::new(Roll { callers, has_news, is_stopping, bell }), thread })
    }

    pub(super) fn ensure_running(&self) -> io::Result<()> {
        let mut thread = lock(&self.thread);
        if thread.is_none() {
            let (roll, builder) = (self.roll.clone(), thread::Builder::new());
            *thread = Some(builder.name("ibcomm-progress".into()).spawn(move || roll.serve())?);
        }
        Ok(())
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        self.roll.is_stopping.store(true, SeqCst);
        self.roll.ring();
        // A waker may drop the last communicator on that very thread.
        let other = lock(&self.thread).take_if(|it| it.thread().id() != thread::current().id());
        other.into_iter().for_each(|thread| drop(thread.join()));
    }
}
