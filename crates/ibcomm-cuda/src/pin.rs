//! Page-locked host memory.
//!
//! The driver registers a page once in a process, for all GPUs. So two pins of the same range, as
//! when two communicators or two GPUs stage through one pool, share one registration.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::ffi::c_void;
use std::ptr::NonNull;
use std::sync::{Arc, Mutex};

use ibcomm_staging::DeviceError;

use crate::context::Context;
use crate::driver::{Handle, call, sys};
use crate::gpu::lock;

/// By address and length. An entry goes with its last pin, while its pages are still mapped.
static REGISTERED: Mutex<BTreeMap<(usize, usize), Registration>> = Mutex::new(BTreeMap::new());

struct Registration {
    pins: usize,
    start: Handle<*mut c_void>,
    context: Arc<Context>,
}

pub(crate) struct Pin {
    range: (usize, usize),
}

impl Pin {
    /// # Safety
    ///
    /// The pages must stay mapped until the result is dropped.
    pub(crate) unsafe fn new(
        context: &Arc<Context>,
        start: NonNull<u8>,
        len: usize,
    ) -> Result<Self, DeviceError> {
        let (range, start) = ((start.addr().get(), len), start.as_ptr().cast());
        match lock(&REGISTERED).entry(range) {
            Entry::Occupied(mut known) => known.get_mut().pins += 1,
            Entry::Vacant(unknown) => {
                let _entered = context.enter()?;
                // SAFETY: the caller vouches for the pages.
                unsafe {
                    call!(cuMemHostRegister_v2(start, len, sys::CU_MEMHOSTREGISTER_PORTABLE))
                }?;
                let context = context.clone();
                unknown.insert(Registration { pins: 1, start: Handle(start), context });
            }
        }
        Ok(Self { range })
    }
}

impl Drop for Pin {
    fn drop(&mut self) {
        let mut registered = lock(&REGISTERED);
        let Entry::Occupied(mut entry) = registered.entry(self.range) else { return };
        entry.get_mut().pins -= 1;
        if entry.get().pins == 0 {
            let Registration { start, context, .. } = entry.remove();
            // SAFETY: `new` registered this address.
            context.release(|| unsafe { call!(cuMemHostUnregister(start.0)) });
        }
    }
}
