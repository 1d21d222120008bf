//! Where an array's bytes lie.

use std::{fmt, ptr};

use ibcomm::DataType;
use ibcomm::internal::untyped::Arrays;

use crate::error::Result;

/// A CUDA stream, in DLPack's numbering.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Stream {
    pub gpu: usize,
    pub handle: usize,
}

impl Stream {
    /// The handle of the legacy default stream.
    pub const DEFAULT: usize = 1;
}

#[derive(Clone)]
pub struct Place {
    address: usize,
    bytes: usize,
    /// For device memory: the stream on which it is ready.
    stream: Option<Stream>,
    #[cfg(feature = "cuda")]
    opened: Option<ibcomm::cuda::ExternalStream<'static>>,
}

impl Place {
    pub const NOWHERE: Self = Self::on_host(0, 0);

    pub const fn on_host(address: usize, bytes: usize) -> Self {
        Self {
            address,
            bytes,
            stream: None,
            #[cfg(feature = "cuda")]
            opened: None,
        }
    }

    /// # Safety
    ///
    /// The stream must live until the call that this is for has been started.
    #[cfg(feature = "cuda")]
    pub unsafe fn on_device(address: usize, bytes: usize, stream: Stream) -> Result<Self> {
        let handle = ptr::with_exposed_provenance_mut(stream.handle);
        // SAFETY: the same contract, since a call uses its stream only as it starts.
        let opened = unsafe { ibcomm::cuda::ExternalStream::from_raw(stream.gpu, handle) };
        let opened = Some(opened.map_err(ibcomm::Error::from)?);
        Ok(Self { address, bytes, stream: Some(stream), opened })
    }

    /// # Safety
    ///
    /// As in a CUDA build.
    #[cfg(not(feature = "cuda"))]
    pub unsafe fn on_device(_: usize, _: usize, stream: Stream) -> Result<Self> {
        Err(crate::error::Failure::unsupported(format_args!(
            "an array is on cuda:{}, and this ibcomm was built without the cuda feature",
            stream.gpu
        )))
    }

    pub fn is_empty(&self) -> bool {
        self.bytes == 0
    }

    pub fn lies_within(&self, start: usize, bytes: usize) -> bool {
        let end = self.address.checked_sub(start).and_then(|offset| offset.checked_add(self.bytes));
        start != 0 && end.is_some_and(|end| end <= bytes)
    }

    pub fn stream(&self) -> Option<Stream> {
        self.stream
    }

    pub fn is_beside(&self, other: &Self) -> bool {
        self.stream == other.stream
    }

    /// Places that are not empty must lie beside each other.
    ///
    /// # Safety
    ///
    /// Their memory must stay allocated while the result is in use.
    #[inline]
    pub unsafe fn arrays(data_type: Option<DataType>, places: &[Self; 2]) -> Arrays {
        #[cfg(feature = "cuda")]
        if let Some(stream) = places.iter().find_map(|it| it.opened.as_ref()) {
            let [input, output] = places.each_ref().map(|place| {
                // SAFETY: the same contract.
                unsafe { ibcomm::cuda::View::<u8>::from_raw(place.address as u64, place.bytes) }
            });
            return Arrays::on_device(data_type, stream, &input, &output);
        }
        let [input, output] = places.each_ref().map(|place| {
            ptr::slice_from_raw_parts(ptr::with_exposed_provenance(place.address), place.bytes)
        });
        Arrays::on_host(data_type, input, output)
    }
}

impl fmt::Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.stream {
            Some(stream) => write!(f, "cuda:{}", stream.gpu),
            None => f.write_str("the host"),
        }
    }
}
