//! The machine as loom sees it: rings so small that three messages wrap them.

use std::sync::Arc;
use std::sync::atomic::Ordering::AcqRel;
use std::{array, slice};

use loom::cell::UnsafeCell;
pub use loom::sync::atomic::{AtomicU32, AtomicU64, fence};
use loom::sync::{Condvar, Mutex};

use crate::layout::{Cell, Half};
use crate::ring::Ring;

pub const CELLS: u64 = 2;
pub const LINE: usize = 64;
const LINES: usize = 4;

/// Memory that is not atomic: loom fails any two accesses that are not ordered.
#[derive(Default)]
pub struct Plain<T>(UnsafeCell<T>);

// SAFETY: loom checks every access.
unsafe impl<T: Send> Sync for Plain<T> {}

impl<T: Clone> Plain<T> {
    pub fn get(&self) -> T {
        // SAFETY: loom runs one thread at a time.
        self.0.with(|value| unsafe { (*value).clone() })
    }

    pub fn set(&self, new: T) {
        // SAFETY: as above.
        self.0.with_mut(|value| unsafe { *value = new });
    }
}

/// All that one end writes.
struct Direction {
    half: Half,
    lines: [Plain<Vec<u8>>; LINES],
    /// Updating it orders the writer's light fences and the reader's first sleeps, and nothing else.
    clock: AtomicU32,
    stream: Mutex<Stream>,
    is_readable: Condvar,
}

#[derive(Default)]
struct Stream {
    is_rung: bool,
    is_closed: bool,
}

impl Direction {
    fn new() -> Self {
        let (status, device, consumed, cells) = Default::default();
        Self {
            half: Half { status, device, consumed, read_paces: Default::default(), cells },
            lines: array::from_fn(|_| Plain::default()),
            clock: AtomicU32::new(0),
            stream: Mutex::default(),
            is_readable: Condvar::new(),
        }
    }
}

pub fn pair() -> [Ring; 2] {
    let [there, back] = [(); 2].map(|()| Arc::new(Direction::new()));
    [(there.clone(), back.clone()), (back, there)].map(|(mine, theirs)| {
        let socket = Socket { mine: mine.clone(), theirs: theirs.clone() };
        let ring_bytes = LINES * LINE;
        Ring::new(Shared { mine, theirs, ring_bytes, slot_bytes: ring_bytes / 2 }, socket)
    })
}

pub struct Shared {
    mine: Arc<Direction>,
    theirs: Arc<Direction>,
    pub ring_bytes: usize,
    pub slot_bytes: usize,
}

impl Shared {
    pub(crate) fn mine(&self) -> &Half {
        &self.mine.half
    }

    pub(crate) fn theirs(&self) -> &Half {
        &self.theirs.half
    }

    pub unsafe fn fill_slot(&self, offset: usize, from: *const u8, len: usize) {
        // SAFETY: the caller vouches for the source.
        let lines = unsafe { slice::from_raw_parts(from, len) }.chunks(LINE);
        for (index, bytes) in lines.enumerate() {
            self.mine.lines[offset / LINE + index].set(bytes.to_vec());
        }
    }

    pub fn read_slot(&self, offset: usize, len: usize) -> Vec<u8> {
        let lines = &self.theirs.lines[offset / LINE..][..len.div_ceil(LINE)];
        lines.iter().flat_map(Plain::get).collect()
    }

    pub(crate) fn prepare_to_write(&self, _: &Cell) {}

    pub(crate) fn prepare_to_read(&self, _: &Cell) {}

    pub fn prepare_to_read_slot(&self, _offset: usize, _len: usize) {}

    pub fn light_fence(&self) {
        self.mine.clock.fetch_add(1, AcqRel);
    }

    /// Stands for `FIRST_SLEEP` running out.
    pub fn sleep_briefly(&self) {
        self.theirs.clock.fetch_add(1, AcqRel);
    }
}

pub struct Socket {
    mine: Arc<Direction>,
    theirs: Arc<Direction>,
}

impl Socket {
    pub fn ring(&self) {
        self.mine.stream.lock().unwrap().is_rung = true;
        self.mine.is_readable.notify_one();
    }

    pub fn listen(&self) -> bool {
        let mut stream = self.theirs.stream.lock().unwrap();
        stream.is_rung = false;
        stream.is_closed
    }

    pub fn hang_up(&self) {
        self.mine.stream.lock().unwrap().is_closed = true;
        self.mine.is_readable.notify_one();
    }

    /// A poll with no timeout, so that a lost wake-up is a deadlock.
    pub fn sleep(&self) {
        let mut stream = self.theirs.stream.lock().unwrap();
        while !stream.is_rung && !stream.is_closed {
            stream = self.theirs.is_readable.wait(stream).unwrap();
        }
    }
}
