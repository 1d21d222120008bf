//! Asking the driver whether a caller's range is memory that a GPU can use.

use ibcomm_staging::DeviceError;

use crate::context::Context;
use crate::driver::{Failure, call, sys};

/// What the driver knows of an address. All is zero for one that it has never seen.
struct Attributes {
    memory_type: sys::CUmemorytype,
    managed: bool,
    ordinal: i32,
    /// Zero for memory that belongs to no context: a pool's, or mapped by hand.
    context: usize,
    /// Where the allocation ends, or the reserved range for memory that was mapped by hand.
    range_end: u64,
}

impl Attributes {
    /// A context must be current.
    fn of(address: u64) -> Result<Self, Failure> {
        let mut names = [
            sys::CU_POINTER_ATTRIBUTE_MEMORY_TYPE,
            sys::CU_POINTER_ATTRIBUTE_IS_MANAGED,
            sys::CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL,
            sys::CU_POINTER_ATTRIBUTE_CONTEXT,
            sys::CU_POINTER_ATTRIBUTE_RANGE_START_ADDR,
            sys::CU_POINTER_ATTRIBUTE_RANGE_SIZE,
        ];
        // CUDA's hosts are little-endian, so a narrower value lands in the low bytes.
        let mut values = [0_u64; 6];
        let mut places = values.each_mut().map(|value| std::ptr::from_mut(value).cast());
        // SAFETY: no attribute is wider than its place, and any address may be asked about.
        let asked = unsafe {
            call!(cuPointerGetAttributes(6, names.as_mut_ptr(), places.as_mut_ptr(), address))
        };
        let [memory_type, managed, ordinal, context, start, size] = match asked {
            Ok(()) => values,
            Err(failure) if failure.code == sys::CUDA_ERROR_INVALID_VALUE => [0; 6],
            Err(failure) => return Err(failure),
        };
        Ok(Self {
            memory_type: memory_type as _,
            managed: managed != 0,
            ordinal: ordinal as i32,
            context: context as usize,
            range_end: start.saturating_add(size),
        })
    }
}

pub(crate) fn check(context: &Context, start: u64, len: usize) -> Result<(), DeviceError> {
    let refuse = |why: std::fmt::Arguments<'_>| {
        Err(DeviceError::InvalidArgument(format!("the {len} bytes at {start:#x} {why}")))
    };
    let name = &context.name;
    let _entered = context.enter()?;
    let found = Attributes::of(start)?;
    // Managed memory serves every GPU and context.
    if !found.managed {
        if found.memory_type != sys::CU_MEMORYTYPE_DEVICE {
            return refuse(format_args!("are host memory, or freed, and not on {name}"));
        }
        if found.ordinal != context.device.as_raw() {
            return refuse(format_args!("are on cuda:{}, and the stream on {name}", found.ordinal));
        }
        if found.context != 0 && found.context != context.raw().addr() {
            return refuse(format_args!("are not in the primary context of {name}"));
        }
    }
    let end = start.saturating_add(len as u64);
    let end_of_memory = mapped_until(start, end.min(found.range_end))?;
    if end_of_memory < end {
        let excess = end - end_of_memory;
        return refuse(format_args!("run {excess} bytes past the end of their allocation"));
    }
    Ok(())
}

/// How far towards `end` memory is mapped with no gap. One allocation may be many mappings, as in
/// PyTorch's expandable segments, and not all of a reserved range need be mapped.
fn mapped_until(start: u64, end: u64) -> Result<u64, Failure> {
    let mut reached = start;
    while reached < end {
        let (mut base, mut size) = (0, 0);
        // SAFETY: any address may be asked about.
        match unsafe { call!(cuMemGetAddressRange_v2(&mut base, &mut size, reached)) } {
            Ok(()) if base + size as u64 > reached => reached = end.min(base + size as u64),
            Ok(()) => break,
            Err(failure) => match failure.code {
                sys::CUDA_ERROR_NOT_FOUND | sys::CUDA_ERROR_INVALID_VALUE => break,
                _ => return Err(failure),
            },
        }
    }
    Ok(reached)
}
