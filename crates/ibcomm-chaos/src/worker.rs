//! Makes a step's calls in some form and memory, and checks all that they did.

use std::collections::VecDeque;
use std::time::Duration;

use fastrand::Rng;
use ibcomm::{Communicator, DataType, Result, bf16};

use crate::driver::report_wrong;
use crate::memory::{Form, Host, Place};
use crate::model::{Side, Value, difference, poison};
use crate::protocol::Device;
use crate::script::{Kind, Step, pick};

/// How many steps' arrays are kept, to see that nothing writes to them any more.
const WATCHED_STEPS: usize = 3;

pub struct Worker {
    /// This rank's own choices, on which the ranks need not agree.
    dice: Rng,
    memory: Memory,
    /// Each checks the arrays that it holds.
    canaries: VecDeque<Box<dyn FnOnce()>>,
    failed: Vec<Box<dyn FnOnce()>>,
    /// Runs while non-blocking calls are outstanding.
    pub meanwhile: fn(),
    /// How long the rank sometimes computes then, so that the progress thread takes over.
    pub computation: Duration,
}

#[derive(Clone)]
enum Memory {
    Host,
    #[cfg(feature = "cuda")]
    Cuda(std::rc::Rc<ibcomm::cuda::Session>),
    #[cfg(feature = "opencl")]
    Opencl(std::rc::Rc<ibcomm::opencl::Session>),
}

impl Worker {
    pub fn new(dice: Rng, device: Option<Device>) -> anyhow::Result<Self> {
        let memory = match device {
            None => Memory::Host,
            #[cfg(feature = "cuda")]
            Some(Device::Cuda) => Memory::Cuda(ibcomm::cuda::Session::open(0)?.into()),
            #[cfg(feature = "opencl")]
            Some(Device::Opencl) => Memory::Opencl(ibcomm::opencl::Session::open(0)?.into()),
            #[cfg(not(all(feature = "cuda", feature = "opencl")))]
            Some(device) => anyhow::bail!("this build has no {device:?}"),
        };
        let (canaries, computation) = (VecDeque::new(), Duration::ZERO);
        Ok(Self { dice, memory, canaries, failed: Vec::new(), meanwhile: || (), computation })
    }

    pub fn take(&mut self, comm: &mut Communicator, step: &Step) -> Result<()> {
        if step.calls.is_empty() {
            return if self.dice.bool() {
                comm.barrier()
            } else {
                Ok(comm.start_barrier()?.wait()?)
            };
        }
        match step.data_type {
            DataType::U8 => self.take_as::<u8>(comm, step),
            DataType::Bf16 => self.take_as::<bf16>(comm, step),
            DataType::I32 => self.take_as::<i32>(comm, step),
            DataType::F32 => self.take_as::<f32>(comm, step),
            _ => self.take_as::<u64>(comm, step),
        }
    }

    fn take_as<T: Value>(&mut self, comm: &mut Communicator, step: &Step) -> Result<()> {
        let host = pick(&mut self.dice, &[Host::Heap, Host::Pool]);
        match if self.dice.u8(..4) == 0 { Memory::Host } else { self.memory.clone() } {
            Memory::Host => self.take_in::<T, _>(comm, step, host, &format!("{host:?}")),
            #[cfg(feature = "cuda")]
            Memory::Cuda(session) => self.take_in::<T, _>(comm, step, session, "CUDA"),
            #[cfg(feature = "opencl")]
            Memory::Opencl(session) => self.take_in::<T, _>(comm, step, session, "OpenCL"),
        }
    }

    fn take_in<T: Value, P: Place>(
        &mut self,
        comm: &mut Communicator,
        step: &Step,
        place: P,
        name: &str,
    ) -> Result<()> {
        let (rank, size) = (comm.rank(), comm.size());
        let takes_part = |&index: &usize| match step.calls[index].kind {
            Kind::Message(distance) => {
                [0, distance].contains(&((rank + size - step.calls[index].root) % size))
            }
            _ => true,
        };
        let side = |index| Side::<T>::new(step, index, rank, size, self.dice.bool());
        let sides: Vec<_> = (0..step.calls.len()).filter(takes_part).map(side).collect();
        let mut arrays = Vec::new();
        for [input, output] in sides.iter().map(Side::before) {
            arrays.push([place.make(comm, &input)?, place.make(comm, &output)?]);
        }

        let form =
            pick(&mut self.dice, &[Form::Blocking, Form::Blocking, Form::Scoped, Form::Owning]);
        let computation = self.computation * u32::from(self.dice.u8(..4) == 0);
        let outcome = place.call(comm, form, &sides, &mut arrays, &|| {
            std::thread::sleep(computation);
            (self.meanwhile)();
        });

        // The poison goes in at once: a peer that still reads an input then gets a wrong result.
        let mut contents = Vec::new();
        for array in arrays.iter_mut().flatten() {
            let content = place.read(array).inspect_err(|flaw| report_wrong(flaw));
            content.iter().try_for_each(|content| place.write(array, &poison(content.len())))?;
            contents.push(content);
        }
        let (step, name) = (step.clone(), name.to_owned());
        let report = move |flaw| report_wrong(format!("{flaw}: {form:?}, in {name}, {step:?}"));
        for (side, contents) in sides.iter().zip(contents.chunks(2)) {
            if let [Ok(input), Ok(output)] = contents {
                side.flaw([input, output], outcome.is_ok()).map(&report);
            }
        }

        self.canaries.push_back(Box::new(move || {
            for content in arrays.iter().flatten().map(|array| place.read(array)) {
                let what = "memory that was written after its call had returned";
                let flaw =
                    content.map(|content| difference(what, &content, &poison(content.len())));
                flaw.unwrap_or_else(Some).map(&report);
            }
        }));
        match outcome {
            // A failed call's arrays are watched to the end.
            Err(_) => self.failed.extend(self.canaries.pop_back()),
            Ok(()) if self.canaries.len() > WATCHED_STEPS => {
                self.canaries.drain(..1).for_each(|check| check());
            }
            Ok(()) => {}
        }
        outcome
    }

    /// Checks and frees all arrays.
    pub fn check_canaries(&mut self) {
        self.canaries.drain(..).chain(self.failed.drain(..)).for_each(|check| check());
    }
}
