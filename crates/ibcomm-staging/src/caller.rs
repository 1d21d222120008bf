//! The caller's own streams and memory. `B` is a marker type of the crate that wraps the device.

use std::sync::Arc;

use bytemuck::Pod;

use crate::DeviceError;
use crate::device::{Device, DevicePtr, StreamHandle};

/// A stream that a call on device memory is ordered after. Sealed.
pub trait DeviceStream<B>: RawStream<B> {}

/// Device memory that a call can read. Sealed.
pub trait DeviceMemory<B>: RawMemory<B> {
    /// The type of its elements.
    type Element: Pod;
}

/// Device memory that a call can write. Sealed.
pub trait DeviceMemoryMut<B>: DeviceMemory<B> {}

/// Device memory that a non-blocking call can own: it stays allocated until it is dropped. Sealed.
pub trait OwnedDeviceMemory<B>: DeviceMemory<B> + Send + 'static {}

/// The hidden half of [`DeviceStream`].
///
/// # Safety
///
/// The handle must be a stream of the device, live for as long as `self` is borrowed.
pub unsafe trait RawStream<B> {
    /// The stream's device, unless the stream can't take a call now. While anyone holds the
    /// device, the same one is returned, without allocating.
    fn device(&self) -> Result<Arc<dyn Device>, DeviceError>;

    /// The driver's name for the stream.
    fn handle(&self) -> StreamHandle;
}

/// The hidden half of [`DeviceMemory`].
///
/// # Safety
///
/// The range must stay allocated for as long as `self` is borrowed, and, for a
/// [`DeviceMemoryMut`], be writable while it is borrowed mutably. For an [`OwnedDeviceMemory`] it must
/// stay so, in the same place, until `self` is dropped.
pub unsafe trait RawMemory<B> {
    /// The first byte, and the length in bytes.
    fn range(&self) -> Result<(DevicePtr, usize), DeviceError>;
}
