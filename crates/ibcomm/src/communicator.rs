//! The calls on host memory.

use std::fmt;

use bytemuck::Pod;
use ibcomm_bootstrap::WaitHook;

use crate::call::{Call, Operation};
use crate::engine::Engine;
use crate::startup::Member;
use crate::{
    Algorithm, Buffer, Builder, DeviceStream, Element, Error, LinkKind, OnDevice, Op, Result, Stats,
};

/// One rank's end of a job.
///
/// All ranks make the same collective calls in the same order. A call that is refused for its
/// arguments still counts as one. After any other error, outputs are unspecified and every later
/// call returns that same error. Once a call has returned, nothing else touches its buffers.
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

    pub(crate) fn start(member: Member, hooks: Vec<WaitHook>) -> Result<Self> {
        Engine::start(member, hooks).map(|engine| Self { engine })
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

    /// The algorithm that an allreduce of `len` elements takes.
    pub fn allreduce_algorithm<T: Element>(&self, len: usize) -> Algorithm {
        self.engine.planner().allreduce_algorithm(len.saturating_mul(size_of::<T>()), T::TYPE)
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

    /// Reduces all ranks' `input` element by element, into every rank's `output`.
    #[inline]
    pub fn allreduce<T: Element>(&mut self, input: &[T], output: &mut [T], op: Op) -> Result<()> {
        let call = Call::allreduce::<T>(op, size_of_val(input));
        if input.len() != output.len() {
            return Err(self.engine.refuse(call, unequal_lengths(input.len(), output.len())));
        }
        // SAFETY: both are borrowed for the call, and hold its bytes.
        unsafe { self.engine.run_on_host(call, input.as_ptr().cast(), output.as_mut_ptr().cast()) }
    }

    /// Replaces `data` on every rank by the reduction of all ranks' `data`.
    #[inline]
    pub fn allreduce_in_place<T: Element>(&mut self, data: &mut [T], op: Op) -> Result<()> {
        self.run_in_place(Call::allreduce::<T>(op, size_of_val(data)), data)
    }

    /// Copies `data` of rank `root` to `data` of every other rank.
    #[inline]
    pub fn broadcast<T: Pod>(&mut self, data: &mut [T], root: usize) -> Result<()> {
        self.run_in_place(Call::moving::<T>(Operation::Broadcast { root }, size_of_val(data)), data)
    }

    /// Returns once every rank has called it.
    pub fn barrier(&mut self) -> Result<()> {
        self.run_in_place::<u8>(Call::without_data(Operation::Barrier), &mut [])
    }

    /// Sends `data` to rank `to`, whose next [`recv`](Self::recv) from this rank must have the same
    /// type and length.
    ///
    /// A message of up to 32 KiB does not wait for that receive while the link has room. A longer
    /// one may. Messages never hold up collectives.
    #[inline]
    pub fn send<T: Pod>(&mut self, data: &[T], to: usize) -> Result<()> {
        let call = Call::moving::<T>(Operation::Send { to }, size_of_val(data));
        let start = data.as_ptr().cast::<u8>();
        // SAFETY: `data` is borrowed for the call, and a send only reads its output.
        unsafe { self.engine.run_on_host(call, start, start.cast_mut()) }
    }

    /// Receives the next message from rank `from` into `data`.
    #[inline]
    pub fn recv<T: Pod>(&mut self, data: &mut [T], from: usize) -> Result<()> {
        self.run_in_place(Call::moving::<T>(Operation::Receive { from }, size_of_val(data)), data)
    }

    /// The same calls on device memory. Each starts after the work that is already on `stream`, and
    /// returns when its result is complete.
    pub fn on<'a, B>(&'a mut self, stream: &'a impl DeviceStream<B>) -> OnDevice<'a, B> {
        OnDevice::new(&mut self.engine, stream)
    }

    /// Waits for all ranks to close, and reports a mismatch that no earlier call could see.
    pub fn close(mut self) -> Result<()> {
        self.engine.close()
    }

    #[inline]
    fn run_in_place<T: Pod>(&mut self, call: Call, data: &mut [T]) -> Result<()> {
        debug_assert_eq!(call.bytes, size_of_val(data));
        let start = data.as_mut_ptr().cast::<u8>();
        // SAFETY: `data` is borrowed for the call and holds its bytes, and any bytes are a valid `T`.
        unsafe { self.engine.run_on_host(call, start, start) }
    }
}

pub(crate) fn unequal_lengths(input: usize, output: usize) -> Error {
    Error::invalid(format_args!("the input has {input} elements, but the output has {output}"))
}

impl fmt::Debug for Communicator {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = f.debug_struct("Communicator");
        fields.field("rank", &self.rank()).field("size", &self.size()).finish_non_exhaustive()
    }
}
