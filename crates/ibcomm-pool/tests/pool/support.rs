//! Sizes, and a registrar that keeps books.

use std::error::Error;
use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use ibcomm_pool::{Keys, MemoryKind, Pool, Region, Registrar, Registration};

pub const MIB: usize = 1 << 20;
/// What the pool grows by for small buffers.
pub const SEGMENT: usize = 2 * MIB;

pub fn page() -> usize {
    rustix::param::page_size()
}

pub fn pool(limit: usize) -> Pool {
    Pool::builder().limit(limit).build().unwrap()
}

pub fn addresses<T>(slice: &[T]) -> Range<usize> {
    slice.as_ptr().addr()..slice.as_ptr().addr() + size_of_val(slice)
}

/// Whether every byte is `value`, by one `memcmp`, which is quick in an unoptimised build too.
pub fn is_all(bytes: &[u8], value: u8) -> bool {
    bytes == vec![value; bytes.len()]
}

/// The memory that the system has given to the pool's file.
pub fn resident(pool: &Pool) -> usize {
    rustix::fs::fstat(pool.file()).unwrap().st_blocks as usize * 512
}

#[derive(Default)]
pub struct Books {
    pub calls: u32,
    pub refuses: bool,
    pub live: Vec<(Keys, Range<usize>)>,
}

#[derive(Clone, Default)]
pub struct Ledger(Arc<Mutex<Books>>);

impl Ledger {
    pub fn with_pool(limit: usize) -> (Ledger, Pool) {
        let ledger = Ledger::default();
        let pool =
            Pool::builder().limit(limit).registrar(Arc::new(ledger.clone())).build().unwrap();
        (ledger, pool)
    }

    pub fn books(&self) -> MutexGuard<'_, Books> {
        // A failed assertion poisons the lock, and dropping the pool then takes it again.
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// The keys of the live registration that holds all of `range`.
    pub fn keys_of(&self, range: Range<usize>) -> Keys {
        let books = self.books();
        let holder =
            books.live.iter().find(|(_, live)| live.start <= range.start && range.end <= live.end);
        holder.expect("the range is not registered").0
    }
}

impl Registrar for Ledger {
    unsafe fn register(
        &self,
        region: Region,
    ) -> Result<Box<dyn Registration>, Box<dyn Error + Send + Sync>> {
        let start = region.start.addr().get();
        assert_eq!((start % page(), region.len % page(), region.kind), (0, 0, MemoryKind::Host));
        let mut books = self.books();
        books.calls += 1;
        if books.refuses {
            return Err("raise the locked-memory limit".into());
        }
        let keys = Keys { local: books.calls, remote: !books.calls };
        books.live.push((keys, start..start + region.len));
        Ok(Box::new(Entry { ledger: self.clone(), keys, last_byte: start + region.len - 1 }))
    }
}

struct Entry {
    ledger: Ledger,
    keys: Keys,
    last_byte: usize,
}

impl Registration for Entry {
    fn keys(&self) -> Keys {
        self.keys
    }
}

impl Drop for Entry {
    fn drop(&mut self) {
        // SAFETY: the pool promises that the region is still mapped. If it is not, the test crashes.
        unsafe { (self.last_byte as *const u8).read_volatile() };
        self.ledger.books().live.retain(|(keys, _)| *keys != self.keys);
    }
}
