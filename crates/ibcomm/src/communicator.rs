//! A rank's end of a job: making it, asking about it, and ending it.

use std::fmt;

use bytemuck::{Pod, Zeroable};

use crate::call::Operation;
use crate::engine::Engine;
use crate::order::{Operands, Task};
use crate::startup::{Card, Member};
use crate::{AbortHandle, Buffer, Builder, LinkKind, Result, Stats};

/// One rank's end of a job.
///
/// All ranks make the same collective calls in the same order. A call that is refused for its
/// arguments still counts as one. After any other error, outputs are unspecified and every later
/// call returns that same error, until [`shrink`](Self::shrink) makes a new communicator. Once a
/// call has returned, nothing else touches its buffers.
///
/// Dropping a communicator [closes](Self::close) it silently, waiting a second or so at most.
pub struct Communicator {
    pub(crate) engine: Engine,
}

impl Communicator {
    /// Joins the job that the launcher's variables describe, with the `IBCOMM_*` settings.
    pub fn from_env() -> Result<Self> {
        Self::builder().build()
    }

    /// Starts a set of options.
    pub fn builder() -> Builder {
        Builder::default()
    }

    /// This rank's place in the job, below [`size`](Self::size).
    pub fn rank(&self) -> usize {
        self.engine.job().rank
    }

    /// The number of ranks.
    pub fn size(&self) -> usize {
        self.engine.job().size()
    }

    /// This rank's place among the ranks on its host.
    pub fn local_rank(&self) -> usize {
        self.engine.job().roster.local_rank(self.rank())
    }

    /// The kind of link to `peer`, if that is another rank.
    pub fn link_to(&self, peer: usize) -> Option<LinkKind> {
        self.engine.job().link_to(peer)
    }

    /// What this rank has done so far.
    pub fn stats(&self) -> Stats {
        self.engine.stats()
    }

    /// Returns `len` zeroed elements that peers and network adapters can read without a copy.
    /// Any slice of the buffer is recognised by its address. It may outlive the communicator.
    pub fn alloc<T: Pod>(&self, len: usize) -> Result<Buffer<T>> {
        Ok(self.engine.job().pool.alloc(len)?)
    }

    /// A collective that makes one communicator for each `color`. Its ranks are in the order of
    /// their `key`, and then of their rank here.
    ///
    /// The new communicator has this one's settings, and shares its pool and helper threads. Its
    /// calls are independent of this one's, and it may be used from another thread at the same time.
    pub fn split(&mut self, color: usize, key: usize) -> Result<Self> {
        self.engine.shared().origin.check()?;
        let made = Card::new(self.engine.job(), color, key);
        let (card, listeners) = made.map_err(|error| self.engine.give_up(error))?;
        let mut cards = vec![Card::zeroed(); self.size()];
        cards[self.rank()] = card;
        let operands = Operands::on_host([std::ptr::from_mut(&mut cards[..]).cast_const()]);
        // SAFETY: `cards` is left alone during the call, and any bytes are a valid card.
        unsafe { self.engine.call(Task::even(Operation::Split), Ok(operands)) }?;
        let members = Card::members(&cards, self.rank());
        Member::of_split(self.engine.job(), &cards, &members, listeners)
            .and_then(|member| {
                Engine::new(member, self.engine.family.clone(), Some(self.engine.shared()))
            })
            .map(|engine| Self { engine })
            .map_err(|error| self.engine.give_up(error.in_split_of(&members)))
    }

    /// A [`split`](Self::split) that keeps all ranks, in their order.
    pub fn duplicate(&mut self) -> Result<Self> {
        self.split(0, 0)
    }

    /// A handle with which any thread can fail this communicator, on every rank.
    pub fn abort_handle(&self) -> AbortHandle {
        AbortHandle::new(self.engine.shared())
    }

    /// After a failure, makes a communicator of the ranks that call this too. It also returns their
    /// ranks here, in the order of their new ones, which is ascending.
    ///
    /// It waits for ranks that are alive until the timeout, and for silent ones until the liveness
    /// limit. Those that go on must be a majority of the ranks that are not known to have exited; a
    /// tie goes to the side with the lowest rank. So two halves of a job never both go on.
    ///
    /// Survivors may differ in whether their last calls succeeded. If one dies just as they agree,
    /// the new communicator fails at once, and can be shrunk in turn. A communicator that has not
    /// failed is aborted first.
    ///
    /// ```
    /// # use ibcomm::{Communicator, Op};
    /// let mut comm = Communicator::from_env()?;
    /// let mut total = [0];
    /// while let Err(error) = comm.allreduce(&[1], &mut total, Op::Sum) {
    ///     // Code 6 is trouble with a peer. Any other error would only come again.
    ///     assert_eq!(error.code(), 6, "{error}");
    ///     let survivors;
    ///     (comm, survivors) = comm.shrink()?;
    ///     eprintln!("{error}; going on with the old ranks {survivors:?}");
    /// }
    /// # Ok::<(), ibcomm::Error>(())
    /// ```
    pub fn shrink(self) -> Result<(Self, Vec<usize>)> {
        self.engine.shrink().map(|(engine, survivors)| (Self { engine }, survivors))
    }

    /// Waits for this rank's outstanding calls and for all ranks to close, and reports a mismatch
    /// that no earlier call could see.
    pub fn close(mut self) -> Result<()> {
        self.engine.close()
    }
}

impl fmt::Debug for Communicator {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = f.debug_struct("Communicator");
        fields.field("rank", &self.rank()).field("size", &self.size()).finish_non_exhaustive()
    }
}
