//! A kind of link and a kind of memory, on which each check of this folder can run.

use std::ops::DerefMut;

use ibcomm::{Communicator, Result};

use crate::harness::Job;
use crate::memory::{Host, Memory};

/// No call's input or result.
pub const POISON: u32 = 0xeeee_eeee;

pub struct Setup<M> {
    /// A job of so many ranks.
    pub job: fn(usize) -> Job,
    /// The memory of this rank.
    pub memory: fn(usize) -> M,
    /// More elements than the link's own slots hold.
    pub long: usize,
}

/// A call in place.
#[derive(Clone, Copy, Debug)]
pub enum Flow {
    Sum,
    Broadcast(usize),
}

/// Memory that a test keeps, so that it can look at it after a call has failed.
pub trait Array {
    fn fill(&mut self, value: u32);

    fn values(&self) -> Vec<u32>;

    /// With something to do `meanwhile`, it leaves the call to the progress thread until then.
    fn make(
        &mut self,
        comm: &mut Communicator,
        flow: Flow,
        meanwhile: Option<&dyn Fn()>,
    ) -> Result<()>;

    #[track_caller]
    fn assert_all(&self, value: u32) {
        let values = self.values();
        let first_wrong = || values.iter().enumerate().find(|(_, got)| **got != value);
        assert!(values == vec![value; values.len()], "not {value}: {:?}", first_wrong());
    }

    /// Makes a call on each rank's number from one, and checks any result. Then it takes the
    /// memory back, as a caller may, by filling it with poison.
    fn try_call(
        &mut self,
        comm: &mut Communicator,
        flow: Flow,
        meanwhile: Option<&dyn Fn()>,
    ) -> Result<()> {
        self.fill(comm.rank() as u32 + 1);
        let outcome = self.make(comm, flow, meanwhile);
        if outcome.is_ok() {
            self.assert_all(flow.result(comm));
        }
        self.fill(POISON);
        outcome
    }
}

impl Flow {
    pub fn result(self, comm: &Communicator) -> u32 {
        match self {
            Self::Sum => (1..=comm.size() as u32).sum(),
            Self::Broadcast(root) => root as u32 + 1,
        }
    }
}

pub trait Arrays: Memory {
    fn array(&self, comm: &Communicator, len: usize) -> Box<dyn Array + '_>;
}

/// The body of [`Array::make`], on a stream if one is given.
macro_rules! make_flow {
    ($comm:ident $(.on($stream:expr))?, $data:expr, $flow:expr, $meanwhile:expr) => {{
        use $crate::failures::Flow::*;
        let (data, sum) = ($data, ibcomm::Op::Sum);
        match ($flow, $meanwhile) {
            (Sum, None) => $comm$(.on($stream))?.allreduce_in_place(data, sum),
            (Broadcast(root), None) => $comm$(.on($stream))?.broadcast(data, root),
            (flow, Some(meanwhile)) => $comm.scope(|scope| {
                let started = match flow {
                    Sum => scope$(.on($stream))?.start_allreduce_in_place(data, sum),
                    Broadcast(root) => scope$(.on($stream))?.start_broadcast(data, root),
                };
                started.map(|_| meanwhile())
            }),
        }
    }};
}
pub(crate) use make_flow;

struct OnHost(Box<dyn DerefMut<Target = [u32]>>);

impl Array for OnHost {
    fn fill(&mut self, value: u32) {
        let values = vec![value; self.0.len()];
        self.0.copy_from_slice(&values);
    }

    fn values(&self) -> Vec<u32> {
        self.0.to_vec()
    }

    fn make(
        &mut self,
        comm: &mut Communicator,
        flow: Flow,
        meanwhile: Option<&dyn Fn()>,
    ) -> Result<()> {
        make_flow!(comm, &mut **self.0, flow, meanwhile)
    }
}

impl Arrays for Host {
    fn array(&self, comm: &Communicator, len: usize) -> Box<dyn Array + '_> {
        Box::new(OnHost(match self.is_pooled(comm.rank()) {
            true => Box::new(comm.alloc(len).unwrap()),
            false => Box::new(vec![0; len]),
        }))
    }
}
