//! Ranges of the caller's buffers, checked as they are made.

use std::any::type_name;
use std::ops::{Bound, RangeBounds};

use ibcomm_staging::DeviceError;
use ibcomm_staging::internal::DevicePtr;
use opencl3::memory::{
    CL_MEM_HOST_NO_ACCESS, CL_MEM_HOST_READ_ONLY, CL_MEM_HOST_WRITE_ONLY, CL_MEM_OBJECT_BUFFER,
    CL_MEM_READ_ONLY, CL_MEM_WRITE_ONLY, ClMem,
};
use opencl3::types::{cl_mem, cl_mem_flags};

use crate::driver::{Object, failed};

/// What a call may do to a buffer, with kernels and with copies alike.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub(crate) enum Access {
    Read,
    ReadWrite,
}

/// Flags, and the least access that each forbids.
const RESTRICTIONS: [(cl_mem_flags, &str, Access); 5] = [
    (CL_MEM_WRITE_ONLY, "CL_MEM_WRITE_ONLY", Access::Read),
    (CL_MEM_HOST_WRITE_ONLY, "CL_MEM_HOST_WRITE_ONLY", Access::Read),
    (CL_MEM_HOST_NO_ACCESS, "CL_MEM_HOST_NO_ACCESS", Access::Read),
    (CL_MEM_READ_ONLY, "CL_MEM_READ_ONLY", Access::ReadWrite),
    (CL_MEM_HOST_READ_ONLY, "CL_MEM_HOST_READ_ONLY", Access::ReadWrite),
];

/// Bytes that lie within one buffer.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Span {
    pub(crate) start: DevicePtr,
    pub(crate) bytes: usize,
}

impl Span {
    /// All of `buffer`, as elements of `T`. A sub-buffer becomes a range of its parent, so that
    /// the same byte always has the same name, and overlaps are seen.
    ///
    /// # Safety
    ///
    /// `buffer` must be null or a live memory object.
    pub(crate) unsafe fn of<T>(buffer: cl_mem, access: Access) -> Result<Self, DeviceError> {
        let (buffer, query_failed) = (Object(buffer), failed("clGetMemObjectInfo"));
        if buffer.0.is_null() || buffer.mem_type().map_err(&query_failed)? != CL_MEM_OBJECT_BUFFER {
            return Err(DeviceError::InvalidArgument("the memory object is not a buffer".into()));
        }
        check_flags(buffer.flags().map_err(&query_failed)?, access)?;
        let start = match buffer.associated_memobject().map_err(&query_failed)? {
            parent if parent.is_null() => buffer.byte(0),
            parent => Object(parent).byte(buffer.offset().map_err(&query_failed)?),
        };
        Self { start, bytes: buffer.size().map_err(query_failed)? }.holding::<T>()
    }

    /// Checks that these are whole, aligned elements of `T`.
    pub(crate) fn holding<T>(self) -> Result<Self, DeviceError> {
        let (bytes, offset, element) = (self.bytes, self.start.offset, type_name::<T>());
        let why = if bytes.checked_rem(size_of::<T>()) != Some(0) {
            format!("{bytes} bytes are no whole number of {element}")
        } else if bytes > 0 && !offset.is_multiple_of(align_of::<T>() as u64) {
            format!("elements of {element} at offset {offset} are not aligned")
        } else {
            return Ok(self);
        };
        Err(DeviceError::InvalidArgument(why))
    }

    /// A range of the elements of `T` that it is [`holding`](Self::holding).
    pub(crate) fn slice<T>(self, range: impl RangeBounds<usize>) -> Result<Self, DeviceError> {
        let len = self.bytes / size_of::<T>();
        // A slice of units takes no memory, and knows the rules for ranges.
        let units = vec![(); len];
        let (from, to) = (range.start_bound().cloned(), range.end_bound().cloned());
        let Some((rest, part)) = units.get((from, Bound::Unbounded)).zip(units.get((from, to)))
        else {
            let why = format!("the range from {from:?} to {to:?} is not within {len} elements");
            return Err(DeviceError::InvalidArgument(why));
        };
        let start = self.start.advanced((len - rest.len()) * size_of::<T>());
        Ok(Self { start, bytes: part.len() * size_of::<T>() })
    }
}

fn check_flags(flags: cl_mem_flags, access: Access) -> Result<(), DeviceError> {
    let forbids = |&(flag, _, least): &(_, _, Access)| flags & flag != 0 && access >= least;
    let Some((_, name, least)) = RESTRICTIONS.into_iter().find(forbids) else { return Ok(()) };
    Err(DeviceError::InvalidArgument(match least {
        Access::Read => format!("the buffer is {name}, but kernels and the host must both read it"),
        Access::ReadWrite => {
            format!("the buffer is {name}, so it can only be an input, through `View::read_only`")
        }
    }))
}
