//! CUDA memory, on a GPU or against the stand-in for its driver.

use std::ffi::{CStr, c_char, c_void};
use std::sync::mpsc;

use ibcomm::cuda::cust::memory::{AsyncCopyDestination, DeviceBuffer, LockedBuffer};
use ibcomm::cuda::cust::prelude::{CopyDestination, Stream, StreamFlags};
use ibcomm::{Communicator, ErrorKind, Op};

use super::{Device, WORK_MEMORY};
use crate::harness::{Job, assert_fails};
use crate::matrix::{self, every_call};
use crate::memory::{Call, Memory};

super::test_device!(cuda);

// Not for OpenCL too: they stage alike, and compiling a kernel takes an emulated host minutes.
crate::failures::test_setup!(
    #[cfg(feature = "verbs")]
    only over_verbs,
    crate::verbs::setup(Session::of).filter(|_| Session::exists()),
    check_shrinking
);

impl super::Stall for Session {
    fn hold(&self) -> Box<dyn FnOnce() + Send> {
        use ibcomm::cuda::cust::sys;
        unsafe extern "C" fn wait(gate: *mut c_void) {
            // SAFETY: `hold` leaked this box, for this one call.
            let _ = unsafe { Box::<mpsc::Receiver<()>>::from_raw(gate.cast()) }.recv();
        }
        let _context = ibcomm::cuda::cust::quick_init().unwrap();
        let (key, gate) = mpsc::channel::<()>();
        let gate = Box::into_raw(Box::new(gate)).cast();
        // SAFETY: the stream is live, and the callback takes the box.
        let code = unsafe { sys::cuLaunchHostFunc(self.stream().as_inner(), Some(wait), gate) };
        assert_eq!(code, sys::CUresult::CUDA_SUCCESS);
        Box::new(move || drop(key))
    }

    fn closed_imports() -> Option<u64> {
        count(c"ipc_closes")
    }
}

/// One of the stand-in's counters, which a real driver does not have.
fn count(name: &CStr) -> Option<u64> {
    type Count = unsafe extern "C" fn(*const c_char) -> u64;
    // SAFETY: only the stand-in has this symbol, and gives it that type.
    unsafe {
        let symbol = libc::dlsym(libc::RTLD_DEFAULT, c"ibcomm_stand_in_count".as_ptr());
        std::mem::transmute::<*mut libc::c_void, Option<Count>>(symbol).map(|f| f(name.as_ptr()))
    }
}

fn has_stand_in() -> bool {
    count(c"pins")
        .or_else(|| {
            println!("skipped: it needs the stand-in for the CUDA driver");
            None
        })
        .is_some()
}

/// How many bytes of some large calls peers read straight from this rank's device.
fn lent_bytes(comm: &mut Communicator) -> u64 {
    let session = Session::of(comm.rank());
    matrix::allreduce::<f32>(comm, &session, Op::Sum, 300_001);
    comm.stats().device_lent_bytes
}

#[test]
fn ranks_on_one_host_read_each_others_memory() {
    if Session::exists() {
        Job::of(2).run(|comm| assert!(lent_bytes(comm) >= 4 * 300_000));
    }
}

#[test]
fn every_call_with_ipc_turned_off() {
    if Session::exists() {
        Job::of(2).set_on(1, "IBCOMM_GPU_IPC", "off").run_bare(|rank| {
            let none_lent = |comm: &Communicator| assert_eq!(comm.stats().device_lent_bytes, 0);
            every_call(&Session::of(rank), 5 << 20, none_lent);
        });
    }
}

#[test]
fn refused_ipc_falls_back_to_staging_with_a_warning() {
    if has_stand_in() {
        for refusal in ["IBCOMM_STAND_IN_NO_IPC_EXPORT", "IBCOMM_STAND_IN_NO_IPC_IMPORT"] {
            let logs = Job::of(2).set(refusal, 1).run(|comm| assert_eq!(lent_bytes(comm), 0));
            for log in logs.iter() {
                assert_eq!(log.matches("staged through host memory").count(), 1, "{log}");
            }
        }
    }
}

#[test]
fn ranks_on_gpus_of_their_own() {
    if has_stand_in() {
        let job = Job::of(3).set("IBCOMM_STAND_IN_GPUS", 3);
        job.run(|comm| assert_ne!(lent_bytes(comm), 0));
    }
}

#[test]
fn a_call_on_cust_buffers_follows_the_work_on_its_stream() {
    if !Session::exists() {
        return;
    }
    Job::of(2).run(|comm| {
        let _context = ibcomm::cuda::cust::quick_init().unwrap();
        let stream = Stream::new(StreamFlags::NON_BLOCKING, None).unwrap();
        let (zeros, len) = (LockedBuffer::new(&0_i32, 1 << 20).unwrap(), 1 << 20);
        let mut data = DeviceBuffer::from_slice(&zeros).unwrap();
        for round in 1..=4 {
            let values = LockedBuffer::new(&round, len).unwrap();
            for source in [&zeros; 12].into_iter().chain([&values]) {
                // SAFETY: the call below returns only after these copies.
                unsafe { data.async_copy_from(source, &stream) }.unwrap();
            }
            if round % 2 == 0 {
                comm.on(&stream).allreduce_in_place(&mut data, Op::Sum).unwrap();
            } else {
                data = comm
                    .on(&stream)
                    .start_allreduce_in_place(data, Op::Sum)
                    .unwrap()
                    .wait()
                    .unwrap();
            }
            let mut totals = vec![0; len];
            data.copy_to(&mut totals).unwrap();
            assert!(totals == vec![2 * round; len]);
        }
    });
}

#[test]
fn a_call_on_a_captured_stream_leaves_the_communicator_usable() {
    use ibcomm::cuda::cust::sys;
    if !Session::exists() {
        return;
    }
    Job::of(2).run(|comm| {
        let session = Session::of(comm.rank());
        let mut data = session.alloc::<i32>(1).unwrap();
        session.upload(&mut data, &[21]).unwrap();
        let mut call = || comm.on(session.stream()).allreduce_in_place(&mut data, Op::Sum);
        let (stream, done) = (session.stream().as_inner(), sys::CUresult::CUDA_SUCCESS);
        let mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL;
        // SAFETY: the stream is live.
        assert_eq!(unsafe { sys::cuStreamBeginCapture_v2(stream, mode) }, done);
        assert_fails(call(), ErrorKind::InvalidArgument, &["is being captured"]);
        // SAFETY: as above.
        assert_eq!(unsafe { sys::cuStreamEndCapture(stream, &mut std::ptr::null_mut()) }, done);
        call().unwrap();
        let mut total = [0];
        session.download(&data, &mut total).unwrap();
        assert_eq!(total, [42]);
    });
}

#[test]
fn a_warm_call_asks_the_driver_for_no_resource() {
    if !has_stand_in() {
        return;
    }
    for ipc in ["on", "off"] {
        Job::of(2).set("IBCOMM_GPU_IPC", ipc).set(WORK_MEMORY, "4M").run(|comm| {
            let session = Session::of(comm.rank());
            let mut data = session.alloc::<ibcomm::bf16>(1 << 20).unwrap();
            let mut call = |len| {
                let mut data = ViewMut::new(&mut data).unwrap().slice(..len).unwrap();
                comm.on(session.stream()).allreduce_in_place(&mut data, Op::Sum).unwrap();
                [c"allocations", c"pins", c"kernel_loads", c"streams", c"events", c"ipc_opens"]
                    .map(count)
            };
            call(1);
            assert_eq!(call(1), call(1 << 20));
            assert_eq!(count(c"device_synchronizations"), Some(0));
        });
    }
}

/// The stand-in ends a process that frees memory with work still queued, or still open in a peer.
#[test]
fn a_driver_error_at_any_point_fails_every_rank_cleanly() {
    if !has_stand_in() {
        return;
    }
    for failure in ["cuLaunchKernel:1", "cuLaunchKernel:5", "cuMemcpyDtoDAsync:4", "cuEventQuery:9"]
    {
        let job = Job::of(2).set(WORK_MEMORY, "2M").set_on(1, "IBCOMM_STAND_IN_FAIL", failure);
        job.run_bare(|rank| {
            let mut comm = Communicator::from_env().unwrap();
            let (session, ones) = (Session::of(0), vec![1; 1 << 18]);
            // How often one call asks the driver depends on timing, but it is at least once.
            let outcome = (0..10).try_for_each(|_| {
                let totals = session.apart(&mut comm, Call::Allreduce(Op::Sum), &ones)?;
                assert!(totals.iter().all(|&total| total == 2));
                Ok(())
            });
            let kind = if rank == 1 { ErrorKind::Device } else { ErrorKind::PeerFailed };
            assert_fails(outcome, kind, &[&failure[..failure.len() - 2]]);
        });
    }
}
