//! Memory other than the caller's own on the host: the pool's, and a GPU's.

use std::collections::BTreeMap;
use std::ffi::{c_int, c_void};
use std::ptr;
use std::sync::Mutex;

use ibcomm::Buffer;

use crate::arguments::{invalid, place_for};
use crate::cuda::Stream;
use crate::handle::{ibcomm_communicator_t, lock};
use crate::result::{guard, guard_value, ibcomm_result_t};

/// The buffers that C holds, by address.
static BUFFERS: Mutex<BTreeMap<usize, Buffer<u8>>> = Mutex::new(BTreeMap::new());

/// Gives `bytes` zeroed bytes that start on a page, and that peers and network adapters can read
/// without a copy. Calls recognise any part of them by its address. They may outlive `comm`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibcomm_alloc(
    comm: *mut ibcomm_communicator_t,
    bytes: usize,
    buffer: *mut *mut c_void,
) -> ibcomm_result_t {
    guard(|| {
        // SAFETY: the crate's contract.
        let (place, handle) =
            unsafe { (place_for("buffer", buffer)?, ibcomm_communicator_t::at(comm)?) };
        // An empty one needs an address of its own too.
        let mut buffer = handle.with(|comm| comm.alloc::<u8>(bytes.max(1)))?;
        *place = buffer.as_mut_ptr().cast();
        lock(&BUFFERS).insert(place.addr(), buffer);
        Ok(())
    })
}

/// Gives back what ibcomm_alloc gave, from any thread. No call may be using it. NULL is ignored.
#[unsafe(no_mangle)]
pub extern "C" fn ibcomm_free(buffer: *mut c_void) -> ibcomm_result_t {
    guard(|| {
        let held = lock(&BUFFERS).remove(&buffer.addr());
        match held.is_some() || buffer.is_null() {
            true => Ok(()),
            false => Err(invalid(format_args!("{buffer:p} is not from ibcomm_alloc, or is freed"))),
        }
    })
}

/// The same communicator, for buffers on the GPU with the ordinal `device`. Pass it to any call in
/// place of `comm`. The call starts after the work that is already on `stream`, and ends when its
/// result is complete. Arrays of counts stay on the host.
///
/// `stream` is a cudaStream_t or CUstream of that GPU, or NULL for its default stream. It is checked
/// by each call, which in a build without CUDA returns IBCOMM_ERROR_UNSUPPORTED.
///
/// The result belongs to `comm`, and is destroyed with it. It is NULL only if `comm` is.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibcomm_on_cuda(
    comm: *mut ibcomm_communicator_t,
    device: c_int,
    stream: *mut c_void,
) -> *mut ibcomm_communicator_t {
    let stream = Stream { device, handle: stream.expose_provenance() };
    // SAFETY: the crate's contract.
    guard_value(ptr::null_mut(), || Ok(unsafe { ibcomm_communicator_t::at(comm) }?.on(stream)))
}
