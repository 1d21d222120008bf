//! What this process holds.

use std::alloc::{GlobalAlloc, Layout, System};
use std::fs;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use anyhow::{Context, Result};

use crate::protocol::Usage;

/// The system's allocator, and the bytes that it has handed out.
struct Counting(AtomicUsize);

#[global_allocator]
static HEAP: Counting = Counting(AtomicUsize::new(0));

// SAFETY: it passes every request on unchanged.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        self.0.fetch_add(layout.size(), Relaxed);
        // SAFETY: the caller's promises are the ones needed.
        unsafe { System.alloc(layout) }
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        self.0.fetch_add(layout.size(), Relaxed);
        // SAFETY: as above.
        unsafe { System.alloc_zeroed(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        self.0.fetch_sub(layout.size(), Relaxed);
        // SAFETY: as above.
        unsafe { System.dealloc(pointer, layout) }
    }
}

pub fn measure(calls: u64) -> Result<Usage> {
    let heap_bytes = HEAP.0.load(Relaxed) as u64;
    let sizes = fs::read_to_string("/proc/self/statm")?;
    let pages: u64 = sizes.split(' ').nth(1).context("statm has no second field")?.parse()?;
    Ok(Usage {
        calls,
        resident_bytes: pages * rustix::param::page_size() as u64,
        heap_bytes,
        mappings: fs::read_to_string("/proc/self/maps")?.lines().count() as u64,
        descriptors: fs::read_dir("/proc/self/fd")?.count() as u64,
        threads: fs::read_dir("/proc/self/task")?.count() as u64,
    })
}
