//! Named ranges for NVTX tools: one per call, and within it one per phase. Without the `nvtx`
//! feature they compile to nothing. A trace watches the same steps.

use ibcomm_collectives::internal::{Action, Executor, Lane, Started, Work};

pub(super) use self::tool::{Span, enter, span};
use crate::call::Operation;
use crate::order::Task;
use crate::trace::Probe;

#[derive(Clone, Copy)]
#[cfg_attr(not(feature = "nvtx"), expect(dead_code, reason = "only a tool reads names"))]
pub(super) enum Name {
    Collective(Operation),
    Other(Other),
}

#[derive(Clone, Copy)]
pub(super) enum Other {
    Send,
    Recv,
    Sendrecv,
    Wait,
    Connect,
    SetUpDevice,
    SendStep,
    ReceiveStep,
    ReduceStep,
    CopyStep,
}

impl From<Other> for Name {
    fn from(other: Other) -> Self {
        Self::Other(other)
    }
}

impl From<&Task<'_>> for Name {
    #[inline]
    fn from(task: &Task<'_>) -> Self {
        match *task {
            Task::Collective(operation, _) => Self::Collective(operation),
            Task::Messages { from: None, .. } => Other::Send.into(),
            Task::Messages { to: None, .. } => Other::Recv.into(),
            Task::Messages { .. } => Other::Sendrecv.into(),
        }
    }
}

#[cfg(feature = "nvtx")]
mod tool {
    use std::ffi::CString;
    use std::sync::LazyLock;

    use nvtx::Domain;
    use nvtx::domain::{LocalRange, RegisteredString};

    use super::{Name, Operation};

    pub(in crate::engine) type Span = nvtx::domain::Range<'static>;

    /// In the order of [`Other`](super::Other).
    const OTHERS: [&str; 10] = [
        "send",
        "recv",
        "sendrecv",
        "wait",
        "connect",
        "set up device",
        "step: send",
        "step: receive",
        "step: reduce",
        "step: copy",
    ];

    static DOMAIN: LazyLock<Domain> = LazyLock::new(|| Domain::new(c"ibcomm"));
    static NAMES: LazyLock<Vec<RegisteredString<'static>>> = LazyLock::new(|| {
        let texts = OTHERS.into_iter().chain(Operation::NAMES);
        texts.map(|text| DOMAIN.register_string(CString::new(text).unwrap_or_default())).collect()
    });

    fn registered(name: Name) -> RegisteredString<'static> {
        match name {
            Name::Other(other) => NAMES[other as usize],
            Name::Collective(operation) => NAMES[OTHERS.len() + operation.index()],
        }
    }

    /// A range that nests with the thread's others.
    pub(in crate::engine) fn enter(name: impl Into<Name>) -> LocalRange<'static> {
        DOMAIN.local_range(registered(name.into()))
    }

    /// A range that may overlap others, and end on another thread.
    pub(in crate::engine) fn span(name: impl Into<Name>) -> Span {
        DOMAIN.range(registered(name.into()))
    }
}

#[cfg(not(feature = "nvtx"))]
mod tool {
    pub(in crate::engine) struct Span;

    #[inline]
    pub(in crate::engine) fn span(_: impl Into<super::Name>) -> Span {
        Span
    }

    pub(in crate::engine) use span as enter;
}

/// For each kind of step, a range from when one is ready until one has taken on its last chunk.
#[derive(Default)]
pub(super) struct StepRanges([Option<Span>; 4]);

impl StepRanges {
    #[inline]
    pub(super) fn around<'a, E>(&'a mut self, executor: &'a mut E) -> Ranged<'a, E> {
        Ranged { ranges: self, executor }
    }
}

pub(super) struct Ranged<'a, E> {
    ranges: &'a mut StepRanges,
    executor: &'a mut E,
}

impl<E: Executor> Executor for Ranged<'_, E> {
    type Error = E::Error;

    #[inline]
    fn start(&mut self, work: &Work<'_>) -> Result<Option<Started>, E::Error> {
        if !cfg!(feature = "nvtx") {
            return self.executor.start(work);
        }
        let (range, name) = match work.action {
            Action::Send { .. } => (&mut self.ranges.0[0], Other::SendStep),
            Action::Receive { .. } => (&mut self.ranges.0[1], Other::ReceiveStep),
            Action::Reduce { .. } => (&mut self.ranges.0[2], Other::ReduceStep),
            Action::Copy { .. } => (&mut self.ranges.0[3], Other::CopyStep),
        };
        range.get_or_insert_with(|| span(name));
        let started = self.executor.start(work)?;
        range.take_if(|_| started.is_some_and(|started| started.len == work.left));
        Ok(started)
    }

    #[inline]
    fn is_done(&mut self, lane: Lane, ticket: u64) -> Result<bool, E::Error> {
        self.executor.is_done(lane, ticket)
    }
}

/// An executor whose steps go into the trace, if there is one.
pub(super) struct Probed<'a, E> {
    pub(super) probe: Option<Probe<'a>>,
    pub(super) executor: E,
}

impl<E: Executor> Executor for Probed<'_, E> {
    type Error = E::Error;

    // With one call of the executor, not one for each case, it is inlined as if there were no probe.
    #[inline]
    fn start(&mut self, work: &Work<'_>) -> Result<Option<Started>, E::Error> {
        let since = self.probe.as_ref().map_or(0, Probe::now);
        let started = self.executor.start(work)?;
        if let Some(probe) = &mut self.probe {
            probe.started(work.action, since, started);
        }
        Ok(started)
    }

    #[inline]
    fn is_done(&mut self, lane: Lane, ticket: u64) -> Result<bool, E::Error> {
        let is_done = self.executor.is_done(lane, ticket)?;
        if let Some(probe) = &mut self.probe {
            probe.asked(lane, is_done);
        }
        Ok(is_done)
    }
}
