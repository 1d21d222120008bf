//! No GPU, no memory, and a driver that fails.

use ibcomm_cuda::{DeviceError, ExternalStream, Session};
use ibcomm_reduce::{DataType, Op};
use ibcomm_staging::internal::RawStream;

use crate::child;
use crate::rig::{Rig, add_bytes, count};

#[test]
fn no_gpu_is_an_error_that_names_the_cause() {
    child::check(&[("CUDA_VISIBLE_DEVICES", "-1"), ("IBCOMM_STAND_IN_GPUS", "0")], || {
        let Err(DeviceError::NoDevice(why)) = Session::open(0) else { panic!("a GPU was found") };
        assert!(why.ends_with("; CUDA_VISIBLE_DEVICES is `-1`"), "{why}");
    });
}

#[test]
fn an_ordinal_past_the_last_gpu_is_no_device() {
    let Some(_rig) = Rig::new() else { return };
    let Err(DeviceError::NoDevice(why)) = ExternalStream::default_of(999) else { panic!("found") };
    assert!(why.starts_with("cuda:999 was asked for, and the last is cuda:"), "{why}");
}

#[test]
fn no_memory_is_an_error_that_leaves_the_gpu_usable() {
    let Some(rig) = Rig::new() else { return };
    let gpu = ibcomm_cuda::cust::device::Device::get_device(0).unwrap();
    // With some memory taken, the driver itself must refuse the whole of it.
    let _taken = rig.session.alloc::<u8>(4 << 20).unwrap();
    for bytes in [gpu.total_memory().unwrap(), 1 << 50, usize::MAX] {
        let shortage = DeviceError::OutOfMemory { device: rig.session.name().into(), bytes };
        assert_eq!(rig.session.alloc::<u8>(bytes).err(), Some(shortage));
        assert!(matches!(rig.device.allocate(bytes), Err(DeviceError::OutOfMemory { .. })));
    }
    assert!(rig.session.alloc::<u8>(1).is_ok());
}

#[test]
fn a_failed_driver_call_is_named_and_leaks_nothing() {
    let Some(rig) = Rig::on_stand_in() else { return };
    let work = || {
        let memory = rig.device.allocate(1)?;
        let mut queue = rig.device.queue()?;
        rig.device.prepare(DataType::U8, Op::Sum)?;
        // SAFETY: the stream is live, and the queue is dropped before the memory.
        unsafe {
            queue.mark_on(rig.session.stream().handle())?;
            add_bytes(&mut *queue, [memory.start(); 2], memory.start(), 1)?;
        }
        let mark = queue.mark()?;
        while queue.reached()? < mark {}
        queue.drain()
    };
    for failing in [
        "cuEventCreate:5",
        "cuModuleLoadData:1",
        "cuModuleGetFunction:1",
        "cuEventRecord:1",
        "cuEventRecord:2",
        "cuLaunchKernel:1",
        "cuEventQuery:1",
        "cuStreamSynchronize:1",
    ] {
        child::check(&[("IBCOMM_STAND_IN_FAIL", failing)], || {
            let Err(DeviceError::Driver { call, cause }) = work() else { panic!("none failed") };
            assert!(
                failing.starts_with(call) && cause.starts_with("CUDA_ERROR_"),
                "{call} {cause}"
            );
            assert_eq!(work(), Ok(()));
            assert_eq!(count(c"allocations"), count(c"frees"));
        });
    }
}
