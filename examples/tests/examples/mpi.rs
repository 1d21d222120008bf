use std::process::Command;
use std::{env, io};

use crate::{Ended, assert_all, example, run};

/// Open MPI's settings for more ranks than cores, as any user, and on loopback alone.
const SETTINGS: [(&str, &str); 7] = [
    ("MPIEXEC_TIMEOUT", "120"),
    ("OMPI_ALLOW_RUN_AS_ROOT", "1"),
    ("OMPI_ALLOW_RUN_AS_ROOT_CONFIRM", "1"),
    ("OMPI_MCA_btl", "^tcp,openib"),
    ("OMPI_MCA_oob_tcp_if_include", "lo"),
    ("OMPI_MCA_rmaps_base_oversubscribe", "1"),
    ("PRTE_MCA_rmaps_default_mapping_policy", ":oversubscribe"),
];

// One test, since MPI jobs that start at once race to make their session directory.
#[test]
fn allreduce_equals_mpi_allreduce() {
    let launcher = env::var("MPIEXEC").unwrap_or_else(|_| "mpirun".to_owned());
    let mut command = Command::new(&launcher);
    let output =
        command.args(["-n", "4"]).arg(example("allreduce")).arg("1m").envs(SETTINGS).output();
    if matches!(&output, Err(error) if error.kind() == io::ErrorKind::NotFound) {
        return ibcomm_testing::skip("mpi", format_args!("{launcher} is not installed"));
    }
    let job = [Ended::from(output.unwrap())];
    for rank in 0..4 {
        assert_all(&job, 0, &format!("rank {rank} of 4: OK, 262144 f32 in "));
    }

    assert_all(&run("allreduce", 1, |command| command.arg("lots")), 1, "\"lots\" is no size");
    // Under another launcher each process would be a world of one, and trivially right.
    let alone = run("allreduce", 1, |command| command.env("IBCOMM_SIZE", "2").envs(SETTINGS));
    assert_all(&alone, 1, "start this with its mpirun");
}
