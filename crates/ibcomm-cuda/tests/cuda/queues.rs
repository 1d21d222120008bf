//! Copies, marks, and the order of work between streams.

use std::ffi::c_void;
use std::ptr::{self, NonNull};
use std::sync::mpsc;
use std::time::{Duration, Instant};

use ibcomm_cuda::ExternalStream;
use ibcomm_cuda::cust::sys::CUstream;
use ibcomm_cuda::cust::sys::CUstreamCaptureMode_enum::CU_STREAM_CAPTURE_MODE_GLOBAL;
use ibcomm_reduce::{DataType, Op};
use ibcomm_staging::internal::{Mark, Queue, RawStream, StreamHandle};

use crate::rig::{Rig, add_bytes, assert_invalid, count, driver};

const PATIENCE: Duration = Duration::from_secs(20);

fn raw(stream: StreamHandle) -> CUstream {
    ptr::with_exposed_provenance_mut(stream.0)
}

/// Holds a stream's later work back until the result is dropped. A context must be current.
pub fn hold(stream: StreamHandle) -> mpsc::Sender<()> {
    unsafe extern "C" fn wait(gate: *mut c_void) {
        // SAFETY: `hold` leaked this box, for this one call.
        let gate = unsafe { Box::<mpsc::Receiver<()>>::from_raw(gate.cast()) };
        let _ = gate.recv_timeout(2 * PATIENCE);
    }
    let (key, gate) = mpsc::channel();
    let gate = Box::into_raw(Box::new(gate)).cast();
    // SAFETY: the stream is live, and the callback takes the box.
    unsafe { driver!(cuLaunchHostFunc(raw(stream), Some(wait), gate)) };
    key
}

fn poll_until(queue: &mut dyn Queue, mark: Mark) {
    let started = Instant::now();
    while queue.reached().unwrap() < mark {
        assert!(started.elapsed() < PATIENCE, "mark {mark} was never reached");
    }
}

/// Adds ones to themselves on the device, by every kind of work that a queue has.
fn round_trips(rig: &Rig) -> impl FnMut() {
    const LEN: usize = 100_000;
    rig.device.prepare(DataType::U8, Op::Sum).unwrap();
    let (memory, mut host) = (rig.device.allocate(2 * LEN).unwrap(), rig.pinned(LEN));
    let mut queue = rig.device.queue().unwrap();
    move || {
        // The closure must own the pin too.
        let _whole = &host;
        let (first, second) = (memory.start(), memory.start().advanced(LEN));
        host.bytes.fill(1);
        // SAFETY: each range holds `LEN` bytes, and is left alone until the mark is reached.
        unsafe {
            queue.upload(host.bytes.as_ptr(), first, LEN).unwrap();
            queue.copy(first, second, LEN).unwrap();
            add_bytes(&mut *queue, [first, second], first, LEN).unwrap();
            queue.download(first, host.bytes.as_mut_ptr(), LEN).unwrap();
        }
        let mark = queue.mark().unwrap();
        poll_until(&mut *queue, mark);
        assert!(host.bytes[..LEN] == [2; LEN] && host.bytes[LEN] == 1);
    }
}

#[test]
fn work_runs_in_order_through_pinned_pool_memory() {
    let Some(rig) = Rig::new() else { return };
    round_trips(&rig)();
}

#[test]
fn a_queue_does_not_wait_for_other_streams() {
    let Some(rig) = Rig::new() else { return };
    let (_context, mut round_trip) = (rig.enter(), round_trips(&rig));
    round_trip();
    let _held = hold(ExternalStream::default_of(0).unwrap().handle());
    round_trip();
}

#[test]
fn warm_work_makes_nothing_and_never_stops_the_device() {
    let Some(rig) = Rig::on_stand_in() else { return };
    let made = || {
        [c"allocations", c"pins", c"module_loads", c"kernel_loads", c"streams", c"events"]
            .map(count)
    };
    let mut round_trip = round_trips(&rig);
    let (before, launches) = (made(), count(c"launches"));
    for _ in 0..100 {
        rig.device.prepare(DataType::U8, Op::Sum).unwrap();
        round_trip();
    }
    assert_eq!((made(), count(c"launches")), (before, launches + 100));
    assert_eq!(count(c"device_synchronizations"), 0);
}

#[test]
fn a_mark_on_the_callers_stream_follows_its_work_and_holds_nothing_up() {
    let Some(rig) = Rig::new() else { return };
    let _context = rig.enter();
    let (memory, mut host) = (rig.device.allocate(4096).unwrap(), rig.pinned(4096));
    let mut queue = rig.device.queue().unwrap();
    let default = ExternalStream::default_of(0).unwrap().handle();
    for (value, theirs) in [(1, rig.session.stream().handle()), (2, default)] {
        let held = hold(theirs);
        // SAFETY: the stream is live, and the memory outlasts the work.
        let marks: Vec<_> = unsafe {
            driver!(cuMemsetD8Async(memory.start().offset, value, 4096, raw(theirs)));
            // More than the events that a queue starts with.
            (0..150).map(|_| queue.mark_on(theirs).unwrap()).collect()
        };
        assert!(marks.windows(2).all(|pair| pair[1] == pair[0] + 1));
        // SAFETY: the stream is live. This queue is drained and dropped at once.
        unsafe { rig.device.queue().unwrap().mark_on(theirs) }.unwrap();
        std::thread::sleep(Duration::from_millis(20));
        assert_eq!(queue.reached(), Ok(marks[0] - 1));
        drop(held);
        poll_until(&mut *queue, marks[0]);
        // SAFETY: both ranges are left alone until the queue has drained.
        unsafe { queue.download(memory.start(), host.bytes.as_mut_ptr(), 4096) }.unwrap();
        poll_until(&mut *queue, marks[149]);
        queue.drain().unwrap();
        assert!(host.bytes[..4096] == [value; 4096]);
    }
}

/// Nothing holds the caller's stream back here: the stand-in's own lateness must show the fault.
#[test]
fn the_stand_in_catches_a_removed_wait() {
    let Some(rig) = Rig::on_stand_in() else { return };
    let (_context, theirs) = (rig.enter(), rig.session.stream());
    let (memory, mut host) = (rig.device.allocate(1).unwrap(), rig.pinned(1));
    let mut queue = rig.device.queue().unwrap();
    let mut reads_stale = |value: u8, waits: bool| {
        // SAFETY: the stream is live, both ranges outlast the work, and the stand-in runs one piece
        // of work at a time.
        unsafe {
            driver!(cuMemsetD8Async(memory.start().offset, value, 1, raw(theirs.handle())));
            if waits {
                let mark = queue.mark_on(theirs.handle()).unwrap();
                poll_until(&mut *queue, mark);
            }
            queue.download(memory.start(), host.bytes.as_mut_ptr(), 1).unwrap();
        }
        queue.drain().unwrap();
        theirs.synchronize().unwrap();
        host.bytes[0] != value
    };
    assert!(!(0..=255).any(|value| reads_stale(value, true)));
    assert!((0..=255).any(|value| reads_stale(value, false)));
}

/// Runs `body` while the session's stream is captured, in PyTorch's mode. The capture must survive.
fn during_a_capture<T>(rig: &Rig, body: impl FnOnce() -> T) -> T {
    let (_context, theirs) = (rig.enter(), raw(rig.session.stream().handle()));
    // SAFETY: the stream is live.
    unsafe { driver!(cuStreamBeginCapture_v2(theirs, CU_STREAM_CAPTURE_MODE_GLOBAL)) };
    let outcome = body();
    // SAFETY: as above.
    unsafe { driver!(cuStreamEndCapture(theirs, &mut ptr::null_mut())) };
    outcome
}

#[test]
fn a_stream_that_is_being_captured_is_refused_before_a_call_begins() {
    let Some(rig) = Rig::new() else { return };
    let (theirs, default) = (rig.session.stream(), ExternalStream::default_of(0).unwrap());
    for refused in during_a_capture(&rig, || [theirs.device(), default.device()]) {
        assert_invalid(refused, "is being captured");
    }
    assert!(theirs.device().is_ok() && default.device().is_ok());
}

#[test]
fn queues_work_while_another_stream_is_captured() {
    let Some(rig) = Rig::new() else { return };
    let mut queue = rig.device.queue().unwrap();
    let outcome = during_a_capture(&rig, || {
        queue.mark().and_then(|_| queue.reached()).and_then(|_| queue.drain())
    });
    assert_eq!(outcome, Ok(()));

    let (_context, mut mode) = (rig.enter(), CU_STREAM_CAPTURE_MODE_GLOBAL);
    // SAFETY: it only swaps a setting of this thread's.
    unsafe { driver!(cuThreadExchangeStreamCaptureMode(&mut mode)) };
    assert_eq!(mode, CU_STREAM_CAPTURE_MODE_GLOBAL, "the thread's mode was left changed");
}

#[test]
fn two_pins_of_one_range_last_until_both_are_dropped() {
    let Some(rig) = Rig::new() else { return };
    let (memory, mut host) = (rig.device.allocate(1).unwrap(), rig.pinned(1));
    let mut queue = rig.device.queue().unwrap();
    rig.write(memory.start(), &[7]);
    // SAFETY: the pages outlast the pin, and the byte is read after the queue has drained.
    unsafe {
        let (len, start) = (host.bytes.len(), NonNull::from(&mut *host.bytes).cast());
        host.pin = rig.device.pin(start, len).unwrap();
        queue.download(memory.start(), start.as_ptr(), 1).unwrap();
    }
    queue.drain().unwrap();
    assert_eq!(host.bytes[0], 7);
}

#[test]
fn what_is_made_is_given_back() {
    let Some(rig) = Rig::on_stand_in() else { return };
    let held = || (count(c"allocations") - count(c"frees"), count(c"pins") - count(c"unpins"));
    let before = held();
    let round_trip = round_trips(&rig);
    assert_eq!(held(), (before.0 + 1, before.1 + 1));
    drop(round_trip);
    assert_eq!(held(), before);
}
