//! The caller's memory: `opencl3`'s buffers, and borrowed views of any buffer.

use std::marker::PhantomData;
use std::ops::RangeBounds;

use bytemuck::Pod;
use ibcomm_staging::internal::{DevicePtr, RawMemory};
use ibcomm_staging::{DeviceError, DeviceMemory, DeviceMemoryMut, OwnedDeviceMemory};
use opencl3::memory::{Buffer, ClMem};
use opencl3::types::cl_mem;

use crate::OpenCl;
use crate::span::{Access, Span};

impl<T: Pod> DeviceMemory<OpenCl> for Buffer<T> {
    type Element = T;
}

impl<T: Pod> DeviceMemoryMut<OpenCl> for Buffer<T> {}

// SAFETY: a buffer owns its memory, and is refused unless it is writable.
unsafe impl<T: Pod> RawMemory<OpenCl> for Buffer<T> {
    fn range(&self) -> Result<(DevicePtr, usize), DeviceError> {
        // SAFETY: a `Buffer` keeps its handle live.
        unsafe { Span::of::<T>(self.get(), Access::ReadWrite) }.map(|span| (span.start, span.bytes))
    }
}

/// Device memory that is borrowed for reading: part of a buffer, a buffer seen as another type, a
/// read-only buffer, or one that other code owns.
#[derive(Clone, Copy, Debug)]
pub struct View<'a, T> {
    span: Span,
    memory: PhantomData<&'a [T]>,
}

impl<'a, T: Pod> View<'a, T> {
    /// All of `memory`.
    pub fn new(memory: &'a impl DeviceMemory<OpenCl, Element = T>) -> Result<Self, DeviceError> {
        memory.range().and_then(|(start, bytes)| Self::over(Span { start, bytes }))
    }

    /// All of a buffer that may be `CL_MEM_READ_ONLY` or `CL_MEM_HOST_READ_ONLY`. Such a buffer is
    /// refused everywhere else, since there it could be an output.
    pub fn read_only(buffer: &'a Buffer<T>) -> Result<Self, DeviceError> {
        // SAFETY: the view borrows the buffer.
        unsafe { Self::from_raw(buffer.get()) }
    }

    /// All of a `cl_mem` buffer, which may be read-only. A call checks that it is in the context
    /// of its queue.
    ///
    /// # Safety
    ///
    /// It must stay live while the view is in use, and during a call be written only by commands
    /// that were put on the call's queue before it.
    pub unsafe fn from_raw(buffer: cl_mem) -> Result<Self, DeviceError> {
        // SAFETY: the caller vouches for the buffer.
        unsafe { Span::of::<T>(buffer, Access::Read) }.and_then(Self::over)
    }
}

/// Device memory that is borrowed for writing. See [`View`].
///
/// ```compile_fail,E0505
/// # fn test(mut buffer: ibcomm_opencl::opencl3::memory::Buffer<f32>) {
/// let view = ibcomm_opencl::ViewMut::new(&mut buffer).unwrap();
/// drop(buffer);
/// view.len();
/// # }
/// ```
#[derive(Debug)]
pub struct ViewMut<'a, T> {
    span: Span,
    memory: PhantomData<&'a mut [T]>,
}

impl<'a, T: Pod> ViewMut<'a, T> {
    /// All of `memory`.
    pub fn new(
        memory: &'a mut impl DeviceMemoryMut<OpenCl, Element = T>,
    ) -> Result<Self, DeviceError> {
        Self::over(View::new(memory)?.span)
    }

    /// All of a `cl_mem` buffer. A call checks that it is in the context of its queue.
    ///
    /// # Safety
    ///
    /// It must stay live while the view is in use, and during a call be touched only by commands
    /// that were put on the call's queue before it.
    pub unsafe fn from_raw(buffer: cl_mem) -> Result<Self, DeviceError> {
        // SAFETY: the caller vouches for the buffer.
        unsafe { Span::of::<T>(buffer, Access::ReadWrite) }.and_then(Self::over)
    }
}

impl<T: Pod> DeviceMemoryMut<OpenCl> for ViewMut<'_, T> {}

impl<T: Pod + Send> OwnedDeviceMemory<OpenCl> for Buffer<T> {}
impl<T: Pod + Send + Sync> OwnedDeviceMemory<OpenCl> for View<'static, T> {}
impl<T: Pod + Send> OwnedDeviceMemory<OpenCl> for ViewMut<'static, T> {}

macro_rules! view {
    ($view:ident) => {
        impl<'a, T: Pod> $view<'a, T> {
            fn over(span: Span) -> Result<Self, DeviceError> {
                Ok(Self { span: span.holding::<T>()?, memory: PhantomData })
            }

            /// Narrows the view to a range of its elements.
            pub fn slice(self, range: impl RangeBounds<usize>) -> Result<Self, DeviceError> {
                Self::over(self.span.slice::<T>(range)?)
            }

            /// The same bytes as another type, if their length and alignment allow.
            pub fn cast<U: Pod>(self) -> Result<$view<'a, U>, DeviceError> {
                $view::over(self.span)
            }

            /// The number of elements.
            pub fn len(&self) -> usize {
                self.span.bytes / size_of::<T>()
            }

            /// Whether there are no elements.
            pub fn is_empty(&self) -> bool {
                self.span.bytes == 0
            }
        }

        impl<T: Pod> DeviceMemory<OpenCl> for $view<'_, T> {
            type Element = T;
        }

        // SAFETY: a view borrows its memory, or the caller of `from_raw` vouches for it.
        unsafe impl<T: Pod> RawMemory<OpenCl> for $view<'_, T> {
            fn range(&self) -> Result<(DevicePtr, usize), DeviceError> {
                Ok((self.span.start, self.span.bytes))
            }
        }
    };
}
view!(View);
view!(ViewMut);
