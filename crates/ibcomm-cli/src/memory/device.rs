//! Arrays in a GPU's memory.

use std::rc::Rc;
use std::time::Duration;

use anyhow::Result;
use ibcomm::{Communicator, Element};

use super::{Array, Arrays, Call, Place, Shape, repeat, zeroed};
use crate::element::with_element;

pub struct Gpu<S>(Rc<S>);

pub fn place<S: 'static>(session: S) -> Box<dyn Place>
where
    Gpu<S>: Place,
{
    Box::new(Gpu(Rc::new(session)))
}

struct DeviceArrays<S, M, T> {
    arrays: [M; 2],
    /// Either array passes through here on its way to or from the device.
    mirror: Vec<T>,
    session: Rc<S>,
}

/// The sessions of all devices have the same methods, but share no trait.
macro_rules! device {
    ($api:ident) => {
        impl Place for Gpu<ibcomm::$api::Session> {
            fn name(&self) -> &str {
                self.0.name()
            }

            fn alloc(&self, _: &Communicator, shape: Shape) -> Result<Box<dyn Arrays>> {
                let [input, output] = shape.lens;
                with_element!(shape.data_type, T => Ok(Box::new(DeviceArrays {
                    arrays: [self.0.alloc::<T>(input)?, self.0.alloc::<T>(output)?],
                    mirror: zeroed::<T>(input.max(output))?,
                    session: self.0.clone(),
                })))
            }
        }

        impl<T: Element> Arrays for DeviceArrays<ibcomm::$api::Session, ibcomm::$api::Memory<T>, T> {
            fn write(&mut self, array: Array, fill: &mut dyn FnMut(&mut [u8])) -> Result<()> {
                let array = &mut self.arrays[array as usize];
                let mirror = &mut self.mirror[..array.len()];
                fill(bytemuck::cast_slice_mut(mirror));
                Ok(self.session.upload(array, mirror)?)
            }

            fn read(&mut self, array: Array) -> Result<&[u8]> {
                let array = &self.arrays[array as usize];
                let mirror = &mut self.mirror[..array.len()];
                self.session.download(array, mirror)?;
                Ok(bytemuck::cast_slice(mirror))
            }

            fn repeat(
                &mut self,
                comm: &mut Communicator,
                call: &Call,
                times: u32,
            ) -> Result<Duration> {
                let ([input, output], stream) = (&mut self.arrays, self.session.stream());
                repeat!(comm, comm.on(stream), input, output, call, times)
            }
        }
    };
}

#[cfg(feature = "cuda")]
device!(cuda);
#[cfg(feature = "opencl")]
device!(opencl);
