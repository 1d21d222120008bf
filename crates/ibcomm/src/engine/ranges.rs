//! Named ranges for NVTX tools: one per call, and within it one per phase. Without the `nvtx`
//! feature they compile to nothing.

use ibcomm_collectives::internal::{Action, Executor, Lane, Started, Work};

pub(super) use self::tool::enter;
use crate::call::Operation;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Name {
    Allreduce,
    Broadcast,
    Barrier,
    Close,
    Send,
    Recv,
    Connect,
    SetUpDevice,
    SendStep,
    ReceiveStep,
    ReduceStep,
}

impl Name {
    #[inline]
    pub(super) fn of(operation: Operation) -> Self {
        match operation {
            Operation::Allreduce(_) => Self::Allreduce,
            Operation::Broadcast { .. } => Self::Broadcast,
            Operation::Barrier => Self::Barrier,
            Operation::Close | Operation::Refused => Self::Close,
            Operation::Send { .. } => Self::Send,
            Operation::Receive { .. } => Self::Recv,
        }
    }
}

#[cfg(feature = "nvtx")]
mod tool {
    use std::ffi::CStr;
    use std::sync::LazyLock;

    use nvtx::Domain;
    use nvtx::domain::{LocalRange, RegisteredString};

    use super::Name;

    pub(super) type Span = nvtx::domain::Range<'static>;

    /// In the order of [`Name`].
    const TEXTS: [&CStr; 11] = [
        c"allreduce",
        c"broadcast",
        c"barrier",
        c"close",
        c"send",
        c"recv",
        c"connect",
        c"set up device",
        c"step: send",
        c"step: receive",
        c"step: reduce",
    ];

    static DOMAIN: LazyLock<Domain> = LazyLock::new(|| Domain::new(c"ibcomm"));
    static NAMES: LazyLock<[RegisteredString<'static>; 11]> =
        LazyLock::new(|| DOMAIN.register_strings(TEXTS));

    /// A range that nests with the thread's others.
    pub(in crate::engine) fn enter(name: Name) -> LocalRange<'static> {
        DOMAIN.local_range(NAMES[name as usize])
    }

    /// A range that may overlap others.
    pub(super) fn span(name: Name) -> Span {
        DOMAIN.range(NAMES[name as usize])
    }
}

#[cfg(not(feature = "nvtx"))]
mod tool {
    pub(in crate::engine) struct Span;

    #[inline]
    pub(in crate::engine) fn enter(_: super::Name) -> Span {
        Span
    }

    #[inline]
    pub(super) fn span(_: super::Name) -> Span {
        Span
    }
}

/// For each kind of step, a range from when one is ready until one has taken on its last chunk.
#[derive(Default)]
pub(super) struct StepRanges([Option<tool::Span>; 3]);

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
            Action::Send { .. } => (&mut self.ranges.0[0], Name::SendStep),
            Action::Receive { .. } => (&mut self.ranges.0[1], Name::ReceiveStep),
            Action::Reduce { .. } => (&mut self.ranges.0[2], Name::ReduceStep),
        };
        range.get_or_insert_with(|| tool::span(name));
        let started = self.executor.start(work)?;
        range.take_if(|_| started.is_some_and(|started| started.len == work.left));
        Ok(started)
    }

    #[inline]
    fn is_done(&mut self, lane: Lane, ticket: u64) -> Result<bool, E::Error> {
        self.executor.is_done(lane, ticket)
    }
}
