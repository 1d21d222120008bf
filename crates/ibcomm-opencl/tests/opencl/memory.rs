//! Sessions, views, and the memory that is refused.

use std::ops::Bound;
use std::ptr;

use ibcomm_opencl::opencl3::memory::{
    CL_MEM_HOST_NO_ACCESS, CL_MEM_HOST_READ_ONLY, CL_MEM_HOST_WRITE_ONLY, CL_MEM_READ_ONLY,
    CL_MEM_READ_WRITE, CL_MEM_WRITE_ONLY, ClMem,
};
use ibcomm_opencl::{DeviceError, Session, View, ViewMut};
use ibcomm_staging::internal::RawMemory;

use crate::rig::{Application, assert_refused, device_of, session, start_of};

#[test]
fn memory_starts_as_zeros_and_views_reach_parts_of_it() {
    let Some(session) = session() else { return };
    let mut memory = session.alloc::<u16>(6).unwrap();
    let mut middle = ViewMut::new(&mut memory).unwrap().slice(1..).unwrap().slice(1..=2).unwrap();
    assert_eq!(middle.len(), 2);
    session.upload(&mut middle, &[0x0201, 0x0403]).unwrap();

    let mut found = [u32::MAX; 3];
    session.download(&View::new(&memory).unwrap().cast().unwrap(), &mut found).unwrap();
    assert_eq!(found, [0, 0x0403_0201, 0]);
}

#[test]
fn empty_memory_works() {
    let Some(session) = session() else { return };
    let mut memory = session.alloc::<f32>(0).unwrap();
    assert!(memory.is_empty() && View::new(&memory).unwrap().slice(..).unwrap().is_empty());
    assert_eq!(session.upload(&mut memory, &[]), Ok(()));
    assert_eq!(session.download(&memory, &mut []), Ok(()));
}

#[test]
fn any_index_opens_a_device_and_memory_outlives_its_session() {
    let Some(session) = session() else { return };
    assert!(session.name().starts_with("opencl:0 ("), "{}", session.name());
    assert!(Session::open(usize::MAX).unwrap().name().starts_with("opencl:"));

    let memory = Session::open(0).unwrap().alloc::<u8>(2).unwrap();
    let mut found = [1; 2];
    session.download(&memory, &mut found).unwrap();
    assert_eq!(found, [0; 2]);
}

#[test]
fn too_much_memory_is_named_as_such() {
    let Some(session) = session() else { return };
    for (len, bytes) in [(1 << 50, 1 << 53), (usize::MAX, usize::MAX)] {
        let shortage = DeviceError::OutOfMemory { device: session.name().into(), bytes };
        assert_eq!(session.alloc::<u64>(len).unwrap_err(), shortage);
    }
}

#[test]
fn nothing_is_shared_between_processes() {
    let Some(session) = session() else { return };
    let device = device_of(session.stream());
    // Any other error would make the pipeline warn.
    assert!(matches!(device.allocate(1).unwrap().export(), Err(DeviceError::Unsupported(_))));
    assert!(matches!(device.import(&[0; 96], 1), Err(DeviceError::Unsupported(_))));
}

#[test]
fn ranges_outside_the_memory_are_refused() {
    let Some(session) = session() else { return };
    let mut memory = session.alloc::<u16>(5).unwrap();
    assert_refused(session.upload(&mut memory, &[0; 6]), "has 5 elements, and the slice 6");
    assert_refused(session.download(&memory, &mut []), "has 5 elements, and the slice 0");

    let view = View::new(&memory).unwrap();
    assert_refused(view.slice(..6), "not within 5");
    assert_refused(view.slice(6..), "not within 5");
    assert_refused(view.slice(..=usize::MAX), "not within 5");
    assert_refused(view.slice((Bound::Included(3), Bound::Excluded(2))), "not within 5");
    assert_refused(view.cast::<u32>(), "no whole number of u32");
    assert_refused(view.slice(1..).unwrap().cast::<u32>(), "not aligned");

    let (device, start) = (device_of(session.stream()), start_of(&memory));
    assert_eq!(device.check_memory(start.advanced(1), 9), Ok(()));
    assert_refused(device.check_memory(start.advanced(1), 10), "not within");
    assert_refused(device.check_memory(start.advanced(1), usize::MAX), "not within");
}

#[test]
fn a_buffer_of_another_context_is_refused() {
    let Some((session, application)) = session().zip(Application::new()) else { return };
    let mut buffer = application.buffer::<u8>(CL_MEM_READ_WRITE, 4);
    assert_eq!(device_of(&application.queue(0)).check_memory(start_of(&buffer), 4), Ok(()));
    assert_refused(session.upload(&mut buffer, &[0; 4]), "another context");
}

#[test]
fn a_read_only_buffer_can_only_be_an_input() {
    let Some(application) = Application::new() else { return };
    for flags in [CL_MEM_READ_ONLY, CL_MEM_HOST_READ_ONLY] {
        let mut buffer = application.buffer::<f32>(flags, 4);
        assert_eq!(View::read_only(&buffer).unwrap().len(), 4);
        assert_refused(buffer.range(), "View::read_only");
        assert_refused(ViewMut::new(&mut buffer), "READ_ONLY");
        // SAFETY: the buffer is live.
        assert_refused(unsafe { ViewMut::<f32>::from_raw(buffer.get()) }, "READ_ONLY");
    }
}

#[test]
fn what_cannot_be_read_is_refused() {
    let Some(application) = Application::new() else { return };
    for flags in [CL_MEM_WRITE_ONLY, CL_MEM_HOST_WRITE_ONLY, CL_MEM_HOST_NO_ACCESS] {
        assert_refused(View::read_only(&application.buffer::<f32>(flags, 4)), "must both read");
    }
    // SAFETY: null is refused.
    assert_refused(unsafe { View::<u8>::from_raw(ptr::null_mut()) }, "not a buffer");
}

#[test]
fn a_sub_buffer_is_a_range_of_its_parent() {
    let Some(application) = Application::new() else { return };
    let parent = application.buffer::<u32>(CL_MEM_READ_WRITE, 2048);
    // SAFETY: the range is within the parent, and no command uses either.
    let part = unsafe { parent.create_sub_buffer(CL_MEM_READ_WRITE, 1024, 10) }.unwrap();
    assert_eq!(part.range(), Ok((start_of(&parent).advanced(4096), 40)));
}
