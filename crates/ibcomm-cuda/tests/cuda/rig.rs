//! A GPU to test on, and what the stand-in tells of its use.

use std::ffi::{CStr, c_char, c_void};
use std::ptr::NonNull;
use std::sync::{Arc, LazyLock, Mutex, MutexGuard, PoisonError};

use ibcomm_cuda::cust::context::Context;
use ibcomm_cuda::{DeviceError, Session, View, ViewMut, cust};
use ibcomm_pool::{Buffer, Pool};
use ibcomm_reduce::{DataType, Op};
use ibcomm_staging::internal::{Device, DevicePtr, Fold, FoldSource, Queue, RawStream};

/// Calls the driver directly, and expects success.
macro_rules! driver {
    ($function:ident($($argument:expr),*)) => {{
        use ibcomm_cuda::cust::sys;
        assert_eq!(sys::$function($($argument),*), sys::CUresult::CUDA_SUCCESS, stringify!($function))
    }};
}
pub(crate) use driver;

/// GPU 0, for one test at a time: counters are the process's, and a free on a real GPU would wait
/// for a stream that another test is holding back.
pub struct Rig {
    pub session: &'static Session,
    pub device: Arc<dyn Device>,
    _turn: MutexGuard<'static, ()>,
}

impl Rig {
    pub fn new() -> Option<Self> {
        static SESSION: LazyLock<Result<Session, DeviceError>> = LazyLock::new(|| Session::open(0));
        static TURN: Mutex<()> = Mutex::new(());
        let session = match &*SESSION {
            Err(absent @ DeviceError::NoDevice(_)) => {
                ibcomm_testing::skip("cuda", absent);
                return None;
            }
            other => other.as_ref().unwrap(),
        };
        let _turn = TURN.lock().unwrap_or_else(PoisonError::into_inner);
        Some(Self { session, device: session.stream().device().unwrap(), _turn })
    }

    pub fn on_stand_in() -> Option<Self> {
        if is_stand_in() { Self::new() } else { skip("it needs the stand-in driver") }
    }

    pub fn on_real_gpu() -> Option<Self> {
        if is_stand_in() { skip("it needs a real GPU") } else { Self::new() }
    }

    /// Makes the GPU's primary context current, for calls that bypass the library.
    pub fn enter(&self) -> Context {
        cust::quick_init().unwrap()
    }

    pub fn write(&self, to: DevicePtr, bytes: &[u8]) {
        // SAFETY: the session refuses a range that is not allocated.
        let mut view = unsafe { ViewMut::from_raw(to.offset, bytes.len()) };
        self.session.upload(&mut view, bytes).unwrap();
    }

    pub fn read(&self, from: DevicePtr, len: usize) -> Vec<u8> {
        let mut bytes = vec![0; len];
        // SAFETY: as in `write`.
        self.session.download(&unsafe { View::from_raw(from.offset, len) }, &mut bytes).unwrap();
        bytes
    }

    /// At least `len` bytes of a pool's memory, as staging uses it.
    pub fn pinned(&self, len: usize) -> Pinned {
        let pool = Pool::builder().build().unwrap();
        let mut bytes = pool.alloc::<u8>(len.next_multiple_of(64 << 10)).unwrap();
        // SAFETY: the buffer is whole pages, and is dropped after the pin.
        let pin = unsafe { self.device.pin(NonNull::from(&mut *bytes).cast(), bytes.len()) };
        Pinned { pin: pin.unwrap(), bytes }
    }
}

pub struct Pinned {
    pub pin: Box<dyn Send>,
    pub bytes: Buffer<u8>,
}

/// Queues a sum of bytes, whose kernel must have been prepared.
///
/// # Safety
///
/// As for [`Queue::fold`].
pub unsafe fn add_bytes(
    queue: &mut dyn Queue,
    sources: [DevicePtr; 2],
    output: DevicePtr,
    count: usize,
) -> Result<(), DeviceError> {
    let sources = &sources.map(|start| FoldSource { start, partial: false });
    let (data_type, op) = (DataType::U8, Op::Sum);
    // SAFETY: the contracts are the same.
    unsafe { queue.fold(&Fold { data_type, op, sources, output, finish: Some(2), count }) }
}

#[track_caller]
pub fn assert_invalid<T>(result: Result<T, DeviceError>, words: &str) {
    match result.err() {
        Some(DeviceError::InvalidArgument(why)) if why.contains(words) => {}
        other => panic!("expected an invalid argument with `{words}`, and got {other:?}"),
    }
}

/// One of the stand-in's counters.
pub fn count(name: &CStr) -> u64 {
    type Counter = unsafe extern "C" fn(*const c_char) -> u64;
    // SAFETY: that is the type of the stand-in's function.
    unsafe { std::mem::transmute::<NonNull<c_void>, Counter>(counter().unwrap())(name.as_ptr()) }
}

fn is_stand_in() -> bool {
    counter().is_some()
}

fn counter() -> Option<NonNull<c_void>> {
    // SAFETY: the name is a C string.
    NonNull::new(unsafe { libc::dlsym(libc::RTLD_DEFAULT, c"ibcomm_stand_in_count".as_ptr()) })
}

fn skip<T>(why: impl std::fmt::Display) -> Option<T> {
    println!("skipped: {why}");
    None
}
