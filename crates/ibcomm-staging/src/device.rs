//! What the pipeline needs from a device.
//!
//! Every method may be called from any thread, leaves that thread's current context as it found
//! it, and never waits for work on a stream that ibcomm does not own.

use std::ptr::NonNull;

use ibcomm_reduce::{DataType, Op};

use crate::DeviceError;

/// The most sources that one kernel folds.
pub const MAX_SOURCES: usize = 8;

/// The driver's name for a caller's stream.
#[derive(Clone, Copy, Debug)]
pub struct StreamHandle(pub usize);

/// A byte of device memory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct DevicePtr {
    /// The driver's name for the allocation, or zero where addresses are flat.
    pub object: usize,
    /// The offset in it, or the address.
    pub offset: u64,
}

impl DevicePtr {
    /// The byte `bytes` further on.
    #[inline]
    #[must_use]
    pub fn advanced(self, bytes: usize) -> Self {
        Self { offset: self.offset + bytes as u64, ..self }
    }
}

/// Lets another process on this host read an [`Allocation`]. Opaque outside the device's crate.
pub type ExportHandle = [u8; 96];

/// Counts a queue's marks, from one.
pub type Mark = u64;

/// One input of a [`Fold`], aligned to its elements.
#[derive(Clone, Copy, Debug, Default)]
pub struct FoldSource {
    /// Its first element.
    pub start: DevicePtr,
    /// Whether it holds partial results, which for 16-bit floats are `f32`.
    pub partial: bool,
}

/// One kernel launch. It gives the same bits as the host's kernels.
#[derive(Clone, Copy, Debug)]
pub struct Fold<'a> {
    /// The call's element type.
    pub data_type: DataType,
    /// An operation that the type has.
    pub op: Op,
    /// One to [`MAX_SOURCES`] inputs, folded from the left.
    pub sources: &'a [FoldSource],
    /// The output. It may be exactly a source of the same width, and otherwise overlaps none.
    pub output: DevicePtr,
    /// For a final result, the number of ranks; `None` for a partial one.
    pub finish: Option<usize>,
    /// How many elements, at least one.
    pub count: usize,
}

/// One device, in one context.
pub trait Device: Send + Sync {
    /// A name for messages, such as `cuda:0 (NVIDIA H100)`.
    fn name(&self) -> &str;

    /// Refuses a caller's memory that this device cannot use. `len` is not zero.
    fn check_memory(&self, start: DevicePtr, len: usize) -> Result<(), DeviceError>;

    /// Refuses a type that this device cannot reduce to the same bits as the host, and readies
    /// the kernel, so that [`Queue::fold`] compiles and loads nothing.
    fn prepare(&self, data_type: DataType, op: Op) -> Result<(), DeviceError>;

    /// Allocates memory that belongs to the library, aligned to at least 256 bytes.
    fn allocate(&self, len: usize) -> Result<Box<dyn Allocation>, DeviceError>;

    /// Whether this kind of device can [`export`](Allocation::export) and import memory at all.
    fn can_share(&self) -> bool {
        false
    }

    /// Opens `len` bytes that another process exported. Dropping the result closes them.
    fn import(&self, handle: &ExportHandle, len: usize)
    -> Result<Box<dyn Allocation>, DeviceError>;

    /// Makes whole pages of host memory fast to copy, until the result is dropped.
    ///
    /// # Safety
    ///
    /// The pages must stay mapped until then.
    unsafe fn pin(&self, start: NonNull<u8>, len: usize) -> Result<Box<dyn Send>, DeviceError>;

    /// Makes a stream that waits for no other, the default stream included.
    fn queue(&self) -> Result<Box<dyn Queue>, DeviceError>;
}

/// Device memory that is freed, or closed, when dropped.
pub trait Allocation: Send + Sync {
    /// Its first byte.
    fn start(&self) -> DevicePtr;

    /// A handle for [`Device::import`], or why there is none.
    fn export(&self) -> Result<ExportHandle, DeviceError>;
}

/// A stream of the library's own. Work runs in order, later, and no method but
/// [`drain`](Self::drain) waits for it. Once warm, none allocates.
///
/// # Safety of the methods that take pointers
///
/// Each range is not empty, must be valid, and must stay so and be left alone by others (readers
/// of a source aside) until a later mark is reached or the queue is drained. Host memory is pinned.
#[expect(clippy::missing_safety_doc, reason = "stated once, on the trait")]
pub trait Queue: Send {
    /// Marks the end of the work that is now on the caller's live `stream`. Nothing on this queue
    /// waits for that work, and neither does [`drain`](Self::drain).
    unsafe fn mark_on(&mut self, stream: StreamHandle) -> Result<Mark, DeviceError>;

    /// Copies from the device to the host.
    unsafe fn download(
        &mut self,
        from: DevicePtr,
        to: *mut u8,
        len: usize,
    ) -> Result<(), DeviceError>;

    /// Copies from the host to the device.
    unsafe fn upload(
        &mut self,
        from: *const u8,
        to: DevicePtr,
        len: usize,
    ) -> Result<(), DeviceError>;

    /// Copies within the device, or from imported memory. The ranges do not overlap.
    unsafe fn copy(
        &mut self,
        from: DevicePtr,
        to: DevicePtr,
        len: usize,
    ) -> Result<(), DeviceError>;

    /// Launches a prepared reduction.
    unsafe fn fold(&mut self, fold: &Fold<'_>) -> Result<(), DeviceError>;

    /// Submits the work queued so far, and marks its end.
    fn mark(&mut self) -> Result<Mark, DeviceError>;

    /// The last mark that the device has passed, or zero.
    fn reached(&mut self) -> Result<Mark, DeviceError>;

    /// Waits until nothing on this queue touches memory any more, after an error too.
    fn drain(&mut self) -> Result<(), DeviceError>;
}

/// The bits to flip so that the extreme that `op` wants is the unsigned least. Flipping the sign bit
/// orders signed integers as unsigned ones; flipping all reverses the order.
pub fn key_flip(data_type: DataType, op: Op) -> u64 {
    let signed = matches!(data_type, DataType::I8 | DataType::I16 | DataType::I32 | DataType::I64);
    let flip = u64::from(signed) << (8 * data_type.size() - 1);
    if op == Op::Max { !flip } else { flip }
}
