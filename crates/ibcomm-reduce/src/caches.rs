//! The sizes of the CPU's caches, where the kernel tells them.

use std::fs;
use std::sync::LazyLock;

/// Each cache's level and bytes.
static CACHES: LazyLock<Vec<(usize, usize)>> = LazyLock::new(|| {
    let describe = |cache: fs::DirEntry| {
        let read = |name| fs::read_to_string(cache.path().join(name)).ok();
        let kibibytes: usize = read("size")?.trim().strip_suffix('K')?.parse().ok()?;
        Some((read("level")?.trim().parse().ok()?, kibibytes.checked_mul(1024)?))
    };
    let caches = fs::read_dir("/sys/devices/system/cpu/cpu0/cache");
    caches.into_iter().flatten().flatten().filter_map(describe).collect()
});

pub(crate) fn largest() -> Option<usize> {
    CACHES.iter().map(|&(_, bytes)| bytes).max()
}

/// The bytes of the second level, which is the largest that a core has to itself on most CPUs.
pub fn core_cache_bytes() -> Option<usize> {
    CACHES.iter().find(|&&(level, _)| level == 2).map(|&(_, bytes)| bytes)
}
