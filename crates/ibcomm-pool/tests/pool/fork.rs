//! What a forked child can do to its parent's pool: nothing.

use std::panic::{self, AssertUnwindSafe};

use ibcomm_pool::PoolError;
use rustix::process::{Pid, WaitOptions, waitpid};

use crate::support::{Ledger, MIB, is_all};

unsafe extern "C" {
    fn fork() -> i32;
    safe fn _exit(status: i32) -> !;
}

/// Gives a copy of `value` to `work`, in a child, and returns the original.
fn in_child<T>(value: T, work: impl FnOnce(T)) -> T {
    // SAFETY: beside the pool, the child uses only the allocator, which survives a fork.
    let Some(child) = Pid::from_raw(unsafe { fork() }) else {
        _exit(panic::catch_unwind(AssertUnwindSafe(|| work(value))).is_err().into())
    };
    let (_, status) = waitpid(Some(child), WaitOptions::empty()).unwrap().unwrap();
    assert_eq!(status.exit_status(), Some(0));
    value
}

#[test]
fn a_child_that_writes_allocates_and_drops_leaves_its_parent_alone() {
    let (ledger, pool) = Ledger::with_pool(16 * MIB);
    let mut buffers = [100, 3 * MIB].map(|len| pool.alloc::<u8>(len).unwrap());
    buffers.iter_mut().for_each(|buffer| buffer.fill(7));
    let (pool, buffers) = in_child((pool, buffers), |(pool, mut buffers)| {
        assert!(buffers.iter().all(|buffer| is_all(buffer, 7)));
        buffers.iter_mut().for_each(|buffer| buffer.fill(8));
        let buffers = in_child(buffers, |buffers| assert!(is_all(&buffers[1], 8)));
        drop(buffers);
        assert!(matches!(pool.alloc::<u8>(1), Err(PoolError::Inherited)));
        assert!(matches!(pool.reserve(8 * MIB), Err(PoolError::Inherited)));
        drop(pool);
        assert_eq!(ledger.books().live.len(), 2, "the registrations are the parent's");
        assert!(is_all(&crate::support::pool(MIB).alloc(9).unwrap(), 0));
    });
    assert!(buffers.iter().all(|buffer| is_all(buffer, 7)));
    assert!(is_all(&pool.alloc(MIB).unwrap(), 0));
}
