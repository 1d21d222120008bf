//! Calls that have been started.

use std::{mem, ptr};

use ibcomm::Request;

use crate::arguments::{invalid, null};
use crate::builder::outside_hooks;
use crate::result::{guard, ibcomm_result_t};

/// A call that goes on in the background, from one of the ibcomm_start_* functions. Until it has
/// ended, the call's buffers must stay valid, its input unchanged and its output untouched. Arrays
/// of counts are copied. Each request needs one ibcomm_wait, even after ibcomm_destroy.
///
/// Collectives run in the order in which they were started, blocking ones included.
pub struct ibcomm_request_t(Request<()>);

impl ibcomm_request_t {
    pub fn around(request: Request<()>) -> *mut Self {
        Box::into_raw(Box::new(Self(request)))
    }
}

/// Says whether the call has ended, well or not, so that ibcomm_wait would return at once.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibcomm_test(
    request: *const ibcomm_request_t,
    has_ended: *mut bool,
) -> ibcomm_result_t {
    guard(|| {
        let place = ptr::NonNull::new(has_ended).ok_or_else(|| null("has_ended"))?;
        // SAFETY: the crate's contract.
        unsafe { place.write(request.as_ref().ok_or_else(|| null("request"))?.0.test()) };
        Ok(())
    })
}

/// Waits for the call to end, and returns its result. Either way it frees the request, and sets
/// `*request` to NULL. Any thread may wait, even while another uses the communicator.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibcomm_wait(request: *mut *mut ibcomm_request_t) -> ibcomm_result_t {
    guard(|| {
        outside_hooks()?;
        // SAFETY: the crate's contract.
        let request = mem::take(unsafe { request.as_mut() }.ok_or_else(|| null("request"))?);
        if request.is_null() {
            return Err(invalid("`*request` is NULL: it did not start, or has been waited for"));
        }
        // SAFETY: it is a box from `around`, and the caller's pointer to it is gone.
        Ok(unsafe { Box::from_raw(request) }.0.wait()?)
    })
}
