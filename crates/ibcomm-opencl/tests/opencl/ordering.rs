//! The library's queues: their marks, and those on the caller's queue.

use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use ibcomm_opencl::ExternalStream;
use ibcomm_opencl::opencl3::command_queue::CL_QUEUE_OUT_OF_ORDER_EXEC_MODE_ENABLE;
use ibcomm_opencl::opencl3::event::{CL_COMPLETE, Event, create_user_event, set_user_event_status};
use ibcomm_opencl::opencl3::memory::CL_MEM_READ_WRITE;
use ibcomm_staging::internal::{Mark, Queue, RawStream};

use crate::rig::{Application, assert_refused, device_of, session, start_of};

fn poll_until(queue: &mut dyn Queue, mark: Mark) {
    let started = Instant::now();
    while queue.reached().unwrap() < mark {
        assert!(started.elapsed() < Duration::from_secs(60), "mark {mark} was never reached");
        thread::yield_now();
    }
}

/// Holds commands back until it is dropped, so that a failed test does not hang.
struct Gate(Event);

impl Drop for Gate {
    fn drop(&mut self) {
        set_user_event_status(self.0.get(), CL_COMPLETE).unwrap();
    }
}

#[test]
fn a_mark_on_the_callers_queue_follows_its_work_and_holds_nothing_up() {
    let Some(application) = Application::new() else { return };
    for properties in [0, CL_QUEUE_OUT_OF_ORDER_EXEC_MODE_ENABLE] {
        let (theirs, idle) = (application.queue(properties), application.queue(properties));
        let [mut late, mut other] = [(); 2].map(|()| application.buffer(CL_MEM_READ_WRITE, 1));
        let device = device_of(&theirs);
        let mut found = [0_u8];
        let [mut notes, mut dropped, mut free] = [(); 3].map(|()| device.queue().unwrap());
        let gate = Gate(Event::new(create_user_event(application.context.get()).unwrap()));

        // SAFETY: the queue is live, and both ranges are one byte long.
        let mark = unsafe {
            theirs.enqueue_fill_buffer(&mut late, &[7_u8], 0, 1, &[gate.0.get()]).unwrap();
            // Out of order, the last command may end first.
            theirs.enqueue_fill_buffer(&mut other, &[8_u8], 0, 1, &[]).unwrap();
            dropped.mark_on(theirs.handle()).unwrap();
            notes.mark_on(theirs.handle()).unwrap()
        };
        drop(dropped);
        for _ in 0..50 {
            // SAFETY: the queue is live.
            let passed = unsafe { free.mark_on(idle.handle()) }.unwrap();
            poll_until(&mut *free, passed);
            assert_eq!(notes.reached().unwrap(), 0, "it overtook the caller's work");
        }

        drop(gate);
        poll_until(&mut *notes, mark);
        // SAFETY: both ranges are one byte long, and the queue is drained at once.
        unsafe { free.download(start_of(&late), found.as_mut_ptr(), 1) }.unwrap();
        free.drain().unwrap();
        assert_eq!(found, [7]);
    }
}

#[test]
fn marks_count_from_one_and_follow_the_copies_before_them() {
    let Some(session) = session() else { return };
    let device = device_of(session.stream());
    let (memory, mut queue) = (device.allocate(1024).unwrap(), device.queue().unwrap());
    assert_eq!((queue.reached().unwrap(), queue.mark().unwrap()), (0, 1));
    poll_until(&mut *queue, 1);

    let sent: Vec<_> = (1..=255).collect();
    let mut found = vec![0_u8; sent.len()];
    let (first, second) = (memory.start().advanced(1), memory.start().advanced(515));
    for (at, byte) in sent.iter().enumerate() {
        // SAFETY: each range is one byte, and none is touched until the last mark is reached.
        unsafe {
            queue.upload(byte, first.advanced(at), 1).unwrap();
            queue.copy(first.advanced(at), second.advanced(at), 1).unwrap();
            queue.download(second.advanced(at), found.as_mut_ptr().add(at), 1).unwrap();
        }
        assert_eq!(queue.mark().unwrap(), at as Mark + 2);
    }
    let last = queue.mark().unwrap();
    poll_until(&mut *queue, last);
    assert_eq!(found, sent);
    queue.drain().unwrap();
    assert_eq!(queue.reached().unwrap(), last);
}

#[test]
fn queues_of_one_context_share_a_device() {
    let Some((session, application)) = session().zip(Application::new()) else { return };
    let (first, second) = (application.queue(0), application.queue(0));
    // SAFETY: the queue outlives the stream.
    let external = unsafe { ExternalStream::from_raw(second.get()) }.unwrap();
    assert_eq!(external.handle().0, second.handle().0);
    assert!(Arc::ptr_eq(&device_of(&first), &device_of(&external)));
    assert!(!Arc::ptr_eq(&device_of(&first), &device_of(session.stream())));
    assert_eq!(device_of(&first).name(), session.name());

    // SAFETY: null is refused.
    assert_refused(unsafe { ExternalStream::from_raw(std::ptr::null_mut()) }, "null");
}

#[test]
fn a_device_outlives_the_callers_context() {
    let Some(application) = Application::new() else { return };
    let device = device_of(&application.queue(0));
    drop(application);
    let memory = device.allocate(16).unwrap();
    assert_eq!(device.check_memory(memory.start(), 16), Ok(()));
}
