//! `ibcomm trace merge`, on the traces of real jobs, some of them edited.

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;
use std::{fs, thread};

use ibcomm::{Communicator, Launch, Op, Rendezvous, Token};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::{Ended, ibcomm};

const RANKS: usize = 3;

/// Where the program runs.
struct Folder(TempDir);

/// Which ranks have waited, each since it last cleared its flag.
type Waiting = [AtomicBool; RANKS];

impl Folder {
    fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    #[track_caller]
    fn run(&self, line: &str, code: i32) -> Ended {
        Ended::with(code, ibcomm(line).current_dir(self.0.path()).output().unwrap())
    }

    #[track_caller]
    fn fails(&self, line: &str, words: &str) -> String {
        let stderr = self.run(line, 1).stderr;
        assert_has(&stderr, &[words]);
        stderr
    }

    /// Runs a job on threads. Rank `n` writes `n.n.json`.
    fn job(&self, body: impl Fn(Communicator, &Waiting) + Sync) {
        let (token, waiting) = (Token::random().unwrap(), Arc::<Waiting>::default());
        thread::scope(|scope| {
            for rank in 0..RANKS {
                let launch = Launch::new(rank, RANKS).unwrap().with_token(token.clone());
                let (body, waiting, flags) = (&body, waiting.clone(), waiting.clone());
                scope.spawn(move || {
                    let builder = Communicator::builder().bootstrap(Rendezvous::new(launch));
                    let builder = builder.wait_hook(move || flags[rank].store(true, SeqCst));
                    body(
                        builder.trace_file(self.path(&rank.to_string())).build().unwrap(),
                        &waiting,
                    )
                });
            }
        });
    }

    fn read(&self, name: &str) -> Vec<Value> {
        serde_json::from_slice(&fs::read(self.path(name)).unwrap()).unwrap()
    }

    fn edit(&self, name: &str, change: impl FnOnce(&mut Vec<Value>)) {
        let mut events = self.read(name);
        change(&mut events);
        fs::write(self.path(name), Value::from(events).to_string()).unwrap();
    }

    /// Makes a rank's trace that of another host, whose clock runs at `rate` and whose wall clock
    /// is `ahead_ns`.
    fn move_away(&self, rank: usize, rate: f64, ahead_ns: u64) {
        self.edit(&format!("{rank}.{rank}.json"), |events| {
            let header = &mut events[0]["args"];
            (header["clock"], header["host"]) =
                (json!(rank.to_string()), json!(format!("far{rank}")));
            header["monotonic_ns"] = json!(rank);
            header["wall_ns"] = json!(header["wall_ns"].as_u64().unwrap() + ahead_ns);
            for event in events {
                for key in ["ts", "dur"] {
                    event.get_mut(key).into_iter().for_each(|it| *it = json!(number(it) * rate));
                }
            }
        });
    }

    /// Each call's beginnings and ends in a merged file, by number.
    fn calls(&self, name: &str) -> Vec<Vec<[f64; 2]>> {
        let (mut calls, mut open) = (Vec::new(), HashMap::new());
        for event in self.read(name).iter().filter(|event| event["cat"] == "collective") {
            let (track, time) = (event["pid"].as_u64(), number(&event["ts"]));
            assert!(time >= 0.0, "{event}");
            match open.remove(&track) {
                None => drop(open.insert(track, (number(&event["args"]["call"]) as usize, time))),
                Some((call, begin)) => {
                    calls.resize(calls.len().max(call), Vec::new());
                    calls[call - 1].push([begin, time]);
                }
            }
        }
        calls
    }
}

const MERGE: &str = "trace merge 0 1 2 -o out.json";

fn number(value: &Value) -> f64 {
    value.as_f64().unwrap()
}

#[track_caller]
fn assert_has(text: &str, words: &[&str]) {
    words.iter().for_each(|words| assert!(text.contains(words), "no {words:?} in:\n{text}"));
}

fn await_others(waiting: &Waiting) {
    while !waiting[..RANKS - 1].iter().all(|flag| flag.load(SeqCst)) {
        thread::sleep(Duration::from_millis(1));
    }
}

/// The last rank comes to each of ten calls at least 30 ms after the others.
fn job_with_a_straggler(folder: &Folder) {
    let ready = std::sync::Barrier::new(RANKS);
    folder.job(|mut comm, waiting| {
        let rank = comm.rank();
        let wait_turn = || {
            waiting[rank].store(false, SeqCst);
            ready.wait();
            if rank == RANKS - 1 {
                await_others(waiting);
                thread::sleep(Duration::from_millis(30));
            }
        };
        for _ in 0..9 {
            wait_turn();
            comm.allreduce_in_place(&mut [1], Op::Sum).unwrap();
        }
        wait_turn();
        comm.close().unwrap();
    });
}

/// The words of the table's first row.
fn latest(report: &str) -> Vec<&str> {
    let mut rows = report.lines().skip_while(|line| !line.contains("times last")).skip(1);
    rows.next().unwrap().split_whitespace().collect()
}

#[test]
fn a_straggler_is_named_whatever_the_clocks_say() {
    let folder = Folder::new();
    job_with_a_straggler(&folder);
    let Ended { stdout, stderr } = folder.run(MERGE, 0);
    assert_has(&stdout, &["3 of 3 ranks", "in 10 collectives"]);
    assert!(stderr.is_empty() && !stdout.contains("aligned") && !stdout.contains("never"));
    let (row, truth) = (latest(&stdout), folder.calls("out.json"));
    assert_eq!([row[0], row[2]], ["2", "10"], "{stdout}");
    let waited: f64 = truth.iter().map(|it| it[2][0] - it[0][0].min(it[1][0])).sum();
    assert!(waited >= 3e5);
    let shown = |rounding| format!("{:.1?}", Duration::from_secs_f64((waited + rounding) / 1e6));
    assert!([-0.1, 0.1].map(shown).contains(&row[3].to_owned()), "{waited} µs: {stdout}");

    // By their wall clocks, rank 1 would be the last by an hour.
    folder.move_away(1, 1.0003, 3_600_000_000_000);
    folder.move_away(2, 0.9998, 5_000_000_000);
    let stdout = folder.run(MERGE, 0).stdout;
    assert_has(&stdout, &["far1 (rank 1): aligned by 10 calls; its wall clock was +3"]);
    assert_eq!(latest(&stdout)[..2], ["2", "far2"], "{stdout}");
    let calls = folder.calls("out.json");
    assert_eq!(calls.len(), 10);
    for call in calls {
        assert!(call.iter().all(|[begin, _]| call.iter().all(|[_, end]| *begin <= end + 0.002)));
    }
}

#[test]
fn without_a_shared_call_the_wall_clock_decides() {
    let folder = Folder::new();
    folder.job(|comm, _| comm.close().unwrap());
    folder.run(MERGE, 0);
    let gap = |calls: Vec<Vec<[f64; 2]>>| calls[0][1][0] - calls[0][0][0];
    let before = gap(folder.calls("out.json"));
    let clocks = |rank| {
        let header = &folder.read(&format!("{rank}.{rank}.json"))[0]["args"];
        header["wall_ns"].as_i64().unwrap() - header["monotonic_ns"].as_i64().unwrap()
    };
    let between_readings = (clocks(1) - clocks(0)) as f64 / 1e3;
    folder.move_away(1, 1.0, 7_000_000);
    for rank in 0..RANKS {
        folder.edit(&format!("{rank}.{rank}.json"), |events| {
            let calls = events.iter_mut().filter_map(|it| it["args"].get_mut("synchronizes"));
            calls.for_each(|it| *it = json!(false));
        });
    }
    assert_has(&folder.run(MERGE, 0).stdout, &["far1 (rank 1): aligned by its wall clock"]);
    assert!((gap(folder.calls("out.json")) - before - between_readings - 7000.0).abs() < 0.01);
}

#[test]
fn a_hung_job_shows_who_never_arrived_and_so_does_its_failure() {
    let folder = Folder::new();
    let never =
        "never arrived at call 2, allreduce(1 i32, sum); its trace ends after call 1, barrier";
    folder.job(|mut comm, _| {
        comm.barrier().unwrap();
        if comm.rank() < 2 {
            return drop(comm.allreduce_in_place(&mut [1], Op::Sum).unwrap_err());
        }
        let is_shown = |report: String| {
            report.contains(never) && report.contains("ranks 0-1: still in call 2, allreduce")
        };
        let shown = (0..2000).any(|_| {
            thread::sleep(Duration::from_millis(20));
            is_shown(folder.run(MERGE, 0).stdout)
        });
        assert!(shown, "{:?}", folder.run(MERGE, 0));
        comm.abort_handle().abort_because("no more \u{1b}[2J data");
    });
    let stdout = folder.run(MERGE, 0).stdout;
    assert_has(&stdout, &["rank 2 (on ", never, " failed: ", "no more"]);
    assert!(!stdout.contains("still in") && !stdout.contains('\u{1b}'), "{stdout}");
}

const CHECK: &str = "IBCOMM_TRACE_FILE=job check ring 4 1 np --ranks";

#[test]
fn what_is_missing_or_cut_short_is_named_and_the_rest_merged() {
    let folder = Folder::new();
    folder.run(&format!("{CHECK} 5"), 0);
    let whole = fs::read(folder.path("job.1.json")).unwrap();
    fs::remove_file(folder.path("job.0.json")).unwrap();
    fs::write(folder.path("job.3.json"), "").unwrap();
    let damaged = [&fs::read(folder.path("job.2.json")).unwrap()[..1500], &[0; 100]].concat();
    fs::write(folder.path("job.2.json"), damaged).unwrap();
    fs::remove_file(folder.path("job.4.json")).unwrap();
    for len in (1100..whole.len() - 3).step_by(whole.len() / 6) {
        fs::write(folder.path("job.1.json"), &whole[..len]).unwrap();
        let Ended { stdout, stderr } = folder.run("trace merge job", 0);
        assert_has(&stdout, &["Wrote job.merged.json: 2 of 5 ranks"]);
        assert_has(
            &stderr,
            &["job.1.json is cut short", "job.2.json is damaged", "3.json: it is empty"],
        );
        assert_has(&stderr, &["no trace of ranks 0, 3-4, of 5"]);
        let lines = whole[..len].iter().filter(|&&byte| byte == b'\n').count();
        let merged = folder.read("job.merged.json");
        // All but the opening bracket, the header and the line that was cut.
        assert!(merged.iter().filter(|event| event["pid"] == 2).count() >= lines - 2);
    }
}

#[test]
fn a_start_that_failed_is_not_mixed_with_an_earlier_run() {
    let folder = Folder::new();
    folder.run(&format!("{CHECK} 2"), 0);
    // Rank 1 never starts this time, so its old file stays.
    let alone = "IBCOMM_RANK=0 IBCOMM_SIZE=2 IBCOMM_TIMEOUT=1s IBCOMM_TRACE_FILE=job";
    let token = folder.0.path().file_name().unwrap().display();
    folder.run(&format!("IBCOMM_TOKEN={token} {alone} check ring 4 1 np"), 6);
    let Ended { stdout, stderr } = folder.run("trace merge job", 0);
    assert_has(&stderr, &["leaving out job.0.json: it is of a later job, which did not start"]);
    assert_has(&stdout, &["1 of 2 ranks"]);
    let stdout = folder.run("trace merge job.0.json", 0).stdout;
    assert_has(&stdout, &["did not finish starting", "rank 1 did not arrive"]);

    // Had it begun first, it could be of the same job.
    folder.edit("job.0.json", |events| events[0]["args"]["monotonic_ns"] = json!(0));
    assert_has(&folder.run("trace merge job", 0).stdout, &["2 of 2 ranks"]);

    // On another host only the wall clock tells, and that may be a little off.
    let began = folder.read("job.1.json")[0]["args"]["wall_ns"].as_u64().unwrap();
    for (seconds, merged) in [(5, "2 of 2 ranks"), (3600, "1 of 2 ranks")] {
        folder.edit("job.0.json", |events| {
            events[0]["args"]["clock"] = json!("another");
            events[0]["args"]["wall_ns"] = json!(began + seconds * 1_000_000_000);
        });
        assert_has(&folder.run("trace merge job", 0).stdout, &[merged]);
    }
}

#[test]
fn files_that_do_not_belong_together_are_refused_by_name() {
    let folder = Folder::new();
    folder.fails("trace merge job", "none like job.0.json");
    folder.run(&format!("{CHECK} 3"), 0);
    folder.run(&format!("{CHECK} 2"), 0);
    let choice = folder.fails("trace merge job", "the files are of 2 jobs");
    assert_has(&choice, &["has 1 of 3 ranks here, as in job.2.json"]);
    let newest = choice.lines().last().unwrap().split_whitespace().nth(1).unwrap();
    assert_has(&folder.run(&format!("trace merge job --job {newest}"), 0).stdout, &["2 of 2"]);
    folder.fails("trace merge job --job 12", "no file is of job 12");

    let again = folder.run("trace merge job.0.json ./job.0.json job.1.json job.merged.json", 0);
    assert_has(&again.stderr, &["leaving out job.merged.json"]);
    folder.fails("trace merge job.merged.json", "no rank's trace");
    folder.fails("trace merge job.1.json -o job.0.json", "job.0.json is a rank's trace");
    folder.fails("trace merge job.1.json -o /dev/full", "cannot write /dev/full");
    fs::copy(folder.path("job.0.json"), folder.path("copy")).unwrap();
    folder.fails("trace merge job.0.json copy", "are both of rank 0");
    for text in ["notes", "[]", r#"{"traceEvents":[]}"#, r#"[{"ph":"M","name":"other"}]"#] {
        fs::write(folder.path("other"), text).unwrap();
        folder.fails("trace merge other", "other is not a trace");
    }
    folder.edit("copy", |events| events[0]["args"] = json!({ "version": 2 }));
    folder.fails("trace merge copy", "copy is in version 2 of the trace format");
}
