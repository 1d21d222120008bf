//! The caller's memory: `cust`'s buffers, and borrowed views of any device memory.

use std::marker::PhantomData;
use std::ops::{Bound, RangeBounds};

use bytemuck::Pod;
use cust::memory::{DeviceBuffer, DeviceCopy, DeviceSlice};
use ibcomm_staging::internal::{DevicePtr, RawMemory};
use ibcomm_staging::{DeviceError, DeviceMemory, DeviceMemoryMut, OwnedDeviceMemory};

use crate::Cuda;
use crate::memory::device_ptr;

/// `len` elements at an address, none of it checked yet.
#[derive(Clone, Copy, Debug)]
struct Span<T> {
    address: u64,
    len: usize,
    element: PhantomData<T>,
}

impl<T: Pod> Span<T> {
    fn new(address: u64, len: usize) -> Self {
        Self { address, len, element: PhantomData }
    }

    fn of(memory: &impl DeviceMemory<Cuda, Element = T>) -> Result<Self, DeviceError> {
        let (start, bytes) = memory.range()?;
        Ok(Self::new(start.offset, bytes.checked_div(size_of::<T>()).unwrap_or(0)))
    }

    fn range(self) -> Result<(DevicePtr, usize), DeviceError> {
        let Self { address, len, .. } = self;
        let refuse = |why: &str| {
            let element = std::any::type_name::<T>();
            DeviceError::InvalidArgument(format!(
                "{len} elements of {element} at {address:#x} {why}"
            ))
        };
        let bytes = (len.checked_mul(size_of::<T>()))
            .filter(|&bytes| address.checked_add(bytes as u64).is_some())
            .ok_or_else(|| refuse("do not fit in the address space"))?;
        if bytes > 0 && !address.is_multiple_of(align_of::<T>() as u64) {
            return Err(refuse("are not aligned"));
        }
        Ok((device_ptr(address), bytes))
    }

    fn slice(self, range: impl RangeBounds<usize>) -> Result<Self, DeviceError> {
        self.range()?;
        let start = match range.start_bound() {
            Bound::Included(&start) => start as u128,
            Bound::Excluded(&start) => start as u128 + 1,
            Bound::Unbounded => 0,
        };
        let end = match range.end_bound() {
            Bound::Included(&end) => end as u128 + 1,
            Bound::Excluded(&end) => end as u128,
            Bound::Unbounded => self.len as u128,
        };
        if start > end || end > self.len as u128 {
            let why = format!("the range {start}..{end} is not within {} elements", self.len);
            return Err(DeviceError::InvalidArgument(why));
        }
        Ok(Self::new(self.address + start as u64 * size_of::<T>() as u64, (end - start) as usize))
    }

    fn cast<U: Pod>(self) -> Result<Span<U>, DeviceError> {
        let (_, bytes) = self.range()?;
        if bytes.checked_rem(size_of::<U>()) != Some(0) {
            let why =
                format!("{bytes} bytes are no whole number of {}", std::any::type_name::<U>());
            return Err(DeviceError::InvalidArgument(why));
        }
        let cast = Span::new(self.address, bytes / size_of::<U>());
        cast.range().map(|_| cast)
    }
}

/// Device memory that is borrowed for reading: part of a buffer, a buffer seen as another type, or
/// memory that other code owns.
#[derive(Clone, Copy, Debug)]
pub struct View<'a, T> {
    span: Span<T>,
    memory: PhantomData<&'a [T]>,
}

/// Device memory that is borrowed for writing. See [`View`].
///
/// ```compile_fail,E0505
/// # fn test(mut buffer: ibcomm_cuda::cust::memory::DeviceBuffer<f32>) {
/// let view = ibcomm_cuda::ViewMut::new(&mut buffer).unwrap();
/// drop(buffer);
/// view.len();
/// # }
/// ```
#[derive(Debug)]
pub struct ViewMut<'a, T> {
    span: Span<T>,
    memory: PhantomData<&'a mut [T]>,
}

impl<'a, T: Pod> View<'a, T> {
    /// All of `memory`. It fails only for memory that no call could use.
    pub fn new(memory: &'a impl DeviceMemory<Cuda, Element = T>) -> Result<Self, DeviceError> {
        Span::of(memory).map(Self::over)
    }

    /// `len` elements at a device address. A call checks that they are on its stream's GPU.
    ///
    /// # Safety
    ///
    /// They must stay allocated while the view is in use, and during a call be written only by
    /// work that was queued on the call's stream before it.
    pub unsafe fn from_raw(address: u64, len: usize) -> Self {
        Self::over(Span::new(address, len))
    }
}

impl<'a, T: Pod> ViewMut<'a, T> {
    /// All of `memory`. It fails only for memory that no call could use.
    pub fn new(
        memory: &'a mut impl DeviceMemoryMut<Cuda, Element = T>,
    ) -> Result<Self, DeviceError> {
        Span::of(memory).map(Self::over)
    }

    /// `len` elements at a device address. A call checks that they are on its stream's GPU.
    ///
    /// # Safety
    ///
    /// They must stay allocated and writable while the view is in use, and during a call be
    /// touched only by work that was queued on the call's stream before it.
    pub unsafe fn from_raw(address: u64, len: usize) -> Self {
        Self::over(Span::new(address, len))
    }
}

macro_rules! views {
    ($($view:ident),*) => {$(
        impl<'a, T: Pod> $view<'a, T> {
            fn over(span: Span<T>) -> Self {
                Self { span, memory: PhantomData }
            }

            /// The number of elements.
            pub fn len(&self) -> usize {
                self.span.len
            }

            /// Whether there are no elements.
            pub fn is_empty(&self) -> bool {
                self.len() == 0
            }

            /// Narrows the view to a range of its elements.
            pub fn slice(self, range: impl RangeBounds<usize>) -> Result<Self, DeviceError> {
                self.span.slice(range).map(Self::over)
            }

            /// The same bytes as another type, if their length and alignment allow. This is how a
            /// buffer of `u16` holds `f16` or `bf16`, which `cust` can't allocate.
            pub fn cast<U: Pod>(self) -> Result<$view<'a, U>, DeviceError> {
                self.span.cast().map($view::over)
            }
        }

        impl<T: Pod> DeviceMemory<Cuda> for $view<'_, T> {
            type Element = T;
        }

        // SAFETY: a view borrows its memory, or the caller of `from_raw` vouches for it.
        unsafe impl<T: Pod> RawMemory<Cuda> for $view<'_, T> {
            fn range(&self) -> Result<(DevicePtr, usize), DeviceError> {
                self.span.range()
            }
        }
    )*};
}
views!(View, ViewMut);

impl<T: Pod> DeviceMemoryMut<Cuda> for ViewMut<'_, T> {}

impl<T: DeviceCopy + Pod + Send> OwnedDeviceMemory<Cuda> for DeviceBuffer<T> {}
impl<T: Pod + Send + Sync> OwnedDeviceMemory<Cuda> for View<'static, T> {}
impl<T: Pod + Send> OwnedDeviceMemory<Cuda> for ViewMut<'static, T> {}

macro_rules! cust_memory {
    ($($memory:ident),*) => {$(
        impl<T: DeviceCopy + Pod> DeviceMemory<Cuda> for $memory<T> {
            type Element = T;
        }

        impl<T: DeviceCopy + Pod> DeviceMemoryMut<Cuda> for $memory<T> {}

        // SAFETY: a buffer owns its memory, and `cust` treats a slice as proof of live memory in
        // its own safe copies. A slice that has outlived its buffer fails the call's check.
        unsafe impl<T: DeviceCopy + Pod> RawMemory<Cuda> for $memory<T> {
            fn range(&self) -> Result<(DevicePtr, usize), DeviceError> {
                Span::<T>::new(self.as_device_ptr().as_raw(), self.len()).range()
            }
        }
    )*};
}
cust_memory!(DeviceBuffer, DeviceSlice);
