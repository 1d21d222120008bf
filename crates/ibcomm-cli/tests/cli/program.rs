//! What all commands share.

use std::fs::File;
use std::io;

use crate::{Ended, fails, ibcomm, succeeds};

#[test]
fn help_succeeds_and_bad_usage_exits_1() {
    assert_eq!(succeeds("--version"), format!("ibcomm {}\n", env!("CARGO_PKG_VERSION")));
    for command in ["", "run", "bench", "check", "info"] {
        assert!(succeeds(&format!("{command} --help")).contains("Usage: ibcomm"));
    }
    fails("", 1, "Usage: ibcomm");
    fails("dance", 1, "unrecognized subcommand");
    fails("bench --fast", 1, "--fast");
}

#[test]
fn info_describes_the_build_and_the_host() {
    let info = succeeds("info");
    let topic = |name: &str| info.lines().find_map(|line| line.strip_prefix(name)).unwrap().trim();
    assert_eq!(topic("kernels"), ibcomm_reduce::instruction_set().to_string());
    assert_eq!(topic("features").contains("verbs"), cfg!(feature = "verbs"));
    assert_eq!(topic("verbs").contains("this build has no verbs"), !cfg!(feature = "verbs"));
    assert!(topic("shm").starts_with("available") && info.contains("lo 127.0.0.1/8"), "{info}");
    assert!(topic("locked memory").contains("ulimit -l"), "{info}");
    let open_files = rustix::process::getrlimit(rustix::process::Resource::Nofile).current;
    assert!(topic("open files").starts_with(&format!("{} ", open_files.unwrap())), "{info}");
}

#[test]
fn a_bad_setting_names_its_variable() {
    fails("IBCOMM_LOG=verbose info", 1, "IBCOMM_LOG=\"verbose\"");
    fails("IBCOMM_LOG=ibcomm=loud info", 1, "IBCOMM_LOG");
    fails("IBCOMM_CHUNKSIZE=0 bench", 1, "IBCOMM_CHUNKSIZE");
    fails("IBCOMM_CHUNKSIZE=big check --matrix", 1, "IBCOMM_CHUNKSIZE=\"big\"");
    fails("IBCOMM_RANK=2 IBCOMM_SIZE=2 bench", 1, "IBCOMM_RANK");
    for filter in ["", "OFF", "ibcomm_transport=debug,error"] {
        succeeds(&format!("IBCOMM_LOG={filter} info"));
    }
}

#[test]
fn the_log_goes_to_standard_error() {
    let ended = Ended::with(0, ibcomm("IBCOMM_LOG=Trace check ring 4 1 np").output().unwrap());
    assert!(
        ended.stderr.contains(" DEBUG ibcomm") && ended.stdout.lines().count() == 1,
        "{ended:?}"
    );
}

#[test]
fn a_closed_pipe_is_no_error_but_a_full_disk_is() {
    for line in ["--help", "info", "bench", "check ring 4 1 np", "check --matrix --only ring/i8"] {
        let (_, closed) = io::pipe().unwrap();
        assert_eq!(Ended::with(0, ibcomm(line).stdout(closed).output().unwrap()).stderr, "");
    }
    let full = File::options().write(true).open("/dev/full").unwrap();
    let ended = Ended::with(1, ibcomm("bench").stdout(full).output().unwrap());
    assert!(ended.stderr.contains("cannot write to standard output"), "{ended:?}");
}

#[test]
fn a_lone_task_of_srun_may_start_ranks() {
    let in_task = |tasks: &str, code, line| {
        let mut command = ibcomm(line);
        command.envs([("SLURM_JOB_ID", "7"), ("SLURM_STEP_ID", "0"), ("SLURM_PROCID", "0")]);
        command.envs([("SLURM_STEP_NUM_NODES", "1"), ("SLURM_STEP_NUM_TASKS", tasks)]);
        let Ended { stdout, stderr } = Ended::with(code, command.output().unwrap());
        stdout + &stderr
    };
    assert!(in_task("1", 0, "check ring 4 1 np --ranks 3").contains("ranks: 3;"));
    assert!(in_task("1", 0, "check ring 4 1 np").contains("ranks: 1;"));
    assert!(in_task("2", 1, "check ring 4 1 np --ranks 3").contains("but srun started 2"));
}
