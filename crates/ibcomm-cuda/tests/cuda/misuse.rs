//! The stand-in ends a process for each misuse that its README lists.

use std::io::{self, BufRead, BufReader};
use std::process::{Output, Stdio};
use std::ptr;

use ibcomm_cuda::cust::sys;
use ibcomm_reduce::{DataType, Op};
use ibcomm_staging::internal::{Allocation, Queue, RawStream};

use crate::queues::hold;
use crate::rig::{Pinned, Rig, add_bytes, driver};
use crate::{child, ipc};

const LEN: usize = 2 << 20;

struct Parts {
    queue: Box<dyn Queue>,
    memory: Box<dyn Allocation>,
    host: Pinned,
}

#[track_caller]
fn assert_caught(output: &Output, words: &str) {
    let stderr = String::from_utf8_lossy(&output.stderr);
    assert!(stderr.contains("CUDA stand-in: ") && stderr.contains(words), "{words}: {stderr}");
    assert_eq!(output.status.code(), Some(99));
}

#[track_caller]
fn check(rig: &Rig, words: &str, misuse: impl FnOnce(Parts)) {
    let case = std::panic::Location::caller().to_string();
    let output = child::run(&case, &[], || {
        rig.device.prepare(DataType::U8, Op::Sum).unwrap();
        let (queue, memory) = (rig.device.queue().unwrap(), rig.device.allocate(LEN).unwrap());
        misuse(Parts { queue, memory, host: rig.pinned(1) });
    });
    output.inspect(|output| assert_caught(output, words));
}

#[test]
fn accesses_outside_device_memory_are_caught() {
    let Some(rig) = Rig::on_stand_in() else { return };
    // SAFETY: the stand-in ends the process before any of these touches memory.
    unsafe {
        check(&rig, "run past the end", |mut it| {
            let start = it.memory.start();
            it.queue.copy(start, start.advanced(LEN - 1), 2).unwrap();
        });
        check(&rig, "kernel: 0x", |mut it| {
            let start = it.memory.start();
            add_bytes(&mut *it.queue, [start, start.advanced(LEN)], start, 1).unwrap();
        });
        check(&rig, "ranges that overlap", |mut it| {
            it.queue.copy(it.memory.start(), it.memory.start().advanced(1), 2).unwrap();
        });
    }
}

#[test]
fn a_misaligned_access_is_caught() {
    let Some(rig) = Rig::on_stand_in() else { return };
    // The library refuses such a fold, so the kernel is launched by hand.
    check(&rig, "a misaligned access", |it| {
        let (_context, image) = (rig.enter(), [0xBA55_ED50_u64]);
        let (mut module, mut kernel, null) = (ptr::null_mut(), ptr::null_mut(), ptr::null_mut());
        // `FoldArguments`, with one element of one source.
        let mut arguments = [0; 15];
        (arguments[0], arguments[9], arguments[14]) = (it.memory.start().offset + 2, 1, 1);
        let mut parameters = [arguments.as_mut_ptr().cast()];
        // SAFETY: the stand-in reads only the image's first word, and ends the process at the load.
        unsafe {
            driver!(cuModuleLoadData(&mut module, image.as_ptr().cast()));
            driver!(cuModuleGetFunction(&mut kernel, module, c"ibcomm_fold_u32_sum".as_ptr()));
            let (parameters, extra) = (parameters.as_mut_ptr(), ptr::null_mut());
            driver!(cuLaunchKernel(kernel, 1, 1, 1, 1, 1, 1, 0, null, parameters, extra));
            driver!(cuCtxSynchronize());
        }
    });
}

#[test]
fn host_memory_that_is_not_pinned_is_caught() {
    let Some(rig) = Rig::on_stand_in() else { return };
    // SAFETY: the stand-in ends the process before any of these touches memory.
    unsafe {
        check(&rig, "that is not pinned", |mut it| {
            it.queue.upload([0].as_ptr(), it.memory.start(), 1).unwrap();
        });
        check(&rig, "only partly in one pinned range", |mut it| {
            let len = it.host.bytes.len() + 1;
            it.queue.upload(it.host.bytes.as_ptr(), it.memory.start(), len).unwrap();
        });
    }
}

#[test]
fn memory_that_goes_before_its_work_is_caught() {
    let Some(rig) = Rig::on_stand_in() else { return };
    let theirs = rig.session.stream();
    let queue_held_copy = |it: &Parts| {
        let (_context, held) = (rig.enter(), hold(theirs.handle()));
        let (to, from) = (it.memory.start().offset, it.host.bytes.as_ptr().cast());
        // SAFETY: the stream is live, and the stand-in ends the process before the copy runs.
        unsafe { driver!(cuMemcpyHtoDAsync_v2(to, from, 1, theirs.as_inner())) };
        held
    };
    check(&rig, "is not live device memory", |it| {
        let held = queue_held_copy(&it);
        drop((it.memory, held));
        theirs.synchronize().unwrap();
    });
    check(&rig, "unpinned before it ran", |it| {
        let held = queue_held_copy(&it);
        drop((it.host.pin, held));
        theirs.synchronize().unwrap();
    });
}

#[test]
fn a_missing_context_stream_or_event_is_caught() {
    let Some(rig) = Rig::on_stand_in() else { return };
    // SAFETY: the stand-in looks each handle up before it uses it.
    unsafe {
        check(&rig, "with no current context", |_| _ = sys::cuMemAlloc_v2(&mut 0, 1));
        check(&rig, "a stream that does not exist", |_| {
            let (_context, mut stream) = (rig.enter(), ptr::null_mut());
            driver!(cuStreamCreate(&mut stream, 0));
            driver!(cuStreamDestroy_v2(stream));
            sys::cuStreamQuery(stream);
        });
        check(&rig, "an event that does not exist", |_| {
            let (_context, mut event) = (rig.enter(), ptr::null_mut());
            driver!(cuEventCreate(&mut event, 0));
            driver!(cuEventDestroy_v2(event));
            sys::cuEventQuery(event);
        });
    }
}

#[test]
fn device_memory_faults_on_the_host() {
    use std::os::unix::process::ExitStatusExt;
    let Some(rig) = Rig::on_stand_in() else { return };
    let output = child::run("read", &[], || {
        let memory = rig.device.allocate(1).unwrap();
        // SAFETY: the read ends this child, which leaves no core file.
        unsafe {
            libc::prctl(libc::PR_SET_DUMPABLE, 0);
            ptr::with_exposed_provenance::<u8>(memory.start().offset as usize).read_volatile();
        }
    });
    assert_eq!(output.unwrap().status.signal(), Some(libc::SIGSEGV));
}

#[test]
fn a_write_to_imported_memory_is_caught() {
    let Some(rig) = Rig::on_stand_in() else { return };
    let own = rig.device.allocate(1).unwrap();
    if let Some(handle) = child::role() {
        let theirs = rig.device.import(&ipc::from_text(&handle), 1).unwrap();
        // SAFETY: the stand-in ends the process before it writes.
        unsafe { rig.device.queue().unwrap().copy(own.start(), theirs.start(), 1) }.unwrap();
        child::finish();
    }
    let output = child::command(&ipc::to_text(own.export().unwrap())).output().unwrap();
    assert_caught(&output, "a write to another process's memory");
}

#[test]
fn freeing_memory_that_a_peer_has_open_is_caught() {
    let Some(rig) = Rig::on_stand_in() else { return };
    if child::role().is_some() {
        let memory = rig.device.allocate(1).unwrap();
        eprintln!("{}", ipc::to_text(memory.export().unwrap()));
        io::read_to_string(io::stdin()).unwrap();
        drop(memory);
        child::finish();
    }
    let mut command = child::command("exporter");
    command.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::piped());
    let (mut exporter, mut handle) = (command.spawn().unwrap(), String::new());
    BufReader::new(exporter.stderr.as_mut().unwrap()).read_line(&mut handle).unwrap();
    let _open = rig.device.import(&ipc::from_text(&handle), 1).unwrap();
    assert_caught(&exporter.wait_with_output().unwrap(), "another process still has open");
}
