//! What the tests share: a device, and OpenCL objects such as an application would make.

use std::ptr;
use std::sync::{Arc, LazyLock};

use ibcomm_opencl::opencl3::command_queue::CommandQueue;
use ibcomm_opencl::opencl3::context::Context;
use ibcomm_opencl::opencl3::device::Device as ClDevice;
use ibcomm_opencl::opencl3::memory::Buffer;
use ibcomm_opencl::opencl3::types::{cl_command_queue_properties, cl_mem_flags};
use ibcomm_opencl::{DeviceError, OpenCl, Session};
use ibcomm_staging::internal::{Device, DevicePtr, RawMemory, RawStream};

/// One session for all tests, so that each kernel is built once. Where there is no device it says
/// so, or fails if one was asked for.
pub fn session() -> Option<&'static Session> {
    static SESSION: LazyLock<Result<Session, DeviceError>> = LazyLock::new(|| Session::open(0));
    let why = match &*SESSION {
        Ok(session) => return Some(session),
        Err(DeviceError::NoDevice(why)) => why,
        Err(other) => panic!("{other}"),
    };
    ibcomm_testing::skip("opencl", why);
    None
}

pub fn device_of(stream: &impl RawStream<OpenCl>) -> Arc<dyn Device> {
    stream.device().unwrap()
}

pub fn start_of(memory: &impl RawMemory<OpenCl>) -> DevicePtr {
    memory.range().unwrap().0
}

#[track_caller]
pub fn assert_refused<T>(outcome: Result<T, DeviceError>, words: &str) {
    match outcome.err() {
        Some(DeviceError::InvalidArgument(why)) => assert!(why.contains(words), "{why}"),
        other => panic!("expected a refusal with {words:?}, got {other:?}"),
    }
}

/// An application's own context, on the session's device.
pub struct Application {
    pub context: Context,
}

impl Application {
    pub fn new() -> Option<Self> {
        let device = ClDevice::new(session()?.stream().device().unwrap());
        Some(Self { context: Context::from_device(&device).unwrap() })
    }

    pub fn queue(&self, properties: cl_command_queue_properties) -> CommandQueue {
        CommandQueue::create_default(&self.context, properties).unwrap()
    }

    pub fn buffer<T>(&self, flags: cl_mem_flags, len: usize) -> Buffer<T> {
        // SAFETY: no host memory is given.
        unsafe { Buffer::create(&self.context, flags, len, ptr::null_mut()) }.unwrap()
    }
}
