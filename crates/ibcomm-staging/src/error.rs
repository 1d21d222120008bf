/// Why a device could not do its part.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum DeviceError {
    /// There is no such device. The text says what was looked for.
    #[error("no device: {0}")]
    NoDevice(String),
    /// The device has too little free memory.
    #[error("{device} is out of memory: {bytes} more bytes were needed")]
    OutOfMemory {
        /// The device's name.
        device: String,
        /// Bytes asked for.
        bytes: usize,
    },
    /// The memory or stream that was passed cannot be used, for the reason given.
    #[error("{0}")]
    InvalidArgument(String),
    /// The device or its driver cannot do this at all.
    #[error("{0}")]
    Unsupported(String),
    /// A driver call failed.
    #[error("{call} failed: {cause}")]
    Driver {
        /// The driver's function.
        call: &'static str,
        /// What it returned.
        cause: String,
    },
}
