//! The ranges that a profiler receives, through an injection library as Nsight's is.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::process::Command;

use ibcomm::Op;
use ibcomm_testing::skip;

use crate::harness::{Job, is_rank};

fn build_tool(folder: &Path) -> Result<PathBuf, String> {
    let headers = ibcomm_probe::nvtx(&ibcomm_probe::Environment::current());
    let headers = headers.map_err(|_| "the NVTX headers are not installed")?;
    let (source, library) = (folder.join("tool.c"), folder.join("tool.so"));
    std::fs::write(&source, include_str!("nvtx_tool.c")).unwrap();
    let mut compile = Command::new("cc");
    compile.args(["-shared", "-fPIC", "-I"]).arg(headers.include()).arg(source);
    let status = compile.arg("-o").arg(&library).status().map_err(|_| "there is no C compiler")?;
    assert!(status.success());
    Ok(library)
}

/// Each outermost range, with the names of those within it.
fn calls(log: &str) -> Vec<(&str, BTreeSet<&str>)> {
    let (mut calls, mut depth, mut open) = (Vec::<(_, BTreeSet<_>)>::new(), 0, BTreeSet::new());
    for line in log.lines().filter_map(|line| line.split_once("nvtx|")) {
        let (event, name) = line.1.strip_prefix("ibcomm|").unwrap().split_once('|').unwrap();
        match event {
            "push" if depth == 0 => calls.push((name, BTreeSet::new())),
            "push" | "start" => drop(calls.last_mut().unwrap().1.insert(name)),
            _ => {}
        }
        match event {
            "push" => depth += 1,
            "pop" => depth -= 1,
            "start" => assert!(open.insert(name)),
            _ => assert!(open.remove(name)),
        }
        assert!(depth > 0 || open.is_empty(), "a phase outlasts its call:\n{log}");
    }
    assert_eq!(depth, 0);
    calls
}

#[test]
fn each_call_and_its_phases_are_ranges_of_the_ibcomm_domain() {
    let mut job = Job::of(2).set("IBCOMM_ALGORITHM", "ring");
    let folder = (!is_rank()).then(|| tempfile::tempdir().unwrap());
    match folder.as_ref().map(|folder| build_tool(folder.path())) {
        Some(Ok(tool)) => job = job.set("NVTX_INJECTION64_PATH", tool.display()),
        Some(Err(why)) => return skip("nvtx", why),
        None => {}
    }
    let logs = job.run(|comm| {
        comm.allreduce_in_place(&mut vec![1_f32; 100_000], Op::Sum).unwrap();
        comm.broadcast(&mut [1], 0).unwrap();
        comm.barrier().unwrap();
        if comm.rank() == 0 { comm.send(&[1], 1) } else { comm.recv(&mut [1], 0) }.unwrap();
    });
    for (log, message) in logs.iter().zip(["send", "recv"]) {
        let calls = calls(log);
        let names: Vec<_> = calls.iter().map(|call| call.0).collect();
        assert_eq!(names, ["allreduce", "broadcast", "barrier", message, "close"]);
        assert_eq!(calls[0].1, ["connect", "step: receive", "step: reduce", "step: send"].into());
    }
}
