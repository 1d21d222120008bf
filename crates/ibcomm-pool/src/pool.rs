//! Growth, reuse and the bound.

use std::fmt;
use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use bytemuck::Pod;
use rustix::param::page_size;

use crate::fork::Origin;
use crate::free_list::FreeList;
use crate::mapping::create_file;
use crate::segment::Segment;
use crate::{Buffer, PoolError, Registrar};

/// Small buffers share segments of this size, and so share a registration.
const SMALLEST_SEGMENT: usize = 2 << 20;

/// Options for a [`Pool`].
#[derive(Default)]
#[must_use]
pub struct PoolBuilder {
    limit: Option<usize>,
    registrar: Option<Arc<dyn Registrar>>,
}

impl PoolBuilder {
    /// The most bytes that the pool may hold. The default is the machine's memory.
    pub fn limit(mut self, bytes: usize) -> Self {
        self.limit = Some(bytes);
        self
    }

    /// Registers all of the pool's memory with `registrar`.
    pub fn registrar(mut self, registrar: Arc<dyn Registrar>) -> Self {
        self.registrar = Some(registrar);
        self
    }

    /// Makes an empty pool.
    pub fn build(self) -> Result<Pool, PoolError> {
        let file =
            create_file("ibcomm-pool").map_err(|cause| PoolError::System { bytes: 0, cause })?;
        let machine = rustix::system::sysinfo();
        let memory = machine.totalram as usize * machine.mem_unit as usize;
        Ok(Pool(Arc::new(Shared {
            origin: Origin::here(),
            file: Arc::new(file),
            limit: self.limit.unwrap_or(memory).min(isize::MAX as usize),
            registrar: self.registrar,
            generation: AtomicU64::new(0),
            state: Mutex::new(State {
                arenas: Vec::new(),
                file_space: FreeList::new(usize::MAX),
                stats: PoolStats::default(),
            }),
        })))
    }
}

/// What a [`Pool`] holds and has done.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct PoolStats {
    /// Bytes taken from the system.
    pub held: usize,
    /// Bytes in live buffers, each rounded up to a page.
    pub in_use: usize,
    /// Segments registered so far.
    pub registrations: u64,
}

/// A handle to a pool. The memory lives until the last handle and [`Buffer`] are gone.
///
/// To a forked child it is empty, and refuses to grow.
#[derive(Clone)]
pub struct Pool(Arc<Shared>);

struct Shared {
    origin: Origin,
    file: Arc<OwnedFd>,
    limit: usize,
    registrar: Option<Arc<dyn Registrar>>,
    /// Changes whenever the set of segments does.
    generation: AtomicU64,
    state: Mutex<State>,
}

struct State {
    arenas: Vec<Arena>,
    file_space: FreeList,
    stats: PoolStats,
}

struct Arena {
    segment: Segment,
    free: FreeList,
    /// Bytes from here on were never handed out, so they are still zero.
    untouched_from: usize,
}

impl Pool {
    /// Starts a pool's options.
    pub fn builder() -> PoolBuilder {
        PoolBuilder::default()
    }

    /// Returns `len` zeroed elements that start on a page.
    pub fn alloc<T: Pod>(&self, len: usize) -> Result<Buffer<T>, PoolError> {
        if align_of::<T>() > page_size() {
            return Err(PoolError::Alignment(align_of::<T>()));
        }
        let mut state = self.state()?;
        let bytes = self.whole_pages(&state, len as u128 * size_of::<T>() as u128)?;
        let index = self.find_room(&mut state, bytes)?;
        state.stats.in_use += bytes;
        let arena = &mut state.arenas[index];
        let range = arena.free.take(bytes).expect("the arena was chosen for its room");
        let dirty = arena.untouched_from.clamp(range.start, range.end) - range.start;
        arena.untouched_from = arena.untouched_from.max(range.end);
        let (base, keys) = (arena.segment.mapping.start(), arena.segment.keys);
        drop(state);
        // SAFETY: the range is page-aligned, holds `len` elements, has just left the free list,
        // and is zero past `dirty`.
        Ok(unsafe { Buffer::new(self.clone(), base, keys, range, len, dirty) })
    }

    /// Grows the pool now, so that buffers of `bytes` in all need no growth later.
    pub fn reserve(&self, bytes: usize) -> Result<(), PoolError> {
        if bytes > 0 {
            let mut state = self.state()?;
            let bytes = self.whole_pages(&state, bytes as u128)?;
            self.find_room(&mut state, bytes)?;
        }
        Ok(())
    }

    /// What the pool holds now.
    pub fn stats(&self) -> PoolStats {
        self.state().map(|state| state.stats).unwrap_or_default()
    }

    /// The file that a peer on this host maps to read the pool.
    #[doc(hidden)]
    pub fn file(&self) -> BorrowedFd<'_> {
        self.0.file.as_fd()
    }

    #[inline]
    pub(crate) fn generation(&self) -> u64 {
        self.0.generation.load(Ordering::Acquire)
    }

    /// Describes every segment, with the generation that the description belongs to.
    pub(crate) fn describe<D>(&self, describe: impl Fn(&Segment) -> D) -> (u64, Vec<D>) {
        let Ok(state) = self.state() else { return (self.generation(), Vec::new()) };
        (self.generation(), state.arenas.iter().map(|arena| describe(&arena.segment)).collect())
    }

    pub(crate) fn give_back(&self, segment_address: usize, range: Range<usize>) {
        let Ok(mut state) = self.state() else { return };
        state.stats.in_use -= range.len();
        let mut arenas = state.arenas.iter_mut();
        if let Some(arena) = arenas.find(|arena| arena.segment.address() == segment_address) {
            arena.free.give_back(range);
        }
    }

    /// A forked child gets none: it is out of date, and may be locked by a thread that is not there.
    fn state(&self) -> Result<MutexGuard<'_, State>, PoolError> {
        match self.0.origin.is_an_ancestor() {
            true => Err(PoolError::Inherited),
            false => Ok(self.0.state.lock().unwrap_or_else(PoisonError::into_inner)),
        }
    }

    fn whole_pages(&self, state: &State, bytes: u128) -> Result<usize, PoolError> {
        let rounded = bytes.max(1).next_multiple_of(page_size() as u128);
        if rounded > self.0.limit as u128 {
            return Err(self.over_limit(state, bytes));
        }
        Ok(rounded as usize)
    }

    fn over_limit(&self, state: &State, requested: u128) -> PoolError {
        PoolError::Limit { requested, held: state.stats.held, limit: self.0.limit }
    }

    /// The arena that fits `bytes` most tightly, or a new one.
    fn find_room(&self, state: &mut State, bytes: usize) -> Result<usize, PoolError> {
        let rooms = state.arenas.iter().map(|arena| arena.free.largest()).enumerate();
        match rooms.filter(|&(_, room)| room >= bytes).min_by_key(|&(_, room)| room) {
            Some((index, _)) => Ok(index),
            // Refused before anything is released, so that warm memory stays warm.
            None if state.busy_bytes() + bytes > self.0.limit => {
                Err(self.over_limit(state, bytes as u128))
            }
            None => {
                // First, so that no locator trusts an address that is about to be unmapped.
                self.0.generation.fetch_add(1, Ordering::SeqCst);
                state.release_idle_segments();
                self.grow(state, bytes)?;
                Ok(state.arenas.len() - 1)
            }
        }
    }

    fn grow(&self, state: &mut State, bytes: usize) -> Result<(), PoolError> {
        let allowed = (self.0.limit - state.stats.held) / page_size() * page_size();
        let size = bytes.max(SMALLEST_SEGMENT.min(allowed));
        let place =
            state.file_space.take(size).ok_or_else(|| self.over_limit(state, bytes as u128))?;
        let segment = Segment::new(&self.0.file, place.start, size, self.0.registrar.as_deref())
            .inspect_err(|_| state.file_space.give_back(place))?;
        state.stats.held += size;
        state.stats.registrations += u64::from(segment.keys.is_some());
        let free = FreeList::new(size);
        state.arenas.push(Arena { segment, free, untouched_from: 0 });
        Ok(())
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        // The pages and the registrations are the parent's, so a forked child must end neither.
        if self.0.origin.is_an_ancestor() {
            std::mem::forget(self.0.clone());
        }
    }
}

impl Arena {
    fn is_idle(&self) -> bool {
        self.free.largest() == self.segment.mapping.size()
    }
}

impl State {
    /// The size of the segments that hold a live buffer.
    fn busy_bytes(&self) -> usize {
        let busy = self.arenas.iter().filter(|arena| !arena.is_idle());
        busy.map(|arena| arena.segment.mapping.size()).sum()
    }

    /// Called before growing: a segment that is wholly free has then proved too small.
    fn release_idle_segments(&mut self) {
        for Arena { segment, .. } in self.arenas.extract_if(.., |arena| arena.is_idle()) {
            self.stats.held -= segment.mapping.size();
            let start = segment.file_offset;
            self.file_space.give_back(start..start + segment.mapping.size());
        }
    }
}

impl fmt::Debug for Pool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Pool").field(&self.stats()).finish()
    }
}
