//! Runs the examples as a user would. `cargo test` builds them, unless `--test` narrows it.

mod average_weights;
#[cfg(feature = "cuda")]
mod cuda;
#[cfg(feature = "mpi")]
mod mpi;

use std::env;
use std::path::PathBuf;
use std::process::{Command, Output, Stdio};

fn example(name: &str) -> PathBuf {
    let path = env::current_exe().unwrap().ancestors().nth(2).unwrap().join("examples").join(name);
    assert!(path.exists(), "{} has not been built", path.display());
    path
}

/// How one process ended.
#[derive(Debug)]
struct Ended {
    code: Option<i32>,
    /// Its standard output, then its standard error.
    text: String,
}

impl From<Output> for Ended {
    fn from(output: Output) -> Self {
        let text = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
        Self { code: output.status.code(), text }
    }
}

/// Starts an example as `ibcomm run` does, but keeps each rank's ending apart.
fn run(name: &str, ranks: usize, prepare: impl Fn(&mut Command) -> &mut Command) -> Vec<Ended> {
    let token = tempfile::tempdir().unwrap();
    let start = |rank: usize| {
        let mut command = Command::new(example(name));
        command
            .env("IBCOMM_RANK", rank.to_string())
            .env("IBCOMM_SIZE", ranks.to_string())
            .env("IBCOMM_TOKEN", token.path())
            .env("IBCOMM_TIMEOUT", "60")
            .stdout(Stdio::piped())
            .stderr(Stdio::piped());
        prepare(&mut command).spawn().unwrap()
    };
    let started: Vec<_> = (0..ranks).map(start).collect();
    started.into_iter().map(|rank| rank.wait_with_output().unwrap().into()).collect()
}

#[track_caller]
fn assert_all(ranks: &[Ended], code: i32, words: &str) {
    for rank in ranks {
        assert!(rank.code == Some(code) && rank.text.contains(words), "{words:?}: {ranks:#?}");
    }
}

#[test]
fn sendrecv_goes_round_the_ring() {
    let ranks = run("sendrecv", 3, |command| command);
    assert_all(&ranks, 0, "");
    assert_eq!(ranks[0].text, "the message went through ranks [0, 1, 2]\n");
    assert_all(&run("sendrecv", 1, |command| command), 0, "went through ranks [0]");
}

#[test]
fn elastic_trains_through_the_loss_of_ranks() {
    let ranks = run("elastic", 4, |command| command.args(["--lose", "0@20", "--lose", "2@45"]));
    assert_eq!([ranks[0].code, ranks[2].code], [None, None]);
    let ending = |rank: &Ended| rank.text.split_once("after 200 steps").map(|it| it.1.to_owned());
    let [first, second] = [&ranks[1], &ranks[3]].map(|rank| {
        assert!(rank.code == Some(0) && rank.text.contains("on 2 ranks"), "{ranks:#?}");
        ending(rank).unwrap().lines().next().unwrap().to_owned()
    });
    assert_eq!(first, second);
    assert!(first.contains("loss 0.000"), "{first}");
}

#[test]
fn elastic_succeeds_under_the_launcher_only_with_keep_going() {
    let elastic = example("elastic");
    let launcher = elastic.parent().unwrap().with_file_name("ibcomm");
    if !launcher.exists() {
        return eprintln!("skipped: {} has not been built", launcher.display());
    }
    let launch = |flags: &[&str]| {
        let mut command = Command::new(&launcher);
        command.args(["run", "-n", "3"]).args(flags).arg(&elastic).args(["--lose", "0@20"]);
        Ended::from(command.output().unwrap())
    };
    let kept = launch(&["--keep-going"]);
    let endings = kept.text.lines().filter_map(|line| line.split_once("200 steps on 2 ranks"));
    let endings: Vec<_> = endings.map(|(_, ending)| ending).collect();
    assert!(kept.code == Some(0) && endings.len() == 2 && endings[0] == endings[1], "{kept:#?}");
    assert_ne!(launch(&[]).code, Some(0));
}

#[test]
fn halo_matches_a_serial_run() {
    for size in [1, 2, 5] {
        let ranks = run("halo", size, |command| command);
        assert_all(&ranks, 0, "");
        assert_eq!(
            ranks[0].text,
            format!("after 100 steps, all {size}000 cells match a serial run\n")
        );
    }
}
