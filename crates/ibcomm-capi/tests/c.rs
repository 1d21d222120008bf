//! Runs the scenarios of the C program in `program/` on real processes, with the shared library.
//! `cargo xtask test c` tests what is installed.

use std::collections::BTreeSet;
use std::os::unix::fs::symlink;
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Output, Stdio};
use std::sync::LazyLock;
use std::{env, fs};

const CRATE: &str = env!("CARGO_MANIFEST_DIR");

fn library() -> PathBuf {
    env::current_exe().unwrap().with_file_name("libibcomm_capi.so")
}

static PROGRAM: LazyLock<PathBuf> = LazyLock::new(|| {
    // One for each build of this test.
    let folder = Path::new(env!("CARGO_TARGET_TMPDIR"));
    let folder = folder.join(env::current_exe().unwrap().file_name().unwrap());
    let _ = fs::remove_dir_all(&folder);
    fs::create_dir_all(&folder).unwrap();
    symlink(library(), folder.join("libibcomm.so.1")).unwrap();

    let files = fs::read_dir(Path::new(CRATE).join("tests/program")).unwrap();
    let files = files.map(|file| file.unwrap().path());
    let mut cc = Command::new("cc");
    cc.current_dir(&folder)
        .args(["-Wall", "-Wextra", "-Werror", "-g", "-pthread", "-o", "program"]);
    cc.arg("-I").arg(Path::new(CRATE).join("include"));
    cc.args(files.filter(|file| file.extension().is_some_and(|it| it == "c")));
    output_of(cc.args(["libibcomm.so.1", "-Wl,-rpath,$ORIGIN", "-ldl"]));
    folder.join("program")
});

fn output_of(command: &mut Command) -> String {
    let output = command.output().unwrap_or_else(|why| panic!("{command:?}: {why}"));
    assert!(output.status.success(), "{command:?}: {}", text(&output));
    text(&output)
}

fn text(output: &Output) -> String {
    String::from_utf8_lossy(&[&output.stdout[..], &output.stderr].concat()).into_owned()
}

/// One rank has no launcher.
fn run(scenario: &str, ranks: usize, settings: &[(&str, &str)]) -> Vec<Output> {
    let token = tempfile::tempdir().unwrap();
    let start = |rank: usize| {
        let mut command = Command::new(&*PROGRAM);
        command.arg(scenario).envs(settings.iter().copied());
        if ranks > 1 {
            command.env("IBCOMM_RANK", rank.to_string()).env("IBCOMM_SIZE", ranks.to_string());
            command.env("IBCOMM_TOKEN", token.path());
        }
        command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap()
    };
    let started: Vec<_> = (0..ranks).map(start).collect();
    started.into_iter().map(|rank| rank.wait_with_output().unwrap()).collect()
}

#[track_caller]
fn assert_passed(ranks: &[Output]) {
    let passed = |rank: &Output| rank.status.success() && text(rank).contains("passed");
    let report = ranks.iter().map(|rank| format!("{}: {}\n", rank.status, text(rank)));
    assert!(ranks.iter().all(passed), "{}", report.collect::<String>());
}

#[track_caller]
fn check(scenario: &str, ranks: usize) {
    assert_passed(&run(scenario, ranks, &[]));
}

#[test]
fn the_header_the_library_and_these_tests_have_the_same_functions() {
    let header = fs::read_to_string(Path::new(CRATE).join("include/ibcomm.h")).unwrap();
    let words = header.split([' ', '*', '\n']).filter_map(|word| Some(word.split_once('(')?.0));
    let is_function = |name: &&str| name.starts_with("ibcomm_") && !name.ends_with(')');
    let declared: BTreeSet<_> = words.filter(is_function).collect();
    let symbols = |which, file: &Path| output_of(Command::new("nm").args(["-DP", which]).arg(file));
    fn names(listing: &str) -> impl Iterator<Item = &str> {
        listing.lines().filter_map(|line| line.split(' ').next())
    }
    assert_eq!(BTreeSet::from_iter(names(&symbols("--defined-only", &library()))), declared);
    let used = symbols("--undefined-only", &PROGRAM);
    assert_eq!(BTreeSet::from_iter(names(&used).filter(|it| it.starts_with("ibcomm"))), declared);
}

#[test]
fn every_call_gives_the_models_result() {
    check("calls", 3);
    assert_passed(&run("calls", 2, &[("IBCOMM_TRANSPORT", "tcp")]));
}

#[test]
fn types_and_operations_are_what_their_names_say() {
    check("elements", 2);
}

#[test]
fn a_program_with_no_launcher_is_a_world_of_one() {
    check("alone", 1);
}

#[test]
fn requests_are_tested_and_waited_for_from_any_thread() {
    check("requests", 2);
}

#[test]
fn buffers_outlive_their_communicator_and_are_freed_once() {
    check("buffers", 2);
}

#[test]
fn groups_outlive_their_parent() {
    check("groups", 3);
}

#[test]
fn null_handles_are_refused() {
    check("null_handles", 1);
}

#[test]
fn bad_arguments_are_named_and_leave_the_communicator_usable() {
    check("refusals", 2);
}

#[test]
fn a_call_that_differs_or_was_refused_on_one_rank_is_a_mismatch() {
    check("mismatch", 2);
}

#[test]
fn each_thread_has_its_own_last_error() {
    check("threads", 1);
}

#[test]
fn an_exit_handler_may_close() {
    check("exit_handler", 2);
}

#[test]
fn settings_are_read_as_their_variables_are() {
    check("settings", 2);
    check("bad_variable_on_one_rank", 2);
    for variable in ["IBCOMM_TIMEOUT", "IBCOMM_LOG"] {
        assert_passed(&run("bad_variable", 1, &[(variable, "nonsense")]));
    }
}

#[test]
fn the_log_goes_to_standard_error() {
    let log = |level| run("elements", 2, &[("IBCOMM_LOG", level)]).swap_remove(0).stderr;
    assert_eq!(String::from_utf8_lossy(&log("")), "");
    assert!(String::from_utf8_lossy(&log("Trace")).contains("ibcomm"));
}

#[test]
fn a_wait_hook_may_abort_but_not_call() {
    check("hooks", 2);
}

#[test]
fn ranks_meet_through_the_callers_allgather() {
    check("callback", 1);
}

#[test]
fn an_allgather_that_fails_or_gathers_nothing_is_named() {
    check("bad_callbacks", 1);
}

#[test]
fn an_abort_from_another_thread_ends_every_wait() {
    check("aborting", 3);
}

#[test]
fn a_late_rank_is_named() {
    check("timeout", 2);
}

#[test]
fn survivors_shrink_and_go_on() {
    for link in ["shm", "tcp"] {
        let mut ranks = run("shrinking", 3, &[("IBCOMM_TRANSPORT", link)]);
        let lost = ranks.remove(1);
        assert_eq!(lost.status.signal(), Some(9), "{}", text(&lost));
        assert_passed(&ranks);
    }
}

#[test]
#[cfg(not(feature = "cuda"))]
fn device_memory_is_not_supported_in_this_build() {
    check("no_cuda", 2);
}

#[test]
#[cfg(feature = "cuda")]
fn cuda_memory_serves_every_call() {
    let ranks = run("cuda", 2, &[]);
    assert_passed(&ranks);
    if text(&ranks[0]).contains("no GPU") {
        ibcomm_testing::skip("cuda", "no GPU");
    }
}
