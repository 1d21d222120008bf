//! Which CPUs each rank gets.

use std::collections::BTreeMap;
use std::fs;

use rustix::thread::{CpuSet, sched_getaffinity};

/// Each rank's share of the CPUs that this process may use, if there are enough.
pub fn shares(ranks: usize) -> Option<Vec<CpuSet>> {
    let to_set = |cpus: Vec<usize>| {
        let mut set = CpuSet::new();
        cpus.into_iter().for_each(|cpu| set.set(cpu));
        set
    };
    Some(divide(&allowed_cores()?, ranks)?.into_iter().map(to_set).collect())
}

/// The allowed hardware threads of each physical core, socket by socket.
fn allowed_cores() -> Option<Vec<Vec<usize>>> {
    let allowed = sched_getaffinity(None).ok()?;
    let mut cores = BTreeMap::<_, Vec<_>>::new();
    for cpu in (0..CpuSet::MAX_CPU).filter(|&cpu| allowed.is_set(cpu)) {
        let first_of = |name| -> Option<usize> {
            let list =
                fs::read_to_string(format!("/sys/devices/system/cpu/cpu{cpu}/topology/{name}"));
            list.ok()?.trim().split([',', '-']).next()?.parse().ok()
        };
        // A socket and a core each go by their lowest CPU.
        let core =
            (first_of("core_siblings_list"), first_of("thread_siblings_list").unwrap_or(cpu));
        cores.entry(core).or_default().push(cpu);
    }
    Some(cores.into_values().collect())
}

/// Whole cores while they last; past that, one thread each. Neighbouring ranks get neighbouring CPUs.
fn divide(cores: &[Vec<usize>], ranks: usize) -> Option<Vec<Vec<usize>>> {
    if ranks <= cores.len() {
        let boundary = |rank| rank * cores.len() / ranks;
        return Some((0..ranks).map(|r| cores[boundary(r)..boundary(r + 1)].concat()).collect());
    }
    let mut threads = Vec::new();
    for (core, cpus) in cores.iter().enumerate() {
        threads.extend(cpus.iter().enumerate().map(|(sibling, &cpu)| (sibling, core, cpu)));
    }
    threads.sort_unstable();
    let taken = threads.get_mut(..ranks)?;
    taken.sort_by_key(|&(_, core, _)| core);
    Some(taken.iter().map(|&(.., cpu)| vec![cpu]).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn cores_come_before_their_sibling_threads() {
        let cores = [vec![0, 4], vec![1, 5], vec![2, 6], vec![3, 7]];
        let shares = |ranks| divide(&cores, ranks).map(|shares| format!("{shares:?}"));
        assert_eq!(shares(1).unwrap(), "[[0, 4, 1, 5, 2, 6, 3, 7]]");
        assert_eq!(shares(2).unwrap(), "[[0, 4, 1, 5], [2, 6, 3, 7]]");
        assert_eq!(shares(3).unwrap(), "[[0, 4], [1, 5], [2, 6, 3, 7]]");
        assert_eq!(shares(5).unwrap(), "[[0], [4], [1], [2], [3]]");
        assert_eq!(shares(8).unwrap(), "[[0], [4], [1], [5], [2], [6], [3], [7]]");
        assert_eq!(shares(9), None);
    }
}
