//! Faults of the adapter, for this process alone.
//!
//! These functions have the names of libibverbs' own, so the linker puts them between the library
//! and the real ones. They pass every call on until a test asks for a fault.

use std::ffi::{CStr, c_int, c_void};
use std::mem;
use std::sync::{Mutex, MutexGuard};

/// `IBV_QPS_ERR` and `IBV_QP_STATE`. The state is the first field of `ibv_qp_attr`.
const ERROR_STATE: u32 = 6;
const STATE_MASK: c_int = 1;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Event {
    Stop,
    Destroy,
}

pub struct Driver {
    /// What the library has done to queue pairs.
    pub events: Vec<Event>,
    /// Whether a queue pair only claims to move to the error state, and so never flushes.
    pub never_flushes: bool,
    /// Which entries of a GID table can be read, if not all.
    pub readable_gids: Option<Vec<c_int>>,
    pairs: Vec<usize>,
}

pub fn driver() -> MutexGuard<'static, Driver> {
    static DRIVER: Mutex<Driver> = Mutex::new(Driver {
        events: Vec::new(),
        never_flushes: false,
        readable_gids: None,
        pairs: Vec::new(),
    });
    DRIVER.lock().unwrap()
}

type Object = *mut c_void;
type Modify = unsafe extern "C" fn(Object, *mut u32, c_int) -> c_int;

impl Driver {
    pub fn queue_pairs(&self) -> usize {
        self.pairs.len()
    }

    /// Moves every queue pair to the error state, behind the library's back. To their peers that is
    /// a cut network: no packet comes, and none is answered.
    pub fn fail_queue_pairs(&self) {
        // Larger than an `ibv_qp_attr`, and as aligned.
        let mut attributes = [0_u64; 64];
        let attributes = attributes.as_mut_ptr().cast::<u32>();
        for &pair in &self.pairs {
            // SAFETY: a pair leaves the list before it is destroyed, which takes this lock.
            let code = unsafe {
                attributes.write(ERROR_STATE);
                real::<Modify>(c"ibv_modify_qp")(pair as Object, attributes, STATE_MASK)
            };
            assert_eq!(code, 0);
        }
    }
}

/// # Safety
///
/// `F` must be the type of a pointer to that function.
unsafe fn real<F>(name: &CStr) -> F {
    // SAFETY: both names are C strings, and the caller vouches for the type.
    unsafe {
        let symbol = libc::dlvsym(libc::RTLD_NEXT, name.as_ptr(), c"IBVERBS_1.1".as_ptr());
        assert!(!symbol.is_null(), "libibverbs has no {name:?}");
        mem::transmute_copy(&symbol)
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_create_qp(domain: Object, wishes: Object) -> Object {
    type Create = unsafe extern "C" fn(Object, Object) -> Object;
    // Locked first, so that nothing changes `errno` afterwards.
    let mut driver = driver();
    // SAFETY: the caller's own call.
    let pair = unsafe { real::<Create>(c"ibv_create_qp")(domain, wishes) };
    driver.pairs.extend((!pair.is_null()).then_some(pair as usize));
    pair
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_modify_qp(pair: Object, attributes: *mut u32, mask: c_int) -> c_int {
    // SAFETY: the caller passes an `ibv_qp_attr`.
    if unsafe { attributes.read() } == ERROR_STATE {
        let mut driver = driver();
        driver.events.push(Event::Stop);
        if driver.never_flushes {
            return 0;
        }
    }
    // SAFETY: the caller's own call.
    unsafe { real::<Modify>(c"ibv_modify_qp")(pair, attributes, mask) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_destroy_qp(pair: Object) -> c_int {
    let mut driver = driver();
    driver.events.push(Event::Destroy);
    driver.pairs.retain(|&known| known != pair as usize);
    // SAFETY: the caller's own call.
    unsafe { real::<unsafe extern "C" fn(Object) -> c_int>(c"ibv_destroy_qp")(pair) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_query_gid(context: Object, port: u8, index: c_int, gid: Object) -> c_int {
    type Query = unsafe extern "C" fn(Object, u8, c_int, Object) -> c_int;
    if driver().readable_gids.as_ref().is_some_and(|readable| !readable.contains(&index)) {
        return libc::EINVAL;
    }
    // SAFETY: the caller's own call.
    unsafe { real::<Query>(c"ibv_query_gid")(context, port, index, gid) }
}
