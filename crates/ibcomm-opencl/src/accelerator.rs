//! The device trait on one device in one context, and the registry that keeps it to one for each.

use std::ptr::NonNull;
use std::sync::{Arc, Mutex, Weak};

use ibcomm_reduce::{DataType, Op};
use ibcomm_staging::DeviceError;
use ibcomm_staging::internal::{Allocation, Device, DevicePtr, ExportHandle, Queue};
use opencl3::command_queue::CommandQueue;
use opencl3::context::Context;
use opencl3::context::context::retain_context;
use opencl3::device::Device as ClDevice;
use opencl3::memory::ClMem;

use crate::arithmetic::Arithmetic;
use crate::discovery;
use crate::driver::{Object, failed, lock};
use crate::kernels::Kernels;
use crate::memory::{OwnedMemory, not_shareable};
use crate::queue::ClQueue;

/// Also held while devices are listed, which PoCL can't do on two threads at once.
static OPEN: Mutex<Vec<Weak<Accelerator>>> = Mutex::new(Vec::new());

#[derive(Debug)]
pub(crate) struct Accelerator {
    name: String,
    pub(crate) arithmetic: Arithmetic,
    kernels: Arc<Kernels>,
    pub(crate) device: ClDevice,
    pub(crate) context: Context,
    /// Whether the context is the one that all sessions on the device share.
    is_for_sessions: bool,
}

impl Accelerator {
    /// Device number `index`, modulo their number, in the sessions' context.
    pub(crate) fn open(index: usize) -> Result<Arc<Self>, DeviceError> {
        let mut open = lock(&OPEN);
        let devices = discovery::devices()?;
        let device = devices[index % devices.len()];
        if let Some(known) = find(&open, device, |known| known.is_for_sessions) {
            return Ok(known);
        }
        let context = Context::from_device(&device).map_err(failed("clCreateContext"))?;
        Ok(register(&mut open, Self { is_for_sessions: true, ..Self::new(context, device)? }))
    }

    /// The device that `queue` feeds, in the queue's context.
    pub(crate) fn of_queue(queue: &CommandQueue) -> Result<Arc<Self>, DeviceError> {
        let context = queue.context().map_err(failed("clGetCommandQueueInfo"))?;
        let device = ClDevice::new(queue.device().map_err(failed("clGetCommandQueueInfo"))?);
        let mut open = lock(&OPEN);
        if let Some(known) = find(&open, device, |known| known.context.get() == context) {
            return Ok(known);
        }
        // SAFETY: a live queue's context is live. The wrapper releases this reference.
        unsafe { retain_context(context) }.map_err(failed("clRetainContext"))?;
        Ok(register(&mut open, Self::new(Context::wrap_cl_context(context, &device), device)?))
    }

    fn new(context: Context, device: ClDevice) -> Result<Self, DeviceError> {
        let model = device.name().map_err(failed("clGetDeviceInfo"))?;
        // A caller's own device need not be among those that sessions count.
        let index = discovery::devices()?.iter().position(|listed| listed.id() == device.id());
        let index = index.map(|index| format!(":{index}")).unwrap_or_default();
        Ok(Self {
            name: format!("opencl{index} ({})", model.trim()),
            arithmetic: Arithmetic::of(device).map_err(failed("clGetDeviceInfo"))?,
            kernels: Arc::default(),
            device,
            context,
            is_for_sessions: false,
        })
    }

    /// Makes an in-order queue.
    pub(crate) fn command_queue(&self) -> Result<CommandQueue, DeviceError> {
        // SAFETY: the device is in the context.
        unsafe { CommandQueue::create(&self.context, self.device.id(), 0) }
            .map_err(failed("clCreateCommandQueue"))
    }
}

fn find(
    open: &[Weak<Accelerator>],
    device: ClDevice,
    wanted: impl Fn(&Accelerator) -> bool,
) -> Option<Arc<Accelerator>> {
    let mut live = open.iter().filter_map(Weak::upgrade);
    live.find(|known| known.device.id() == device.id() && wanted(known))
}

fn register(open: &mut Vec<Weak<Accelerator>>, new: Accelerator) -> Arc<Accelerator> {
    let new = Arc::new(new);
    open.retain(|known| known.strong_count() > 0);
    open.push(Arc::downgrade(&new));
    new
}

impl Device for Accelerator {
    fn name(&self) -> &str {
        &self.name
    }

    fn check_memory(&self, start: DevicePtr, len: usize) -> Result<(), DeviceError> {
        let (buffer, query_failed) = (Object::of(start), failed("clGetMemObjectInfo"));
        if buffer.context().map_err(&query_failed)? != self.context.get() {
            let why = format!("the buffer is in another context than the queue on {}", self.name);
            return Err(DeviceError::InvalidArgument(why));
        }
        let (size, offset) = (buffer.size().map_err(query_failed)?, start.offset);
        if offset.saturating_add(len as u64) > size as u64 {
            let why = format!("{len} bytes at offset {offset} are not within a buffer of {size}");
            return Err(DeviceError::InvalidArgument(why));
        }
        Ok(())
    }

    fn prepare(&self, data_type: DataType, op: Op) -> Result<(), DeviceError> {
        if let Some(obstacle) = self.arithmetic.obstacle(data_type, op) {
            let why = format!("{} can't give the {op} of {data_type}: {obstacle}", self.name);
            return Err(DeviceError::Unsupported(why));
        }
        self.kernels.build(self, data_type)
    }

    fn allocate(&self, len: usize) -> Result<Box<dyn Allocation>, DeviceError> {
        Ok(Box::new(OwnedMemory::new(self, len.max(1), 1)?))
    }

    fn import(&self, _: &ExportHandle, _: usize) -> Result<Box<dyn Allocation>, DeviceError> {
        Err(not_shareable())
    }

    /// OpenCL copies any host memory, and has no way to pin what it did not allocate.
    unsafe fn pin(&self, _: NonNull<u8>, _: usize) -> Result<Box<dyn Send>, DeviceError> {
        Ok(Box::new(()))
    }

    fn queue(&self) -> Result<Box<dyn Queue>, DeviceError> {
        Ok(Box::new(ClQueue::new(self.command_queue()?, self.kernels.clone())))
    }
}
