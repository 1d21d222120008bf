//! The caller's memory: sessions, `cust`'s buffers, views, and what is refused.

use half::bf16;
use ibcomm_cuda::cust::memory::{CopyDestination, DeviceBuffer};
use ibcomm_cuda::cust::sys;
use ibcomm_cuda::{View, ViewMut};
use ibcomm_staging::internal::{DevicePtr, RawMemory};

use crate::rig::{Rig, assert_invalid, driver};

const GRANULE: usize = 2 << 20;

#[test]
fn a_sessions_memory_starts_zeroed_and_keeps_what_it_is_given() {
    let Some(Rig { session, .. }) = &Rig::new() else { return };
    let (mut memory, mut back) = (session.alloc::<f64>(3).unwrap(), [9.0; 3]);
    session.download(&memory, &mut back).unwrap();
    assert_eq!((memory.len(), back), (3, [0.0; 3]));
    session.upload(&mut memory, &[1.0, 2.0, 3.0]).unwrap();
    session.download(&memory, &mut back).unwrap();
    assert_eq!(back, [1.0, 2.0, 3.0]);
    assert_invalid(session.upload(&mut memory, &[1.0]), "has 3 elements, and the slice 1");

    let mut empty = session.alloc::<f64>(0).unwrap();
    assert!(empty.is_empty());
    assert_eq!(session.upload(&mut empty, &[]), Ok(()));
}

#[test]
fn views_reach_part_of_a_cust_buffer_as_another_type() {
    let Some(rig) = Rig::new() else { return };
    let _context = rig.enter();
    let mut buffer = DeviceBuffer::from_slice(&[0_u16, 1, 2, 3, 4, 5]).unwrap();
    let mut view = ViewMut::new(&mut buffer).unwrap().cast::<bf16>().unwrap().slice(1..=2).unwrap();
    rig.session.upload(&mut view, &[bf16::ONE, bf16::NEG_ONE]).unwrap();
    rig.session.upload(&mut buffer.index(5..), &[9]).unwrap();

    let (mut all, mut pair) = ([0; 6], [0]);
    buffer.copy_to(&mut all).unwrap();
    assert_eq!(all, [0, 0x3F80, 0xBF80, 3, 4, 9]);
    let pairs = View::new(&buffer).unwrap().cast::<u32>().unwrap();
    rig.session.download(&pairs.slice(2..).unwrap(), &mut pair).unwrap();
    assert_eq!((pairs.len(), pair), (3, [0x0009_0004]));
}

#[test]
fn a_view_that_cannot_be_is_refused() {
    // SAFETY: no view here is read.
    let view = |address, len| unsafe { View::<u16>::from_raw(address, len) };
    assert_invalid(view(256, 6).slice(2..7), "2..7 is not within 6 elements");
    assert_invalid(view(256, 6).slice(7..), "7..6 is not within");
    assert_invalid(view(256, 6).slice(..=usize::MAX), "is not within");
    assert_invalid(view(256, 3).cast::<u32>(), "6 bytes are no whole number of u32");
    assert_invalid(view(258, 2).cast::<u32>(), "are not aligned");
    assert_invalid(view(257, 1).range(), "are not aligned");
    assert_invalid(view(256, usize::MAX).range(), "do not fit");
    assert_invalid(view(u64::MAX - 1, 2).range(), "do not fit");
    assert!(view(256, 6).slice(6..).unwrap().is_empty());
}

#[test]
fn memory_that_the_gpu_cannot_use_is_refused() {
    let Some(rig) = Rig::new() else { return };
    let (memory, pinned, pageable) = (rig.device.allocate(GRANULE).unwrap(), rig.pinned(1), [0_u8]);
    let last = memory.start().advanced(GRANULE - 1);
    assert_eq!(rig.device.check_memory(memory.start(), GRANULE), Ok(()));
    assert_eq!(rig.device.check_memory(last, 1), Ok(()));
    assert_invalid(rig.device.check_memory(last, 4), "run 3 bytes past the end");
    for address in [0, pageable.as_ptr().addr(), pinned.bytes.as_ptr().addr()] {
        let start = DevicePtr::default().advanced(address);
        assert_invalid(rig.device.check_memory(start, 1), "are host memory");
    }
    drop(memory);
    assert_invalid(rig.device.check_memory(last, 1), "or freed");
}

/// As in PyTorch's expandable segments.
#[test]
fn a_range_may_span_several_mappings_but_no_gap() {
    let Some(rig) = Rig::new() else { return };
    let _context = rig.enter();
    let type_ = sys::CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE;
    let location = sys::CUmemLocation { type_, id: 0 };
    let properties = sys::CUmemAllocationProp {
        type_: sys::CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED,
        requestedHandleTypes: sys::CUmemAllocationHandleType::CU_MEM_HANDLE_TYPE_NONE,
        location,
        win32HandleMetaData: std::ptr::null_mut(),
        allocFlags: Default::default(),
    };
    let flags = sys::CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
    let (mut start, mut handle) = (DevicePtr::default(), 0);
    // SAFETY: a context is current, and the mappings lie in the reserved range.
    unsafe {
        driver!(cuMemAddressReserve(&mut start.offset, 3 * GRANULE, 0, 0, 0));
        for part in [start, start.advanced(GRANULE)] {
            driver!(cuMemCreate(&mut handle, GRANULE, &properties, 0));
            driver!(cuMemMap(part.offset, GRANULE, 0, handle, 0));
            driver!(cuMemRelease(handle));
        }
        let access = sys::CUmemAccessDesc { location, flags };
        driver!(cuMemSetAccess(start.offset, 2 * GRANULE, &access, 1));
    }
    assert_eq!(rig.device.check_memory(start.advanced(8), 2 * GRANULE - 8), Ok(()));
    assert_invalid(rig.device.check_memory(start, 2 * GRANULE + 5), "run 5 bytes past the end");
    // SAFETY: nothing uses the range any more.
    unsafe {
        driver!(cuMemUnmap(start.offset, GRANULE));
        driver!(cuMemUnmap(start.advanced(GRANULE).offset, GRANULE));
        driver!(cuMemAddressFree(start.offset, 3 * GRANULE));
    }
}
