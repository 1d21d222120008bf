//! Runs the scenarios of the C program in `program/` with the drop-in preloaded, under the MPI that
//! it was built for.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::{LazyLock, Mutex};
use std::{env, fs};

static PROGRAM: LazyLock<PathBuf> = LazyLock::new(|| {
    let program = Path::new(env!("CARGO_TARGET_TMPDIR")).join("pmpi-program");
    let files = fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/program")).unwrap();
    let files = files.map(|file| file.unwrap().path());
    let mut mpicc = Command::new(env!("MPI_WRAPPER"));
    mpicc.args(["-Wall", "-g", "-pthread", "-rdynamic", "-o"]).arg(&program);
    mpicc.args(files.filter(|file| file.extension().is_some_and(|it| it == "c")));
    mpicc.args([concat!("-Wl,-rpath,", env!("MPI_LIBRARY")), "-ldl", "-lm"]);
    assert!(mpicc.status().expect("these tests need mpicc").success());
    program
});

/// Whether all ranks passed, and what they printed.
fn run(scenario: &str, ranks: usize, settings: &[&str]) -> (bool, String) {
    // Spinning ranks of several jobs would only get in each other's way.
    static ONE_JOB: Mutex<()> = Mutex::new(());
    let _turn = ONE_JOB.lock();
    let scratch = tempfile::tempdir().unwrap();
    let library = env::current_exe().unwrap().with_file_name("libibcomm_pmpi.so");
    let output = Command::new(env!("MPI_LAUNCHER"))
        .args(["-n", &ranks.to_string(), "env", "IBCOMM_LOG=info"])
        .arg(format!("LD_PRELOAD={}", library.display()))
        .args(settings)
        .arg(&*PROGRAM)
        .arg(scenario)
        .env("TMPDIR", scratch.path())
        .env("OMPI_MCA_btl_vader_backing_directory", scratch.path())
        .envs([
            ("OMPI_ALLOW_RUN_AS_ROOT", "1"),
            ("OMPI_ALLOW_RUN_AS_ROOT_CONFIRM", "1"),
            ("OMPI_MCA_rmaps_base_oversubscribe", "1"),
            ("PRTE_MCA_rmaps_default_mapping_policy", ":oversubscribe"),
            ("OMPI_MCA_hwloc_base_binding_policy", "none"),
            ("OMPI_MCA_mpi_yield_when_idle", "1"),
            ("OMPI_MCA_odls_base_sigkill_timeout", "0"),
            // Only shared memory, and loopback between two jobs.
            ("OMPI_MCA_pml", "ob1"),
            ("OMPI_MCA_btl", "^openib,ofi,uct,usnic"),
            ("OMPI_MCA_btl_tcp_if_include", "lo"),
            ("OMPI_MCA_oob_tcp_if_include", "lo"),
            ("HYDRA_IFACE", "lo"),
            ("I_MPI_HYDRA_IFACE", "lo"),
            ("I_MPI_FABRICS", "shm"),
            ("UCX_TLS", "self,sm"),
            // Otherwise a receiver reads a large message without the sender's help.
            ("OMPI_MCA_btl_vader_single_copy_mechanism", "none"),
            ("OMPI_MCA_smsc", "^cma,xpmem,knem"),
            ("MPIR_CVAR_CH4_CMA_ENABLE", "0"),
        ])
        .output()
        .expect("these tests need mpirun");
    let log = String::from_utf8_lossy(&output.stdout) + String::from_utf8_lossy(&output.stderr);
    let all_passed = (0..ranks).all(|rank| log.contains(&format!("rank {rank} passed")));
    (output.status.success() && all_passed, log.into_owned())
}

fn check(scenario: &str, ranks: usize, settings: &[&str], says: &str) {
    let (passed, log) = run(scenario, ranks, settings);
    assert!(passed && log.contains(says), "expected {says:?}:\n{log}");
}

fn check_fails(scenario: &str, settings: &[&str], says: &str) {
    let (passed, log) = run(scenario, 2, settings);
    assert!(!passed && log.contains(says), "expected a failure, and {says:?}:\n{log}");
}

const FIVE_SERVED: &str = "served 5 calls on 1 communicators, and passed 1 to the MPI";

#[test]
fn served_calls_give_the_mpis_own_results() {
    check("results", 3, &[], "");
}

#[test]
fn other_calls_and_wrong_ones_go_to_the_mpi() {
    check("arguments", 3, &[], "");
}

#[test]
fn communicators_end_without_waiting_and_stay_within_the_limit() {
    check("lifetimes", 3, &["IBCOMM_PMPI_COMMUNICATORS=4"], "IBCOMM_PMPI_COMMUNICATORS");
}

#[test]
fn thousands_of_brief_communicators_cost_few_start_ups() {
    check("churn", 2, &["IBCOMM_PMPI_COMMUNICATORS=4"], "on 66 communicators");
}

#[test]
fn a_rank_that_is_short_of_descriptors_keeps_all_with_the_mpi() {
    check("shortage", 3, &[], "");
}

#[test]
fn threads_use_communicators_at_once() {
    check("threads", 2, &[], "on 12 communicators");
}

#[test]
fn the_log_counts_the_calls_however_mpi_is_finalised() {
    check("finalize_directly", 2, &[], FIVE_SERVED);
}

#[test]
#[cfg(open_mpi)]
fn a_communicator_with_ranks_of_a_spawned_job_stays_with_the_mpi() {
    check("spawn", 2, &[], "served 5 calls on 1 communicators, and passed 2 to the MPI");
}

#[test]
fn tcp_is_used_if_it_is_named() {
    check("served", 2, &["IBCOMM_TRANSPORT=tcp"], FIVE_SERVED);
}

#[test]
fn a_communicator_that_would_need_tcp_stays_with_the_mpi() {
    const OBSTACLE: &str = "no right to make a network namespace";
    let (passed, log) = run("two_hosts", 2, &[]);
    assert!(passed, "{log}");
    if log.contains(OBSTACLE) {
        return ibcomm_testing::skip("network", OBSTACLE);
    }
    assert!(log.contains("stays with the MPI"), "{log}");
}

#[test]
fn an_mpi_that_takes_gpu_buffers_keeps_the_calls_unless_none_is_promised() {
    check("gpu_on_one_rank", 2, &[], "rank 1 declines, as its MPI takes GPU buffers");
    check("gpu_on_one_rank", 2, &["IBCOMM_PMPI_HOST_BUFFERS=1"], FIVE_SERVED);
}

#[test]
fn a_bad_setting_is_named_and_leaves_the_calls_with_the_mpi() {
    check("bad_setting_on_one_rank", 2, &[], "rank 1 could not start: IBCOMM_CHUNKSIZE");
    check("declined", 2, &["IBCOMM_PMPI_COMMUNICATORS=many"], "IBCOMM_PMPI_COMMUNICATORS=\"many\"");
}

#[test]
fn the_default_handler_ends_the_job_with_the_reason() {
    check_fails("mismatch", &[], "max");
}

#[test]
fn a_timeout_that_is_set_covers_the_first_call_too() {
    check_fails("late_at_first", &["IBCOMM_TIMEOUT=100ms"], "first call in time (IBCOMM_TIMEOUT)");
    check_fails("late", &["IBCOMM_TIMEOUT=500ms"], "IBCOMM_TIMEOUT");
}

#[test]
fn a_rank_that_comes_after_the_others_timed_out_does_not_hang() {
    check_fails("come_after_a_timeout", &["IBCOMM_TIMEOUT=100ms"], "both ranks timed out");
}
