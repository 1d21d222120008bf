//! Looking for what a run has left behind.
//!
//! Its namespaces have no name and hold all its links, so they are gone when its processes are.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};
use std::{env, fs, thread};

use rustix::thread::{UnshareFlags, unshare_unsafe};

pub const SHARED_MEMORY: &str = "/dev/shm";
const TIME_TO_DIE: Duration = Duration::from_secs(10);

/// Gives this thread and its children an empty `/dev/shm`, so that no other program's files are
/// taken for theirs. Returns whether it could, which takes root.
pub fn isolate_shared_memory(program: &Path) -> bool {
    if program.starts_with(SHARED_MEMORY) || env::temp_dir().starts_with(SHARED_MEMORY) {
        return false;
    }
    let mount = |arguments: &[&str]| {
        let status = Command::new("mount").args(arguments).stderr(Stdio::null()).status();
        status.is_ok_and(|status| status.success())
    };
    // SAFETY: the table of descriptors stays shared.
    unsafe { unshare_unsafe(UnshareFlags::NEWNS) }.is_ok()
        && mount(&["--make-rprivate", "/"])
        && mount(&["-t", "tmpfs", "tmpfs", SHARED_MEMORY])
}

pub fn files(folders: &[&Path]) -> BTreeSet<PathBuf> {
    let entries = folders.iter().flat_map(fs::read_dir).flatten().flatten();
    entries.map(|entry| entry.path()).collect()
}

/// The processes of these groups that don't end soon.
pub fn processes(groups: &[u32]) -> Vec<String> {
    let started = Instant::now();
    loop {
        let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
        let stats = entries.flat_map(|entry| fs::read_to_string(entry.path().join("stat")));
        let living: Vec<_> = stats.filter_map(|stat| living_member(&stat, groups)).collect();
        if living.is_empty() || started.elapsed() > TIME_TO_DIE {
            return living;
        }
        thread::sleep(Duration::from_millis(20));
    }
}

/// `stat` begins with the id, the name in brackets, the state, the parent and the group.
fn living_member(stat: &str, groups: &[u32]) -> Option<String> {
    let (id_and_name, rest) = stat.rsplit_once(") ")?;
    let group = rest.split(' ').nth(2)?.parse().ok()?;
    (groups.contains(&group) && !rest.starts_with(['Z', 'X']))
        .then(|| format!("process {id_and_name})"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_living_members_of_the_groups_are_left_over() {
        let found = |stat| living_member(stat, &[7]);
        assert_eq!(found("9 (a) 1 7) T 1 7 7 0").as_deref(), Some("process 9 (a) 1 7)"));
        assert_eq!(found("9 (rank) Z 1 7 7 0"), None);
        assert_eq!(found("9 (rank) S 7 8 7 0"), None);
    }
}
