//! Finding the devices that a [`Session`](crate::Session) chooses from.

use ibcomm_staging::DeviceError;
use opencl3::device::{CL_DEVICE_TYPE_ALL, CL_DEVICE_TYPE_GPU, Device};
use opencl3::error_codes::{CL_PLATFORM_NOT_FOUND_KHR, ClError, DLOPEN_RUNTIME_LOAD_FAILED};
use opencl3::platform::{Platform, get_platforms};

use crate::driver::failed;

/// The GPUs of all platforms or, where there is none, their other devices. Never empty.
pub(crate) fn devices() -> Result<Vec<Device>, DeviceError> {
    let platforms = platforms()?;
    let mut failure = None;
    for kind in [CL_DEVICE_TYPE_GPU, CL_DEVICE_TYPE_ALL] {
        let mut found = Vec::new();
        for platform in &platforms {
            // One broken driver must not hide the devices of the others.
            match platform.get_devices(kind) {
                Ok(ids) => found.extend(ids.into_iter().map(Device::new)),
                Err(code) => failure = Some(failed("clGetDeviceIDs")(code)),
            }
        }
        if !found.is_empty() {
            return Ok(found);
        }
    }
    let names: Vec<_> = platforms.iter().filter_map(|platform| platform.name().ok()).collect();
    let cause = failure.map(|failure| format!(": {failure}")).unwrap_or_default();
    let why = format!("the OpenCL platforms ({}) have no device{cause}", names.join(", "));
    Err(DeviceError::NoDevice(why))
}

fn platforms() -> Result<Vec<Platform>, DeviceError> {
    let why = match get_platforms() {
        Ok(platforms) if !platforms.is_empty() => return Ok(platforms),
        Ok(_) | Err(ClError(CL_PLATFORM_NOT_FOUND_KHR)) => {
            "the OpenCL loader found no platform; install the device's OpenCL driver, or PoCL for \
             the CPU (Debian: pocl-opencl-icd)"
        }
        Err(ClError(DLOPEN_RUNTIME_LOAD_FAILED)) => {
            "the OpenCL loader, libOpenCL.so.1, could not be opened; install it (Debian: \
             ocl-icd-libopencl1)"
        }
        Err(code) => return Err(failed("clGetPlatformIDs")(code)),
    };
    Err(DeviceError::NoDevice(why.into()))
}
