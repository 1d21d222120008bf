use std::collections::HashSet;
use std::io::{BufRead, BufReader, Read, Write};
use std::process::{Child, ChildStdout, Command, Stdio};

use rustix::process::{Pid, Signal, kill_process};
use rustix::thread::sched_getaffinity;

use crate::{Ended, fails, ibcomm};

fn shell(options: &str, script: &str) -> Command {
    let mut command = ibcomm(&format!("run {options} sh -c"));
    command.arg(script);
    command
}

/// The lines that a job prints, sorted. It must end with `code`.
#[track_caller]
fn lines(code: i32, command: &mut Command) -> Vec<String> {
    let stdout = Ended::with(code, command.output().unwrap()).stdout;
    let mut lines: Vec<_> = stdout.lines().map(str::to_owned).collect();
    lines.sort();
    lines
}

/// Starts two ranks, and waits for a line from each.
fn start(script: &str) -> (Child, BufReader<ChildStdout>) {
    let mut job =
        shell("-n 2", script).stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
    let mut stdout = BufReader::new(job.stdout.take().unwrap());
    assert_eq!(stdout.by_ref().lines().take(2).count(), 2);
    (job, stdout)
}

/// The rest of the output, which ends only when every process of the job has.
fn rest(mut stdout: BufReader<ChildStdout>) -> String {
    let mut text = String::new();
    stdout.read_to_string(&mut text).unwrap();
    text
}

/// A grandchild in a session of its own, which speaks up if it is left behind.
const STRAY: &str = "setsid sh -c 'sleep 60; echo left behind' &";

#[test]
fn ranks_get_their_place_and_a_fresh_token() {
    let script = "echo $IBCOMM_RANK/$IBCOMM_SIZE/${IBCOMM_ROOT-unset}";
    let places = lines(0, shell("-n 3", script).env("IBCOMM_ROOT", "localhost:1"));
    assert_eq!(places, ["0/3/unset", "1/3/unset", "2/3/unset"]);

    let tokens = || lines(0, shell("--ranks 2", "echo $IBCOMM_TOKEN").env("IBCOMM_TOKEN", "old"));
    let (first, second) = (tokens(), tokens());
    assert!(first[0] == first[1] && first[0] != second[0] && first[0].len() == 32, "{first:?}");
}

#[test]
fn with_keep_going_the_others_outlast_a_failure() {
    // Without the flag, rank 0 would be ended after two seconds.
    let script =
        "case $IBCOMM_RANK in 0) sleep 2.5; echo done;; 1) kill -9 $$;; 2) kill -STOP $$;; esac";
    let ended = Ended::with(0, shell("-n 3 --keep-going", script).output().unwrap());
    assert!(ended.stdout == "done\n" && ended.stderr.contains("rank 1 failed"), "{ended:?}");
    assert!(lines(3, &mut shell("-n 2 --keep-going", "exit $((6 - 3 * IBCOMM_RANK))")).is_empty());
    let script = "[ $IBCOMM_RANK = 0 ] && kill -STOP $$; exit 6";
    // The launcher kills rank 0, and must not blame it, however soon it dies.
    for _ in 0..20 {
        assert!(lines(6, &mut shell("-n 2 --keep-going", script)).is_empty());
    }
}

#[test]
fn arguments_reach_the_program_untouched() {
    let arguments = ["-n", "--help", "--", "a b", "$HOME"];
    let output = ibcomm("run -n 1 printf [%s]").args(arguments).output().unwrap();
    assert_eq!(Ended::with(0, output).stdout, "[-n][--help][--][a b][$HOME]");
}

#[test]
fn rank_0_keeps_standard_input() {
    let (reader, mut writer) = std::io::pipe().unwrap();
    writer.write_all(b"one\ntwo\n").unwrap();
    drop(writer);
    let mut job = shell("-n 2", "read line; echo $IBCOMM_RANK:$line");
    assert_eq!(lines(0, job.stdin(reader)), ["0:one", "1:"]);
}

#[test]
fn ranks_get_their_own_cpus_where_there_are_enough() {
    let cpus = sched_getaffinity(None).unwrap().count() as usize;
    let script = "grep Cpus_allowed_list /proc/self/status";
    let shares = |options: String| HashSet::<_>::from_iter(lines(0, &mut shell(&options, script)));
    let all = shares("-n 1".to_owned());
    assert_eq!(shares(format!("-n {cpus}")).len(), cpus);
    assert_eq!(shares(format!("-n {}", cpus + 1)), all);
    assert_eq!(shares(format!("-n {cpus} --no-bind")), all);
}

#[test]
fn the_first_failure_gives_the_code_and_the_others_get_their_say() {
    // Rank 1 waits until rank 0 has been reaped.
    let (reader, writer) = std::io::pipe().unwrap();
    let script = "[ $IBCOMM_RANK = 0 ] && { echo $$ >&2; exit 7; }
        read first </proc/self/fd/2; while [ -e /proc/$first ]; do :; done; echo me too; exit 9";
    assert_eq!(lines(7, shell("-n 2", script).stderr(writer)), ["me too"]);
    drop(reader);

    let ended = Ended::with(137, shell("-n 1", "kill -KILL $$").output().unwrap());
    assert!(ended.stderr.contains("rank 0 failed first, with signal: 9 (SIGKILL)"), "{ended:?}");
    // A rank that blames a peer is not the cause.
    lines(3, &mut shell("-n 2", "[ $IBCOMM_RANK = 0 ] && exit 6; sleep 0.1; exit 3"));
}

#[test]
fn a_rank_that_the_launcher_ends_did_not_fail_first() {
    let script = "[ $IBCOMM_RANK = 0 ] && exit 6; exec sleep 60";
    let ended = Ended::with(6, shell("-n 2", script).output().unwrap());
    assert!(ended.stderr.contains("rank 0 failed first"), "{ended:?}");
}

#[test]
fn a_failure_ends_ranks_that_will_not_go() {
    let script = format!("trap '' TERM; {STRAY} [ $IBCOMM_RANK = 1 ] && exit 2; wait");
    assert_eq!(lines(2, &mut shell("-n 2", &script)), [""; 0]);
}

#[test]
fn success_leaves_nothing_behind() {
    assert_eq!(lines(0, &mut shell("-n 2", STRAY)), [""; 0]);
}

#[test]
fn signals_are_passed_on() {
    let (mut job, stdout) =
        start("trap 'echo got it; exit' USR1; echo; while :; do sleep 0.1; done");
    kill_process(Pid::from_child(&job), Signal::USR1).unwrap();
    assert_eq!(rest(stdout), "got it\ngot it\n");
    assert_eq!(job.wait().unwrap().code(), Some(0));

    let (mut job, _stdout) = start("echo; exec sleep 60");
    kill_process(Pid::from_child(&job), Signal::TERM).unwrap();
    assert_eq!(job.wait().unwrap().code(), Some(143));
}

#[test]
fn a_killed_launcher_leaves_nothing_behind() {
    let (mut job, stdout) = start(&format!("{STRAY} echo; wait; echo left behind"));
    job.kill().unwrap();
    job.wait().unwrap();
    assert_eq!(rest(stdout), "");
}

#[test]
fn ranks_die_with_the_supervisor() {
    let script = "kill -KILL $PPID; sleep 2 >&- 2>&-; echo left behind";
    assert_eq!(lines(137, &mut shell("-n 1", script)), [""; 0]);
}

#[test]
fn bad_arguments_are_refused() {
    fails("run -n 2 ./no-such-program", 1, "cannot start \"./no-such-program\" as rank 0");
    fails("run -n 2", 1, "<PROGRAM>");
    fails("run true", 1, "--ranks");
    fails("run -n 1000000 true", 1, "from 1 to 4096");
}
