//! Arrays in host memory.

use std::ops::DerefMut;
use std::time::Duration;

use anyhow::Result;
use ibcomm::{Communicator, Element};

use super::{Array, Arrays, Call, Memory, Place, Shape, repeat, zeroed};
use crate::element::with_element;

pub struct Host;

type HostArray<T> = Box<dyn DerefMut<Target = [T]>>;

struct HostArrays<T>([HostArray<T>; 2]);

impl Place for Host {
    fn name(&self) -> &str {
        "cpu"
    }

    fn alloc(&self, comm: &Communicator, shape: Shape) -> Result<Box<dyn Arrays>> {
        with_element!(shape.data_type, T => {
            let [input, output] = shape.lens.map(|len| alloc::<T>(comm, shape.memory, len));
            Ok(Box::new(HostArrays([input?, output?])))
        })
    }
}

fn alloc<T: Element>(comm: &Communicator, memory: Memory, len: usize) -> Result<HostArray<T>> {
    Ok(match memory {
        Memory::Slice => Box::new(zeroed(len)?),
        Memory::Buffer => Box::new(comm.alloc(len)?),
    })
}

impl<T: Element> Arrays for HostArrays<T> {
    fn write(&mut self, array: Array, fill: &mut dyn FnMut(&mut [u8])) -> Result<()> {
        fill(bytemuck::cast_slice_mut(&mut self.0[array as usize]));
        Ok(())
    }

    fn read(&mut self, array: Array) -> Result<&[u8]> {
        Ok(bytemuck::cast_slice(&self.0[array as usize]))
    }

    fn repeat(&mut self, comm: &mut Communicator, call: &Call, times: u32) -> Result<Duration> {
        let [input, output] = self.0.each_mut().map(|array| &mut array[..]);
        repeat!(comm, comm, input, output, call, times)
    }
}
