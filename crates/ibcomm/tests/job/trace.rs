//! What `IBCOMM_TRACE_FILE` writes. The program's tests merge it.

use std::collections::HashMap;
use std::path::Path;
use std::time::Duration;
use std::{env, fs, thread};

use ibcomm::{Communicator, ErrorKind, Op, bf16};
use rustix::process::{Resource, Rlimit, Signal, getrlimit, setrlimit};
use serde_json::{Value, json};

use crate::harness::{Job, assert_fails, await_signal, is_rank, raise, signal};
use crate::resources::live_bytes;

const VARIABLE: &str = "IBCOMM_TRACE_FILE";

struct Trace(Vec<Value>);

impl Trace {
    /// Nothing, if the file is being written at this moment.
    fn read(prefix: &str, place: impl std::fmt::Display) -> Option<Self> {
        serde_json::from_slice(&fs::read(format!("{prefix}.{place}.json")).ok()?).ok().map(Self)
    }

    /// Waits until a rank of this job has written enough.
    fn awaited(rank: usize, is_enough: impl Fn(&Self) -> bool) -> Self {
        loop {
            match Self::read(&env::var(VARIABLE).unwrap(), rank).filter(&is_enough) {
                Some(trace) => return trace,
                None => thread::sleep(Duration::from_millis(5)),
            }
        }
    }

    /// The arguments of the events that are, or begin, `name` in `category`.
    fn all(&self, category: &str, name: &str) -> Vec<&Value> {
        let is_it = |it: &&Value| it["cat"] == category && it["name"] == name && it["ph"] != "E";
        self.0.iter().filter(is_it).map(|event| &event["args"]).collect()
    }

    /// What the steps called `name` moved, in a collective or else in messages.
    fn bytes(&self, name: &str, call: Option<u64>) -> u64 {
        let steps = self.all("step", name).into_iter().filter(|it| it["call"].as_u64() == call);
        steps.map(|step| step["bytes"].as_u64().unwrap()).sum()
    }

    fn tracks(&self) -> Vec<&str> {
        let names = self.all("communicator", "thread_name");
        names.into_iter().map(|args| args["name"].as_str().unwrap()).collect()
    }

    /// Checks that slices nest on named tracks, as viewers need, and returns those left open.
    fn open_slices(&self) -> Vec<&Value> {
        let mut tracks = HashMap::<_, (Vec<&Value>, i64)>::new();
        for event in &self.0 {
            let nanoseconds = |key| (event[key].as_f64().unwrap_or(0.0) * 1e3).round() as i64;
            if event["name"] == "thread_name" {
                assert!(tracks.insert(&event["tid"], Default::default()).is_none(), "{event}");
            } else if event["ph"] != "M" {
                let (open, reached) = tracks.get_mut(&event["tid"]).unwrap();
                assert!(nanoseconds("ts") >= *reached, "{event} begins before {reached} ns");
                *reached = nanoseconds("ts") + nanoseconds("dur");
                match event["ph"].as_str().unwrap() {
                    "B" => open.push(event),
                    "E" => assert_eq!(open.pop().unwrap()["name"], event["name"]),
                    "X" if event["cat"] == "step" => assert!(nanoseconds("dur") > 0, "{event}"),
                    _ => {}
                }
            }
        }
        tracks.into_values().flat_map(|(open, _)| open).collect()
    }

    fn is_in(&self, name: &str) -> bool {
        self.open_slices().iter().any(|slice| slice["name"] == name)
    }
}

/// Runs a traced job, and then gives `check` the prefix and what the ranks printed.
fn traced(job: Job, body: impl FnOnce(usize), check: impl FnOnce(&str, Vec<String>)) {
    if is_rank() {
        job.run_bare(body);
        return;
    }
    let folder = tempfile::tempdir().unwrap();
    let prefix = format!("{}/a \"job\"", folder.path().display());
    check(&prefix, job.set(VARIABLE, &prefix).run_bare(body));
}

/// A trace in which everything has ended.
fn whole(prefix: &str, place: impl std::fmt::Display) -> Trace {
    let trace = Trace::read(prefix, place).unwrap();
    assert_eq!(trace.open_slices(), [&Value::Null; 0]);
    trace
}

#[test]
fn every_byte_of_a_collective_is_in_a_step() {
    // Blocks are cut at cache lines, and this gives three equal ones.
    const LEN: u64 = 3 << 13;
    for link in ["shm", "tcp"] {
        let job = Job::of(3).set("IBCOMM_TRANSPORT", link).set("IBCOMM_CHUNKSIZE", "16k");
        let body = |_| {
            let mut comm = Communicator::from_env().unwrap();
            let mut lent = comm.alloc::<f32>(LEN as usize).unwrap();
            comm.allreduce_in_place(&mut lent, Op::Sum).unwrap();
            comm.allreduce_in_place(&mut [bf16::ONE; LEN as usize], Op::Sum).unwrap();
            comm.allgather(&[1_u8; 10], &mut [0; 30]).unwrap();
            comm.broadcast(&mut [0], 3).unwrap_err();
            comm.start_allreduce_in_place(lent, Op::Max).unwrap().wait().unwrap();
            comm.close().unwrap();
        };
        traced(job.set("IBCOMM_ALGORITHM", "ring"), body, |prefix, _| {
            for rank in 0..3 {
                let trace = whole(prefix, rank);
                let header = &trace.0[0]["args"];
                assert_eq!([&header["version"], &header["rank"], &header["size"]], [1, rank, 3]);
                let first = json!({
                    "call": 1, "algorithm": "ring", "what": "allreduce(24576 f32, sum)",
                    "bytes": 4 * LEN, "memory": "host", "synchronizes": true,
                });
                assert_eq!(trace.all("collective", "allreduce")[0], &first);
                for call in [Some(1), Some(5)] {
                    let bytes = ["send", "reduce", "receive"].map(|name| trace.bytes(name, call));
                    assert_eq!(bytes, [4, 2, 2].map(|thirds| 4 * LEN / 3 * thirds));
                }
                // One of the four thirds is a partial result, which is twice as wide.
                assert_eq!(trace.bytes("send", Some(2)), 2 * LEN / 3 * 5);
                assert_eq!(trace.bytes("copy", Some(3)), 10);
                let send = trace.all("step", "send")[0];
                assert_eq!(send["peers"], json!([(rank + 1) % 3]));
                assert_eq!(send["algorithm"], "ring");
                assert_eq!(trace.all("communicator", "refused").len(), 1);
                assert_eq!(trace.all("collective", "close")[0]["call"], 6);
                assert_eq!(trace.0.last().unwrap()["name"], "end");
            }
        });
    }
}

#[test]
fn messages_that_overlap_have_tracks_of_their_own() {
    let body = |rank| {
        let mut comm = Communicator::from_env().unwrap();
        let letters = [(1, 10), (2, 100_000), (3, 200_000)];
        if rank == 1 {
            let start = |(tag, len)| comm.start_send_tagged(vec![1_u8; len], 2, tag).unwrap();
            let sends = letters.map(start);
            signal("posted");
            sends.into_iter().for_each(|send| drop(send.wait().unwrap()));
        } else if rank == 2 {
            await_signal("posted");
            for (tag, len) in letters.into_iter().rev() {
                comm.recv_tagged(&mut vec![0_u8; len], 1, tag).unwrap();
            }
        }
        comm.close().unwrap();
    };
    traced(Job::of(3), body, |prefix, _| {
        let [sender, receiver] = [1, 2].map(|rank| whole(prefix, rank));
        let last = json!({ "peer": 2, "tag": 3, "bytes": 200_000, "memory": "host" });
        assert_eq!(sender.all("message", "send")[2], &last);
        assert!(sender.tracks().contains(&"messages 2"));
        assert_eq!(sender.bytes("send", None), 300_010);
        assert_eq!(sender.all("step", "send")[0]["peers"], json!([2]));
        assert_eq!(receiver.all("message", "keep for later")[0]["peer"], 1);
        assert_eq!(receiver.bytes("receive", None), 300_020);
    });
}

#[test]
fn derived_communicators_share_a_file_and_others_get_their_own() {
    let body = |rank| {
        let mut comm = Communicator::from_env().unwrap();
        let mut reversed = comm.split(0, 1 - rank).unwrap();
        let beside = Communicator::from_env().unwrap();
        thread::scope(|scope| {
            scope.spawn(|| (0..20).for_each(|_| reversed.barrier().unwrap()));
            (0..20).for_each(|_| comm.barrier().unwrap());
        });
        let (shrunk, _) = comm.shrink().unwrap();
        for comm in [shrunk, reversed, beside] {
            comm.close().unwrap();
        }
        Communicator::from_env().unwrap().close().unwrap();
        Communicator::builder().trace_file("").build().unwrap().close().unwrap();
    };
    traced(Job::of(2), body, |prefix, _| {
        let ids = |place: String| -> Vec<Value> {
            let trace = whole(prefix, place);
            let communicators = trace.all("communicator", "ibcomm_communicator");
            communicators.into_iter().map(|args| args["id"].clone()).collect()
        };
        let [mut first, second] =
            [0, 1].map(|rank| ["", "-2", "-3"].map(|turn| ids(format!("{rank}{turn}"))).concat());
        assert_eq!(first, second);
        first.sort_by_key(Value::to_string);
        first.dedup();
        assert_eq!(first.len(), 5);
        let trace = whole(prefix, 0);
        assert_eq!(trace.all("collective", "barrier").len(), 40);
        assert!(trace.tracks().contains(&"communicator 1: to rank 0"), "{:?}", trace.tracks());
        assert_eq!(fs::read_dir(Path::new(prefix).parent().unwrap()).unwrap().count(), 6);
    });
}

#[test]
fn an_earlier_run_is_replaced_but_not_one_that_goes_on() {
    let body = |rank| {
        let path = format!("{}.{rank}.json", env::var(VARIABLE).unwrap());
        fs::write(&path, "earlier".repeat(10_000)).unwrap();
        let file = fs::File::open(path).unwrap();
        if rank == 1 {
            file.lock().unwrap();
        }
        Communicator::from_env().unwrap().close().unwrap();
    };
    traced(Job::of(2), body, |prefix, _| {
        for place in ["0", "1-2"] {
            assert_eq!(whole(prefix, place).all("collective", "close").len(), 1);
        }
        assert_eq!(fs::read(format!("{prefix}.1.json")).unwrap().len(), 70_000);
    });
}

#[test]
fn a_hang_is_written_while_it_lasts_and_a_failure_before_it_is_returned() {
    let body = |rank| {
        let mut comm = Communicator::from_env().unwrap();
        comm.barrier().unwrap();
        if rank == 1 {
            comm.barrier().unwrap();
            let is_it = |it: &&Value| it["name"] == "wait" && it["args"]["call"] == 3;
            let hung = Trace::awaited(0, |trace| trace.open_slices().iter().any(is_it));
            let wait = hung.open_slices().into_iter().find(is_it).unwrap();
            assert!(hung.is_in("allreduce") && hung.is_in("recv"));
            assert_eq!(wait["args"]["peers"], json!([1]));
            Trace::awaited(1, |it| {
                it.all("collective", "barrier").len() == 2 && !it.is_in("barrier")
            });
            raise(Signal::KILL);
        }
        comm.barrier().unwrap();
        let _receive = comm.start_recv(vec![0_u8], 1).unwrap();
        let error = comm.allreduce_in_place(&mut [1], Op::Sum).unwrap_err();
        let trace = whole(&env::var(VARIABLE).unwrap(), 0);
        let failure = trace.all("communicator", "failure")[0];
        assert_eq!((&failure["error"], &failure["rank"]), (&json!(error.to_string()), &json!(1)));
        let is_cut = |it: &&Value| it["ph"] == "E" && it["args"]["unfinished"] == true;
        assert_eq!(trace.0.iter().filter(is_cut).count(), 2);
        std::mem::forget(comm);
    };
    traced(Job::of(2).losing(1), body, |prefix, _| {
        assert_eq!(whole(prefix, 0).all("communicator", "failure").len(), 1);
        assert_eq!(whole(prefix, 1).all("collective", "barrier").len(), 2);
    });
}

#[test]
fn a_failure_between_calls_is_written_with_its_text_as_it_is() {
    const REASON: &str = "\"},\n]\\ \u{1} żółć";
    let body = |_| {
        let mut comm = Communicator::from_env().unwrap();
        comm.abort_handle().abort_because(REASON);
        let error = comm.barrier().unwrap_err().to_string();
        assert!(error.contains("żółć"), "{error}");
        let trace = whole(&env::var(VARIABLE).unwrap(), 0);
        assert_eq!(trace.all("communicator", "failure")[0]["error"], error);
    };
    traced(Job::of(1), body, |prefix, _| {
        assert_eq!(whole(prefix, 0).all("communicator", "failure")[0]["kind"], "Aborted");
    });
}

#[test]
fn a_prefix_that_cannot_be_written_fails_every_rank() {
    let body = |rank| {
        let prefix = env::var(VARIABLE).unwrap() + ["", "/no/such/folder"][rank];
        let built = Communicator::builder().trace_file(prefix).build();
        assert_fails(built, ErrorKind::InvalidArgument, &[VARIABLE, "no/such/folder.1.json"]);
    };
    traced(Job::of(2), body, |prefix, _| {
        let error = whole(prefix, 0).all("communicator", "failure")[0]["error"].to_string();
        assert!(error.contains("rank 1 could not start"), "{error}");
    });
}

#[test]
fn a_write_that_fails_is_one_warning_and_leaves_the_file_whole() {
    let body = |_| {
        let mut comm = Communicator::from_env().unwrap();
        let limit = Rlimit { current: Some(100_000), ..getrlimit(Resource::Fsize) };
        setrlimit(Resource::Fsize, limit).unwrap();
        (0..20_000).for_each(|_| comm.barrier().unwrap());
        comm.close().unwrap();
    };
    traced(Job::of(1), body, |prefix, logs| {
        assert_eq!(logs[0].matches(VARIABLE).count(), 1, "{}", logs[0]);
        assert_eq!(Trace::read(prefix, 0).unwrap().0[0]["name"], "ibcomm");
    });
}

#[test]
fn a_long_job_loses_no_event_and_keeps_few() {
    const CALLS: usize = 40_000;
    let body = |_| {
        let mut comm = Communicator::from_env().unwrap();
        let before = live_bytes();
        for _ in 0..CALLS {
            comm.barrier().unwrap();
            assert!(live_bytes() < before + (8 << 20));
        }
        comm.close().unwrap();
    };
    traced(Job::of(1), body, |prefix, _| {
        let text = fs::read_to_string(format!("{prefix}.0.json")).unwrap();
        assert_eq!(text.matches(r#""name":"barrier""#).count(), 2 * CALLS);
    });
}

#[test]
fn a_forked_child_leaves_the_trace_alone() {
    let body = |_| {
        let mut comm = Communicator::from_env().unwrap();
        comm.barrier().unwrap();
        let before = Trace::awaited(0, |it| it.0.last().is_some_and(|event| event["ph"] == "E"));
        // SAFETY: the child only uses the communicator, and ends without running any handler.
        unsafe {
            let (child, mut status) = (libc::fork(), -1);
            if child == 0 {
                let refused = (0..10_000).all(|_| comm.barrier().is_err());
                drop(comm);
                libc::_exit(i32::from(!refused));
            }
            assert_eq!((libc::waitpid(child, &mut status, 0), status), (child, 0));
        }
        assert_eq!(whole(&env::var(VARIABLE).unwrap(), 0).0, before.0);
        comm.close().unwrap();
    };
    traced(Job::of(1), body, |prefix, _| {
        assert_eq!(whole(prefix, 0).all("collective", "close")[0]["call"], 2);
    });
}

#[cfg(feature = "opencl")]
#[test]
fn calls_on_opencl_memory_have_the_same_steps() {
    use ibcomm::opencl::{Session, ViewMut};

    if !is_rank() && Session::open(0).map_err(|why| ibcomm_testing::skip("opencl", why)).is_err() {
        return;
    }
    let body = |rank| {
        let (mut comm, session) = (Communicator::from_env().unwrap(), Session::open(rank).unwrap());
        let mut data = session.alloc::<f32>(320_000).unwrap();
        let view = &mut ViewMut::new(&mut data).unwrap();
        comm.on(session.stream()).allreduce_in_place(view, Op::Sum).unwrap();
        comm.on(session.stream()).broadcast(view, 0).unwrap();
        comm.close().unwrap();
    };
    traced(Job::of(2).set("IBCOMM_ALGORITHM", "ring"), body, |prefix, _| {
        let trace = whole(prefix, 1);
        assert_eq!(trace.all("collective", "allreduce")[0]["memory"], "device");
        let bytes = ["send", "reduce", "receive"].map(|name| trace.bytes(name, Some(1)));
        assert_eq!(bytes, [1_280_000, 640_000, 640_000]);
        assert_eq!(trace.bytes("receive", Some(2)), 1_280_000);
    });
}
