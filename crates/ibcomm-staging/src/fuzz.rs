//! Entry points for fuzzers: a peer on this host that may offer and lend anything.

use std::ptr::NonNull;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, LazyLock};

use ibcomm_pool::Pool;
use ibcomm_reduce::{DataType, Op};
use ibcomm_transport::internal::fuzz::{Step, shm_pair, take};
use ibcomm_transport::internal::{Answer, Offer};
use ibcomm_transport::{Link, LinkError, Stamp};

use crate::DeviceError;
use crate::device::{Allocation, Device, DevicePtr, ExportHandle, Fold, Mark, Queue, StreamHandle};
use crate::stage::{Role, Stage, StageOptions};

const OFFER: u8 = 0;
const LEND: u8 = 1;
const NEGOTIATE: u8 = 2;
const BORROW: u8 = 3;
const FETCH: u8 = 4;

/// The handle that the driver opens, and where.
const HANDLE: ExportHandle = [0; 96];
const IMPORTED: DevicePtr = DevicePtr { object: 0, offset: 1 << 47 };

/// Offers of device memory, and loans from it. At most one offer is opened, neither a kernel nor a
/// copy is pointed outside it, and a fetch brings the bytes that were lent.
pub fn ipc(bytes: &[u8]) {
    static POOL: LazyLock<Pool> = LazyLock::new(|| Pool::builder().build().unwrap());
    let driver = Driver::default();
    let options = StageOptions { work_bytes: 0, streams: 1, ipc: true, keeps_chunk: false };
    let device = Arc::new(driver.clone());
    let stage =
        Stage::new::<Box<dyn std::error::Error>>(device, &POOL, Role::Receiving(1), options);
    let (mut ipc, [mut link, mut peer]) = (stage.unwrap().ipc, shm_pair(&[]));
    let outcome = Step::all(bytes).try_for_each(|step| {
        let mut lender = peer.device_loans().unwrap();
        let (len, word) = (step.len as usize, step.word as usize);
        match step.action % (FETCH + 1) {
            OFFER => lender.offer(&Offer { handle: [step.variant; 96], len: word }),
            LEND => drop(lender.lend(Stamp::default(), word, len)),
            NEGOTIATE => {
                ipc.negotiate(1, &mut link);
                assert_eq!(lender.answer() == Answer::Open, driver.open_len() > 0);
            }
            action => {
                let Some(incoming) = link.peek()? else { return Ok(()) };
                let start = ipc.incoming_loan(1, &mut link).expect("only loans were sent");
                driver.check_range(start, incoming.len);
                if action == BORROW {
                    let (mut loans, len) = (link.device_loans().unwrap(), len.min(incoming.len));
                    loans.borrow(len);
                    return loans.give_back(len);
                }
                let taken = take(&mut link, step.variant & 1 == 0, len % (1 << 17))?.unwrap();
                assert!(taken.iter().zip(start.offset..).all(|(&byte, at)| byte == content(at)));
            }
        }
        Ok(())
    });
    assert!(matches!(outcome, Ok(()) | Err(LinkError::Protocol(_))), "{outcome:?}");
    drop(link);
    assert_eq!(driver.open_len(), 0, "the link closes what was opened");
}

/// Valid inputs for [`ipc`].
pub fn ipc_seeds() -> Vec<Vec<u8>> {
    let step = Step::new;
    let seed = |(offered, offset, len)| {
        let open = [step(OFFER, 0, 0, offered), step(NEGOTIATE, 0, 0, 0)];
        let takes = [step(BORROW, 0, 8, 0), step(FETCH, 1, 66_000, 0), step(FETCH, 0, 5, 0)];
        Step::encode(open.iter().chain(&[step(LEND, 0, len, offset); 2]).chain(&takes))
    };
    [(64, 0, 64), (4096, 4000, 96), (1 << 20, 256, 70_000), (1 << 62, 1 << 61, 16)].map(seed).into()
}

fn content(address: u64) -> u8 {
    (address % 251) as u8
}

/// A device that takes an offer's length on trust, as real drivers do. It holds the open length.
#[derive(Clone, Default)]
struct Driver(Arc<AtomicUsize>);

impl Driver {
    fn open_len(&self) -> usize {
        self.0.load(Relaxed)
    }

    fn check_range(&self, start: DevicePtr, len: usize) {
        let end = IMPORTED.advanced(self.open_len()).offset;
        assert!(len > 0 && start.offset >= IMPORTED.offset && start.advanced(len).offset <= end);
    }
}

fn unsupported<T>() -> Result<T, DeviceError> {
    Err(DeviceError::Unsupported("this device only opens and downloads".into()))
}

impl Device for Driver {
    fn name(&self) -> &str {
        "fuzz"
    }

    fn check_memory(&self, _: DevicePtr, _: usize) -> Result<(), DeviceError> {
        unsupported()
    }

    fn prepare(&self, _: DataType, _: Op) -> Result<(), DeviceError> {
        unsupported()
    }

    fn allocate(&self, _: usize) -> Result<Box<dyn Allocation>, DeviceError> {
        Ok(Box::new(Memory(Self::default())))
    }

    fn can_share(&self) -> bool {
        true
    }

    fn import(
        &self,
        handle: &ExportHandle,
        len: usize,
    ) -> Result<Box<dyn Allocation>, DeviceError> {
        if *handle != HANDLE {
            return unsupported();
        }
        assert_eq!(self.0.swap(len, Relaxed), 0, "a second offer was opened");
        self.check_range(IMPORTED, len);
        Ok(Box::new(Memory(self.clone())))
    }

    unsafe fn pin(&self, _: NonNull<u8>, _: usize) -> Result<Box<dyn Send>, DeviceError> {
        Ok(Box::new(()))
    }

    fn queue(&self) -> Result<Box<dyn Queue>, DeviceError> {
        Ok(Box::new(self.clone()))
    }
}

struct Memory(Driver);

impl Allocation for Memory {
    fn start(&self) -> DevicePtr {
        IMPORTED
    }

    fn export(&self) -> Result<ExportHandle, DeviceError> {
        unsupported()
    }
}

impl Drop for Memory {
    fn drop(&mut self) {
        self.0.0.store(0, Relaxed);
    }
}

impl Queue for Driver {
    unsafe fn mark_on(&mut self, _: StreamHandle) -> Result<Mark, DeviceError> {
        unsupported()
    }

    unsafe fn download(
        &mut self,
        from: DevicePtr,
        to: *mut u8,
        len: usize,
    ) -> Result<(), DeviceError> {
        self.check_range(from, len);
        // SAFETY: the caller vouches for `to`.
        let bytes = unsafe { std::slice::from_raw_parts_mut(to, len) };
        bytes.iter_mut().zip(from.offset..).for_each(|(byte, at)| *byte = content(at));
        Ok(())
    }

    unsafe fn upload(&mut self, _: *const u8, _: DevicePtr, _: usize) -> Result<(), DeviceError> {
        unsupported()
    }

    unsafe fn copy(&mut self, _: DevicePtr, _: DevicePtr, _: usize) -> Result<(), DeviceError> {
        unsupported()
    }

    unsafe fn fold(&mut self, _: &Fold<'_>) -> Result<(), DeviceError> {
        unsupported()
    }

    fn mark(&mut self) -> Result<Mark, DeviceError> {
        unsupported()
    }

    fn reached(&mut self) -> Result<Mark, DeviceError> {
        Ok(0)
    }

    fn drain(&mut self) -> Result<(), DeviceError> {
        Ok(())
    }
}

#[test]
fn no_offer_or_loan_leads_outside_the_opened_memory() {
    ibcomm_transport::internal::fuzz::check(ipc, &ipc_seeds(), 600);
}
