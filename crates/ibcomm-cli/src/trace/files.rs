//! Which files to merge, and into which.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use anyhow::{Result, bail, ensure};

use super::read::{Contents, Trace, identify};
use crate::output::complain;

/// The traces that `inputs` name, in rank order. There is at least one.
pub fn of_one_job(inputs: &[PathBuf], wanted: Option<&str>) -> Result<Vec<Trace>> {
    let (mut seen, mut jobs) = (BTreeSet::new(), BTreeMap::<_, Vec<Trace>>::new());
    for input in inputs {
        for path in expand(input)? {
            if !seen.insert(fs::canonicalize(&path).unwrap_or_else(|_| path.clone())) {
                continue;
            }
            match identify(&path)? {
                Contents::Trace(trace) => jobs.entry(trace.job.clone()).or_default().push(trace),
                Contents::Merged => {
                    complain(format!("leaving out {}: it is merged", path.display()))
                }
                Contents::Nothing => {
                    complain(format!("leaving out {}: it is empty", path.display()))
                }
            }
        }
    }
    let unstarted = jobs.remove(&None).unwrap_or_default();
    let mut traces = choose(jobs.into_values().collect(), wanted)?;
    // A rank that never got a communicator does not know its job.
    for trace in unstarted {
        let fits = |other: &Trace| {
            other.header.size == trace.header.size && other.header.rank != trace.header.rank
        };
        let reason = if traces.iter().any(|other| trace.is_later_than(other)) {
            "it is of a later job, which did not start; to see why, merge it alone"
        } else if !traces.iter().all(fits) {
            "it is another job's"
        } else {
            traces.push(trace);
            continue;
        };
        complain(format!("leaving out {}: {reason}", trace.path.display()));
    }
    ensure!(!traces.is_empty(), "there is no rank's trace to merge");
    traces.sort_by_key(|trace| trace.header.rank);
    if let Some([a, b]) = traces.array_windows().find(|[a, b]| a.header.rank == b.header.rank) {
        bail!("{} and {} are both of rank {}", a.path.display(), b.path.display(), a.header.rank);
    }
    Ok(traces)
}

fn choose(mut jobs: Vec<Vec<Trace>>, wanted: Option<&str>) -> Result<Vec<Trace>> {
    let problem = match wanted {
        None if jobs.len() <= 1 => return Ok(jobs.pop().unwrap_or_default()),
        None => format!("the files are of {} jobs", jobs.len()),
        Some(wanted) => match jobs.iter().position(|job| job[0].job.as_deref() == Some(wanted)) {
            Some(index) => return Ok(jobs.swap_remove(index)),
            None => format!("no file is of job {wanted}"),
        },
    };
    jobs.sort_by_key(|job| job[0].header.wall_ns);
    let describe = |job: &Vec<Trace>| {
        let Trace { path, header, job: id, .. } = &job[0];
        let began = SystemTime::UNIX_EPOCH + Duration::from_nanos(header.wall_ns);
        format!(
            "\n  --job {}  began {}, has {} of {} ranks here, as in {}",
            id.as_deref().unwrap_or_default().escape_debug(),
            humantime::format_rfc3339_seconds(began),
            job.len(),
            header.size,
            path.display()
        )
    };
    bail!("{problem}; choose one:{}", String::from_iter(jobs.iter().map(describe)))
}

/// The files that have `input` as their prefix, or else that file itself.
fn expand(input: &Path) -> Result<Vec<PathBuf>> {
    let folder = input.parent().unwrap_or(input);
    let listing = fs::read_dir(Path::new(".").join(folder)).into_iter().flatten().flatten();
    let paths = listing.map(|entry| folder.join(entry.file_name()));
    let mut found = Vec::new();
    // A shell's pattern gives a thousand names, and each would list the folder again.
    if prefix_of(input).is_none() || !input.is_file() {
        found.extend(paths.filter(|path| prefix_of(path) == Some(input)));
    }
    if found.is_empty() {
        let name = input.display();
        ensure!(input.is_file(), "there is no file {name}, and none like {name}.0.json");
        found.push(input.to_owned());
    }
    found.sort();
    Ok(found)
}

/// Of a path like `PREFIX.3.json` or `PREFIX.3-2.json`.
fn prefix_of(path: &Path) -> Option<&Path> {
    let stem = path.as_os_str().as_bytes().strip_suffix(b".json")?;
    let (prefix, place) = stem.split_at(stem.iter().rposition(|&byte| byte == b'.')?);
    let is_number = |digits: &[u8]| !digits.is_empty() && digits.iter().all(u8::is_ascii_digit);
    let is_place = place[1..].splitn(2, |&byte| byte == b'-').all(is_number);
    is_place.then(|| Path::new(OsStr::from_bytes(prefix)))
}

pub fn output_path(given: Option<&Path>, traces: &[Trace]) -> Result<PathBuf> {
    let path = given.map(Path::to_owned).unwrap_or_else(|| {
        let mut path = prefix_of(&traces[0].path).unwrap_or(&traces[0].path).to_owned();
        path.as_mut_os_string().push(".merged.json");
        path
    });
    // As after `-o PREFIX.*.json`.
    let is_a_trace = path.is_file() && matches!(identify(&path), Ok(Contents::Trace(_)));
    ensure!(!is_a_trace, "{} is a rank's trace, which merging would destroy", path.display());
    Ok(path)
}
