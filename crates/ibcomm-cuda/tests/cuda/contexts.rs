//! Which context and GPU the library works in, and what it leaves current.

use std::ptr;
use std::sync::Arc;

use ibcomm_cuda::cust::memory::DeviceBuffer;
use ibcomm_cuda::cust::stream::{Stream, StreamFlags};
use ibcomm_cuda::cust::sys::CUcontext;
use ibcomm_cuda::{ExternalStream, Session};
use ibcomm_reduce::{DataType, Op};
use ibcomm_staging::internal::RawStream;

use crate::child;
use crate::rig::{Rig, add_bytes, assert_invalid, driver};

fn current() -> CUcontext {
    let mut context = ptr::null_mut();
    // SAFETY: it may be asked at any time.
    unsafe { driver!(cuCtxGetCurrent(&mut context)) };
    context
}

/// Runs `body` with a context current that is not the primary one.
fn in_another_context(body: impl FnOnce()) {
    let mut context = ptr::null_mut();
    // SAFETY: GPU 0 exists.
    unsafe { driver!(cuCtxCreate_v2(&mut context, 0, 0)) };
    body();
    // SAFETY: what `body` made in the context is gone.
    unsafe { driver!(cuCtxDestroy_v2(context)) };
}

#[test]
fn the_current_context_is_left_as_it_was() {
    let Some(rig) = Rig::new() else { return };
    let use_everything = || {
        let before = current();
        let session = Session::open(0).unwrap();
        let (memory, mut host) = (rig.device.allocate(8).unwrap(), rig.pinned(8));
        let (start, mut queue) = (memory.start(), rig.device.queue().unwrap());
        rig.device.prepare(DataType::U8, Op::Sum).unwrap();
        rig.write(start, &[21]);
        // SAFETY: the stream is live, and the ranges are left alone until the queue has drained.
        unsafe {
            queue.mark_on(session.stream().handle()).unwrap();
            add_bytes(&mut *queue, [start, start], start, 1).unwrap();
            queue.download(start, host.bytes.as_mut_ptr(), 1).unwrap();
        }
        queue.mark().and_then(|_| queue.reached()).and_then(|_| queue.drain()).unwrap();
        assert_eq!(host.bytes[0], 42);
        memory.export().unwrap();
        rig.device.check_memory(start, usize::MAX).unwrap_err();
        drop((queue, memory, host, session));
        assert_eq!(current(), before);
    };
    assert!(current().is_null());
    use_everything();
    in_another_context(use_everything);
    let _primary = rig.enter();
    use_everything();
}

#[test]
fn all_streams_of_the_primary_context_lead_to_one_device() {
    let Some(rig) = Rig::new() else { return };
    let _context = rig.enter();
    let stream = Stream::new(StreamFlags::DEFAULT, None).unwrap();
    let is_same = |stream: &dyn RawStream<_>| Arc::ptr_eq(&stream.device().unwrap(), &rig.device);
    assert!(is_same(&stream));
    // SAFETY: each is a live stream, or a name for a default one.
    let external = |ordinal, raw| unsafe { ExternalStream::from_raw(ordinal, raw) };
    for raw in [stream.as_inner().cast(), ptr::null_mut(), ptr::without_provenance_mut(1)] {
        assert!(is_same(&external(0, raw).unwrap()));
    }
    assert_invalid(external(0, ptr::without_provenance_mut(2)), "per-thread default stream");
    assert_invalid(external(1, stream.as_inner().cast()), "not on cuda:1");
}

#[test]
fn streams_and_memory_of_another_context_are_refused() {
    let Some(rig) = Rig::new() else { return };
    in_another_context(|| {
        let stream = Stream::new(StreamFlags::DEFAULT, None).unwrap();
        assert_invalid(stream.device(), "not in the primary context");
        // SAFETY: it is never read.
        let buffer = unsafe { DeviceBuffer::<u8>::uninitialized(1) }.unwrap();
        assert_invalid(rig.session.download(&buffer, &mut [0]), "not in the primary context");
    });
}

#[test]
fn local_ranks_take_turns_at_the_gpus_and_keep_to_their_own() {
    let Some(rig) = Rig::on_stand_in() else { return };
    child::check(&[("IBCOMM_STAND_IN_GPUS", "2")], || {
        let sessions = [2, 3].map(|rank| Session::open(rank).unwrap());
        assert_eq!(
            sessions.each_ref().map(Session::name),
            ["cuda:0 (Stand-in)", "cuda:1 (Stand-in)"]
        );
        let memory = sessions[1].alloc::<u8>(1).unwrap();
        assert_invalid(rig.session.download(&memory, &mut [0]), "are on cuda:1");
    });
}
