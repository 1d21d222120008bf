use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;

use proptest::prelude::*;

use super::*;
use crate::token::Purpose;

const IBCOMM: &str = "IBCOMM_RANK=1 IBCOMM_SIZE=2 IBCOMM_TOKEN=secret";
const TORCHRUN: &str = "RANK=2 WORLD_SIZE=3 LOCAL_RANK=2 LOCAL_WORLD_SIZE=3 MASTER_ADDR=gpu1 \
    MASTER_PORT=29500 TORCHELASTIC_RUN_ID=none TORCHELASTIC_RESTART_COUNT=0";
const OPEN_MPI: &str = "OMPI_COMM_WORLD_RANK=3 OMPI_COMM_WORLD_SIZE=4 \
    OMPI_COMM_WORLD_LOCAL_RANK=3 OMPI_COMM_WORLD_LOCAL_SIZE=4 PMIX_NAMESPACE=prterun-a-71@1";
const HYDRA: &str = "PMI_RANK=4 PMI_SIZE=5 MPI_LOCALRANKID=4 MPI_LOCALNRANKS=5 proxy=71@9";
const SBATCH: &str = "SLURM_JOB_ID=77 SLURM_PROCID=0 SLURM_LOCALID=0 SLURM_NTASKS=64";
const SRUN: &str = "SLURM_JOB_ID=77 SLURM_STEP_ID=0 SLURM_PROCID=5 SLURM_LOCALID=2 SLURM_NTASKS=64 \
    SLURM_STEP_NUM_TASKS=6 SLURM_STEP_NUM_NODES=2 SLURM_STEP_NODELIST=n[08-09]";

/// Later assignments win. `proxy` stands for Hydra's proxy.
fn read(layers: &[&str]) -> Result<Launch, BootstrapError> {
    let lookup = |name: &str| {
        let assignments = layers.iter().flat_map(|layer| layer.split(' '));
        assignments.rev().find_map(|text| text.strip_prefix(name)?.strip_prefix('='))
    };
    let proxy = || lookup("proxy").map(String::from);
    detect::launch(Environment(&|name| lookup(name).map(OsString::from)), &proxy)
}

fn meeting(layers: &[&str]) -> Result<Meeting, BootstrapError> {
    read(layers)?.meeting()
}

fn root(layers: &[&str]) -> RootAddress {
    match meeting(layers).unwrap() {
        Meeting::Network(root) => root,
        Meeting::Local => panic!("{layers:?} meets on one host"),
    }
}

#[test]
fn the_innermost_launcher_counts() {
    use Launcher::*;
    let check = |layers: &[&str], launcher, place| {
        let launch = read(layers).unwrap();
        assert_eq!(launch.launcher(), launcher, "{layers:?}");
        assert_eq!((launch.rank(), launch.size(), launch.local_rank().unwrap()), place);
    };
    check(&[], None, (0, 1, 0));
    check(&["IBCOMM_RANK= IBCOMM_SIZE=\t"], None, (0, 1, 0));
    check(&[SBATCH], None, (0, 1, 0));
    check(&[SRUN, "SLURM_STEP_ID=4294967290"], None, (0, 1, 0));
    check(&[SRUN, "SLURM_STEP_ID=-6"], None, (0, 1, 0));
    check(&[SBATCH, SRUN], Some(Srun), (5, 6, 2));
    check(&[SRUN, "PMI_RANK=5 PMI_SIZE=6"], Some(Srun), (5, 6, 2));
    check(&["RANK=0 WORLD_SIZE=6 MASTER_ADDR=n08", SRUN], Some(Srun), (5, 6, 2));
    check(&[SRUN, HYDRA], Some(Hydra), (4, 5, 4));
    check(&[SRUN, OPEN_MPI], Some(OpenMpi), (3, 4, 3));
    check(&[SRUN, OPEN_MPI, TORCHRUN], Some(Torchrun), (2, 3, 2));
    check(&[TORCHRUN, "TORCHELASTIC_RUN_ID="], Some(Torchrun), (2, 3, 2));
    let lone_task = "SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=1 TORCHELASTIC_RUN_ID=";
    check(&[SRUN, TORCHRUN, lone_task], Some(Torchrun), (2, 3, 2));
    check(&[SRUN, HYDRA, OPEN_MPI, TORCHRUN, IBCOMM], Some(Ibcomm), (1, 2, 1));
    check(&["IBCOMM_RANK=\t1\r IBCOMM_SIZE=2"], Some(Ibcomm), (1, 2, 1));
}

#[test]
fn one_host_needs_no_network() {
    for launcher in [IBCOMM, TORCHRUN, OPEN_MPI, HYDRA, "SLURM_STEP_NUM_NODES=1"] {
        assert_eq!(meeting(&[SRUN, launcher]).unwrap(), Meeting::Local, "{launcher}");
        let despite_a_root = meeting(&[SRUN, launcher, "IBCOMM_ROOT=10.0.0.1:7"]).unwrap();
        assert_eq!(despite_a_root == Meeting::Local, launcher != IBCOMM, "{launcher}");
    }
}

#[test]
fn several_hosts_meet_at_the_root() {
    assert_eq!(root(&[SRUN]).host, "n08");
    assert_ne!(root(&[SRUN]).port, root(&[SRUN, "SLURM_STEP_ID=1"]).port);
    for (list, first) in
        [("a,b", "a"), ("r[1-2]n[007,009-012]-ib,x", "r1n007-ib"), ("a,b[1-2]", "a")]
    {
        assert_eq!(root(&[SRUN, &format!("SLURM_STEP_NODELIST={list}")]).host, first);
    }
    assert_eq!(root(&[TORCHRUN, "LOCAL_WORLD_SIZE=1"]).host, "gpu1");
    for port in 20_000..29_000 {
        let variables = format!("LOCAL_WORLD_SIZE=1 MASTER_PORT={port}");
        assert_ne!(root(&[TORCHRUN, &variables]).port, port);
    }
    assert_eq!(root(&[SRUN, "IBCOMM_ROOT=[fd00::1]:7"]), RootAddress::new("fd00::1", 7));
    assert_eq!(root(&[IBCOMM, "IBCOMM_ROOT=\tNode1:7\r"]).to_string(), "Node1:7");
}

#[test]
fn jobs_and_restarts_have_tokens_of_their_own() {
    let same = |launcher, change| {
        let key = |layers| read(layers).unwrap().job_token().sign(Purpose::Derive, b"");
        key(&["IBCOMM_TOKEN=shared", launcher, ""])
            == key(&["IBCOMM_TOKEN=shared", launcher, change])
    };
    for (launcher, other_job, other_rank) in [
        (IBCOMM, "IBCOMM_TOKEN=other", "IBCOMM_RANK=0 SLURM_JOB_ID=1"),
        (TORCHRUN, "TORCHELASTIC_RESTART_COUNT=1", "RANK=0"),
        (TORCHRUN, "MASTER_PORT=29501", "LOCAL_RANK=0"),
        (OPEN_MPI, "PMIX_NAMESPACE=prterun-a-72@1", "OMPI_COMM_WORLD_RANK=0"),
        (OPEN_MPI, "OMPI_MCA_orte_precondition_transports=ab-cd", "PMIX_RANK=0"),
        (HYDRA, "proxy=71@10", "PMI_RANK=0"),
        (SRUN, "SLURM_JOB_ID=78", "SLURM_PROCID=0"),
        (SRUN, "SLURM_STEP_ID=1", "SLURM_LOCALID=0"),
        (SRUN, "SLURM_RESTART_COUNT=1", "SLURM_NODEID=1"),
    ] {
        assert!(!same(launcher, other_job), "{other_job}");
        assert!(same(launcher, other_rank), "{other_rank}");
    }
}

#[test]
fn what_differs_between_hosts_is_no_part_of_the_job() {
    let job = |layers| read(layers).unwrap().job;
    assert_eq!(
        job(&[TORCHRUN, "LOCAL_WORLD_SIZE=1"]),
        job(&[TORCHRUN, "LOCAL_WORLD_SIZE=2 TORCHELASTIC_RESTART_COUNT=1"])
    );
    assert_eq!(job(&[HYDRA, "MPI_LOCALNRANKS=2"]), job(&[HYDRA, "MPI_LOCALNRANKS=3 proxy=5@5"]));
}

#[test]
fn a_bad_value_names_its_variable() {
    let check = |layers: &[&str], expected| match meeting(layers) {
        Err(BootstrapError::Setting { variable, .. }) => assert_eq!(variable, expected),
        other => panic!("{layers:?}: {other:?}"),
    };
    check(&["IBCOMM_RANK=0"], "IBCOMM_SIZE");
    check(&["IBCOMM_SIZE=2"], "IBCOMM_RANK");
    check(&[IBCOMM, "IBCOMM_RANK=2"], "IBCOMM_RANK");
    check(&[IBCOMM, "IBCOMM_RANK=-1"], "IBCOMM_RANK");
    check(&[IBCOMM, "IBCOMM_SIZE=0"], "IBCOMM_SIZE");
    check(&[IBCOMM, "IBCOMM_SIZE=99999999999"], "IBCOMM_SIZE");
    check(&[TORCHRUN, "WORLD_SIZE=many"], "WORLD_SIZE");
    check(&[OPEN_MPI, "OMPI_COMM_WORLD_LOCAL_SIZE=2"], "IBCOMM_ROOT");
    check(&[SRUN, HYDRA, "MPI_LOCALNRANKS=2"], "IBCOMM_ROOT");
    for root in ["node1", "node1:", ":7", "node1:0", "node1:65536", "fd00::1", "tcp://node1:7"] {
        check(&[IBCOMM, &format!("IBCOMM_ROOT={root}")], "IBCOMM_ROOT");
    }
    let error = Environment(&|_| Some(OsString::from_vec(vec![0xff]))).text("IBCOMM_TOKEN");
    assert_eq!(error.unwrap_err().to_string(), "IBCOMM_TOKEN: is not UTF-8");
}

#[test]
fn debug_output_hides_the_token() {
    assert!(format!("{:?}", read(&[IBCOMM]).unwrap()).contains("token: Some(Token(..))"));
}

proptest! {
    #![proptest_config(crate::seeded())]

    #[test]
    fn any_root_is_refused_or_prints_as_itself(text in r"[\[\]:a1é.]{0,8}(:[0-9]{1,5})?") {
        if let Ok(root) = RootAddress::parse(&text) {
            prop_assert_eq!(RootAddress::parse(&root.to_string()).unwrap(), root);
        }
    }

    #[test]
    fn any_node_list_gives_one_host_or_none(list in r"[\[\],né01-]{0,12}") {
        let launch = read(&[SRUN, &format!("SLURM_STEP_NODELIST={list}")]).unwrap();
        prop_assert!(launch.default_root.is_none_or(|root| !root.host.contains(',')));
    }
}
