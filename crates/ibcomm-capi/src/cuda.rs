//! Buffers on a GPU.

use std::ffi::c_int;

use ibcomm::internal::untyped::Arrays;
use ibcomm::{DataType, Result};

/// A stream as the caller named it. Each call looks it up, since its address may have been reused.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Stream {
    pub device: c_int,
    pub handle: usize,
}

impl Stream {
    /// # Safety
    ///
    /// The stream must be live, and the ranges stay allocated while the result is in use.
    #[cfg(feature = "cuda")]
    pub unsafe fn arrays(self, of: Option<DataType>, ranges: [*const [u8]; 2]) -> Result<Arrays> {
        use ibcomm::cuda::{ExternalStream, View};

        let device = crate::arguments::natural("device", self.device)?;
        let handle = std::ptr::with_exposed_provenance_mut(self.handle);
        // SAFETY: the same contract.
        unsafe {
            let stream = ExternalStream::from_raw(device, handle)?;
            let [input, output] = ranges.map(|it| View::<u8>::from_raw(it.addr() as u64, it.len()));
            Ok(Arrays::on_device(of, &stream, &input, &output))
        }
    }

    /// # Safety
    ///
    /// As in a CUDA build.
    #[cfg(not(feature = "cuda"))]
    pub unsafe fn arrays(self, _: Option<DataType>, _: [*const [u8]; 2]) -> Result<Arrays> {
        let why = "this libibcomm was built without CUDA; see `cargo xtask install --with cuda`";
        Err(ibcomm::internal::untyped::error(ibcomm::ErrorKind::Unsupported, why))
    }
}
