//! Device memory that the library allocates for a caller.

use std::fmt;
use std::marker::PhantomData;

use bytemuck::Pod;

use crate::caller::RawMemory;
use crate::device::{Allocation, Device, DevicePtr};
use crate::{DeviceError, DeviceMemory, DeviceMemoryMut, OwnedDeviceMemory};

/// Elements of `T` on a device of kind `B`, which are freed when dropped. A device's session makes it.
pub struct Memory<B, T> {
    allocation: Option<Box<dyn Allocation>>,
    len: usize,
    types: PhantomData<(B, T)>,
}

/// Gets room for `len` elements from `allocate`, which is not asked for zero bytes.
///
/// # Safety
///
/// `allocate` must return writable memory of kind `B`, of at least the bytes that it is asked for.
pub unsafe fn allocate_memory<B, T, A: Allocation + 'static>(
    len: usize,
    allocate: impl FnOnce(usize) -> Result<A, DeviceError>,
) -> Result<Memory<B, T>, DeviceError> {
    let bytes = len.saturating_mul(size_of::<T>());
    let allocation = if bytes > 0 { Some(Box::new(allocate(bytes)?) as _) } else { None };
    Ok(Memory { allocation, len, types: PhantomData })
}

/// The start of device memory that can be copied to or from `host`, unless both are empty.
pub fn locate_beside<B, T>(
    device: &dyn Device,
    memory: &impl RawMemory<B>,
    host: &[T],
) -> Result<Option<DevicePtr>, DeviceError> {
    let (start, bytes) = memory.range()?;
    if bytes != size_of_val(host) {
        let (there, here) = (bytes / size_of::<T>(), host.len());
        let why = format!("the device memory has {there} elements, and the slice {here}");
        return Err(DeviceError::InvalidArgument(why));
    }
    (bytes > 0).then(|| device.check_memory(start, bytes).map(|()| start)).transpose()
}

impl<B, T> Memory<B, T> {
    /// The number of elements.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether there are no elements.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }
}

impl<B, T> fmt::Debug for Memory<B, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Memory").field("len", &self.len).finish_non_exhaustive()
    }
}

impl<B, T: Pod> DeviceMemory<B> for Memory<B, T> {
    type Element = T;
}

impl<B, T: Pod> DeviceMemoryMut<B> for Memory<B, T> {}

impl<B: Send + 'static, T: Pod + Send> OwnedDeviceMemory<B> for Memory<B, T> {}

// SAFETY: it owns the range.
unsafe impl<B, T: Pod> RawMemory<B> for Memory<B, T> {
    fn range(&self) -> Result<(DevicePtr, usize), DeviceError> {
        let start = self.allocation.as_deref().map(Allocation::start).unwrap_or_default();
        Ok((start, self.len * size_of::<T>()))
    }
}
